"""Marks the sequences that a request has beyond its fair share as surplus.

Surplus sequences rank behind all others of their priority. So a big request uses whatever is idle,
and gives it back when another comes.
"""

from dataclasses import dataclass, field

from kvrelay.common.engine.sequence import Sequence
from kvrelay.common.protocol.fair_share import fair_slots, fair_tokens


@dataclass(slots=True)
class _Request:
    within: list[Sequence] = field(default_factory=list)
    surplus: dict[Sequence, None] = field(default_factory=dict)


class FairShares:
    def __init__(self, pool_tokens: int) -> None:
        self._tokens = fair_tokens(pool_tokens)
        self._requests: dict[int, _Request] = {}

    @property
    def requests(self) -> int:
        return len(self._requests)

    @property
    def any_surplus(self) -> bool:
        return any(request.surplus for request in self._requests.values())

    def add(self, sequence: Sequence, max_running: int) -> bool:
        """Returns whether it is surplus."""
        request = self._requests.setdefault(sequence.job.request, _Request())
        if request.surplus or not self._has_room(request, sequence, max_running):
            request.surplus[sequence] = None
            return True
        request.within.append(sequence)
        return False

    def remove(self, sequence: Sequence, max_running: int) -> list[Sequence]:
        """Returns those that take its place, and so are no longer surplus."""
        request = self._requests[sequence.job.request]
        if sequence in request.surplus:
            del request.surplus[sequence]
            return []
        request.within.remove(sequence)
        promoted = []
        while request.surplus:
            # One that has a slot comes first, or a request would preempt itself.
            heir = next((s for s in request.surplus if s.admitted), next(iter(request.surplus)))
            if not self._has_room(request, heir, max_running):
                break
            del request.surplus[heir]
            request.within.append(heir)
            promoted.append(heir)
        if not request.within:
            del self._requests[sequence.job.request]
        return promoted

    def outgrown(self) -> list[Sequence]:
        """Returns those that become surplus, as their request's answers have grown."""
        demoted = []
        for request in self._requests.values():
            within = request.within
            while len(within) > 1 and sum(s.length for s in within) > self._tokens:
                demoted.append(within.pop())
                request.surplus = {demoted[-1]: None, **request.surplus}
        return demoted

    def _has_room(self, request: _Request, sequence: Sequence, max_running: int) -> bool:
        return not request.within or (
            len(request.within) < fair_slots(max_running)
            and sum(s.length for s in request.within) + sequence.length <= self._tokens
        )
