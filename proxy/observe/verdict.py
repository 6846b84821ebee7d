"""Names the cluster's bottleneck, and says what to add.

A part is blamed only on evidence that it is the limit. Three signals mislead. A decode worker is
always busy, even with one sequence. Its running slots fill with reservations whenever prefill, the
link or the proxy is slow. And every part looks slow on a host that has run out of cores.
"""

from collections.abc import Callable
from statistics import fmean
from typing import get_args

from kvrelay.common.config import Role
from kvrelay.proxy.observe.availability import missing_part, with_losses
from kvrelay.proxy.observe.load import (
    LAGGING_MS,
    QUEUE,
    SATURATED,
    ClusterLoad,
    streams_dominate,
)
from kvrelay.proxy.observe.report import Verdict

STARVED = 0.7  # of one core, for the time that a CPU worker is in a step
BURST = 2  # requests queued at once
SLOW_TTFT_S = 2.0


def judge(load: ClusterLoad) -> Verdict:
    """A missing part comes first, even on an idle cluster."""
    return missing_part(load) or with_losses(load, _bottleneck(load))


def _bottleneck(load: ClusterLoad) -> Verdict:
    if not (load.requests or load.served):
        evidence = "No request was in progress."
        if load.open:
            evidence = "The open requests have all their tokens, and wait for their clients."
        return Verdict("idle", "Idle", evidence, "Nothing to add.", "neutral")
    # In this order, because each bottleneck also shows the symptoms of those after it.
    rules: tuple[Callable[[ClusterLoad], Verdict | None], ...] = (
        _slow_link, _prefill_saturated, _decode_full, _colocated_saturated, _proxy_saturated,
        _host_exhausted, _decode_slowed, _colocated_slowed,
    )  # fmt: skip
    return next(filter(None, (rule(load) for rule in rules)), None) or _neither(load)


def _slow_link(load: ClusterLoad) -> Verdict | None:
    # A hand-over's messages pass through the proxy, so a slow proxy keeps transfers open.
    if load.proxy_strained or (evidence := _link_evidence(load)) is None:
        return None
    if load.host_exhausted and all(worker.beside_proxy for worker in load.workers):
        return _blame_host(load)  # a link within one host is only work for its cores
    return Verdict(
        "link",
        "The link is the bottleneck",
        evidence,
        "Measure the link with `kvrelay doctor` and give it a faster path.",
    )


def _link_evidence(load: ClusterLoad) -> str | None:
    senders, stalled = load.side("prefill"), load.phases.transfer
    sending = [worker for worker in senders if worker.transferring >= SATURATED]
    # A prefill worker holds prompts back while its link is backed up.
    held_back = [w for w in sending if w.busy < SATURATED and w.queued >= QUEUE]
    if held_back and load.prefill_queue >= QUEUE:
        return (
            f"KV was being sent {fmean(w.transferring for w in held_back):.0%} of the time, and "
            f"{sum(w.queued for w in held_back):.1f} prompts waited on average for prefill "
            f"that was busy only {fmean(w.busy for w in held_back):.0%} of it."
        )
    backed_up = bool(sending) and stalled >= 2 * QUEUE
    # Where prefill is at its limit as well, the longer queue shows which is worse.
    if backed_up and load.busy("prefill") >= SATURATED:
        backed_up = stalled > load.phases.prefill
    if not senders or not (backed_up or (stalled >= QUEUE and stalled >= load.requests / 2)):
        return None
    return (
        f"On average {stalled:.1f} of {load.requests:.1f} requests were prefilled and still "
        "waiting for their KV to arrive."
    )


def _prefill_saturated(load: ClusterLoad) -> Verdict | None:
    busy, queued = load.busy("prefill"), load.prefill_queue
    if busy < SATURATED or queued < QUEUE:
        return None
    advice = f"{_add(load, 'prefill')}."
    if load.usage("decode") >= SATURATED:
        advice += " The decode side is nearly full too, so it will be the next bottleneck."
    evidence = (
        f"Prefill was busy {busy:.0%} of the time, with {queued:.1f} prompts queued on average."
    )
    return _blame(load, "prefill", evidence, advice)


def _decode_full(load: ClusterLoad) -> Verdict | None:
    if not (workers := load.side("decode")):
        return None
    # A reservation that gives way counts as a preemption, also in a pool full of reservations.
    preemptions = sum(
        w.preemptions for w in workers if streams_dominate(w.pool_used, w.pool_reserved)
    )
    waiting = load.behind_streams + sum(worker.held_up for worker in workers)
    if waiting < QUEUE and not preemptions:
        return None
    slots_used = fmean(worker.slots_used for worker in workers)
    pool = fmean(worker.pool_used for worker in workers)
    evidence = f"Decoding used {slots_used:.0%} of the running slots and {pool:.0%} of the KV pool"
    if waiting >= QUEUE:
        evidence += f"; {waiting:.1f} requests waited for room on average"
    if preemptions:
        evidence += f"; preemptions: {preemptions}"
    remedy = (
        "enlarge its KV pool with `--gpu-memory-utilization` or `--num-blocks`"
        if preemptions or pool >= slots_used
        else "raise `--decode-max-num-seqs`"
    )
    return _blame(load, "decode", f"{evidence}.", f"{_add(load, 'decode')}, or {remedy}.")


def _colocated_saturated(load: ClusterLoad) -> Verdict | None:
    workers = load.side("colocated")
    queued = load.phases.unrouted + sum(worker.queued for worker in workers)
    preemptions = sum(worker.preemptions for worker in workers)
    if not preemptions and (queued < QUEUE or load.busy("colocated") < SATURATED):
        return None
    return _blame_colocated(
        load, f"On average {queued:.1f} requests were queued; preemptions: {preemptions}."
    )


def _proxy_saturated(load: ClusterLoad) -> Verdict | None:
    proxy = load.proxy
    if not load.proxy_strained:
        return None
    if proxy.busy < SATURATED and load.host_exhausted:
        return _blame_host(load)  # the loop was late because it had no core
    return Verdict(
        "proxy",
        "The proxy is the bottleneck",
        f"Its event loop was busy {proxy.busy:.0%} of the time, and ran {proxy.lag_ms:.0f} ms "
        "late on average.",
        "More workers would not help. Give the proxy a faster core of its own, or divide the "
        "workers between two clusters.",
    )


def _host_exhausted(load: ClusterLoad) -> Verdict | None:
    """Busy cores alone prove nothing, since one stream can keep them all busy."""
    if not load.host_exhausted or not all(worker.beside_proxy for worker in load.workers):
        return None
    waiting = load.queued + load.phases.transfer
    starved = any(_starved(load, worker.role) for worker in load.workers)
    if waiting >= QUEUE and (starved or waiting >= load.requests / 2):
        return _blame_host(load)
    return None


def _decode_slowed(load: ClusterLoad) -> Verdict | None:
    evidence = _large_batch_evidence(load, "decode")
    queued = sum(worker.queued for worker in load.side("decode"))
    if evidence is None and queued >= QUEUE and load.busy("decode") >= SATURATED:
        evidence = f"On average {queued:.1f} prompts queued on decode workers, beside the streams."
    if evidence is None:
        return None
    return _blame(load, "decode", evidence, f"{_add(load, 'decode')} to lower the latency.")


def _colocated_slowed(load: ClusterLoad) -> Verdict | None:
    evidence = _large_batch_evidence(load, "colocated")
    return None if evidence is None else _blame_colocated(load, evidence)


def _neither(load: ClusterLoad) -> Verdict:
    """It admits to any queue or slow first token, since the page shows them beside it."""
    signals = []
    if load.side("prefill"):
        signals.append(f"prefill was busy {load.busy('prefill'):.0%} of the time")
    if workers := load.side("decode") + load.side("colocated"):
        usage = fmean(worker.usage for worker in workers)
        signals.append(f"decoding used {usage:.0%} of its running slots or KV pool")
    queue = "Nothing queued"
    if load.longest_queue:
        queue = f"The queue reached {load.longest_queue}, and was {load.queued:.1f} on average"
    evidence = f"{queue}; {', and '.join(signals)}."
    if slow := load.slowest_ttft_s >= SLOW_TTFT_S:
        evidence += f" The slowest first tokens took {load.slowest_ttft_s:.1f} s."
    if load.longest_queue >= BURST or load.queued >= QUEUE or (slow and load.longest_queue):
        advice = f"No side is saturated throughout. {_burst_advice(load)}"
        return Verdict("neither", "Requests queue at times", evidence, advice)
    if slow:
        advice = "Where a prompt did not queue, only a faster worker would answer it sooner."
        return Verdict("neither", "First tokens are slow", evidence, advice)
    headline = "Neither side is the bottleneck"
    return Verdict("neither", headline, evidence, "Nothing to add at this load.", "good")


def _burst_advice(load: ClusterLoad) -> str:
    queues: dict[Role, float] = {
        role: sum(w.queued + w.held_up for w in load.side(role)) for role in get_args(Role)
    }
    queues["decode"] = max(queues["decode"], load.behind_streams)
    role = max(queues, key=queues.__getitem__)
    if queues[role]:
        return f"{_add(load, role)} to shorten those waits."
    return "Requests waited for a worker or a reservation, though streams had left room."


def _blame(load: ClusterLoad, role: Role, evidence: str, advice: str) -> Verdict:
    if _starved(load, role):
        return _blame_host(load)
    if load.proxy.busy >= SATURATED:
        advice += " The proxy is nearly saturated too, so it will be the next bottleneck."
    subject = "The colocated workers are" if role == "colocated" else f"{role.capitalize()} is"
    return Verdict(role, f"{subject} the bottleneck", evidence, advice)


def _blame_colocated(load: ClusterLoad, evidence: str) -> Verdict:
    compare = "`kvrelay compare` shows whether separate roles would serve better."
    return _blame(load, "colocated", evidence, f"{_add(load, 'colocated')}. {compare}")


def _blame_host(load: ClusterLoad) -> Verdict:
    proxy = load.proxy
    workers = sum(worker.cores_used for worker in load.workers if worker.beside_proxy)
    others = max(0.0, proxy.host_cores_used - workers - proxy.cores_used)
    evidence = (
        f"Of its {proxy.host_cores} cores, CPU workers used {workers:.1f}, the proxy "
        f"{proxy.cores_used:.1f} and other processes {others:.1f}. On average "
        f"{load.queued + load.phases.transfer:.1f} requests waited"
    )
    if proxy.lag_ms >= LAGGING_MS:
        evidence += f", and the proxy ran {proxy.lag_ms:.0f} ms late"
    return Verdict(
        "host",
        "The host's cores are the bottleneck",
        f"{evidence}.",
        "Another worker on this host would not help. Give it more cores, or move workers or "
        "other processes to another host.",
    )


def _starved(load: ClusterLoad, role: Role) -> bool:
    """Whether the role's steps were slow for want of a core."""
    workers = load.side(role)
    if not load.host_exhausted or not all(worker.beside_proxy for worker in workers):
        return False
    return sum(w.cores_used for w in workers) < STARVED * sum(w.busy for w in workers)


def _add(load: ClusterLoad, role: Role) -> str:
    advice = "Add a worker" if role == "colocated" else f"Add a {role} worker"
    if any(w.lends_cores or (w.beside_proxy and load.host_exhausted) for w in load.side(role)):
        return f"{advice} on another host (this one has no cores to spare)"
    return advice


def _large_batch_evidence(load: ClusterLoad, role: Role) -> str | None:
    """Evidence that large batches slow decoding, which happens before anything queues."""
    if (large := load.large_batches(role)) is None:
        return None
    batch_size, slowdown = large
    return (
        f"With {batch_size:.0f} sequences on each worker, a step took {slowdown:.1f} times as long "
        "as with a small batch."
    )
