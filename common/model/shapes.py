"""Built-in model shapes, for running on dummy weights with no network."""

from types import MappingProxyType

from kvrelay.common.config import Llama3Rope, ModelSpec

SHAPE_PREFIX = "shape:"

SHAPES = MappingProxyType(
    {
        "shape:tiny": ModelSpec(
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
        ),
        "shape:qwen3-0.6b": ModelSpec(
            family="qwen3",
            vocab_size=151_936,
            hidden_size=1024,
            intermediate_size=3072,
            num_layers=28,
            num_heads=16,
            num_kv_heads=8,
            head_dim=128,
            max_positions=40_960,
            rms_eps=1e-6,
            rope_theta=1_000_000.0,
            qk_norm=True,
            tied_embeddings=True,
        ),
        "shape:qwen3-8b": ModelSpec(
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
        ),
        "shape:llama-3.1-8b": ModelSpec(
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
        ),
    }
)
