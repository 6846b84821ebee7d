"""A model as data: its layers, one by one, and what surrounds them."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from kvrelay.common.checkpoint.formats import StoredFormat
from kvrelay.common.checkpoint.formats.plain import Plain
from kvrelay.common.models.caches import Pools, arrange_pools
from kvrelay.common.models.cuts import WHOLE, Axis, Shard
from kvrelay.common.models.layers.layer import Layer
from kvrelay.common.models.layers.norm import RmsNorm
from kvrelay.common.models.tensors import Declarations, Fused, Linear, held_tensors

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
    checkpoint_dtype: DType = "bfloat16"  # of the tensors that are not quantized
    weight_format: StoredFormat = Plain()

    @property
    def vocabulary(self) -> Axis:
        """The rows of the embedding and of the head."""
        return Axis(self.vocab_size, "padded")

    @property
    def pools(self) -> Pools:
        return arrange_pools([layer.mixer.cache for layer in self.layers])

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
            key: Linear(
                {modules[key]: self.vocabulary},
                Axis(self.hidden_size),
                kind="head" if key == self.head_key else "embedding",
            )
            for key in ("embedding", self.head_key)
        }
        return tables | self.final_norm.tensors(self.hidden_size)

    def held_tensors(self, shard: Shard = WHOLE) -> Iterator[Fused]:
        """All that a rank reads of the checkpoint."""
        for index, layer in enumerate(self.layers):
            yield from held_tensors(layer.tensors(self.hidden_size), layer_prefix(index), shard)
        yield from held_tensors(self.outer_tensors(), "", shard)
