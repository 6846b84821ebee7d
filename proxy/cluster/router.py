"""Picks the workers for a job, weighing cached prefix against load."""

import math
from dataclasses import dataclass

from kvrelay.common.config import ClusterConfig
from kvrelay.proxy.cluster.links import LinkHandle, LinkTable
from kvrelay.proxy.cluster.workers import WorkerHandle, WorkerRegistry

# Costs are in tokens of queued prefill.
UNCACHED_COST = 2.0  # a token computed again delays this request, and those behind it as well
SEQUENCE_COST = 32.0
CONTEXT_COST = 0.25
# If only load counted against a cache hit, a quiet cluster would send every conversation to the
# first worker that saw the system prompt, and use one cache of many.
RECENT_COST = 0.1
RECENT_HORIZON_TOKENS = 16384


@dataclass(slots=True)
class Route:
    prefiller: WorkerHandle
    decoder: WorkerHandle
    link: LinkHandle | None = None  # None: one worker prefills and decodes
    uncached: int = 0  # tokens that the prefiller is expected to compute
    fallback: bool = False  # one worker prefills and decodes only because no link is up


class Router:
    def __init__(self, config: ClusterConfig, workers: WorkerRegistry, links: LinkTable) -> None:
        self._config = config
        self._workers = workers
        self._links = links
        self._picks = 0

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
        if routes:
            return routes
        for route in single_worker:
            route.fallback = True
        return [route for route in single_worker if route.decoder.role == "decode"] or single_worker

    def choose(self, routes: list[Route], length: int, keys: list[bytes]) -> Route:
        workers = {worker for route in routes for worker in (route.prefiller, route.decoder)}
        uncached = {w: length - w.cached_tokens(keys, include_pending=True) for w in workers}
        if self._config.routing == "round-robin":
            route = min(routes, key=_staleness)
        else:
            route = min(routes, key=lambda r: (_cost(r, uncached, length), _staleness(r)))
        if self._config.disaggregate == "auto" and route.link is not None:
            lacking = length - route.decoder.cached_tokens(keys, include_pending=False)
            if lacking <= self._config.local_prefill_tokens:
                route = Route(route.decoder, route.decoder)
        route.uncached = uncached[route.prefiller]

        self._picks += 1
        fade = math.exp(-route.uncached / RECENT_HORIZON_TOKENS)
        for worker in self._workers.all():
            worker.recent_tokens *= fade
        for worker in {route.prefiller, route.decoder}:
            worker.recent_tokens += uncached[worker]
            worker.last_picked = self._picks
        return route


def _cost(route: Route, uncached: dict[WorkerHandle, int], length: int) -> float:
    prefiller, decoder = route.prefiller, route.decoder
    cost = sum(
        UNCACHED_COST * uncached[w] + RECENT_COST * w.recent_tokens for w in (prefiller, decoder)
    )
    cost += prefiller.prefill_tokens
    cost += SEQUENCE_COST * decoder.sequences + CONTEXT_COST * decoder.context_tokens
    if (
        decoder.sequences >= decoder.stats.max_num_seqs
        or decoder.context_tokens + length > decoder.pool_tokens
    ):
        cost += 2 * UNCACHED_COST * length  # no cache hit is worth waiting for a full worker
    return cost


def _staleness(route: Route) -> tuple[int, int]:
    return route.prefiller.last_picked, route.decoder.last_picked
