"""Finds the start of a sequence that its family or the prefix cache spares it from computing."""

from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.common.engine.bounded import BoundedPool
from kvrelay.common.engine.pool import BlockPool
from kvrelay.common.engine.sequence import Sequence
from kvrelay.common.protocol.retention import checkpoint_blocks


class Prefix(NamedTuple):
    borrowed: int  # full blocks that the sequence's family holds
    hits: list[int]  # cached blocks that follow those, as far as the sequence can skip them
    seen: int  # all the leading blocks that this worker has, skipped or not


@dataclass(frozen=True, slots=True)
class Prefixes:
    pool: BlockPool
    bounded: BoundedPool | None
    block_size: int
    caching: bool

    def shared_tokens(self, sequence: Sequence) -> int:
        """Of the prompt, what a job's choices have in common."""
        if self.bounded is None:
            return sequence.prompt_len - 1
        return checkpoint_blocks(sequence.prompt_len, self.block_size) * self.block_size

    def find(self, sequence: Sequence) -> Prefix:
        size = self.block_size
        borrowed = 0 if sequence.family.blocks is None else self.shared_tokens(sequence) // size
        if not self.caching or sequence.prompt_logprobs is not None:
            return Prefix(borrowed, [], borrowed)
        # The worker that prefills must compute at least the last token, to have its logits.
        usable = (sequence.length - (not sequence.remote)) // size
        hits = self.pool.match(sequence.block_keys(borrowed, usable, size))
        seen = borrowed + len(hits)
        if self.bounded and not sequence.remote:  # a hand-over brings the bounded blocks
            del hits[self.bounded.resumable(sequence, seen) - borrowed :]
        return Prefix(borrowed, hits, seen)

    def take(self, sequence: Sequence, borrowed: int, hits: list[int]) -> None:
        shared = sequence.family.blocks
        self.pool.hold(hits)
        sequence.blocks = (shared or [])[:borrowed] + hits
        sequence.borrowed, sequence.published = borrowed, len(sequence.blocks)
        sequence.computed = len(sequence.blocks) * self.block_size
        if shared is not None and not hits and self.bounded is None:
            # It has all the prompt's KV but the last token's, once it has copied a partial block.
            sequence.computed = sequence.prompt_len - 1
            sequence.decoding = not sequence.output
            if len(shared) > borrowed:
                sequence.copy_from = shared[-1]
                self.pool.hold(shared[-1:])
        sequence.scheduled = sequence.computed
