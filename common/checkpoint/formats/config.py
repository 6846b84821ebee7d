"""Reads a config's quantization settings: a weight format, or a refusal."""

from collections.abc import Iterable
from typing import Any

from kvrelay.common.checkpoint.formats import StoredFormat
from kvrelay.common.checkpoint.formats.fp8 import Fp8
from kvrelay.common.checkpoint.formats.plain import Plain
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.hf_config.keys import Config, section, unimplemented

ADVICE = "Use a 16-bit checkpoint, with --quantization int8 if need be, or an FP8 e4m3 one."
_KV_ADVICE = "Use a checkpoint without them: --kv-cache-dtype fp8 needs none."
_KV_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".output_scale")


def read_format(config: Config) -> StoredFormat:
    # The second name is what compressed-tensors wrote at first, and the third is MLX's.
    keys = ("quantization_config", "compression_config", "quantization")
    key = next((key for key in keys if config.get(key)), None)
    if key is None:
        return Plain()
    settings = section(config, key)
    method = settings.get("quant_method")
    if method not in ("fp8", "fbgemm_fp8", "compressed-tensors"):
        raise unimplemented(f"{key} with quant_method {method!r}", ADVICE)
    if settings.get("kv_cache_scheme"):
        raise unimplemented("KV scales (kv_cache_scheme)", _KV_ADVICE)
    if method == "compressed-tensors":
        return Fp8(_compressed_tensors_block(settings))
    _require(settings, "fmt", None, "e4m3")
    _require(settings, "scale_fmt", None, "float", "ue8m0")
    _require(settings, "expert_dtype", None, "fp8")
    return Fp8(_block(settings, "weight_block_size"))


def refuse_kv_scales(tensor_names: Iterable[str]) -> None:
    """Some checkpoints have them with no word in their config."""
    for name in tensor_names:
        if name.endswith(_KV_SCALES):
            raise ConfigError(f"KV scales ({name}) are not implemented. {_KV_ADVICE}")


def _compressed_tensors_block(settings: Config) -> tuple[int, int] | None:
    _require(settings, "format", None, "float-quantized", "naive-quantized", "mixed-precision")
    _require(settings, "transform_config", None, {})
    if section(settings, "sparsity_config").get("format", "dense") != "dense":
        raise unimplemented("sparse storage (sparsity_config)", ADVICE)
    groups, blocks = section(settings, "config_groups"), set()
    for name in groups:
        group = section(groups, name)
        _require(group, "output_activations", None)
        weights = section(group, "weights")
        _require(weights, "type", "float")
        _require(weights, "num_bits", 8)
        _require(weights, "symmetric", None, True)
        _require(weights, "strategy", "tensor", "channel", "block")
        if weights["strategy"] == "block":
            blocks.add(_block(weights, "block_structure"))
    if len(blocks) > 1:
        raise unimplemented("more than one block_structure", ADVICE)
    return blocks.pop() if blocks else None


def _require(settings: Config, key: str, *known: Any) -> None:
    if settings.get(key) not in known:
        raise unimplemented(f"quantization with {key} {settings.get(key)!r}", ADVICE)


def _block(settings: Config, key: str) -> tuple[int, int] | None:
    match settings.get(key):
        case None:
            return None
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
        case other:
            raise ConfigError(f"config.json: {key} must be two positive integers, not {other!r}.")
