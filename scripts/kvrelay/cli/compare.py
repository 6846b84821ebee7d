"""`kvrelay compare`: one load on colocated and disaggregated shapes of the same hardware."""

import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from msgspec import Struct
from typer import Argument, Exit, Option

from kvrelay.bench.flags import LoadOptions, RunOptions, flag_name
from kvrelay.bench.shapes import (
    ClusterShape,
    ParallelSizes,
    ShapeOptions,
    choose_shapes,
    given_fields,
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
from kvrelay.simulate.flags import DEFAULT_HARDWARE, SimulationOptions, refuse_unsimulated
from kvrelay.simulate.gpus import GPUS

if TYPE_CHECKING:
    from kvrelay.bench.session import Session

_START_TIMEOUT_S = 1800
_FOR_ANY_SHAPE = ("step_timeout", "target_gap_ms")  # of the WorkerOptions


class DisaggregationOptions(Struct, frozen=True, kw_only=True):
    """Flags of `kvrelay serve` that only a disaggregated shape has a use for."""

    kv_transport: Annotated[
        KvTransportName, Option(help="As for serve.", rich_help_panel="Cluster")
    ] = DEFAULT_KV_TRANSPORT
    disaggregate: Annotated[
        Disaggregate,
        Option(help="For the disaggregated shapes that have no :auto.", rich_help_panel="Cluster"),
    ] = DEFAULT_DISAGGREGATE


class _ShapeFlags(NamedTuple):
    """All that decides the shapes and their workers."""

    layout: ShapeOptions
    engine: EngineOptions
    worker: WorkerOptions
    split: DisaggregationOptions


def compare(
    model: Annotated[str, Argument(help="A name on the Hub, or a folder.")] = DEFAULT_MODEL,
    *,
    layout: ShapeOptions,
    repeat: Annotated[
        int | None, Option(min=1, help="Rounds of all the shapes, ranked by their medians.")
    ] = None,
    gpus: Annotated[str | None, Option(help="GPU numbers such as 0,1. Default: all.")] = None,
    start_timeout: Annotated[
        int, Option(min=1, help="Seconds that a shape may take to start.")
    ] = _START_TIMEOUT_S,
    load_format: LoadFormat = DEFAULT_LOAD_FORMAT,
    load: LoadOptions,
    options: RunOptions,
    engine: EngineOptions,
    worker_options: WorkerOptions,
    split: DisaggregationOptions,
    simulation: SimulationOptions,
) -> None:
    """Run one load on each shape in turn, and name the one that best meets the latency limits."""
    from kvrelay.bench.output import check_paths
    from kvrelay.bench.results import Series
    from kvrelay.bench.session import Session

    session = Session(load, options, Series(purpose="compare", swept=options.sweep))
    if len(session.loads) > 1:
        raise ConfigError("compare takes one --workload")
    flags = _ShapeFlags(layout, engine, worker_options, split)
    if simulation.simulate:
        hardware = simulation.hardware or DEFAULT_HARDWARE
        refuse_unsimulated(
            [load, options, engine, worker_options, split],
            profiled=hardware.lower() not in GPUS and Path(hardware).is_file(),
            repeat=repeat is not None,
            gpus=gpus is not None,
            start_timeout=start_timeout != _START_TIMEOUT_S,
            load_format=load_format == "safetensors",
        )
        check_paths(options.output, options.plot, Path(hardware))
        raise Exit(_simulate(session, model, hardware, simulation.num_gpus, flags))
    if given := given_fields(simulation):
        raise ConfigError(f"{flag_name(given[0])} needs --simulate")
    if options.sweep and repeat is not None:
        raise ConfigError("--repeat does not apply to --sweep")
    commands = _commands(flags, gpus, [f"--load-format={load_format}", "--", model])
    raise Exit(session.play(lambda: _measure_each(session, commands, repeat or 1, start_timeout)))


def _simulate(
    session: "Session", model: str, hardware: str, num_gpus: int | None, flags: _ShapeFlags
) -> int:
    from kvrelay.common.checkpoint.resolve import resolve_model
    from kvrelay.simulate.comparison import plan_shapes, simulate_each
    from kvrelay.simulate.simulator import Simulator

    simulator = Simulator(resolve_model(model, dummy=True), hardware, flags.engine, flags.worker)
    load, disaggregate = session.loads[0], flags.split.disaggregate
    shapes, sizes = plan_shapes(simulator, load, flags.layout, num_gpus, disaggregate)
    _check_fair(shapes, sizes, flags)
    if not flags.layout.shape and all(shape.colocated for shape in shapes):
        session.notices.line("There are too few GPUs for a prefill and a decode worker.", "yellow")
    return session.play(lambda: simulate_each(session, simulator, shapes, sizes))


def _commands(flags: _ShapeFlags, gpus: str | None, last: list[str]) -> dict[str, list[str]]:
    """The arguments of `kvrelay serve`, by the label of each shape."""
    layout, engine, worker, split = flags
    devices = _find_gpus(engine.device, gpus)
    sizes = ParallelSizes(**{r: configs.parallel_size(engine, worker, r) for r in configs.ROLES})
    named, disaggregate = layout.shape or [], split.disaggregate
    shapes = choose_shapes(
        named, layout.chunk_sizes, layout.workers, len(devices), sizes, disaggregate
    )
    configs.check_engine(engine, worker, on_gpu=bool(devices))
    _check_fair(shapes, sizes, flags)
    transport = given_flags(DisaggregationOptions(kv_transport=split.kv_transport))
    return {
        shape.label: [
            *given_flags(engine),
            *given_flags(worker),
            *([] if shape.colocated else transport),
            *shape.flags(devices, sizes),
            *last,
        ]
        for shape in shapes
    }


def _find_gpus(device: str, gpus: str | None) -> list[str]:
    if gpus is not None and gpus != "all":
        places = place_workers(gpus.count(",") + 1, device, gpus)
        return list(dict.fromkeys(place.device.removeprefix("cuda:") for place in places))
    on_gpu = place_workers(1, device, gpus and "0")[0].on_gpu
    return [str(index) for index in range(count_gpus())] if on_gpu else []


def _check_fair(shapes: list[ClusterShape], sizes: ParallelSizes, flags: _ShapeFlags) -> None:
    engine = flags.engine
    if engine.threads is not None and len({shape.ranks(sizes) for shape in shapes}) > 1:
        raise ConfigError(
            "--threads would give more cores to shapes with more workers: "
            "name shapes of one size with --shape, or limit them all with taskset"
        )
    if engine.max_num_batched_tokens is not None:
        raise ConfigError(
            "--max-num-batched-tokens is what compare varies: use --chunk-sizes, "
            "--prefill-max-num-batched-tokens or --decode-max-num-batched-tokens"
        )
    disaggregated = [shape for shape in shapes if not shape.colocated]
    for name in [*given_fields(flags.worker), *given_fields(flags.split)]:
        flag = flag_name(name)
        if not disaggregated and name not in _FOR_ANY_SHAPE:
            raise ConfigError(f"{flag} needs a disaggregated shape")
        if name == "prefill_max_num_batched_tokens" and any(s.chunk_tokens for s in disaggregated):
            raise ConfigError(f"{flag} contradicts a --shape with its own chunk size")


async def _measure_each(
    session: "Session", commands: dict[str, list[str]], rounds: int, start_timeout_s: float
) -> None:
    from kvrelay.bench.served import serving

    series = session.series
    salt = secrets.token_hex(8)  # each server is new, so all can get the very same prompts
    # Every other round is in reverse, so that a drift in the machine's speed favours no shape.
    turns = [label for n in range(rounds) for label in list(commands)[:: -1 if n % 2 else 1]]
    for position, label in enumerate(turns, 1):
        if label in series.not_run:
            continue
        session.notices.line(f"Starting {label} ({position} of {len(turns)})")
        try:
            async with (
                serving(commands[label], start_timeout_s) as address,
                session.connect(address, serve_arguments=commands[label]) as target,
            ):
                await session.measure(target, session.loads[0], label, salt)
        except ConfigError as error:
            # Two shapes that fail before any has run point at the model or the flags.
            if not series.runs and (series.not_run or position == len(commands)):
                raise
            series.not_run[label] = str(error)
            session.notices.line(f"{label} did not run: {error}", "red")
