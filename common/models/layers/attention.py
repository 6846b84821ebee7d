"""Grouped-query attention with RoPE, over a paged cache."""

from collections.abc import Mapping

from msgspec import Struct

from kvrelay.common.models.caches import PagedCache
from kvrelay.common.models.cuts import Axis
from kvrelay.common.models.rope import Rope
from kvrelay.common.models.tensors import Declarations, Linear, RopeTable, Vector
from kvrelay.kernels.operations import Operations, Rows, Weight


class Attention(Struct, frozen=True, kw_only=True, tag=True):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int = 0  # a query sees this many keys, its own included; 0: all
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm_eps: float = 0.0  # of an RMSNorm on each head of q and k, before RoPE; 0: none

    @property
    def cache(self) -> PagedCache:
        heads = Axis(self.kv_heads, "split or replicated", self.head_dim, "KV heads")
        return PagedCache(heads, self.window)

    @property
    def flops_per_key(self) -> int:
        """For one token to attend to one earlier token."""
        return 4 * self.heads * self.head_dim

    def tensors(self, hidden: int) -> Declarations:
        q, kv = Axis(self.heads, "split", self.head_dim, "heads"), self.cache.heads
        projections = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        tensors: Declarations = {
            "qkv": Linear(projections, Axis(hidden), self.qkv_bias),
            "rope": RopeTable(self.rope, self.head_dim),
            "out": Linear({"self_attn.o_proj": Axis(hidden)}, q, self.out_bias),
        }
        if self.qk_norm_eps:
            tensors["q_norm"] = Vector("self_attn.q_norm", self.head_dim)
            tensors["k_norm"] = Vector("self_attn.k_norm", self.head_dim)
        return tensors

    def forward(
        self,
        ops: Operations[Rows, Weight],
        weights: Mapping[str, Weight],
        x: Rows,
        into: Rows | None,
        cache: int,
    ) -> Rows:
        qkv = ops.linear(x, weights["qkv"])
        q_norm, k_norm = weights.get("q_norm"), weights.get("k_norm")
        queries = ops.write_kv(qkv, cache, weights["rope"], q_norm, k_norm, self.qk_norm_eps)
        return ops.linear(ops.attend(queries, cache, self.window), weights["out"], into)
