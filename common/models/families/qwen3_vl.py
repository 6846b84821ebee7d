"""Qwen3-VL's text model: Qwen3 with no windows."""

from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import Config
from kvrelay.common.models.layers.attention import Attention
from kvrelay.common.models.layers.layer import Layer

# A text token has the same position on all three axes of multimodal RoPE, which is then plain RoPE.
HONOURS = frozenset({"mrope_section"})


def read_attention(config: Config) -> Attention:
    parts.refuse_window(config, "Qwen3-VL")
    bias = bool(config.get("attention_bias"))
    return parts.attention(config, qkv_bias=bias, out_bias=bias, qk_norm=True)


def _read_layer(config: Config, index: int) -> Layer:
    return parts.layer(config, read_attention(config), parts.mlp(config))


FAMILY = Family(
    name="qwen3_vl_text",
    architecture="Qwen3VLTextModel",
    read_layer=_read_layer,
    honours=HONOURS,
    wrappers={"qwen3_vl": ("Qwen3VLForConditionalGeneration",)},
)
