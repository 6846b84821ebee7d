"""Picks the workers for a job, weighing cached prefix against load."""

import math
from collections.abc import Callable

from kvrelay.common.config import ClusterConfig
from kvrelay.proxy.cluster.auto import AutoChooser
from kvrelay.proxy.cluster.links import LinkTable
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
        """`decodes` is false if the prefill's own token is the last, so that no KV need move."""
        single_worker = [Route(worker, worker) for worker in workers if worker.ready]
        routes = [route for route in single_worker if route.decoder.role == "colocated"]
        if decodes:
            allowed = set(workers)
            routes += [
                Route(link.sender, link.receiver, link)
                for link in self._links.by_id.values()
                if link.up and link.sender in allowed and link.receiver in allowed
            ]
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

    def choose(self, routes: list[Route], length: int, keys: list[bytes]) -> Route:
        workers = dict.fromkeys(w for route in routes for w in (route.prefiller, route.decoder))
        uncached = {w: length - w.cached_tokens(keys, include_pending=True) for w in workers}
        usual = [route for route in routes if not route.optional] or routes
        if self._config.routing == "round-robin":
            route = min(usual, key=_staleness)
            pair = (route.prefiller, route.decoder)
            routes = [r for r in routes if r.prefiller in pair and r.decoder in pair]
        else:
            prefill = {w: _prefill_cost(w, uncached[w]) for w in workers}
            decode = {w: _decode_cost(w, uncached[w], length) for w in workers}
            route = min(
                usual, key=lambda r: (prefill[r.prefiller] + decode[r.decoder], _staleness(r))
            )
        if self._auto is not None and not route.fallback:
            lacking = length - route.decoder.cached_tokens(keys, include_pending=False)
            if route.link is not None and lacking <= self._config.local_prefill_tokens:
                route = Route(route.decoder, route.decoder, optional=True)
            else:
                route = self._auto.choose(route, routes, length, uncached)
        route.prefill = prefill_work(length, uncached[route.prefiller])
        if self._auto is not None:
            self._auto.routed(route)
            self._auto.forget(self._workers.all())

        self._picks += 1
        fade = math.exp(-uncached[route.prefiller] / RECENT_HORIZON_TOKENS)
        for worker in self._workers.all():
            worker.recent_tokens *= fade
        for worker in {route.prefiller, route.decoder}:
            worker.recent_tokens += uncached[worker]
            worker.last_picked = self._picks
        return route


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
