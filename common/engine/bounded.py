"""The pool of windows or recurrent states, and what each admitted sequence holds of it."""

from bisect import bisect_right
from itertools import takewhile

from kvrelay.common.engine.pool import BlockPool
from kvrelay.common.engine.sequence import Sequence
from kvrelay.common.engine.step import StepPlan
from kvrelay.common.protocol.retention import Retention, checkpoint_blocks

CHECKPOINT_INTERVAL_TOKENS = 8192  # so that a long prefix hits for the most part the second time
_INTERVAL_WINDOWS = 4  # or this many, so that checkpoints keep a small part of a prompt

# The indices of a sequence's own states, and of the first that a verify leaves for a rejected
# draft. They lie past every checkpoint's.
_LIVE, _SPARE, _BEFORE_DRAFT = range(1 << 40, (1 << 40) + 3)


class BoundedPool(BlockPool):
    def __init__(self, num_blocks: int, retention: Retention, block_size: int) -> None:
        super().__init__(num_blocks)
        self.retention = retention
        self.block_size = block_size

    @property
    def most_sequences(self) -> int:
        """How many long sequences it holds."""
        return max(1, self.total // self.retention.sequence_blocks(_LIVE, self.block_size))

    @property
    def spare_states(self) -> int:
        """For the snapshots of drafts, which displace cached ones from a quarter of the pool."""
        return min(self.available, max(len(self._free), self.total // 4))

    def headroom(self, admitted: int, step_tokens: int) -> int:
        """Windows grow by a block now and then, and by a chunk while it is computed."""
        if not (admitted and self.retention.window):
            return self.available
        return self.available - admitted - min(step_tokens // self.block_size, self.total // 8)

    def most_wanted(self, sequence: Sequence) -> int:
        """The most that admitting it could take."""
        own = self.retention.sequence_blocks(sequence.length + 1, self.block_size)
        return own * (1 + sequence.keeps_checkpoint) if self.retention.window else 4

    def resumable(self, sequence: Sequence, blocks: int) -> int:
        """How many of these cached paged blocks the sequence can skip."""
        size = self.block_size
        if sequence.keeps_checkpoint:
            blocks = min(blocks, checkpoint_blocks(sequence.prompt_len, size))
        keys, shared = sequence.block_keys(0, blocks, size), sequence.family.bounded or {}
        return self.retention.resumable(
            blocks, size, lambda index: index in shared or keys[index] in self._block_of
        )

    def find(self, sequence: Sequence, indices: list[int]) -> dict[int, int]:
        """The leading ones of these that the sequence's family or the prefix cache has."""
        size, shared, found = self.block_size, sequence.family.bounded or {}, {}
        for index in takewhile(lambda index: index < sequence.length // size, indices):
            if index in shared:
                found[index] = shared[index]
            elif cached := self.match(sequence.block_keys(index, index + 1, size)):
                found[index] = cached[0]
            else:
                break
        return found

    def holding(self, sequence: Sequence, start: int, seen: int, caching: bool) -> "Holding":
        kind = _Window if self.retention.window else _State
        return kind(self, sequence, start, seen, caching)


class Holding:
    """One sequence's bounded blocks, by index, from its admission on.

    A checkpoint is a prefix whose blocks are worth keeping in the prefix cache: one near the
    prompt's end, one where another prompt was seen to part from this one, and a few between.
    """

    def __init__(
        self, pool: BoundedPool, sequence: Sequence, start: int, seen: int, caching: bool
    ) -> None:
        """It holds nothing until `take`.

        start: the leading paged blocks that it skips. seen: those that the paged cache has.
        """
        self._pool, self._sequence, self._caching = pool, sequence, caching
        self._size = size = pool.block_size
        self._start = start
        near_end = checkpoint_blocks(sequence.prompt_len, size)
        interval = max(CHECKPOINT_INTERVAL_TOKENS, _INTERVAL_WINDOWS * pool.retention.window)
        every = -(-interval // size)
        between = range(every, sequence.length // size, every)
        self._checkpoints = sorted({start, min(seen, near_end), near_end, *between})
        # The other choices start from these.
        self._pinned = self._needed(near_end * size if sequence.keeps_checkpoint else 0)
        self._published = self._passed = 0  # `advance` has dealt with the indices below these
        # What a hand-over carries, in order. Both of its ends work this out alike.
        self.shipment = sorted({*self._pinned, *self._resume_indices()})
        wanted = self.shipment if sequence.remote else list(self._needed(start * size))
        self.blocks = pool.find(sequence, wanted)
        self.hits = len(self.blocks)
        self._new = [index for index in self._first_indices() if index not in self.blocks]

    @property
    def cost(self) -> int:
        """How many of the pool's available blocks `take` uses."""
        return len(self._new) + self._pool.count_unheld(list(self.blocks.values()))

    def take(self) -> None:
        self._pool.hold(list(self.blocks.values()))
        self.blocks.update((index, self._pool.allocate()) for index in self._new)

    def advance(self) -> None:
        """Publish what has been written, and release what no step will read again."""
        sequence, pool, size = self._sequence, self._pool, self._size
        full, first_needed = sequence.computed // size, self._needed(sequence.computed).start
        for index in self._held(self._published, full) if self._caching else ():
            pool.publish(self.blocks[index], sequence.block_keys(index, index + 1, size)[0])
        for index in self._held(self._passed, first_needed):
            if index not in self._pinned:
                pool.release([self.blocks.pop(index)], evict_first=not self._valued(index))
        self._published, self._passed = full, first_needed

    def share_checkpoint(self) -> dict[int, int]:
        """The pinned blocks, with a reference for the sequence's family."""
        shared = {index: self.blocks[index] for index in self._pinned}
        self._pool.hold(list(shared.values()))
        self._pinned, self._passed = range(0), 0
        return shared

    def lacking(self, tokens: int) -> int:
        """The blocks that it must allocate to reach this many tokens."""
        return 0

    def reach(self, tokens: int) -> int:
        """How many of these tokens it can reach, with the blocks that the pool has."""
        return tokens

    def plan(self, plan: StepPlan, start: int, stop: int) -> None:
        """Give an entry its blocks. Call it before a chunk's tokens are added to the plan."""
        raise NotImplementedError

    def take_back(self) -> None:
        """The last decode that was planned will be run again."""

    def settle(self, accepted: int | None) -> None:
        """Its verify has ended, with so many drafts accepted. None: it was taken back."""

    def _needed(self, tokens: int) -> range:
        return self._pool.retention.needed(tokens, self._size)

    def _held(self, start: int, stop: int) -> list[int]:
        """Its indices in this range. A decode's range is short, and a state's blocks are few."""
        if stop - start <= len(self.blocks):
            return [index for index in range(start, stop) if index in self.blocks]
        return sorted(index for index in self.blocks if start <= index < stop)

    def _valued(self, index: int) -> bool:
        """Whether a checkpoint needs this block. If any does, the next one does."""
        edges = self._checkpoints
        place = bisect_right(edges, index)
        return place < len(edges) and index in self._needed(edges[place] * self._size)

    def _resume_indices(self) -> range:
        """What it needs to decode, once its tokens so far are computed."""
        raise NotImplementedError

    def _first_indices(self) -> list[int]:
        """What it must have to be admitted."""
        raise NotImplementedError


class _Window(Holding):
    _stop = 0  # the index after its last block
    _in_table = 0  # the same, of those that its row's table has

    def _resume_indices(self) -> range:
        return self._needed(self._sequence.length)

    def _first_indices(self) -> list[int]:
        sequence = self._sequence
        self._stop = -(-sequence.length // self._size)
        if sequence.remote:
            return self.shipment
        whole = self._pool.retention.sequence_blocks(sequence.length, self._size)
        self._stop = min(self._stop, self._start + max(1, whole - self.hits))
        return list(range(self._start, self._stop))

    def lacking(self, tokens: int) -> int:
        return max(0, -(-tokens // self._size) - self._stop)

    def reach(self, tokens: int) -> int:
        return min(tokens, (self._stop + self._pool.available) * self._size)

    def plan(self, plan: StepPlan, start: int, stop: int) -> None:
        if stop <= self._in_table * self._size:
            return
        for _ in range(self.lacking(stop)):
            self.blocks[self._stop] = self._pool.allocate()
            self._stop += 1
        indices = range(max(self._in_table, self._needed(start).start), self._stop)
        plan.bounded_writes += [(self._sequence.row, i, self.blocks[i]) for i in indices]
        self._in_table = self._stop


class _State(Holding):
    """A state cannot be rewound, and a decode under a grammar may be taken back.

    So such a sequence has two states, and each decode reads one and writes the other. A verify
    leaves a snapshot before each draft, and goes on from that of the first one that is rejected.
    """

    _table: tuple[int, int] | None = None  # what its row's table holds

    def _resume_indices(self) -> range:
        return range(_LIVE, _LIVE + 1)

    def _first_indices(self) -> list[int]:
        sequence = self._sequence
        decodes_here = sequence.length + 1 < sequence.stop_at
        if sequence.job.sampling.grammar is not None and decodes_here:
            return [*self.shipment, _SPARE]
        return self.shipment

    def plan(self, plan: StepPlan, start: int, stop: int) -> None:
        sequence, blocks = self._sequence, self.blocks
        source = blocks[_LIVE]
        if not sequence.decoding:
            if start and start == self._start * self._size:
                source = blocks[self._start - 1]
            self._plan_snapshots(plan, start, stop)
        elif _SPARE in blocks:
            self.take_back()
        for place in range(stop - start - 1 if sequence.decoding else 0):
            blocks[_BEFORE_DRAFT + place] = self._pool.allocate()
            plan.snapshots.append((len(plan.tokens) + place, blocks[_BEFORE_DRAFT + place]))
        if (table := (source, blocks[_LIVE])) != self._table:
            plan.bounded_writes += [(sequence.row, 0, table[0]), (sequence.row, 1, table[1])]
            self._table = table

    def take_back(self) -> None:
        blocks = self.blocks
        blocks[_LIVE], blocks[_SPARE] = blocks[_SPARE], blocks[_LIVE]

    def lacking(self, tokens: int) -> int:
        return tokens - self._sequence.scheduled - 1 if self._sequence.decoding else 0

    def settle(self, accepted: int | None) -> None:
        blocks = self.blocks
        if accepted is not None and (kept := _BEFORE_DRAFT + accepted) in blocks:
            blocks[_LIVE], blocks[kept] = blocks[kept], blocks[_LIVE]
        self._pool.release([blocks.pop(index) for index in list(blocks) if index >= _BEFORE_DRAFT])

    def _plan_snapshots(self, plan: StepPlan, start: int, stop: int) -> None:
        pool, size = self._pool, self._size
        for edge in (edge for edge in self._checkpoints if start < edge * size <= stop):
            if edge - 1 not in self._pinned:
                keys = self._sequence.block_keys(edge - 1, edge, size)
                if not self._caching or not pool.available or pool.match(keys):
                    continue
                self.blocks[edge - 1] = pool.allocate()
            last_token = len(plan.tokens) + edge * size - start - 1
            plan.snapshots.append((last_token, self.blocks[edge - 1]))
