"""Splits memory between the paged pool and the bounded one. Planners use it too, without torch."""

from bisect import bisect_right
from dataclasses import dataclass

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.spec import ModelSpec
from kvrelay.common.protocol.retention import Retention

# A windowed model's pools fill together when sequences are this many windows long.
_PLAUSIBLE_WINDOWS = 8
# States take at most this many bytes for each byte of the paged pool: 60% of the memory.
_STATE_BYTES_RATIO = 1.5
_STATES_PER_PROMPT = 3  # its own, the snapshot that it starts from, and the one that it leaves
_TOKENS_PER_SNAPSHOT = 1024  # of cached prefixes
# Up to this size, a bounded pool gets what it can use, however small the paged pool is.
_SMALL_POOL_BYTES = 256 << 20


def describe_bounded(retention: Retention, blocks: int, block_size: int) -> str:
    if retention.window:
        return f"{blocks * block_size:,} tokens of windows"
    return f"{blocks:,} recurrent states"


def all_windowed(spec: ModelSpec) -> bool:
    """Whether every layer has a window, so that the paged pool holds only the first."""
    pools = spec.pools
    return pools.ids[0] == 0 and spec.layers[0].mixer.cache == pools.bounded


def known_context(
    spec: ModelSpec, max_model_len: int | None, num_blocks: int | None, block_size: int
) -> int | None:
    """The context, if these settings fix it whatever the memory's size."""
    return max_model_len or (num_blocks and min(spec.max_positions, num_blocks * block_size))


def check_bounded_blocks(
    spec: ModelSpec, given: int | None, context: int | None, block_size: int
) -> None:
    """Refuse a --num-bounded-blocks that cannot work. Without a context, one that never could."""
    if given is None:
        return
    if (retention := spec.pools.retention) is None:
        raise ConfigError(
            "--num-bounded-blocks sizes the pool of attention windows or recurrent states, and "
            "this model has no such pool."
        )
    least = retention.least_blocks(context or spec.max_positions, block_size)
    if given < (least if context else retention.least_blocks(1, block_size)):
        remedy = ", or lower --max-model-len below the window" if retention.window else ""
        raise ConfigError(
            f"--num-bounded-blocks {given} is too few: one request can need {least}. "
            f"Raise it{remedy}."
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolSplit:
    """What one rank's blocks cost, and what its sequences ask of them."""

    block_bytes: int
    bounded_block_bytes: int
    retention: Retention | None  # None: there is no bounded pool
    block_size: int
    context: int  # the longest sequence, if the pools allow it
    context_is_given: bool  # so that it must not be shortened
    max_rows: int
    max_step_tokens: int
    # For --num-blocks on an `all_windowed` model. Its tokens must fit however short the sequences
    # are, and until a sequence outgrows the window, it needs as much of one pool as of the other.
    equal_pools: bool = False

    @property
    def context_blocks(self) -> int:
        return -(-self.context // self.block_size)

    def size_bytes(self, num_blocks: int, bounded_blocks: int) -> int:
        return num_blocks * self.block_bytes + bounded_blocks * self.bounded_block_bytes

    def least_bounded(self, num_blocks: int) -> int:
        """With fewer, a job of the context that the paged pool allows might never finish."""
        context = min(self.context, num_blocks * self.block_size)
        return self.retention.least_blocks(context, self.block_size) if self.retention else 0

    def suited_bounded(self, num_blocks: int) -> int:
        """The bounded pool that goes with a paged one. It never falls as that grows."""
        if self.retention is None:
            return 0
        small = _SMALL_POOL_BYTES // self.bounded_block_bytes
        if self.equal_pools:
            wanted = num_blocks
        elif window := self.retention.window:
            length = min(self.context, _PLAUSIBLE_WINDOWS * window)
            each = self.retention.sequence_blocks(length, self.block_size)
            decoding = -(-num_blocks * each // -(-length // self.block_size))
            chunks = 2 * -(-self.max_step_tokens // self.block_size)  # two steps are in flight
            wanted = min(decoding + min(chunks, max(decoding, small)), num_blocks)
        else:
            running = _STATES_PER_PROMPT * min(self.max_rows, num_blocks)
            cached = num_blocks * self.block_size // _TOKENS_PER_SNAPSHOT
            most_bytes = int(_STATE_BYTES_RATIO * num_blocks * self.block_bytes)
            wanted = min(running + cached, max(most_bytes // self.bounded_block_bytes, small))
        return max(wanted, self.least_bounded(num_blocks))

    def full_context_bytes(self) -> int:
        """The least memory in which `paged_blocks` is sure to leave the context whole."""
        blocks = self.context_blocks
        return self.size_bytes(
            blocks, max(self.suited_bounded(blocks) // 2, self.least_bounded(blocks))
        )

    def paged_blocks(self, room_bytes: int, bounded_blocks: int | None = None) -> int:
        """The paged pool's part of the memory, beside a given bounded pool or one that suits it.

        To hold a whole context it takes up to half of the bounded pool's part, and to hold one
        that was given, all that the bounded pool can spare.
        """
        if bounded_blocks is not None or self.retention is None:
            return max(0, room_bytes - self.size_bytes(0, bounded_blocks or 0)) // self.block_bytes
        blocks = bisect_right(
            range(1, room_bytes // self.block_bytes + 1),
            room_bytes,
            key=lambda count: self.size_bytes(count, self.suited_bounded(count)),
        )
        kept = 0 if self.context_is_given else self.suited_bounded(blocks) // 2
        kept = max(kept, self.least_bounded(self.context_blocks))
        if self.size_bytes(self.context_blocks, kept) <= room_bytes:
            return max(blocks, self.context_blocks)
        return blocks

    def bounded_blocks(self, room_bytes: int, num_blocks: int) -> int:
        """As much of the suited pool as fits beside the paged one, and never below the least."""
        if self.retention is None:
            return 0
        fitting = (room_bytes - self.size_bytes(num_blocks, 0)) // self.bounded_block_bytes
        return max(min(self.suited_bounded(num_blocks), fitting), self.least_bounded(num_blocks))

    def planned_bounded(self, room_bytes: int, num_blocks: int | None, given: int | None) -> int:
        """The bounded pool of a worker with that much room, whose flags may give either size."""
        return given or self.bounded_blocks(room_bytes, num_blocks or self.paged_blocks(room_bytes))
