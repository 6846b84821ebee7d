"""Names the cluster's bottleneck, and says what to add.

Two misleading signals are ignored. A decode worker is always busy, even with one sequence. And
its running slots fill with reservations whenever prefill or the link is slow.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

from kvrelay.common.config import Role
from kvrelay.proxy.observe.report import Phases, Verdict

SATURATED = 0.85  # a fraction of the time, of the running slots or of the KV pool
QUEUE = 0.5  # requests waiting, on average
LARGE_BATCH = 4.0  # sequences on one worker; with fewer, slow steps have another cause
LARGE_BATCH_SLOWDOWN = 2.0


@dataclass(frozen=True, kw_only=True)
class WorkerLoad:
    """Means over the window."""

    role: Role
    busy: float = 0.0  # the fraction of the time with something to compute
    running: float = 0.0
    waiting: float = 0.0
    slots_used: float = 0.0  # running sequences over `max_num_seqs`, without reservations
    pool_used: float = 0.0  # the fraction of KV blocks held, without reservations
    transferring: float = 0.0  # the fraction of the time with a KV transfer in flight
    preemptions: int = 0
    slowdown: float = 1.0  # its decode step time, divided by its best so far


@dataclass(frozen=True, kw_only=True)
class ClusterLoad:
    workers: list[WorkerLoad]  # those that take work
    linked: bool = True  # some link is up
    served: bool = False  # a token was generated
    phases: Phases = field(default_factory=Phases)
    ungranted: float = 0.0

    @property
    def requests(self) -> float:
        now = self.phases
        return now.unrouted + now.decode_wait + now.prefill + now.transfer + now.decode

    def side(self, role: Role) -> list[WorkerLoad]:
        return [worker for worker in self.workers if worker.role == role]


def judge(load: ClusterLoad) -> Verdict:
    if not load.workers:
        return Verdict(
            "no workers",
            "There are no workers",
            "No worker is ready, so requests wait and then fail.",
            "Start one with `kvrelay worker`, or see the server's log for why they left.",
        )
    if not (load.requests or load.served):
        return Verdict("idle", "Idle", "No request was in progress.", "Nothing to add.")
    # In this order, because each bottleneck also shows the symptoms of those after it.
    rules: tuple[Callable[[ClusterLoad], Verdict | None], ...] = (
        _no_hand_over, _slow_link, _prefill_saturated, _decode_full, _decode_batches_large,
        _colocated_saturated,
    )  # fmt: skip
    return next(filter(None, (rule(load) for rule in rules)), None) or _neither(load)


def _no_hand_over(load: ClusterLoad) -> Verdict | None:
    prefillers, decoders = load.side("prefill"), load.side("decode")
    if prefillers and decoders:
        if load.linked:
            return None
        return Verdict(
            "link",
            "The link is down",
            "No link from a prefill to a decode worker is up, so no KV is handed over.",
            "See the server's log, run `kvrelay doctor`, and on GPUs try `--kv-transport gloo`.",
        )
    if load.side("colocated"):
        return None
    missing: Role = "decode" if prefillers else "prefill"
    return Verdict(
        missing,
        f"There is no {missing} worker",
        "The other workers both prefill and decode, so the two delay each other.",
        f"Add a {missing} worker.",
    )


def _slow_link(load: ClusterLoad) -> Verdict | None:
    senders, stalled = load.side("prefill"), load.phases.transfer
    if not senders or not stalled:
        return None
    occupied = max(worker.transferring for worker in senders)
    backed_up = occupied >= SATURATED and stalled >= 2 * QUEUE
    # Where prefill is at its limit as well, the longer queue shows which is worse.
    if backed_up and fmean(w.busy for w in senders) >= SATURATED:
        backed_up = stalled > load.phases.prefill
    if not (backed_up or (stalled >= QUEUE and stalled >= load.requests / 2)):
        return None
    return Verdict(
        "link",
        "The link is the bottleneck",
        f"On average {stalled:.1f} of {load.requests:.1f} requests were prefilled and still "
        "waiting for their KV to arrive.",
        "Measure the link with `kvrelay doctor` and give it a faster path. "
        "`--disaggregate auto` keeps short prompts off it.",
    )


def _prefill_saturated(load: ClusterLoad) -> Verdict | None:
    if not (workers := load.side("prefill")):
        return None
    busy = fmean(worker.busy for worker in workers)
    # Prompts that share a step wait for one another too. And while prefill is saturated, requests
    # that wait for a reservation would otherwise wait for prefill, so they count as well.
    queued = sum(w.waiting + max(0.0, w.running - 1) for w in workers) + load.ungranted
    if busy < SATURATED or queued < QUEUE:
        return None
    advice = "Add a prefill worker."
    decoders = load.side("decode")
    if decoders and _decode_usage(decoders) >= SATURATED:
        advice += " The decode side is nearly full too, so it will be the next bottleneck."
    return Verdict(
        "prefill",
        "Prefill is the bottleneck",
        f"Prefill was busy {busy:.0%} of the time, with {queued:.1f} prompts queued on average.",
        advice,
    )


def _decode_full(load: ClusterLoad) -> Verdict | None:
    if not (workers := load.side("decode")):
        return None
    preemptions = sum(worker.preemptions for worker in workers)
    if load.ungranted < QUEUE and not preemptions:
        return None
    slots_used = fmean(worker.slots_used for worker in workers)
    pool = fmean(worker.pool_used for worker in workers)
    evidence = f"Decoding used {slots_used:.0%} of the running slots and {pool:.0%} of the KV pool"
    if load.ungranted >= QUEUE:
        evidence += f"; {load.ungranted:.1f} requests waited for a reservation on average"
    if preemptions:
        evidence += f"; preemptions: {preemptions}"
    remedy = (
        "enlarge its KV pool with `--gpu-memory-utilization` or `--num-blocks`"
        if preemptions or pool >= slots_used
        else "raise `--decode-max-num-seqs`"
    )
    return Verdict(
        "decode", "Decode is the bottleneck", f"{evidence}.", f"Add a decode worker, or {remedy}."
    )


def _decode_batches_large(load: ClusterLoad) -> Verdict | None:
    if (evidence := _large_batch_evidence(load.side("decode"))) is None:
        return None
    return Verdict(
        "decode",
        "Decode is the bottleneck",
        evidence,
        "Add a decode worker to lower the inter-token latency.",
    )


def _colocated_saturated(load: ClusterLoad) -> Verdict | None:
    if not (workers := load.side("colocated")):
        return None
    queued = load.phases.unrouted + sum(worker.waiting for worker in workers)
    preemptions = sum(worker.preemptions for worker in workers)
    evidence = _large_batch_evidence(workers)
    if queued >= QUEUE or preemptions:
        evidence = f"On average {queued:.1f} requests were queued; preemptions: {preemptions}."
    if evidence is None:
        return None
    return Verdict(
        "colocated",
        "The colocated workers are the bottleneck",
        evidence,
        "Add a worker. `kvrelay compare` shows whether separate roles would serve better.",
    )


def _neither(load: ClusterLoad) -> Verdict:
    signals = []
    if workers := load.side("prefill"):
        signals.append(f"prefill was busy {fmean(w.busy for w in workers):.0%} of the time")
    if workers := load.side("decode") + load.side("colocated"):
        signals.append(
            f"decoding used {_decode_usage(workers):.0%} of its running slots or KV pool"
        )
    return Verdict(
        "neither",
        "Neither side is the bottleneck",
        f"No queue persisted: {', and '.join(signals)}.",
        "Nothing to add at this load.",
    )


def _decode_usage(workers: list[WorkerLoad]) -> float:
    return fmean(max(worker.slots_used, worker.pool_used) for worker in workers)


def _large_batch_evidence(workers: list[WorkerLoad]) -> str | None:
    """Evidence that large batches slow decoding, which happens before anything queues."""
    if not workers:
        return None
    batch_size = fmean(worker.running for worker in workers)
    slowdown = fmean(worker.slowdown for worker in workers)
    if batch_size < LARGE_BATCH or slowdown < LARGE_BATCH_SLOWDOWN:
        return None
    return (
        f"With {batch_size:.0f} sequences on each worker, a step took {slowdown:.1f} times as long "
        "as the fastest so far."
    )
