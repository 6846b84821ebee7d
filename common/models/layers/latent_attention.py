"""Multi-head latent attention (MLA), in absorbed form."""

from collections.abc import Mapping

from msgspec import Struct

from kvrelay.common.models.caches import LatentCache
from kvrelay.common.models.cuts import Axis
from kvrelay.common.models.rope import Rope
from kvrelay.common.models.tensors import (
    Declarations,
    Linear,
    RopeTable,
    Segment,
    linear,
    norm_weight,
)
from kvrelay.kernels.operations import Operations, Rows, Weight


class LatentAttention(Struct, frozen=True, kw_only=True, tag=True):
    """Keys and values are never expanded from the cached latent.

    kv_b_proj's key half takes each query into the latent's space, and its value half takes each
    head's result out of it.
    """

    heads: int
    query_rank: int  # of the queries' own compression; 0: none
    latent_rank: int
    key_dim: int  # of the part of a head's query and key that does not rotate
    rope_dim: int
    value_dim: int
    rope: Rope
    interleaved: bool  # neighbours rotate together, and not the two halves
    scale: float  # of the scores
    eps: float  # of the norms of both compressions
    bias: bool = False

    @property
    def cache(self) -> LatentCache:
        return LatentCache(self.latent_rank, self.rope_dim)

    @property
    def flops_per_key(self) -> int:
        return 2 * self.heads * (2 * self.latent_rank + self.rope_dim)

    def tensors(self, hidden: int) -> Declarations:
        def each_head(length: int) -> Axis:
            return Axis(self.heads, "split", length, "heads")

        stride, rank = self.key_dim + self.value_dim, Axis(self.latent_rank)
        keys, values = (
            Segment("self_attn.kv_b_proj", each_head(length), self.heads * stride, first, stride)
            for first, length in ((0, self.key_dim), (self.key_dim, self.value_dim))
        )
        queries, whole = each_head(self.key_dim + self.rope_dim), Axis(hidden)
        latent = Axis(self.latent_rank + self.rope_dim)
        tensors: Declarations = {"q": linear("self_attn.q_proj", queries, whole)}
        if self.query_rank:
            compressed = Axis(self.query_rank)
            tensors = {
                "q_down": linear("self_attn.q_a_proj", compressed, whole, self.bias),
                "q_norm": norm_weight("self_attn.q_a_layernorm", compressed),
                "q": linear("self_attn.q_b_proj", queries, compressed),
            }
        return tensors | {
            "latent": linear("self_attn.kv_a_proj_with_mqa", latent, whole, self.bias),
            "latent_norm": norm_weight("self_attn.kv_a_layernorm", rank),
            "keys": Linear((keys,), rank, kind="widened", by_head="transposed"),
            "values": Linear((values,), rank, kind="widened", by_head="as stored"),
            "rope": RopeTable(self.rope, self.rope_dim),
            "out": linear("self_attn.o_proj", whole, values.axis, self.bias),
        }

    def forward(
        self,
        ops: Operations[Rows, Weight],
        weights: Mapping[str, Weight],
        x: Rows,
        into: Rows | None,
        cache: int,
    ) -> Rows:
        latent, kv_scales = ops.linear(x, weights["latent"]), weights.get("kv_scales")
        if self.query_rank:
            x = ops.norm(ops.linear(x, weights["q_down"]), weights["q_norm"], self.eps)
        queries = ops.write_latent(
            ops.head_linear(ops.linear(x, weights["q"]), weights["keys"]),
            latent,
            cache,
            weights["rope"],
            weights["latent_norm"],
            self.eps,
            interleaved=self.interleaved,
            kv_scales=kv_scales,
        )
        attended = ops.attend(queries, cache, 0, scale=self.scale, kv_scales=kv_scales)
        return ops.linear(ops.head_linear(attended, weights["values"]), weights["out"], into)
