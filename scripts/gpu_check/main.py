"""Checks and measures all that needs a GPU, with no network. `scripts/gpu_check.sh` runs it."""

import importlib.metadata
import math
import platform
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from gpu_check.processes import StageProcess, run_together
from gpu_check.report import GpuCheckReport, render, save
from gpu_check.schedule import CPU_SIZES, GPU_SIZES, STAGES, choose_stages, plan_waves
from kvrelay.common.errors import ConfigError
from kvrelay.process.lifecycle import print_error

_STAGES_HELP = "Default: all. " + " ".join(f"{name}: {s.subject}." for name, s in STAGES.items())


def run_check(
    names: list[str], gpus: list[str], out: Path, serial: bool, scale: float
) -> GpuCheckReport:
    """The report is saved after each wave, so a run that is cut short keeps what it has."""
    began_s = time.monotonic()
    report = GpuCheckReport(
        on_gpu=bool(gpus), gpus=gpus, software=_software(), sizes=GPU_SIZES if gpus else CPU_SIZES
    )
    save(report, out)
    with (out / "log.txt").open("w", encoding="utf-8") as log, tempfile.TemporaryDirectory() as tmp:
        for wave in plan_waves(names, bool(gpus), serial):
            print("Running", ", ".join(name for stages in wave for name in stages), file=sys.stderr)
            processes = [
                StageProcess(stages, scale * sum(STAGES[n].deadline_s for n in stages), Path(tmp))
                for stages in wave
            ]
            run_together(processes, len(gpus))
            for process in processes:
                report.stages += process.outcomes()
                print(process.log(), file=log, flush=True)
            report.stages.sort(key=lambda outcome: names.index(outcome.stage))
            report.seconds = time.monotonic() - began_s
            save(report, out)
    return report


def _software() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("kvrelay", "torch", "triton", "transformers"):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = "missing"
    return versions


def _find_gpus() -> list[str]:
    import torch

    from kvrelay.settings.placement import count_gpus

    if not count_gpus():
        raise ConfigError("torch sees no GPU. See `kvrelay doctor`, or rehearse with --cpu")
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def main(
    stages: Annotated[list[str] | None, typer.Argument(help=_STAGES_HELP)] = None,
    out: Annotated[Path, typer.Option(help="The report's folder.")] = Path("build/gpu-check"),
    cpu: Annotated[bool, typer.Option("--cpu", help="Rehearse on a CPU at tiny sizes.")] = False,
    serial: Annotated[
        bool, typer.Option("--serial", help="One stage at a time, for a small GPU or few cores.")
    ] = False,
    deadline_scale: Annotated[float, typer.Option(help="Multiplies every deadline.")] = 1.0,
) -> None:
    """Check and measure all that needs a GPU. The status is 1 if a stage fails."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the stages' processes are ended
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        if unknown := [name for name in stages or [] if name not in STAGES]:
            raise ConfigError(f"there is no stage {unknown[0]!r}. There are: {', '.join(STAGES)}")
        if not 0 < deadline_scale < math.inf:
            raise ConfigError("--deadline-scale must be a number above 0")
        gpus = [] if cpu else _find_gpus()
        out.mkdir(parents=True, exist_ok=True)
        names = choose_stages(stages or [], bool(gpus))
        report = run_check(names, gpus, out, serial, deadline_scale)
    except (ConfigError, OSError) as error:
        print_error(str(error))
        raise typer.Exit(1) from None
    print(f"{render(report)}The report is in {out}.")
    raise typer.Exit(0 if report.passed else 1)


if __name__ == "__main__":
    typer.run(main)
