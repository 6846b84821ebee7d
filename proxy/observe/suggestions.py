"""Says which settings would serve the present load better."""

from kvrelay.proxy.observe.load import QUEUE, SATURATED, ClusterLoad
from kvrelay.proxy.observe.report import Bottleneck, WorkerReport

IDLE = 0.5  # a prefill worker that is busy for less of the time has room for streams


def suggest(load: ClusterLoad, bottleneck: Bottleneck, workers: list[WorkerReport]) -> list[str]:
    return list(filter(None, (_auto(load, bottleneck), _missed_target(workers))))


def _auto(load: ClusterLoad, bottleneck: Bottleneck) -> str | None:
    """`auto` helps where one side has a queue and the other has room."""
    prefillers, decoders = load.side("prefill"), load.side("decode")
    if load.auto or not (prefillers and decoders and load.linked):
        return None
    if all(worker.lends_cores for worker in prefillers + decoders):
        return None  # the idle side's cores are in use already
    decode_has_room = load.large_batches("decode") is None and any(
        worker.usage < SATURATED and not worker.misses_target for worker in decoders
    )
    bursts = sum(worker.queued for worker in prefillers) >= QUEUE
    if bottleneck == "decode" and load.busy("prefill") < IDLE:
        reason = "prefill workers have time to spare, and would keep some streams"
    elif bottleneck == "link" and decode_has_room:
        reason = "decode workers would prefill some prompts themselves, with no KV to send"
    elif (bottleneck == "prefill" or (bottleneck == "neither" and bursts)) and decode_has_room:
        reason = "prompts queue for prefill, and decode workers have room to take some"
    else:
        return None
    return f"`--disaggregate auto` would help: {reason}."


def _missed_target(workers: list[WorkerReport]) -> str | None:
    missing = [worker for worker in workers if worker.misses_target]
    if not missing:
        return None
    worst = max(missing, key=lambda worker: worker.prefill_step_ms or 0.0)
    return (
        f"`--target-gap-ms {worst.target_gap_ms:g}` cannot be met on {len(missing)} of "
        f"{len(workers)} workers: a step that also prefills takes up to "
        f"{worst.prefill_step_ms:g} ms. Raise it, or give each worker fewer streams."
    )
