"""Built-in model shapes, for running on dummy weights with no network."""

import functools
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from kvrelay.common.checkpoint.formats import StoredFormat
from kvrelay.common.checkpoint.formats.fp4 import Mxfp4, Nvfp4
from kvrelay.common.checkpoint.formats.fp8 import Fp8
from kvrelay.common.checkpoint.formats.int4 import Awq
from kvrelay.common.checkpoint.formats.plain import Plain
from kvrelay.common.models.families import FAMILIES
from kvrelay.common.models.hf_config.spec import build_spec
from kvrelay.common.models.layers.attention import Attention
from kvrelay.common.models.layers.layer import Layer, Mlp
from kvrelay.common.models.layers.mlp import Experts, GatedMlp
from kvrelay.common.models.layers.norm import RmsNorm
from kvrelay.common.models.rope import Llama3Rope, Rope
from kvrelay.common.models.shape_configs import CONFIGS
from kvrelay.common.models.spec import ModelSpec

SHAPE_PREFIX = "shape:"

_QWEN3_EPS = 1e-6
_BLOCK_FP8 = Fp8(block=(128, 128))
# Of the shapes that are not published in 16 bits.
_PUBLISHED_FORMATS: dict[str, StoredFormat] = {
    "gpt-oss-20b": Mxfp4(experts_only=True),
    "gpt-oss-120b": Mxfp4(experts_only=True),
    "minimax-m2": _BLOCK_FP8,
    "deepseek-v3": _BLOCK_FP8,
}


def _uniform(
    family: str,
    vocab: int,
    positions: int,
    hidden: int,
    layers: int,
    mixer: Attention,
    mlp: Mlp,
    eps: float = 1e-5,
) -> ModelSpec:
    layer = Layer(
        mixer_norm=RmsNorm("input_layernorm", eps),
        mixer=mixer,
        mlp_norm=RmsNorm("post_attention_layernorm", eps),
        mlp=mlp,
    )
    return ModelSpec(
        family=family,
        vocab_size=vocab,
        hidden_size=hidden,
        max_positions=positions,
        layers=(layer,) * layers,
        final_norm=RmsNorm("model.norm", eps),
    )


def _tiny(family: str, mlp: Mlp) -> ModelSpec:
    mixer = Attention(heads=4, kv_heads=2, head_dim=16, rope=Rope(1e4))
    spec = _uniform(family, 512, 4096, 64, 2, mixer, mlp)
    return replace(spec, checkpoint_dtype="float16")  # Triton's interpreter has no bfloat16


def _qwen3(hidden: int, layers: int, heads: int, kv_heads: int, mlp: Mlp) -> ModelSpec:
    mixer = Attention(
        heads=heads, kv_heads=kv_heads, head_dim=128, rope=Rope(1e6), qk_norm_eps=_QWEN3_EPS
    )
    family = "qwen3_moe" if isinstance(mlp, Experts) else "qwen3"
    return _uniform(family, 151_936, 40_960, hidden, layers, mixer, mlp, _QWEN3_EPS)


def _llama_3_1(hidden: int, layers: int, heads: int, width: int) -> ModelSpec:
    rope = Rope(5e5, Llama3Rope(8.0, 1.0, 4.0, 8192))
    mixer = Attention(heads=heads, kv_heads=8, head_dim=128, rope=rope)
    return _uniform("llama", 128_256, 131_072, hidden, layers, mixer, GatedMlp(width=width))


def _mistral(family: str, theta: float, window: int, mlp: Mlp) -> ModelSpec:
    mixer = Attention(heads=32, kv_heads=8, head_dim=128, rope=Rope(theta), window=window)
    return _uniform(family, 32_000, 32_768, 4096, 32, mixer, mlp)


def _experts(count: int, per_token: int, width: int) -> Experts:
    return Experts(count=count, per_token=per_token, width=width, normalise=True)


_TINY = _tiny("llama", GatedMlp(width=128))
_QWEN3_06B = _qwen3(hidden=1024, layers=28, heads=16, kv_heads=8, mlp=GatedMlp(width=3072))
_QWEN3_8B = _qwen3(hidden=4096, layers=36, heads=32, kv_heads=8, mlp=GatedMlp(width=12_288))

_UNIFORM = {
    "shape:tiny": _TINY,
    "shape:tiny-awq": replace(_TINY, weight_format=Awq(group=32)),
    "shape:tiny-moe": _tiny("mixtral", _experts(4, per_token=2, width=128)),
    "shape:qwen3-0.6b": replace(_QWEN3_06B, tied_embeddings=True),
    "shape:qwen3-8b": _QWEN3_8B,
    "shape:qwen3-8b-fp8": replace(_QWEN3_8B, weight_format=_BLOCK_FP8),
    "shape:qwen3-8b-awq": replace(_QWEN3_8B, weight_format=Awq(group=128)),
    "shape:qwen3-8b-nvfp4": replace(_QWEN3_8B, weight_format=Nvfp4()),
    "shape:qwen3-30b-a3b": _qwen3(
        hidden=2048, layers=48, heads=32, kv_heads=4, mlp=_experts(128, per_token=8, width=768)
    ),
    "shape:llama-3.1-8b": _llama_3_1(hidden=4096, layers=32, heads=32, width=14_336),
    "shape:llama-3.1-70b": _llama_3_1(hidden=8192, layers=80, heads=64, width=28_672),
    # v0.1, the release with a window
    "shape:mistral-7b": _mistral("mistral", theta=1e4, window=4096, mlp=GatedMlp(width=14_336)),
    "shape:mixtral-8x7b": _mistral(
        "mixtral", theta=1e6, window=0, mlp=_experts(8, per_token=2, width=14_336)
    ),
}


@functools.cache
def _from_config(name: str) -> ModelSpec:
    config = CONFIGS[name]
    return build_spec(FAMILIES[config["model_type"]], config, _PUBLISHED_FORMATS.get(name, Plain()))


class _Shapes(Mapping[str, ModelSpec]):
    """A config is read only when its shape is asked for."""

    _names = (*_UNIFORM, *(SHAPE_PREFIX + name for name in CONFIGS))

    def __getitem__(self, name: str) -> ModelSpec:
        if name not in self._names:
            raise KeyError(name)
        return _UNIFORM.get(name) or _from_config(name.removeprefix(SHAPE_PREFIX))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


SHAPES = _Shapes()
