"""The stage that sets the step-time model and the simulation beside a real worker."""

import secrets
import tempfile
from contextlib import aclosing
from pathlib import Path

import torch

from gpu_check.report import Check, Figure
from gpu_check.rig import Rig
from kvrelay.bench.client.driver import Driver
from kvrelay.bench.client.requests import Client
from kvrelay.bench.client.target import find_target
from kvrelay.bench.figures import gaps_ms, make_run
from kvrelay.bench.flags import LoadOptions, RunOptions
from kvrelay.bench.loads.load import Load
from kvrelay.bench.loads.workloads import build_loads
from kvrelay.bench.results import Limits, Run
from kvrelay.bench.shapes import ClusterShape, ParallelSizes
from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.settings.options import WorkerOptions
from kvrelay.simulate import capture
from kvrelay.simulate.gpus import GPUS
from kvrelay.simulate.simulator import Simulator

_OPTIONS = RunOptions()
_LIMITS = Limits(_OPTIONS.ttft_limit_ms, _OPTIONS.tpot_limit_ms)
_TARGET_GAP_MS = 25.0
_REQUESTS_PER_S = 4.0
_REHEARSED_GPU = "H100"


def measure_pacing(rig: Rig) -> None:
    sizes = rig.sizes
    lengths = LoadOptions(
        input_len=f"{sizes.stream_context}-{sizes.chunk_tokens}",
        output_len=f"{sizes.stream_steps}-{2 * sizes.stream_steps}",
        num_prompts=sizes.streams,
        request_rate=_REQUESTS_PER_S,
    )
    (load,) = build_loads(lengths, _OPTIONS)
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "profile.json")
        real = rig.loop.run(_serve(rig, load, profile))
        rig.tell(Check("every request is answered", real.completed == load.requests))

        within = gaps_ms(real.requests) <= _TARGET_GAP_MS
        what = f"{sizes.model}, gaps within a target of {_TARGET_GAP_MS:g} ms"
        rig.tell(Figure(what, 100 * float(within.mean()), "%", needed=99))

        _compare(rig, load, real, str(profile), "its own profile")
    device = torch.cuda.get_device_name(rig.device) if rig.gpus else _REHEARSED_GPU
    for name, gpu in GPUS.items():
        if gpu.name in device:
            _compare(rig, load, real, name, f"--hardware {name}")


async def _serve(rig: Rig, load: Load, profile: Path) -> Run:
    """The load runs twice, so that the worker has met such steps before the run that counts."""
    flags = [rig.sizes.model, "--load-format=dummy", "--colocated=1"]
    flags += ["--device=cuda", "--kernels=triton"] if rig.gpus else ["--device=cpu"]
    address = await rig.cluster(*flags, f"--target-gap-ms={_TARGET_GAP_MS}")
    async with aclosing(Client(address, _OPTIONS.timeout)) as client:
        target = await find_target(client, _OPTIONS, None)
        for _ in range(2):
            driver = Driver(target, load, secrets.token_hex(8), lambda _: None)
            await driver.run()
        run = make_run(driver.records, _LIMITS, load, "real")
        await capture.save(client, [run], profile)
    return run


def _compare(rig: Rig, load: Load, real: Run, hardware: str, source: str) -> None:
    model = resolve_model(rig.sizes.model, dummy=True)
    simulator = Simulator(model, hardware, worker=WorkerOptions(target_gap_ms=_TARGET_GAP_MS))
    simulation = simulator.start(load, ClusterShape(colocated=1), ParallelSizes())
    while simulation.advance():
        pass
    estimate = simulation.result(_LIMITS)
    assert real.ttft_ms and real.tpot_ms and estimate.ttft_ms and estimate.tpot_ms
    for what, ratio in (
        ("TTFT p90", estimate.ttft_ms.p90 / real.ttft_ms.p90),
        ("mean TPOT", estimate.tpot_ms.mean / real.tpot_ms.mean),
    ):
        rig.tell(Figure(f"{what}, simulated from {source}", ratio, "x the real one"))
