"""On one GPU, `kvrelay serve` starts one colocated worker unless a flag asks for two roles."""

from collections.abc import Iterable

from kvrelay.settings.options import WorkerOptions

ONE_GPU_NOTICE = (
    "One GPU, so one colocated worker. Separate prefill and decode workers would each hold the "
    "weights, leave less room for KV, and send it through host memory. For that split, pass "
    "--prefill 1 --decode 1."
)

# Flags that give the workers' counts, or that one worker with no KV link could not honour.
_SHAPE_FLAGS = frozenset(
    {
        *("prefill", "decode", "colocated"),
        *("kv_transport", "disaggregate", "rebalance", "listen", "link_host", "max_links"),
        *(f for f in WorkerOptions.__struct_fields__ if f.startswith(("prefill_", "decode_"))),
    }
)


def colocates_by_default(
    gpu_count: int, gpus: str | None, parallel_size: int, given_flags: Iterable[str]
) -> bool:
    """`gpus` is that flag's value. `given_flags` names those on the command line, in snake case."""
    one_gpu = gpu_count == 1 if gpus in (None, "all") else "," not in str(gpus)
    return one_gpu and parallel_size == 1 and _SHAPE_FLAGS.isdisjoint(given_flags)
