"""Grouped-query attention with RoPE, over a paged cache."""

from collections.abc import Mapping

from msgspec import Struct

from kvrelay.common.models.caches import PagedCache
from kvrelay.common.models.cuts import Axis
from kvrelay.common.models.rope import Rope
from kvrelay.common.models.tensors import (
    Declarations,
    Linear,
    RopeTable,
    Segment,
    float32_vector,
    linear,
    norm_weight,
)
from kvrelay.kernels.operations import Operations, Rows, Weight


class Attention(Struct, frozen=True, kw_only=True, tag=True):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    rotary_dim: int = 0  # this much of a head's start rotates; 0: all of it
    window: int = 0  # a query sees this many keys, its own included; 0: all
    scale: float | None = None  # of the scores; None: head_dim ** -0.5
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm_eps: float = 0.0  # of an RMSNorm on each head of q and k, before RoPE; 0: none
    qk_norm_offset: float = 0.0  # is added to its stored weights
    qk_norm_across_heads: bool = False  # it is one norm of all of q, and one of all of k
    v_norm: bool = False  # each head of v has that norm too, with no weight
    keys_as_values: bool = False  # there is no v_proj
    sinks: bool = False  # each head's softmax has a learned score with no value
    output_gate: bool = False  # q_proj also gives each head a sigmoid gate for its output
    kv_layer: int | None = None  # it has no keys and values, and reads those of this layer

    @property
    def cache_read(self) -> PagedCache:
        heads = Axis(self.kv_heads, "split or replicated", self.head_dim, "KV heads")
        return PagedCache(heads, self.window)

    @property
    def cache(self) -> PagedCache | None:
        return self.cache_read if self.kv_layer is None else None

    @property
    def flops_per_key(self) -> int:
        """For one token to attend to one earlier token."""
        return 4 * self.heads * self.head_dim

    def tensors(self, hidden: int) -> Declarations:
        q, kv = Axis(self.heads, "split", self.head_dim, "heads"), self.cache_read.heads
        query, gate = Segment("self_attn.q_proj", q), None
        if self.output_gate:  # each head's query is followed by its gate
            query, gate = (
                Segment(query.name, q, 2 * q.length, first, stride=2 * self.head_dim)
                for first in (0, self.head_dim)
            )
        projected = "" if self.cache is None else "k" if self.keys_as_values else "kv"
        others = (Segment(f"self_attn.{part}_proj", kv) for part in projected)
        tensors: Declarations = {
            "qkv": Linear((query, *others), Axis(hidden), self.qkv_bias),
            "rope": RopeTable(self.rope, self.rotary_dim or self.head_dim),
            "out": linear("self_attn.o_proj", Axis(hidden), q, self.out_bias),
        }
        if gate:
            tensors["output_gate"] = Linear((gate,), Axis(hidden), self.qkv_bias)
        if self.sinks:
            one_each = Axis(self.heads, "split", unit_name="heads")
            tensors["sinks"] = float32_vector("self_attn.sinks", one_each)
        if self.qk_norm_eps:
            for key, heads in ({"q_norm": q, "k_norm": kv} if projected else {"q_norm": q}).items():
                axis = heads if self.qk_norm_across_heads else Axis(self.head_dim)
                tensors[key] = norm_weight(f"self_attn.{key}", axis, self.qk_norm_offset)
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
        gate = ops.linear(x, weights["output_gate"]) if self.output_gate else None
        attended = ops.attend(
            self._queries(ops, weights, qkv, cache),
            cache,
            self.window,
            scale=self.scale,
            sinks=weights.get("sinks"),
            kv_scales=weights.get("kv_scales"),
        )
        if gate is not None:
            attended = ops.gate(attended, gate, "sigmoid")
        return ops.linear(attended, weights["out"], into)

    def _queries(
        self, ops: Operations[Rows, Weight], weights: Mapping[str, Weight], qkv: Rows, cache: int
    ) -> Rows:
        """Also writes the keys and values, if the layer has any."""
        rope, eps = weights["rope"], self.qk_norm_eps
        q_norm, k_norm = weights.get("q_norm"), weights.get("k_norm")
        if self.kv_layer is not None:
            return ops.rotate_queries(qkv, cache, rope, q_norm, eps)
        if self.qk_norm_across_heads:
            qkv = ops.norm_qk(qkv, cache, weights["q_norm"], weights["k_norm"], eps)
            q_norm = k_norm = None
        return ops.write_kv(
            qkv,
            cache,
            rope,
            q_norm,
            k_norm,
            eps,
            v_norm=self.v_norm,
            keys_as_values=self.keys_as_values,
            kv_scales=weights.get("kv_scales"),
        )
