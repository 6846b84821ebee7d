"""Picks the workers for a job, weighing cached prefix against load."""

import math
from collections.abc import Callable

from kvrelay.common.config import ClusterConfig, Role
from kvrelay.proxy.cluster.auto import AutoChooser
from kvrelay.proxy.cluster.links import LinkHandle, LinkTable
from kvrelay.proxy.cluster.route import Route, prefill_work
from kvrelay.proxy.cluster.workers import WorkerHandle, WorkerRegistry

# Costs are in tokens of queued prefill.
UNCACHED_COST = 2.0  # a token computed again delays this request, and those behind it as well
SEQUENCE_COST = 32.0
CONTEXT_COST = 0.25
# If only load counted against a cache hit, a quiet cluster would send every conversation to the
# first worker that saw the system prompt, and use one cache of many.
RECENT_COST = 0.1
RECENT_HORIZON_TOKENS = 16384


class Router:
    def __init__(
        self,
        config: ClusterConfig,
        workers: WorkerRegistry,
        links: LinkTable,
        clock: Callable[[], float],
    ) -> None:
        self._config = config
        self._workers = workers
        self._links = links
        self._picks = 0
        self._auto = AutoChooser(clock) if config.disaggregate == "auto" else None

    def fitting(self, context: int) -> list[WorkerHandle]:
        """The workers that could take a job which grows to this many tokens."""
        return [w for w in self._workers.working() if w.hardware.max_model_len >= context]

    def candidates(self, workers: list[WorkerHandle], decodes: bool) -> list[Route]:
        """Each linked decode worker has one route, whose prefill worker `choose` may change.

        `decodes` is false if the prefill's own token is the last, so that no KV need move.
        """
        single_worker = [Route(worker, worker) for worker in workers if worker.ready]
        routes = [route for route in single_worker if route.decoder.role == "colocated"]
        if decodes:
            routes += self._through_first(_of_role(workers, "prefill"), _of_role(workers, "decode"))
        else:
            routes += [route for route in single_worker if route.decoder.role == "prefill"]
        if routes and self._auto is not None:
            for route in single_worker:
                role = route.decoder.role
                route.optional = role == "decode" or (role == "prefill" and decodes)
            return routes + [route for route in single_worker if route.optional]
        if routes:
            return routes
        for route in single_worker:
            route.fallback = True
        return [route for route in single_worker if route.decoder.role == "decode"] or single_worker

    def choose(
        self, routes: list[Route], workers: list[WorkerHandle], length: int, keys: list[bytes]
    ) -> Route:
        """`routes` are some of the `candidates` of these workers."""
        senders = _of_role(workers, "prefill") if any(route.link for route in routes) else []
        involved = dict.fromkeys([*senders, *(route.decoder for route in routes)])
        # A worker must receive the tokens that it lacks, or compute those that it cannot skip.
        lacks = {w: length - w.cached_tokens(keys, include_pending=True) for w in involved}
        uncached = {
            w: length - w.skipped_tokens(keys, length, True) if w.bounded_cache else lacks[w]
            for w in involved
        }
        usual = [route for route in routes if not route.optional] or routes
        route = self._cheapest(usual, senders, length, uncached, lacks)
        if self._auto is not None and not route.fallback:
            lacking = length - route.decoder.skipped_tokens(keys, length, include_pending=False)
            others = self._alternatives(route, routes, senders)
            if route.link is not None and lacking <= self._config.local_prefill_tokens:
                route = Route(route.decoder, route.decoder, optional=True)
                others = [r for r in others if r.keeps and self._config.keep_short_prompts]
            if others:
                chosen = self._auto.choose(route, others, length, uncached, lacks)
                route = chosen or self._cheapest([route, *others], senders, length, uncached, lacks)
        route.prefill = prefill_work(length, uncached[route.prefiller])
        if self._auto is not None:
            self._auto.routed(route, self._workers.all())

        self._picks += 1
        fade = math.exp(-uncached[route.prefiller] / RECENT_HORIZON_TOKENS)
        for worker in self._workers.all():
            worker.recent_tokens *= fade
        for worker in {route.prefiller, route.decoder}:
            worker.recent_tokens += uncached[worker]
            worker.last_picked = self._picks
        return route

    def _cheapest(
        self,
        routes: list[Route],
        senders: list[WorkerHandle],
        length: int,
        uncached: dict[WorkerHandle, int],
        lacks: dict[WorkerHandle, int],
    ) -> Route:
        """Of routes that cost the same, as all do in round-robin, the least recently used."""
        prefill = decode = dict.fromkeys(uncached, 0.0)
        if self._config.routing != "round-robin":
            prefill = {w: _prefill_cost(w, tokens) for w, tokens in uncached.items()}
            decode = {w: _decode_cost(w, tokens, length) for w, tokens in lacks.items()}
        senders = sorted(senders, key=lambda w: (prefill[w], w.last_picked))
        linked = self._through_first(senders, [route.decoder for route in routes if route.link])
        return min(
            [route for route in routes if not route.link] + linked,
            key=lambda r: (prefill[r.prefiller] + decode[r.decoder], _staleness(r)),
        )

    def _alternatives(
        self, usual: Route, routes: list[Route], senders: list[WorkerHandle]
    ) -> list[Route]:
        """What `auto` weighs against the usual route: one worker, or another prefill worker."""
        single_worker = [route for route in routes if not route.link]
        if self._config.routing == "round-robin":
            return [r for r in single_worker if r.decoder in (usual.prefiller, usual.decoder)]
        return single_worker + list(map(_over, self._links.up_from(senders, usual.decoder)))

    def _through_first(
        self, senders: list[WorkerHandle], receivers: list[WorkerHandle]
    ) -> list[Route]:
        """To each receiver, the route from the first of the senders that has a link to it."""
        links = (next(self._links.up_from(senders, receiver), None) for receiver in receivers)
        return [_over(link) for link in links if link]


def _of_role(workers: list[WorkerHandle], role: Role) -> list[WorkerHandle]:
    return [worker for worker in workers if worker.role == role]


def _over(link: LinkHandle) -> Route:
    return Route(link.sender, link.receiver, link)


def _prefill_cost(worker: WorkerHandle, uncached: int) -> float:
    return UNCACHED_COST * uncached + RECENT_COST * worker.recent_tokens + worker.prefill_tokens


def _decode_cost(worker: WorkerHandle, uncached: int, length: int) -> float:
    cost = UNCACHED_COST * uncached + RECENT_COST * worker.recent_tokens
    cost += SEQUENCE_COST * worker.sequences + CONTEXT_COST * worker.context_tokens
    if worker.overflow(length):
        cost += 2 * UNCACHED_COST * length  # no cache hit is worth waiting for a full worker
    return cost


def _staleness(route: Route) -> tuple[int, int]:
    return route.prefiller.last_picked, route.decoder.last_picked
