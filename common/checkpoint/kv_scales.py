"""The many names under which checkpoints store the scales of an FP8 KV cache."""

import math
import re
import struct
from dataclasses import replace

from kvrelay.common.checkpoint.files import StoredTensor, read_into
from kvrelay.common.errors import ConfigError

# The scales lie in the attention module, or in one of its own modules.
_SCALE = re.compile(r"(.+\.self_attn)\.(?:\w+\.)?(k|v|kv)_scale")
_OUTPUT_SCALE = re.compile(r"(.+\.self_attn)\.(k|v)_proj\.output_scale")
# Queries and probabilities are never rounded to FP8, and a symmetric scheme's zero points are 0.
_ATTENTION_SCALE = re.compile(
    r".+\.self_attn\.(\w+\.)?([qkv]_(scale|zero_point)|prob(_output)?_scale)"
)


def rename_kv_scales(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Names them `self_attn.k_scale` and `self_attn.v_scale`, each of shape (1,)."""
    renamed = {}
    for name, tensor in tensors.items():
        match = name.endswith("_scale") and (
            _SCALE.fullmatch(name) or _OUTPUT_SCALE.fullmatch(name)
        )
        if not match:
            renamed[name] = tensor
            continue
        scale = replace(tensor, shape=(1,)) if set(tensor.shape) <= {1} else tensor
        renamed |= {f"{match[1]}.{letter}_scale": scale for letter in match[2]}
    return renamed


def is_kv_scale(name: str) -> bool:
    return name.endswith((".self_attn.k_scale", ".self_attn.v_scale"))


def check_kv_scale(tensor: StoredTensor) -> None:
    """Keys and values are divided by it. tensor: one float."""
    stored = bytearray(tensor.size_bytes)
    read_into(tensor, [memoryview(stored)], 0)
    # A bfloat16 is the high half of a float32.
    code, data = ("<e", stored) if tensor.dtype == "F16" else ("<f", stored.rjust(4, b"\0"))
    (scale,) = struct.unpack(code, data)
    if not 0 < scale < math.inf:
        raise ConfigError(f"the KV scale {tensor.name} is {scale}, which is not a positive number.")


def is_attention_scale(name: str) -> bool:
    """Such a tensor may be stored although no layer declares it."""
    return bool(_ATTENTION_SCALE.fullmatch(name))
