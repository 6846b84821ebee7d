"""Loads a model into the executor of a kind of kernels."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal

import torch

from kvrelay.common.checkpoint.weights import Weights
from kvrelay.common.config import RunnerConfig
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.caches import LatentCache, PagedCache, RecurrentCache
from kvrelay.common.models.decoder import Decoder
from kvrelay.common.models.rope_table import rope_table
from kvrelay.common.models.spec import layer_prefix
from kvrelay.common.models.tensors import Declarations, Linear, RopeTable, Tables, Vector
from kvrelay.common.runner.pool_size import wanted_context
from kvrelay.common.runner.precision import Precision, choose_precision
from kvrelay.common.runner.weight_sharing import open_shared_weights
from kvrelay.kernels.cpu import build as core_build
from kvrelay.kernels.cpu.executor import CpuExecutor
from kvrelay.kernels.eager import EagerExecutor
from kvrelay.kernels.executor import BoundedShape, Executor, PoolShape, StateShape
from kvrelay.kernels.interface import Ranks
from kvrelay.kernels.operations import Weight
from kvrelay.kernels.reference.kernels import ReferenceKernels
from kvrelay.kernels.tensor_kernels import TensorKernels

ChosenKernels = Literal["cpu", "triton", "reference"]


def load_model(
    config: RunnerConfig,
    kernels: ChosenKernels,
    ranks: Ranks | None = None,
    precision: Precision | None = None,
    share: bool = False,
) -> Executor[Any]:
    """One rank's `Model`, with its weights and an empty pool.

    precision: what `choose_precision` gives, if the caller has it already.
    share: on the CPU core, map one copy of the packed matrices with the host's other workers.
    """
    assert (ranks is None) == (config.shard.size == 1)
    precision = precision or choose_precision(config, kernels)
    dtype: torch.dtype = getattr(torch, precision.weights)
    as_stored = kernels == "cpu" and precision.dtype == "float32"
    weights = Weights(
        config.model, None if as_stored else dtype, config.device, config.shard, config.quantization
    )
    (pool, bounded), vocab_size = pool_shapes(config, precision), config.model.spec.vocab_size
    if kernels != "cpu":
        chosen = _triton(config, dtype) if kernels == "triton" else _reference(config)
        device = torch.device(config.device)
        eager = EagerExecutor(chosen, device, pool, vocab_size, dtype, ranks, bounded=bounded)
        return _fill(eager, config, precision, weights)
    core, threads = core_build.load_core(), config.shared_cores or config.threads
    dot, int8_inputs = precision.arithmetic == "bfloat16", precision.arithmetic == "int8"
    with open_shared_weights(config, precision, core) if share else nullcontext() as shared:
        executor = CpuExecutor(
            core,
            threads,
            pool,
            vocab_size,
            dtype,
            ranks,
            dot,
            shared,
            bounded=bounded,
            int8_inputs=int8_inputs,
        )
        next_packed = executor.take_shared_matrix if shared and shared.sealed else None
        return _fill(executor, config, precision, weights, next_packed)


def _fill(
    executor: Executor[Weight],
    config: RunnerConfig,
    precision: Precision,
    weights: Weights,
    next_packed: Callable[[], Weight] | None = None,
) -> Executor[Weight]:
    """next_packed: gives each matrix in turn, so that none is read."""
    spec = config.model.spec

    @functools.cache
    def table(declared: RopeTable) -> Weight:
        length = wanted_context(config)
        return executor.take_tensor(rope_table(declared.rope, declared.head_dim, length))

    def load(declarations: Declarations, prefix: str) -> dict[str, Weight]:
        loaded = {}
        for key, declared in declarations.items():
            match declared:
                case Vector():
                    loaded[key] = executor.take_tensor(weights.vector(declared, prefix))
                case RopeTable():
                    loaded[key] = table(declared)
                case Linear() if next_packed:
                    loaded[key] = next_packed()
                case Linear():
                    matrix, bias = weights.linear(declared, prefix)
                    loaded[key] = executor.take_matrix(matrix, bias, declared.glu)
                case Tables() if next_packed:
                    loaded |= {f"{key}.{index}": next_packed() for index in range(declared.count)}
                case Tables():
                    for index, matrix in enumerate(weights.tables(declared, prefix)):
                        loaded[f"{key}.{index}"] = executor.take_matrix(matrix, None, None)
        return loaded

    outer = load(spec.outer_tensors(), "")
    layers = [
        load(spec.layer_tensors(index, kv_scales=precision.kv == "fp8"), layer_prefix(index))
        for index in range(len(spec.layers))
    ]
    weights.check_unchanged()
    decoder = Decoder(spec, config.shard, outer, layers, spec.pools.ids)
    executor.set_forward(decoder.forward, decoder.head, spec.logit_cap)
    return executor


def pool_shapes(
    config: RunnerConfig, precision: Precision
) -> tuple[PoolShape, BoundedShape | None]:
    """One rank's paged pool, and its bounded one."""
    pools = config.model.spec.pools

    def blocks(cache: PagedCache | LatentCache, count: int) -> PoolShape:
        return PoolShape(
            caches=count,
            kv_heads=len(cache.heads.held_units(config.shard)),
            head_dim=cache.heads.unit_length,
            block_size=config.block_size,
            dtype=torch.float8_e4m3fn if precision.kv == "fp8" else getattr(torch, precision.kv),
            latent_rank=cache.rank if isinstance(cache, LatentCache) else 0,
        )

    paged, bounded = blocks(pools.paged, pools.paged_count), pools.bounded
    if not isinstance(bounded, RecurrentCache):
        return paged, blocks(bounded, pools.bounded_count) if bounded else None
    return paged, StateShape(
        caches=pools.bounded_count,
        kv_heads=len(bounded.heads.held_units(config.shard)),
        group=bounded.group,
        key_dim=bounded.key_dim,
        value_dim=bounded.value_dim,
        taps=bounded.taps,
    )


def _reference(config: RunnerConfig) -> TensorKernels:
    if config.deterministic:
        raise ConfigError(
            "--deterministic needs the Triton kernels or the CPU core: the reference kernels use "
            "torch's matmuls, whose rounding depends on the batch."
        )
    return ReferenceKernels(compiled=config.compile)


def _triton(config: RunnerConfig, dtype: torch.dtype) -> TensorKernels:
    try:
        from kvrelay.kernels.gpu.kernels import TritonKernels
        from kvrelay.kernels.gpu.launch import INTERPRETED
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise ConfigError(
            "--kernels triton needs the triton package, which is not installed."
        ) from error
    device = torch.device(config.device)
    if device.type == "cpu" and not INTERPRETED:
        raise ConfigError(
            "--kernels triton needs a GPU. Set TRITON_INTERPRET=1 to run the kernels, slowly, "
            "on a CPU."
        )
    if INTERPRETED and dtype == torch.bfloat16:
        raise ConfigError(
            "Triton's interpreter cannot compute in bfloat16. Use --dtype float16 or float32."
        )
    return TritonKernels(device, deterministic=config.deterministic)
