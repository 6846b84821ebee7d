"""The draft model's rows and KV blocks, and the entries of its steps."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from kvrelay.common.engine.pool import BlockPool
from kvrelay.common.engine.sequence import Sequence
from kvrelay.common.engine.step import FED_FORWARD, RowSetup, Runner, StepPlan
from kvrelay.common.protocol.retention import Retention


@dataclass(frozen=True, slots=True)
class DraftDevice:
    """The draft model's runner, and what it was built for.

    With windows, its two pools have equally many blocks. With states, it has two for each row.
    """

    runner: Runner
    max_rows: int
    max_step_tokens: int
    block_size: int  # the model's too, so that one key serves both prefix caches
    retention: Retention | None
    caching: bool
    wake: Callable[[], None]  # the engine, from any thread


@dataclass(eq=False, slots=True)
class DraftRow:
    """What the draft model holds of one sequence."""

    sequence: Sequence
    row: int
    blocks: list[int]
    computed: int  # of the sequence's own tokens, and so not counting drafts
    published: int
    in_table: int = -1  # the blocks that the runner's row has; -1 before its setup


class DraftCache:
    """Only the drafter's steps touch its pool, and they run in order.

    So a block is published, or given to another sequence, as soon as a step has been planned.
    """

    def __init__(self, device: DraftDevice) -> None:
        self.pool = BlockPool(device.runner.num_blocks)
        self._size = device.block_size
        self._windows = bool(device.retention and device.retention.window)
        # A state cannot be rewound, so drafts run on a second one, and accepted ones run again.
        self._states = bool(device.retention) and not self._windows
        self._caching = device.caching and not self._states
        self._free_rows = list(reversed(range(device.max_rows)))

    @property
    def free_rows(self) -> int:
        return len(self._free_rows)

    def cached_tokens(self, sequence: Sequence) -> int | None:
        """What a sequence would start from if it were admitted. None: it does not fit."""
        hits = self._hits_if_it_fits(sequence)
        return None if hits is None else len(hits) * self._size

    def admit(self, sequence: Sequence) -> DraftRow | None:
        if (hits := self._hits_if_it_fits(sequence)) is None:
            return None
        self.pool.hold(hits)
        row = DraftRow(sequence, self._free_rows.pop(), hits, len(hits) * self._size, len(hits))
        self.grow(row, sequence.length)
        return row

    def grow(self, row: DraftRow, tokens: int) -> bool:
        """Give it the blocks for so many tokens, if the pool has them."""
        lacking = -(-tokens // self._size) - len(row.blocks)
        if lacking > self.pool.available:
            return False
        row.blocks += [self.pool.allocate() for _ in range(lacking)]
        return True

    def release(self, row: DraftRow) -> None:
        self._free_rows.append(row.row)
        self.pool.release(row.blocks)

    def keep_drafts(self, row: DraftRow, count: int) -> None:
        """So many of the drafts that it has run were accepted."""
        if not self._states:
            row.computed = min(row.computed + count, row.sequence.length - 1)

    def plan_tokens(self, plan: StepPlan, row: DraftRow, stop: int) -> None:
        """Add an entry for the sequence's own tokens. At its end, the first draft is sampled."""
        sequence, start = row.sequence, row.computed
        sampled = stop == sequence.length
        # Penalties learn of a token that is not sampled after only from a setup.
        penalised = sequence.job.sampling.penalised
        if penalised and stop - start > 1:
            row.in_table = -1
        self._add_entry(plan, row, start, sequence.tokens(start, stop), sampled, (0, 0))
        if penalised and not sampled:
            row.in_table = -1
        row.computed, full = stop, stop // self._size
        if self._caching and row.published < full:
            keys = sequence.block_keys(row.published, full, self._size)
            for block, key in zip(row.blocks[row.published : full], keys, strict=True):
                self.pool.publish(block, key)
            row.published = full
            self.pool.take_changes()  # no router asks for them

    def plan_draft(self, plan: StepPlan, row: DraftRow, place: int) -> None:
        """Add a decode of the draft at this place, which the device has just sampled."""
        self._add_entry(plan, row, row.computed + place, [FED_FORWARD], True, (min(place, 1), 1))

    def _hits_if_it_fits(self, sequence: Sequence) -> list[int] | None:
        if not self._free_rows:
            return None
        usable = (sequence.length - 1) // self._size if self._caching else 0
        hits = self.pool.match(sequence.block_keys(0, usable, self._size))
        needed = sequence.length // self._size + 1 - len(hits) + self.pool.count_unheld(hits)
        return hits if needed <= self.pool.available else None

    def _add_entry(
        self,
        plan: StepPlan,
        row: DraftRow,
        start: int,
        tokens: list[int],
        sampled: bool,
        states: tuple[int, int],
    ) -> None:
        """states: which of the row's two it starts from, and which it ends in."""
        if row.in_table < 0:
            plan.setups.append(_setup(row))
        writes = [(row.row, i, row.blocks[i]) for i in range(max(0, row.in_table), len(row.blocks))]
        plan.table_writes += writes
        row.in_table = len(row.blocks)
        if self._windows:
            plan.bounded_writes += writes
        elif self._states:
            plan.bounded_writes += [(row.row, i, 2 * row.row + at) for i, at in enumerate(states)]
        if sampled and len(tokens) == 1 and plan.num_decodes == len(plan.rows):
            plan.num_decodes += 1
            work = plan.work
            plan.work = work._replace(
                decodes=work.decodes + 1, context_tokens=work.context_tokens + start + 1
            )
        else:
            plan.sampled_chunks += [len(plan.rows)] * sampled
            plan.work = plan.work.with_chunk(start, len(tokens), sampled)
        plan.rows.append(row.row)
        plan.starts.append(start)
        plan.counts.append(len(tokens))
        plan.tokens += tokens


def _setup(row: DraftRow) -> RowSetup:
    """With the request's own seed and choice, the drafter meets the noise that the model will."""
    sequence = row.sequence
    sampling = replace(sequence.job.sampling, logprobs=0, prompt_logprobs=None, grammar=None)
    history = sequence.tokens(0, sequence.length if sampling.penalised else 0)
    return RowSetup(row.row, sampling, sequence.choice, sequence.prompt_len, history, [])
