"""Gated DeltaNet: linear attention whose cache is a recurrent state."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from msgspec import Struct

from kvrelay.common.models.caches import RecurrentCache
from kvrelay.common.models.cuts import Axis
from kvrelay.common.models.tensors import (
    Declarations,
    Linear,
    Segment,
    Vector,
    float32_vector,
    linear,
)
from kvrelay.kernels.operations import DeltaWeights, Operations, Rows, Weight


class DeltaNet(Struct, frozen=True, kw_only=True, tag=True):
    """Ranks split the key heads, each with its value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    eps: float
    # Two stored matrices hold one key head's q, k, v and z, or b and a, and then the next one's.
    grouped_projections: bool = False

    @property
    def cache(self) -> RecurrentCache:
        group = self.value_heads // self.key_heads
        return RecurrentCache(self.key_heads, group, self.key_dim, self.value_dim, self.taps)

    @property
    def flops_per_key(self) -> int:
        """Its work does not grow with the context."""
        return 0

    def tensors(self, hidden: int) -> Declarations:
        group, name = self.cache.group, self.cache.heads.unit_name
        key, value, scalar = (
            Axis(self.key_heads, "split", length, name)
            for length in (self.key_dim, group * self.value_dim, group)
        )
        if self.grouped_projections:
            qkvz = _by_head("linear_attn.in_proj_qkvz", (key, key, value, value))
            ba = _by_head("linear_attn.in_proj_ba", (scalar, scalar))
        else:
            qkv = _end_to_end("linear_attn.in_proj_qkv", (key, key, value))
            qkvz = (*qkv, Segment("linear_attn.in_proj_z", value))
            ba = tuple(Segment(f"linear_attn.in_proj_{part}", scalar) for part in "ba")
        channels = _end_to_end("linear_attn.conv1d.weight", (key, key, value))
        return {
            "qkvz": Linear(qkvz, Axis(hidden)),
            # Apart from the others, since quantized checkpoints leave these two in 16 bits.
            "ba": Linear(ba, Axis(hidden), kind="widened"),
            "convolution": Vector(channels, float32=True, taps=self.taps),
            "log_decay": float32_vector("linear_attn.A_log", scalar),
            "time_bias": float32_vector("linear_attn.dt_bias", scalar),
            "head_norm": float32_vector("linear_attn.norm.weight", Axis(self.value_dim)),
            "out": linear("linear_attn.out_proj", Axis(hidden), value),
        }

    def forward(
        self,
        ops: Operations[Rows, Weight],
        weights: Mapping[str, Weight],
        x: Rows,
        into: Rows | None,
        cache: int,
    ) -> Rows:
        qkvz, ba = ops.linear(x, weights["qkvz"]), ops.linear(x, weights["ba"])
        own = DeltaWeights(
            weights["convolution"], weights["log_decay"], weights["time_bias"], weights["head_norm"]
        )
        return ops.linear(ops.delta_rule(qkvz, ba, cache, own, self.eps), weights["out"], into)


def _end_to_end(name: str, axes: Sequence[Axis]) -> tuple[Segment, ...]:
    *firsts, rows = accumulate((axis.length for axis in axes), initial=0)
    return tuple(Segment(name, axis, rows, first) for axis, first in zip(axes, firsts, strict=True))


def _by_head(name: str, axes: Sequence[Axis]) -> tuple[Segment, ...]:
    *firsts, stride = accumulate((axis.unit_length for axis in axes), initial=0)
    return tuple(
        Segment(name, axis, axis.units * stride, first, stride)
        for axis, first in zip(axes, firsts, strict=True)
    )
