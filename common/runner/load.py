"""Loads a model into the executor of a kind of kernels."""

import functools
from typing import Any, Literal

import torch

from kvrelay.common.checkpoint.weights import Weights
from kvrelay.common.config import RunnerConfig
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.decoder import Decoder
from kvrelay.common.models.rope_table import rope_table
from kvrelay.common.models.spec import layer_prefix
from kvrelay.common.models.tensors import Declaration, Declarations, Linear, RopeTable, Vector
from kvrelay.common.runner.pool_size import wanted_context
from kvrelay.common.runner.precision import Precision, choose_precision
from kvrelay.kernels.eager import EagerExecutor
from kvrelay.kernels.executor import Executor, PoolShape
from kvrelay.kernels.interface import Ranks
from kvrelay.kernels.operations import Weight
from kvrelay.kernels.reference.kernels import ReferenceKernels
from kvrelay.kernels.tensor_kernels import TensorKernels

ChosenKernels = Literal["cpu", "triton", "reference"]


def load_model(
    config: RunnerConfig, kernels: ChosenKernels, ranks: Ranks | None = None
) -> Executor[Any]:
    """One rank's `Model`, with its weights and an empty pool."""
    assert (ranks is None) == (config.shard.size == 1)
    precision = choose_precision(config, kernels)
    as_stored = kernels == "cpu" and precision.dtype == "float32"
    dtype = None if as_stored else getattr(torch, precision.weights)
    weights = Weights(config.model, dtype, config.device, config.shard, config.quantization)
    executor = _new_executor(config, kernels, precision, ranks)
    decoder = _load_decoder(config, weights, executor)
    weights.check_unchanged()
    executor.set_forward(decoder.forward, decoder.head)
    return executor


def _load_decoder(
    config: RunnerConfig, weights: Weights, executor: Executor[Weight]
) -> Decoder[Weight]:
    spec = config.model.spec

    @functools.cache
    def table(declared: RopeTable) -> Weight:
        length = wanted_context(config)
        return executor.take_tensor(rope_table(declared.rope, declared.head_dim, length))

    def load(declared: Declaration, prefix: str) -> Weight:
        match declared:
            case Vector():
                return executor.take_tensor(weights.vector(declared, prefix))
            case Linear():
                return executor.take_matrix(*weights.linear(declared, prefix), declared.gated)
            case RopeTable():
                return table(declared)

    def load_all(declarations: Declarations, prefix: str) -> dict[str, Weight]:
        return {key: load(declared, prefix) for key, declared in declarations.items()}

    outer = load_all(spec.outer_tensors(), "")
    layers = [
        load_all(layer.tensors(spec.hidden_size), layer_prefix(index))
        for index, layer in enumerate(spec.layers)
    ]
    return Decoder(spec, config.shard, outer, layers)


def _new_executor(
    config: RunnerConfig, kernels: ChosenKernels, precision: Precision, ranks: Ranks | None
) -> Executor[Any]:
    spec = config.model.spec
    dtype: torch.dtype = getattr(torch, precision.weights)
    pool = PoolShape(
        caches=len(spec.layers),
        kv_heads=len(spec.kv_heads.held_units(config.shard)),
        head_dim=spec.kv_heads.unit_length,
        block_size=config.block_size,
        dtype=torch.float8_e4m3fn if precision.kv == "fp8" else getattr(torch, precision.kv),
    )
    if kernels == "cpu":
        from kvrelay.kernels.cpu.build import load_core
        from kvrelay.kernels.cpu.executor import CpuExecutor

        dot = precision.arithmetic == "bfloat16"
        threads = config.shared_cores or config.threads
        return CpuExecutor(load_core(), threads, pool, spec.vocab_size, dtype, ranks, dot)
    chosen = _triton(config, dtype) if kernels == "triton" else _reference(config)
    return EagerExecutor(chosen, torch.device(config.device), pool, spec.vocab_size, dtype, ranks)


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
