"""What --dtype comes to for a model, a kind of kernels and a processor."""

from typing import Literal, NamedTuple

from kvrelay.common.config import RunnerConfig
from kvrelay.common.models.spec import DType


class Precision(NamedTuple):
    dtype: DType  # the flag's, or what the kernels take for auto
    weights: DType  # in memory, of the matrices that are not quantized
    # What activations are rounded to before they are multiplied. int8: only for 4-bit matrices.
    arithmetic: Literal[DType, "int8"]
    kv: Literal[DType, "fp8"]


def choose_precision(config: RunnerConfig, kernels: str) -> Precision:
    if kernels == "cpu":
        precision = _on_the_core(config)
    else:  # torch's 16-bit matmuls are slow on most CPUs
        stored = config.model.spec.checkpoint_dtype
        dtype = config.dtype or ("float32" if config.device == "cpu" else stored)
        precision = Precision(dtype, dtype, dtype, dtype)
    return precision._replace(kv="fp8") if config.kv_cache_dtype == "fp8" else precision


def _on_the_core(config: RunnerConfig) -> Precision:
    """The core rounds activations only where that is faster: for narrow dot products."""
    from kvrelay.kernels.cpu.build import load_core

    spec, has_dot = config.model.spec, load_core().core_has_bfloat16_dot()
    stored = spec.checkpoint_dtype
    # Weight-only 8-bit formats are multiplied in float32, and so by default is all else with them.
    plain = not config.quantization and not spec.weight_format.label
    narrow = stored == "bfloat16" and (config.quantization == "w8a8" or (plain and has_dot))
    dtype = config.dtype or stored
    # Widening is exact, so it can wait until a weight is used. Dummy weights are made in float32.
    weights = stored if dtype == "float32" and config.model.weights_dir else dtype
    if spec.weight_format.four_bit and config.dtype != "float32":
        return Precision(dtype, weights, "int8", dtype)
    kv = config.dtype or ("bfloat16" if narrow else "float32")
    return Precision(dtype, weights, "bfloat16" if kv == "bfloat16" and has_dot else "float32", kv)
