"""`kvrelay compare --simulate`: chooses the shapes, and simulates each in a benchmark's session."""

import asyncio
from functools import partial

from kvrelay.bench.loads.load import Load
from kvrelay.bench.results import Run
from kvrelay.bench.session import Session
from kvrelay.bench.shapes import ClusterShape, ParallelSizes, ShapeOptions, choose_shapes
from kvrelay.common.config import Disaggregate
from kvrelay.common.errors import ConfigError
from kvrelay.simulate.flags import DEFAULT_NUM_GPUS, MOST_GPUS
from kvrelay.simulate.simulator import Simulator


def plan_shapes(
    simulator: Simulator,
    load: Load,
    options: ShapeOptions,
    num_gpus: int | None,
    disaggregate: Disaggregate,
) -> tuple[list[ClusterShape], ParallelSizes]:
    """Named shapes need not be of one size unless `num_gpus` is given. No two share a GPU."""
    on_gpu, named = simulator.machine.on_gpu, options.shape or []
    if not on_gpu and num_gpus is not None:
        raise ConfigError("--num-gpus does not apply to a profile of a CPU: use --workers")
    if on_gpu and options.workers is not None:
        raise ConfigError("--workers does not apply to simulated GPUs: use --num-gpus")
    gpus = num_gpus or (DEFAULT_NUM_GPUS if on_gpu and not named else 0)
    sizes = simulator.choose_sizes(load, gpus)
    shapes = choose_shapes(
        named, options.chunk_sizes, options.workers, gpus or int(on_gpu), sizes, disaggregate
    )
    most = gpus or MOST_GPUS
    too_large = [shape for shape in shapes if shape.ranks(sizes) > most]
    if too_large and (named or too_large == shapes):
        shape = too_large[0]
        raise ConfigError(
            f"{shape.label} has {shape.ranks(sizes)} ranks, and the most that can be simulated "
            f"is {most}" + (", one for each of --num-gpus" if gpus else "")
        )
    return [shape for shape in shapes if shape not in too_large], sizes


async def simulate_each(
    session: Session, simulator: Simulator, shapes: list[ClusterShape], sizes: ParallelSizes
) -> None:
    async def run(shape: ClusterShape, load: Load) -> Run:
        simulation = simulator.start(load, shape, sizes)
        session.announce("Simulating", shape.label, load)
        while simulation.advance():  # noqa: ASYNC110 - it only lets a signal be handled
            await asyncio.sleep(0)
        return session.keep(simulation.result(session.limits))

    series, errors = session.series, {}
    for shape in shapes:
        try:
            await session.search(session.loads[0], partial(run, shape))
        except ConfigError as error:
            errors[shape.label] = error
            series.not_run[shape.label] = str(error)
    if not series.runs:
        raise next(iter(errors.values()))
