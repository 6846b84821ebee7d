"""`--disaggregate auto`: decides for each request whether to split it, and where to prefill it."""

from collections.abc import Callable

from kvrelay.proxy.cluster.estimates import Estimates
from kvrelay.proxy.cluster.route import Route, prefill_work
from kvrelay.proxy.cluster.workers import WorkerHandle

SCARCITY = 1.1  # a split is given up if a stream's gaps would be this many times a prefiller's
KEEPING_DELAY = 1.25  # the most that keeping a request may multiply its time to the first token by
# On a busy worker, recomputing what another has cached also delays the requests there and behind
# it. That counts as this many times its own time.
RECOMPUTING_COST = 3.0
PROMPTS_SHARE = 0.75  # of a pool. The rest is left for the answers, whose lengths are not known


class AutoChooser:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._estimates: dict[WorkerHandle, Estimates] = {}

    def choose(
        self,
        usual: Route,
        routes: list[Route],
        length: int,
        uncached: dict[WorkerHandle, int],
        lacks: dict[WorkerHandle, int],
    ) -> Route | None:
        """`usual` is the route to take if none is better.

        uncached, lacks: for every route's workers, the tokens to compute, and those to receive.
        None if every route has a full worker: no estimate counts the wait for a slot or for blocks.
        """
        workers, now_s = list(uncached), self._clock()
        if not all(self._of(worker).refresh(workers) for worker in workers):
            return usual
        of = self._estimates
        work = {worker: prefill_work(length, uncached[worker]) for worker in workers}
        first_token_s = {w: of[w].first_token_s(work[w], now_s) for w in workers}
        least = prefill_work(length, min(uncached.values()))
        for worker in workers:
            if worker.sequences or worker.prefill_tokens:
                again_s = of[worker].prefill_s(work[worker]) - of[worker].prefill_s(least)
                first_token_s[worker] += RECOMPUTING_COST * again_s
        overflow = {worker: worker.overflow(length, PROMPTS_SHARE) for worker in workers}

        def ready_s(route: Route) -> float:
            """Until the first token is out and the decoder can go on from it."""
            seconds = first_token_s[route.prefiller]
            if route.link is None:
                return seconds
            decoder, chunk = route.decoder, route.prefiller.stats.max_num_batched_tokens
            token_bytes = decoder.hardware.block_bytes // decoder.identity.block_size
            tokens, at_end = lacks[decoder], decoder.bounded_bytes(length)
            # The transfer overlaps all of the prefill but its last chunk.
            whole_s = route.link.transfer_s(tokens * token_bytes + at_end)
            last_s = route.link.transfer_s(min(tokens, chunk) * token_bytes + at_end)
            return seconds + max(last_s, whole_s - of[route.prefiller].prefill_s(work[decoder]))

        def rank(route: Route) -> tuple[float, float]:
            return max(overflow[route.prefiller], overflow[route.decoder]), ready_s(route)

        keeps = [route for route in routes if route.keeps]
        best = min([usual, *(route for route in routes if not route.keeps)], key=rank)
        best_overflow, best_s = rank(best)
        if best_overflow:
            best = min([best, *keeps], key=rank)
            return None if rank(best)[0] else best
        gap_s = of[best.decoder].gap_s(length, now_s) / (SCARCITY if best.link else 1.0)
        keeps = [
            route
            for route in keeps
            if not overflow[worker := route.decoder]
            and first_token_s[worker] <= KEEPING_DELAY * best_s
            and of[worker].gap_s(length, now_s) < gap_s
        ]
        return min(keeps, key=ready_s, default=best)

    def routed(self, route: Route, present: list[WorkerHandle]) -> None:
        """Count the route's prefill, and forget the workers that have left."""
        estimates = self._of(route.prefiller)
        if estimates.refresh(present):
            estimates.add_prefill(route.prefill, self._clock())
        if len(self._estimates) > len(present):
            self._estimates = {w: self._estimates[w] for w in present if w in self._estimates}

    def _of(self, worker: WorkerHandle) -> Estimates:
        if worker not in self._estimates:
            self._estimates[worker] = Estimates(worker)
        return self._estimates[worker]
