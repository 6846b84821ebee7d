"""The order in which prompts are computed: the shortest first, but never so that one starves.

A sequence's `patience` is the number of tokens that later ones may still take ahead of it. It
starts at the tokens that the sequence lacks, and grows by those that it is given. So a prompt at
the head of the queue is passed by at most as much work as it needs itself, and from then on it gets
half of the worker.
"""

from operator import attrgetter

from kvrelay.common.engine.sequence import Sequence, SortKey, State

# A prompt that has begun is passed only by one that is this many times shorter. Prompts of about
# one length often share a prefix, which the second gets from the cache if it waits.
PASSING_FACTOR = 2

_SORT_KEY = attrgetter("sort_key")


def in_order(prompts: list[Sequence]) -> list[Sequence]:
    oldest = oldest_begun(prompts)

    def key(sequence: Sequence) -> tuple[tuple[int, bool], float, SortKey]:
        if sequence.interrupted or (sequence is oldest and sequence.patience <= 0):
            tokens = 0.0
        elif sequence.state is State.RUNNING:
            tokens = (sequence.length - sequence.scheduled) / PASSING_FACTOR
        else:
            tokens = sequence.uncached
        return sequence.standing, tokens, sequence.sort_key

    return sorted(prompts, key=key)


def oldest_begun(prompts: list[Sequence]) -> Sequence | None:
    return min((s for s in prompts if s.state is State.RUNNING), key=_SORT_KEY, default=None)


def may_pass(sequence: Sequence, head: Sequence) -> bool:
    """Whether a sequence may be admitted before the head of the queue."""
    return (
        sequence.standing == head.standing
        and not (head.interrupted or head.family.blocks is not None)
        and sequence.uncached <= head.patience
    )
