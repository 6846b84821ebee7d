"""Built-in model shapes, for running on dummy weights with no network."""

from types import MappingProxyType

from msgspec.structs import replace

from kvrelay.common.config import Experts, Fp8Weights, Llama3Rope, ModelSpec

SHAPE_PREFIX = "shape:"

_TINY = ModelSpec(
    family="llama",
    vocab_size=512,
    hidden_size=64,
    intermediate_size=128,
    num_layers=2,
    num_heads=4,
    num_kv_heads=2,
    head_dim=16,
    max_positions=4096,
    rms_eps=1e-5,
    rope_theta=10_000.0,
    checkpoint_dtype="float16",  # Triton's interpreter cannot compute in bfloat16
)
_QWEN3_8B = ModelSpec(
    family="qwen3",
    vocab_size=151_936,
    hidden_size=4096,
    intermediate_size=12_288,
    num_layers=36,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    max_positions=40_960,
    rms_eps=1e-6,
    rope_theta=1_000_000.0,
    qk_norm=True,
)
_LLAMA_8B = ModelSpec(
    family="llama",
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    max_positions=131_072,
    rms_eps=1e-5,
    rope_theta=500_000.0,
    rope_scaling=Llama3Rope(8.0, 1.0, 4.0, 8192),
)
_MISTRAL_7B = ModelSpec(  # v0.1, the release with a window
    family="mistral",
    vocab_size=32_000,
    hidden_size=4096,
    intermediate_size=14_336,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    max_positions=32_768,
    rms_eps=1e-5,
    rope_theta=10_000.0,
    sliding_window=4096,
)

SHAPES = MappingProxyType(
    {
        "shape:tiny": _TINY,
        "shape:tiny-moe": replace(
            _TINY,
            family="mixtral",
            experts=Experts(count=4, per_token=2, width=128, normalise=True),
        ),
        "shape:qwen3-0.6b": replace(
            _QWEN3_8B,
            hidden_size=1024,
            intermediate_size=3072,
            num_layers=28,
            num_heads=16,
            tied_embeddings=True,
        ),
        "shape:qwen3-8b": _QWEN3_8B,
        "shape:qwen3-8b-fp8": replace(_QWEN3_8B, fp8=Fp8Weights(block=(128, 128))),
        "shape:qwen3-30b-a3b": replace(
            _QWEN3_8B,
            family="qwen3_moe",
            hidden_size=2048,
            intermediate_size=6144,
            num_layers=48,
            num_kv_heads=4,
            experts=Experts(count=128, per_token=8, width=768, normalise=True),
        ),
        "shape:llama-3.1-8b": _LLAMA_8B,
        "shape:llama-3.1-70b": replace(
            _LLAMA_8B, hidden_size=8192, intermediate_size=28_672, num_layers=80, num_heads=64
        ),
        "shape:mistral-7b": _MISTRAL_7B,
        "shape:mixtral-8x7b": replace(
            _MISTRAL_7B,
            family="mixtral",
            rope_theta=1_000_000.0,
            sliding_window=0,
            experts=Experts(count=8, per_token=2, width=14_336, normalise=True),
        ),
    }
)
