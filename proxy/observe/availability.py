"""The verdicts on parts that are missing: workers that are starting or lost, and links."""

from collections import Counter

from msgspec.structs import replace

from kvrelay.common.config import Role
from kvrelay.proxy.observe.load import Absences, ClusterLoad
from kvrelay.proxy.observe.report import Bottleneck, Verdict

_REPLACING = "A replacement is on its way. The server's log says why the worker was lost."


def missing_part(load: ClusterLoad) -> Verdict | None:
    """The verdict if the cluster cannot yet, or can no longer, work as it was set up to."""
    absences = load.absences
    if absences.starting:
        return _starting(load)
    if not load.workers:
        advice = _on_its_way(absences.coming.total(), absences.linking.total()) or (
            "Start one with `kvrelay worker`, or see the server's log for why they left."
        )
        evidence = "No worker is ready, so requests wait and then fail."
        return Verdict("no workers", "There are no workers", evidence, advice, "fault")
    prefillers, decoders = load.side("prefill"), load.side("decode")
    if prefillers and decoders:
        return None if load.linked else _link_down()
    if load.side("colocated"):
        return None
    role: Role = "decode" if prefillers else "prefill"
    return Verdict(
        role,
        f"There is no {role} worker",
        "The other workers both prefill and decode, so the two delay each other.",
        _on_its_way(absences.coming[role], absences.linking[role]) or f"Add a {role} worker.",
        "fault",
    )


def with_losses(load: ClusterLoad, verdict: Verdict) -> Verdict:
    """Add the workers that are lost and not replaced to a verdict on those that remain."""
    lost = load.absences.lost
    if not lost:
        return verdict
    loss = f"{_counted(lost)} {'was' if lost.total() == 1 else 'were'} lost"
    remedy = _REPLACING if load.absences.coming else "Start another with `kvrelay worker`."
    if verdict.severity in ("good", "neutral"):
        return replace(verdict, headline=loss, advice=remedy, severity="warning")
    return replace(verdict, advice=f"{loss}. {remedy} {verdict.advice}")


def _starting(load: ClusterLoad) -> Verdict:
    absences = load.absences
    bottleneck: Bottleneck = "no workers"
    if load.workers:
        bottleneck = next(iter(absences.coming), "link")
    advice = "Requests wait until the cluster is ready. The server's log shows its progress."
    if not absences.supervised and (absences.coming or not absences.linking):
        advice = "A worker joins once it has loaded the model. `kvrelay worker` starts one."
    return Verdict(bottleneck, "Starting", _awaited(absences), advice, "neutral")


def _awaited(absences: Absences) -> str:
    if absences.coming:
        return f"Waiting for {_counted(absences.coming)} to load the model and join."
    if absences.linking:
        return "The workers have joined, and are opening their links."
    return "Waiting for the first worker to join."


def _link_down() -> Verdict:
    return Verdict(
        "link",
        "The link is down",
        "No link from a prefill to a decode worker is up, so no KV is handed over.",
        "See the server's log, run `kvrelay doctor`, and on GPUs try `--kv-transport gloo`.",
        "fault",
    )


def _on_its_way(coming: int, linking: int) -> str | None:
    if linking:
        return "One has joined, and is opening its links."
    return _REPLACING if coming else None


def _counted(workers: Counter[Role]) -> str:
    return " and ".join(
        f"{count} {role} worker{'' if count == 1 else 's'}" for role, count in workers.items()
    )
