"""`kvrelay compare`: one load on colocated and disaggregated shapes of the same hardware."""

import secrets
from typing import TYPE_CHECKING, Annotated

from msgspec import Struct
from typer import Argument, Exit, Option

from kvrelay.bench.flags import LoadOptions, RunOptions
from kvrelay.bench.shapes import (
    CPU_CHUNK_SIZES,
    GPU_CHUNK_SIZES,
    ClusterShape,
    ParallelSizes,
    choose_shapes,
    given_flags,
)
from kvrelay.common.config import DEFAULT_DISAGGREGATE, DEFAULT_MODEL, Disaggregate
from kvrelay.common.errors import ConfigError
from kvrelay.settings import configs
from kvrelay.settings.options import (
    DEFAULT_KV_TRANSPORT,
    DEFAULT_LOAD_FORMAT,
    EngineOptions,
    KvTransportName,
    LoadFormat,
    WorkerOptions,
)
from kvrelay.settings.placement import count_gpus, place_workers

if TYPE_CHECKING:
    from kvrelay.bench.session import Session


class DisaggregationOptions(Struct, frozen=True, kw_only=True):
    """Flags of `kvrelay serve` that only a disaggregated shape has a use for."""

    kv_transport: Annotated[
        KvTransportName, Option(help="As for serve.", rich_help_panel="Cluster")
    ] = DEFAULT_KV_TRANSPORT
    disaggregate: Annotated[
        Disaggregate, Option(help="As for serve.", rich_help_panel="Cluster")
    ] = DEFAULT_DISAGGREGATE


def compare(
    model: Annotated[str, Argument(help="A name on the Hub, or a folder.")] = DEFAULT_MODEL,
    *,
    shape: Annotated[
        list[str] | None, Option(help="Try only these: 1p1d, 2c, or 1c:128 with a chunk size.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=2, help="Workers in all roles. Default: as many as fill the GPUs.")
    ] = None,
    chunk_sizes: Annotated[
        str | None,
        Option(
            help="Prefill chunk sizes to try in colocated shapes. "
            f"Default: {CPU_CHUNK_SIZES}; on GPUs {GPU_CHUNK_SIZES}."
        ),
    ] = None,
    gpus: Annotated[str | None, Option(help="GPU numbers such as 0,1. Default: all.")] = None,
    start_timeout: Annotated[
        int, Option(min=1, help="Seconds that a shape may take to start.")
    ] = 1800,
    load_format: LoadFormat = DEFAULT_LOAD_FORMAT,
    load: LoadOptions,
    options: RunOptions,
    engine: EngineOptions,
    worker_options: WorkerOptions,
    split: DisaggregationOptions,
) -> None:
    """Run one load on each shape in turn, and name the one that best meets the latency limits."""
    from kvrelay.bench.results import Series
    from kvrelay.bench.session import Session

    session = Session(load, options, Series(purpose="compare", swept=options.sweep))
    if len(session.loads) > 1:
        raise ConfigError("compare takes one --workload")
    devices = _find_gpus(engine.device, gpus)
    sizes = ParallelSizes(
        **{role: configs.parallel_size(engine, worker_options, role) for role in configs.ROLES}
    )
    shapes = choose_shapes(shape or [], chunk_sizes, workers, len(devices), sizes)
    configs.check_engine(engine, worker_options, on_gpu=bool(devices))
    disaggregation_flags = [*given_flags(worker_options), *given_flags(split)]
    _check_fair(shapes, engine, disaggregation_flags)
    common = [f"--load-format={load_format}", *given_flags(engine), *given_flags(worker_options)]
    commands = {
        one.label: [
            *common,
            *([] if one.colocated else given_flags(split)),
            *one.flags(devices, sizes),
            "--",
            model,
        ]
        for one in shapes
    }
    raise Exit(session.play(lambda: _measure_each(session, commands, start_timeout)))


def _find_gpus(device: str, gpus: str | None) -> list[str]:
    if gpus is not None and gpus != "all":
        places = place_workers(gpus.count(",") + 1, device, gpus)
        return list(dict.fromkeys(place.device.removeprefix("cuda:") for place in places))
    on_gpu = place_workers(1, device, gpus and "0")[0].on_gpu
    return [str(index) for index in range(count_gpus())] if on_gpu else []


def _check_fair(
    shapes: list[ClusterShape], engine: EngineOptions, disaggregation_flags: list[str]
) -> None:
    if engine.threads is not None:
        raise ConfigError(
            "--threads would give more cores to shapes with more workers: "
            "limit them all with taskset"
        )
    if engine.max_num_batched_tokens is not None:
        raise ConfigError(
            "--max-num-batched-tokens is what compare varies: use --chunk-sizes, "
            "--prefill-max-num-batched-tokens or --decode-max-num-batched-tokens"
        )
    disaggregated = [shape for shape in shapes if not shape.colocated]
    for flag in (given.partition("=")[0] for given in disaggregation_flags):
        if not disaggregated and flag != "--step-timeout":
            raise ConfigError(f"{flag} needs a disaggregated shape")
        if flag == "--prefill-max-num-batched-tokens" and any(
            s.chunk_tokens for s in disaggregated
        ):
            raise ConfigError(f"{flag} contradicts a --shape with its own chunk size")


async def _measure_each(
    session: "Session", commands: dict[str, list[str]], start_timeout_s: float
) -> None:
    from kvrelay.bench.served import serving

    series = session.series
    salt = secrets.token_hex(8)  # each server is new, so all can get the very same prompts
    for position, (label, arguments) in enumerate(commands.items(), 1):
        session.notices.line(f"Starting {label} ({position} of {len(commands)})")
        try:
            async with (
                serving(arguments, start_timeout_s) as address,
                session.connect(address, serve_arguments=arguments) as target,
            ):
                await session.measure(target, session.loads[0], label, salt)
        except ConfigError as error:
            # Two shapes that fail before any has run point at the model or the flags.
            if not series.runs and (series.not_run or position == len(commands)):
                raise
            series.not_run[label] = str(error)
            session.notices.line(f"{label} did not run: {error}", "red")
