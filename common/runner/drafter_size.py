"""Decides a draft model's rows and pools, and what they take. Planners use it too."""

from dataclasses import dataclass, replace
from typing import Self

from kvrelay.common.config import Speculation
from kvrelay.common.models.costs import weight_bytes
from kvrelay.common.models.cuts import WHOLE
from kvrelay.common.models.spec import DType
from kvrelay.common.runner.pool_size import GRAPH_BYTES

MAX_ROWS = 64  # with more streams than this, a step has no arithmetic to spare for drafts
MAX_STEP_TOKENS = 512
MAX_GRAPHS = 40  # decode sizes and token buckets, within those two limits

_POOL_FRACTION = 0.1  # of the memory that both models' weights leave
_STATES_PER_ROW = 2
# No trial start measures a draft model's steps on a GPU, so they get an allowance.
_STEP_BYTES = 512 << 20
_LOGIT_BYTES = 16  # for each row and token: float32 logits, and the copies that logprobs make


@dataclass(frozen=True, slots=True, kw_only=True)
class DrafterSize:
    max_rows: int
    context: int  # the longest sequence, if the pool allows it
    num_blocks: int
    windowed: bool  # then a block has the same id in both pools
    states: int
    weight_bytes: int
    gpu_bytes: int  # of its weights, pools, graphs and steps

    @property
    def bounded_blocks(self) -> int:
        return self.num_blocks if self.windowed else self.states

    def with_at_most(self, blocks: int) -> Self:
        return replace(self, num_blocks=min(self.num_blocks, blocks))


def size_drafter(
    settings: Speculation,
    dtype: DType,
    kv_element_bytes: int,
    *,
    block_size: int,
    max_rows: int,
    context: int,
    most_blocks: int | None,
    left_bytes: int,
    least_room_bytes: int = 0,
) -> DrafterSize:
    """The keywords are the model's, and `left_bytes` is what its weights leave of the memory."""
    assert settings.drafter is not None
    spec, given_context = settings.drafter.spec, settings.drafter_max_model_len
    weights = weight_bytes(spec, dtype, settings.drafter_quantization)
    room_bytes = max(int(_POOL_FRACTION * (left_bytes - weights)), least_room_bytes)
    block_bytes = spec.pools.paged_block_bytes(WHOLE, block_size, kv_element_bytes)
    bounded_bytes = spec.pools.bounded_block_bytes(WHOLE, block_size, kv_element_bytes)
    retention = spec.pools.retention
    windowed = bool(retention and retention.window)
    rows, states = min(max_rows, MAX_ROWS), 0
    if windowed:
        block_bytes += bounded_bytes
    elif retention:  # states take at most half of the room
        rows = max(1, min(rows, room_bytes // 2 // (_STATES_PER_ROW * bounded_bytes)))
        states = _STATES_PER_ROW * rows
    state_bytes = states * bounded_bytes

    context = min(context, given_context or spec.max_positions)
    context_blocks = -(-context // block_size)
    least = context_blocks if given_context else 1
    blocks = min(max((room_bytes - state_bytes) // block_bytes, least), rows * context_blocks)
    blocks = min(blocks, most_blocks or blocks)
    working_bytes = MAX_GRAPHS * GRAPH_BYTES + _STEP_BYTES + rows * spec.vocab_size * _LOGIT_BYTES
    return DrafterSize(
        max_rows=rows,
        context=context,
        num_blocks=blocks,
        windowed=windowed,
        states=states,
        weight_bytes=weights,
        gpu_bytes=weights + blocks * block_bytes + state_bytes + working_bytes,
    )
