"""Measures the most memory that a rank takes while it loads, over its own weights. Linux only.

Run it as `python -m kvrelay.checks.loading`.
"""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer
from torch import Tensor

from kvrelay.bench.report.terminal import Terminal, number
from kvrelay.common.checkpoint.formats import Quantization
from kvrelay.common.config import DEFAULT_MODEL, RunnerConfig
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.costs import weight_bytes
from kvrelay.common.models.cuts import Shard
from kvrelay.common.models.partition import check_parallel_size
from kvrelay.common.runner.load import load_model
from kvrelay.kernels.cpu.build import load_core
from kvrelay.process.lifecycle import print_error
from kvrelay.settings.options import DEFAULT_LOAD_FORMAT, LoadFormat
from kvrelay.settings.placement import count_gpus

_CONTEXT = 2048


class _NoPeers:
    """The `Ranks` of a rank that loads and runs no step."""

    def sum(self, x: Tensor) -> Tensor:
        raise AssertionError("loading needs no other rank")

    gather = sum


def _host_peak_bytes() -> int:
    """Not getrusage's peak, which starts at that of the parent process."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def _load(config: RunnerConfig, on_core: bool) -> tuple[int, float]:
    """How far the device's peak rose, and the seconds that it took. Call it in a new process."""
    peak_bytes = _host_peak_bytes
    if config.device != "cpu":
        peak_bytes = partial(torch.cuda.max_memory_reserved, config.device)
    elif on_core:
        load_core()
    ranks = _NoPeers() if config.shard.size > 1 else None
    before_bytes, began_s = peak_bytes(), time.perf_counter()
    load_model(config, "cpu" if on_core else "reference", ranks)
    return peak_bytes() - before_bytes, time.perf_counter() - began_s


def measure(config: RunnerConfig, on_core: bool) -> list[str]:
    spec, size = config.model.spec, config.shard.size
    check_parallel_size(spec, size)
    own_bytes = weight_bytes(spec, spec.checkpoint_dtype, config.quantization, size)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        peak_bytes, load_s = process.submit(_load, config, on_core).result()
    return [
        config.quantization or "as published",
        number(own_bytes / 1e6),
        number(peak_bytes / 1e6),
        f"{peak_bytes / own_bytes:.2f}",
        number(load_s),
    ]


def main(
    model: Annotated[str, typer.Argument()] = DEFAULT_MODEL,
    tensor_parallel_size: Annotated[
        int, typer.Option(min=1, help="Only the last rank is loaded.")
    ] = 1,
    loader: Annotated[
        Literal["core", "torch", "cuda"],
        typer.Option(
            help="core: for the C core. torch: as for a GPU, in host memory. cuda: on a GPU."
        ),
    ] = "core",
    load_format: LoadFormat = DEFAULT_LOAD_FORMAT,
) -> None:
    from kvrelay.common.checkpoint.resolve import resolve_model

    try:
        if loader == "cuda" and not count_gpus():
            raise ConfigError("--loader cuda needs a GPU, and torch sees none")
        info = resolve_model(model, dummy=load_format == "dummy")
        config = partial(
            RunnerConfig,
            model=info,
            device="cuda:0" if loader == "cuda" else "cpu",
            dtype=info.spec.checkpoint_dtype,
            max_model_len=min(_CONTEXT, info.spec.max_positions),
            shard=Shard(tensor_parallel_size - 1, tensor_parallel_size),
        )
        forms: list[Quantization | None] = (
            [None] if info.spec.weight_format.label else [None, "int8"]
        )
        rows = [measure(config(quantization=form), loader == "core") for form in forms]
    except ConfigError as error:
        print_error(str(error))
        raise typer.Exit(1) from None
    Terminal().table(["", "the rank's weights, MB", "peak, MB", "ratio", "seconds"], rows)


if __name__ == "__main__":
    typer.run(main)
