"""A model as data: its layers, one by one, and what surrounds them."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from kvrelay.common.checkpoint.formats import StoredFormat
from kvrelay.common.checkpoint.formats.plain import Plain
from kvrelay.common.models.caches import LatentCache, PagedCache, Pools, arrange_pools
from kvrelay.common.models.cuts import WHOLE, Axis, Shard
from kvrelay.common.models.layers.attention import Attention
from kvrelay.common.models.layers.layer import Layer
from kvrelay.common.models.layers.layer_inputs import LayerInputs
from kvrelay.common.models.layers.norm import RmsNorm
from kvrelay.common.models.tensors import Declarations, Fused, Segment, Vector, held_tensors, linear

DType = Literal["bfloat16", "float16", "float32"]

EMBEDDING_MODULE = "model.embed_tokens"
HEAD_MODULE = "lm_head"


def layer_prefix(index: int) -> str:
    """What comes before the names of a layer's modules in a checkpoint."""
    return f"model.layers.{index}."


class ModelSpec(Struct, frozen=True, kw_only=True):
    family: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[Layer, ...]
    final_norm: RmsNorm
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    layer_inputs: LayerInputs | None = None
    logit_cap: float = 0.0  # logits are cap * tanh(logit / cap); 0: none
    skipped_prefixes: tuple[str, ...] = ()  # of the tensors that are no part of the text model
    checkpoint_dtype: DType = "bfloat16"  # of the tensors that are not quantized
    weight_format: StoredFormat = Plain()
    kv_scales: bool = False  # the checkpoint has scales for an FP8 cache

    @property
    def vocabulary(self) -> Axis:
        """The rows of the embedding and of the head."""
        return Axis(self.vocab_size, "padded")

    @property
    def pools(self) -> Pools:
        return arrange_pools([layer.mixer.cache for layer in self.layers])

    def cache_owner(self, index: int) -> int:
        """The layer whose cache this one uses."""
        mixer = self.layers[index].mixer
        source = mixer.kv_layer if isinstance(mixer, Attention) else None
        return index if source is None else source

    @property
    def kv_heads(self) -> Axis:
        """Those of the paged pool."""
        return self.pools.paged.heads

    @property
    def head_key(self) -> str:
        return "embedding" if self.tied_embeddings else "head"

    def outer_tensors(self) -> Declarations:
        """Those outside the layers. Their modules' names have no prefix."""
        modules = {"embedding": EMBEDDING_MODULE, "head": HEAD_MODULE}
        tables: Declarations = {
            key: linear(
                modules[key],
                self.vocabulary,
                Axis(self.hidden_size),
                kind="head" if key == self.head_key else "embedding",
            )
            for key in ("embedding", self.head_key)
        }
        if self.layer_inputs:
            tables |= self.layer_inputs.tensors(self.hidden_size, self.vocabulary)
        return tables | self.final_norm.tensors(self.hidden_size)

    def layer_tensors(self, index: int, kv_scales: bool = True) -> Declarations:
        """kv_scales: with the checkpoint's, if it has any."""
        layer = self.layers[index]
        tensors, cache = layer.tensors(self.hidden_size), layer.mixer.cache
        if kv_scales and self.kv_scales and isinstance(cache, PagedCache | LatentCache):
            parts = "kv" if isinstance(cache, PagedCache) else "kk"
            scales = tuple(Segment(f"self_attn.{part}_scale", Axis(1)) for part in parts)
            tensors["kv_scales"] = Vector(scales, float32=True)
        return tensors

    def skips(self, name: str) -> bool:
        """Whether a checkpoint may hold this tensor although no layer declares it."""
        return name.startswith(self.skipped_prefixes)

    def held_tensors(self, shard: Shard = WHOLE) -> Iterator[Fused]:
        """All that a rank reads of the checkpoint."""
        for index in range(len(self.layers)):
            yield from held_tensors(self.layer_tensors(index), layer_prefix(index), shard)
        yield from held_tensors(self.outer_tensors(), "", shard)
