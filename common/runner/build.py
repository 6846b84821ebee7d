"""Builds a worker's runner from its settings: kernels, weights, pool, graphs and warm-up."""

import gc
import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import get_args

import torch

from kvrelay.common.config import RunnerConfig
from kvrelay.common.errors import ConfigError
from kvrelay.common.parallel.ranks import GlooRanks
from kvrelay.common.runner.interface import bounded_block_bytes
from kvrelay.common.runner.load import ChosenKernels, load_model
from kvrelay.common.runner.pool_size import (
    PoolSize,
    check_weights_fit,
    gpu_budget_bytes,
    host_budget_bytes,
    size_gpu_pool,
    size_host_pool,
    wanted_context,
)
from kvrelay.common.runner.pool_split import check_bounded_blocks, known_context
from kvrelay.common.runner.precision import choose_precision
from kvrelay.common.runner.runner import GraphsFactory, ModelRunner
from kvrelay.common.runner.warm_up import run_one_step, warm_up
from kvrelay.kernels.interface import Ranks

_TRIAL_BLOCKS = 16
_TRIAL_BOUNDED_BLOCKS = 2  # a recurrent state can take hundreds of megabytes
_SHARED_GPU_NOTICE = (
    "Ranks that share a GPU cannot use NCCL, so they all-reduce through gloo and host memory, with "
    "no CUDA graphs. That is slow: give each rank a GPU of its own."
)


def build_runner(
    config: RunnerConfig,
    graphs: GraphsFactory | None = None,
    ranks: Ranks | None = None,
    pool: PoolSize | None = None,
) -> ModelRunner:
    """A runner that is ready to serve. Raises ConfigError for a setting it cannot honour.

    All of `ranks` call it at once. They agree on the kernels and the pool, from which follows
    every step that they capture and warm up. Without `pool`, that is sized from memory.
    """
    assert (ranks is None) == (config.shard.size == 1)
    _check_limits(config)
    on_gpu = select_device(config.device)
    kernels, notices = choose_kernels(config, on_gpu)
    # Beside the C core or a GPU, torch's host work is too small to share out.
    torch.set_num_threads(config.threads if kernels == "reference" and not on_gpu else 1)
    budget_bytes = gpu_budget_bytes(config) if on_gpu else host_budget_bytes(config)
    precision = choose_precision(config, kernels)
    check_weights_fit(config, precision.weights, budget_bytes)
    host_waits = on_gpu and isinstance(ranks, GlooRanks)
    if host_waits:
        notices.append(_SHARED_GPU_NOTICE)
    try:
        _agree_on_kernels(config, ranks, kernels)
        model = load_model(config, kernels, ranks, precision, share=True)
        if not (on_gpu and model.capturable) or config.enforce_eager or host_waits:
            graphs = None
        make = partial(
            ModelRunner, model, config, graphs,
            host_waits=host_waits, kernels=kernels, precision=precision, notices=notices,
        )  # fmt: skip
        if on_gpu:
            return start_on_gpu(config, lambda pool: make(pool=pool), ranks, pool)
        pool = pool or size_host_pool(config, model.block_bytes, bounded_block_bytes(model))
        pool = _smallest_pool(config, ranks, pool)
        return _warmed(make(pool=pool), lambda runner: run_one_step(runner, config))
    except (torch.OutOfMemoryError, MemoryError) as error:
        pool_flag = "--gpu-memory-utilization" if on_gpu else "--num-blocks"
        raise ConfigError(
            f"{config.device} ran out of memory while {config.model.name} was starting. Stop other "
            f"programs on it, or lower {pool_flag}, --max-num-batched-tokens or --max-model-len."
        ) from error


def choose_kernels(config: RunnerConfig, on_gpu: bool) -> tuple[ChosenKernels, list[str]]:
    """The kernels to use, and a notice if they are a fallback."""
    kernels: ChosenKernels = "triton" if on_gpu else "cpu"
    if config.kernels != "auto":
        kernels = config.kernels
    if kernels == "cpu" and on_gpu:
        raise ConfigError(f"--kernels cpu cannot run on {config.device}. Add --device cpu.")
    if kernels == "triton" and not on_gpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise ConfigError("--kernels triton needs a GPU, or TRITON_INTERPRET=1 to run on the CPU.")
    notices = []
    if problem := _why_unavailable(kernels, config.device if on_gpu else None):
        if config.kernels != "auto":
            raise ConfigError(f"--kernels {kernels} cannot be used. {problem}")
        kernels = "reference"
        notices.append(f"Using the reference kernels, which are slow and not exact. {problem}")
    if config.deterministic and kernels == "reference":
        raise ConfigError(
            f"--deterministic cannot be honoured by the reference kernels. {problem}".strip()
        )
    if config.compile and kernels != "reference":
        raise ConfigError("--compile applies to the reference kernels. Add --kernels reference.")
    return kernels, notices


def start_on_gpu(
    config: RunnerConfig,
    make: Callable[[PoolSize], ModelRunner],
    ranks: Ranks | None = None,
    pool: PoolSize | None = None,
) -> ModelRunner:
    """Start twice: on a tiny pool to measure all else, then on the pool that is left over.

    Graphs hold the pool's address, so those of the trial cannot be kept. They go before the next
    are captured, because destroying a graph can free the cuBLAS workspace that others use.
    With `pool` there is no trial.
    """

    def warm(runner: ModelRunner) -> None:
        powers = [1 << i for i in range((config.max_rows - 1).bit_length())]
        sizes = runner.graph_sizes or [*powers, config.max_rows]
        warm_up(runner, config, sizes, runner.graph_buckets, deep=runner.kernels == "reference")

    _release_cached_memory()
    if pool is not None:
        return _warmed(make(pool), warm)
    bounded_blocks = _TRIAL_BOUNDED_BLOCKS if config.model.spec.pools.bounded else 0
    tiny = PoolSize(_TRIAL_BLOCKS, wanted_context(config), (), bounded_blocks)
    with closing(make(tiny)) as trial:
        # The peak from here on has the weights and the graphs in it, but not their loading.
        torch.cuda.reset_peak_memory_stats(config.device)
        warm(trial)
        block_bytes, bounded_bytes = trial.model.block_bytes, bounded_block_bytes(trial.model)
        num_graphs = len(trial.graph_sizes) + len(trial.graph_buckets)
        pool_bytes = _TRIAL_BLOCKS * block_bytes + bounded_blocks * bounded_bytes
        working_bytes = torch.cuda.max_memory_reserved(config.device) - pool_bytes
    del trial
    _release_cached_memory()
    pool = size_gpu_pool(config, block_bytes, bounded_bytes, working_bytes, num_graphs)
    return _warmed(make(_smallest_pool(config, ranks, pool)), warm)


def _from_every_rank(config: RunnerConfig, ranks: Ranks | None, *own: int) -> list[list[int]]:
    if ranks is None:
        return [list(own)]
    return ranks.gather(torch.tensor(own, device=config.device)).tolist()


def _agree_on_kernels(config: RunnerConfig, ranks: Ranks | None, kernels: ChosenKernels) -> None:
    """Ranks on different kernels would neither sample alike nor make the same collectives."""
    names = get_args(ChosenKernels)
    chosen = [names[index] for (index,) in _from_every_rank(config, ranks, names.index(kernels))]
    if len(set(chosen)) > 1:
        raise ConfigError(
            f"A worker's ranks must use the same kernels, and these would use {', '.join(chosen)}. "
            "Give it devices of one kind, or pass --kernels reference."
        )


def _smallest_pool(config: RunnerConfig, ranks: Ranks | None, own: PoolSize) -> PoolSize:
    """A block's id must be good on every rank. The rank with the least room has the notice."""
    sizes = _from_every_rank(config, ranks, own.num_blocks, own.max_model_len, own.bounded_blocks)
    blocks, context, bounded_blocks = map(min, zip(*sizes, strict=True))
    notices = own.notices if blocks == own.num_blocks else ()
    return PoolSize(blocks, context, notices, bounded_blocks)


def _warmed(runner: ModelRunner, warm: Callable[[ModelRunner], None]) -> ModelRunner:
    try:
        warm(runner)
    except BaseException:
        runner.close()
        raise
    return runner


def _release_cached_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _check_limits(config: RunnerConfig) -> None:
    counts = {
        "--max-num-seqs": config.max_rows,
        "--max-num-batched-tokens": config.max_step_tokens,
        "--num-blocks": config.num_blocks,
        "--num-bounded-blocks": config.num_bounded_blocks,
        "--max-model-len": config.max_model_len,
        "The number of threads": config.threads,
        "The number of workers on a device": config.workers_on_device,
    }
    for name, count in counts.items():
        if count is not None and count < 1:
            raise ConfigError(f"{name} must be at least 1, not {count}.")
    if config.block_size not in [1 << i for i in range(9)]:
        raise ConfigError(
            f"--block-size must be a power of two up to 256, not {config.block_size}."
        )
    if not 0 < config.gpu_memory_utilization <= 1:
        raise ConfigError("--gpu-memory-utilization must be above 0 and at most 1.")
    if wanted_context(config) > config.model.spec.max_positions:
        raise ConfigError(
            f"--max-model-len {config.max_model_len} is past the "
            f"{config.model.spec.max_positions} positions of {config.model.name}."
        )
    spec, block_size = config.model.spec, config.block_size
    context = known_context(spec, config.max_model_len, config.num_blocks, block_size)
    check_bounded_blocks(spec, config.num_bounded_blocks, context, block_size)


def select_device(name: str) -> bool:
    """Make a GPU this thread's current device. Returns whether `name` is one."""
    if name == "cpu":
        return False
    kind, _, index = name.partition(":")
    if kind != "cuda" or not index.isdecimal():
        raise ConfigError(f"The device must be cpu or cuda:N, not {name}.")
    if int(index) >= (count := torch.cuda.device_count()):
        raise ConfigError(f"There is no {name}: torch sees {count} CUDA devices.")
    torch.cuda.set_device(int(index))
    return True


def _why_unavailable(kernels: ChosenKernels, gpu: str | None) -> str:
    """A sentence, or nothing if the kernels can be used."""
    if kernels == "cpu":
        from kvrelay.kernels.cpu.build import CoreUnavailable, load_core

        try:
            load_core()
        except CoreUnavailable as error:
            return f"The C core is unavailable: {str(error).rstrip('.')}."
    if kernels == "triton":
        try:
            import triton  # noqa: F401
        except ImportError as error:
            return f"Triton is unavailable: {error}."
        if gpu is not None:
            return _why_triton_cannot_use(gpu)
    return ""


def _why_triton_cannot_use(gpu: str) -> str:
    from triton.runtime import driver

    major, minor = torch.cuda.get_device_capability(gpu)
    if major < 8:
        return (
            "The Triton kernels need compute capability 8.0 or later, and "
            f"{torch.cuda.get_device_name(gpu)} has {major}.{minor}."
        )
    try:
        driver.active.get_current_target()  # the first use builds a C module
    except Exception as error:  # the compiler's, the loader's or Triton's own
        return (
            "Triton cannot start, which takes a C compiler, Python's headers and libcuda: "
            f"{' '.join(str(error).split()).rstrip('.')}."
        )
    return ""
