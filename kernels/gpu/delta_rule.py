"""Gated DeltaNet in three launches, which are the same for decodes and for chunks of any length.

Only the recurrence goes from token to token. The convolution, norms and gates come before and
after it, in `delta_tokens`. Everything between the launches is float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.executor import StateShape
from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.delta_tokens import (
    delta_inputs_kernel,
    delta_outputs_kernel,
    plan_tokens,
)
from kvrelay.kernels.gpu.tiling import Gpu, ceil_div, power_of_two, state_columns
from kvrelay.kernels.interface import Batch
from kvrelay.kernels.operations import DeltaWeights

_ELEMENTS_PER_PROGRAM = 1024  # of the kernels that are parallel over tokens
# A mixed graph has hundreds of entries, nearly all padding, and each would start hundreds of
# programs. So a program takes every this-many-th entry, up to the last that is not padding.
_ENTRIES_AT_ONCE = 32


@triton.jit(
    do_not_specialize=["table_width"],
    do_not_specialize_on_alignment=[
        "offsets_ptr", "positions_ptr", "rows_ptr", "slots_ptr", "tables_ptr"
    ],
)  # fmt: skip
def _delta_rule_kernel(
    qkv_ptr,  # [T, channels], after the convolution and the norms
    gates_ptr,  # [T, value heads, 2]: the state's decay, and the strength of the write
    read_ptr,  # [T, value heads, VALUE_DIM]: q @ S
    states_ptr,
    stop_entry_ptr,
    offsets_ptr,
    positions_ptr,
    rows_ptr,
    slots_ptr,
    tables_ptr,
    table_width,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEAD_FLOATS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A program holds some columns of one head's matrix, which depend on no other columns.

    No other program touches them, so the source may be the destination.
    """
    TILES: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    BLOCK_FLOATS: tl.constexpr = KEY_HEADS * HEAD_FLOATS
    head = tl.program_id(0) // TILES
    keys = tl.arange(0, KEYS)[:, None]
    columns = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_key, is_column = keys < KEY_DIM, columns < VALUE_DIM
    mask = is_key & is_column
    states_ptr += head // GROUP * HEAD_FLOATS + head % GROUP * (KEY_DIM * VALUE_DIM)
    tile = keys * VALUE_DIM + columns
    q_offsets = head // GROUP * KEY_DIM + keys
    v_offsets = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns

    for entry in range(tl.program_id(1), tl.load(stop_entry_ptr), tl.num_programs(1)):
        row = tl.load(rows_ptr + entry).to(tl.int64)
        start = tl.load(offsets_ptr + entry).to(tl.int64)
        stop = tl.load(offsets_ptr + entry + 1).to(tl.int64)
        if (row >= 0) & (start < stop):
            source = tl.load(tables_ptr + row * table_width).to(tl.int64)
            destination = tl.load(tables_ptr + row * table_width + 1).to(tl.int64)
            resumes = tl.load(positions_ptr + start) > 0
            state = tl.load(states_ptr + source * BLOCK_FLOATS + tile, mask & resumes, other=0.0)
            for token in tl.range(start, stop, num_stages=STAGES):
                inputs = qkv_ptr + token * CHANNELS
                q = tl.load(inputs + q_offsets, is_key, other=0.0)
                k = tl.load(inputs + KEY_HEADS * KEY_DIM + q_offsets, is_key, other=0.0)
                v = tl.load(inputs + v_offsets, is_column, other=0.0)
                gates = gates_ptr + (token * HEADS + head) * 2
                snapshot = tl.load(slots_ptr + token).to(tl.int64)
                state *= tl.load(gates)
                change = (v - tl.sum(k * state, 0, keep_dims=True)) * tl.load(gates + 1)
                state = tl.fma(k, change, state)
                read = tl.sum(q * state, 0, keep_dims=True)
                tl.store(read_ptr + (token * HEADS + head) * VALUE_DIM + columns, read, is_column)
                if snapshot >= 0:
                    tl.store(states_ptr + snapshot * BLOCK_FLOATS + tile, state, mask)
            tl.store(states_ptr + destination * BLOCK_FLOATS + tile, state, mask)


class PlannedDeltaRule:
    """The delta rule for one batch, in any layer. The layers use its scratch memory in turn."""

    def __init__(self, shape: StateShape, batch: Batch, gpu: Gpu) -> None:
        self._shape, self._batch, self._gpu = shape, batch, gpu
        self._tokens, self._stop_entry = plan_tokens(batch)
        num_tokens, heads = len(batch.tokens), shape.kv_heads * shape.group
        channels = 2 * shape.kv_heads * shape.key_dim + heads * shape.value_dim

        def scratch(*sizes: int) -> Tensor:
            return batch.tokens.new_empty(sizes, dtype=torch.float32)

        self._qkv, self._gates = scratch(num_tokens, channels), scratch(num_tokens, heads, 2)
        self._read = scratch(num_tokens, heads * shape.value_dim)
        self._earlier = scratch(len(batch.rows), max(shape.taps - 1, 1), channels)

    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights[Tensor], eps: float, states: Tensor
    ) -> Tensor:
        """As `TensorKernels.delta_rule`, which gives the shapes."""
        shape, batch, num_tokens = self._shape, self._batch, len(qkvz)
        heads = shape.kv_heads * shape.group
        constants = {
            "KEY_HEADS": shape.kv_heads,
            "GROUP": shape.group,
            "KEY_DIM": shape.key_dim,
            "VALUE_DIM": shape.value_dim,
            "HEAD_FLOATS": shape.head_floats,
            # So that neither a token's row in a tile nor an unrolled loop can change its bits.
            "enable_fp_fusion": False,
        }
        width = power_of_two(max(shape.key_dim, shape.value_dim))
        rows = max(_ELEMENTS_PER_PROGRAM // width, 1)
        grid = (ceil_div(num_tokens, rows), 2 * shape.kv_heads + heads)
        by_token = {**constants, "TAPS": shape.taps, "ROWS": rows, "COLUMNS": width}
        launch.launch(
            delta_inputs_kernel, grid,
            qkvz, ba, weights.convolution, weights.log_decay, weights.time_bias, states,
            self._tokens, self._qkv, self._gates, self._earlier, num_tokens, **by_token,
        )  # fmt: skip
        columns = state_columns(self._gpu, heads, shape.value_dim)
        tiles = heads * ceil_div(shape.value_dim, columns)
        launch.launch(
            _delta_rule_kernel, (tiles, min(len(batch.rows), _ENTRIES_AT_ONCE)),
            self._qkv, self._gates, self._read, states, self._stop_entry,
            batch.offsets, batch.positions, batch.rows, batch.slots,
            batch.block_tables, batch.block_tables.stride(0), **constants,
            KEYS=power_of_two(shape.key_dim), COLUMNS=columns, STAGES=4, num_warps=1,
        )  # fmt: skip
        out = qkvz.new_empty((num_tokens, heads * shape.value_dim))
        launch.launch(
            delta_outputs_kernel, grid,
            qkvz, self._read, self._earlier, weights.norm, self._tokens, states, out,
            num_tokens, eps, **by_token,
        )  # fmt: skip
        return out
