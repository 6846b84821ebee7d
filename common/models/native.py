"""The decoder on the C core."""

import torch

from kvrelay.common.checkpoint.weights import Weights
from kvrelay.common.config import RunnerConfig
from kvrelay.common.models import partition
from kvrelay.common.models.rope import rope_table
from kvrelay.kernels.cpu.bindings import Shape
from kvrelay.kernels.cpu.build import load_core
from kvrelay.kernels.cpu.core import Core
from kvrelay.kernels.interface import Ranks


class NativeModel(Core):
    """A `Model` whose logits for a token are the same bits in any batch, on any thread count."""

    def __init__(self, config: RunnerConfig, ranks: Ranks | None = None) -> None:
        assert (ranks is None) == (config.shard.size == 1)
        spec = partition.rank_spec(config.model.spec, config.shard.size)
        vocabulary = partition.vocabulary(spec, config.shard)
        dtype = config.dtype or spec.checkpoint_dtype
        assert config.block_size.bit_count() == 1
        rope = rope_table(spec, config.max_model_len or spec.max_positions)
        shape = Shape(
            vocab_size=spec.vocab_size,
            first_token=vocabulary.start,
            held_tokens=len(vocabulary),
            hidden_size=spec.hidden_size,
            intermediate_size=spec.intermediate_size,
            num_layers=spec.num_layers,
            num_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            block_size=config.block_size,
            qk_norm=spec.qk_norm,
            fp8_pool=config.kv_cache_dtype == "fp8",
            sliding_window=min(spec.sliding_window, len(rope)),
            rms_eps=spec.rms_eps,
        )
        if experts := spec.experts:
            shape.num_experts, shape.experts_per_token = experts.count, experts.per_token
            shape.expert_width, shape.normalise_shares = experts.width, experts.normalise
        super().__init__(load_core(), shape, rope, config.threads, ranks)

        weights = Weights(
            config.model, getattr(torch, dtype), "cpu", config.shard, config.quantization
        )
        self.load_embedding(weights.embedding())
        self.load_head(weights.final_norm(), weights.head())
        for index in range(spec.num_layers):
            self.load_layer(index, vars(weights.layer(index)))

    @property
    def kv_layout(self) -> str:
        element = "float8_e4m3fn" if self._shape.fp8_pool else "float32"
        return f"{element} [layer, head, group of 16, keys by dimension then values by token]"
