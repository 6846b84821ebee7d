"""Records a model's operations once, as the program that the C core runs at every step."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from kvrelay.kernels.cpu import bindings
from kvrelay.kernels.cpu.matrices import PackedMatrix
from kvrelay.kernels.cpu.recording import Buffer, Call, Recording, SymbolicRows, lay_out
from kvrelay.kernels.executor import BoundedShape, PoolShape, StateShape
from kvrelay.kernels.operations import DeltaWeights, Routing

_INT32_MAX = 2**31 - 1


CoreWeight = Tensor | PackedMatrix  # a tensor is contiguous float32, and is read in place


class Recorder:
    """Implements `Operations`. The core trusts a program, so every size is checked here."""

    def __init__(self, pool: PoolShape, bounded: BoundedShape | None, parallel: bool) -> None:
        self.parallel = parallel
        self._pool, self._bounded = pool, bounded
        self._derived: list[Tensor] = []
        self._calls: list[Call] = []
        self._positions = _INT32_MAX

    def embed(self, table: CoreWeight, first_token: int) -> SymbolicRows:
        matrix = _matrix(table)
        out = _new_rows(matrix.inputs)
        self._record("embed", table=matrix.address, out=out, first_token=first_token)
        return out

    def norm(self, x: SymbolicRows, weight: CoreWeight | None, eps: float) -> SymbolicRows:
        out = _new_rows(x.width)
        self._record("norm", x=x, out=out, weight=_optional_vector(weight, x.width), eps=eps)
        return out

    def scale(self, x: SymbolicRows, factor: CoreWeight | float) -> SymbolicRows:
        out = _new_rows(x.width)
        (number,) = [factor] if isinstance(factor, int | float) else _numbers(factor, 1)
        self._record("scale", x=x, out=out, factor=number)
        return out

    def gate(
        self, x: SymbolicRows, gate: SymbolicRows, activation: Literal["sigmoid", "gelu"]
    ) -> SymbolicRows:
        assert gate.width in (1, x.width) and activation in ("sigmoid", "gelu")
        out = _new_rows(x.width)
        self._record("gate", x=x, gate=gate, out=out, gelu=activation == "gelu")
        return out

    def add(self, x: SymbolicRows, into: SymbolicRows) -> SymbolicRows:
        self._record("add", x=x, out=_destination(x.width, into))
        return into

    def all_reduce(self, x: SymbolicRows) -> SymbolicRows:
        if self.parallel:
            x.buffer.all_reduced = True
            self._record("all_reduce", rows=x)
        return x

    def linear(
        self, x: SymbolicRows, matrix: CoreWeight, into: SymbolicRows | None = None
    ) -> SymbolicRows:
        return self._linear(x, _matrix(matrix, x.width), into)

    def gated_linear(self, x: SymbolicRows, matrix: CoreWeight) -> SymbolicRows:
        return self._linear(x, _matrix(matrix, x.width, gated=True), None)

    def _linear(
        self, x: SymbolicRows, matrix: PackedMatrix, into: SymbolicRows | None
    ) -> SymbolicRows:
        assert into is None or into.buffer is not x.buffer, "a matmul cannot add to its own input"
        out = _destination(matrix.outputs, into)
        self._record("linear", matrix=matrix.address, x=x, out=out, accumulate=out is into)
        return out

    def head_linear(self, x: SymbolicRows, matrices: CoreWeight) -> SymbolicRows:
        assert isinstance(matrices, PackedMatrix) and matrices.experts and not matrices.gated
        heads = matrices.experts
        assert x.width % heads == 0 and x.width >= heads * matrices.inputs
        out = _new_rows(x.width + heads * (matrices.outputs - matrices.inputs))
        self._record("head_linear", matrices=matrices.address, x=x, out=out, heads=heads)
        return out

    def norm_qk(
        self, qkv: SymbolicRows, cache: int, q_norm: CoreWeight, k_norm: CoreWeight, eps: float
    ) -> SymbolicRows:
        shape, _ = self._kv_cache(cache)
        k_width = shape.kv_heads * shape.head_dim
        q_width = qkv.width - 2 * k_width
        sums = _new_rows(3)
        common = {"qkv": qkv, "sums": sums, "q_width": q_width, "k_width": k_width}
        self._record("mean_squares", **common)
        self.all_reduce(sums)
        norms = {"q_norm": _vector(q_norm, q_width), "k_norm": _vector(k_norm, k_width)}
        self._record("norm_qk", **common, **norms, eps=eps)
        return _use_up(qkv, qkv.width)

    def write_kv(
        self,
        qkv: SymbolicRows,
        cache: int,
        rope: CoreWeight,
        q_norm: CoreWeight | None,
        k_norm: CoreWeight | None,
        eps: float,
        *,
        v_norm: bool = False,
        keys_as_values: bool = False,
        kv_scales: CoreWeight | None = None,
    ) -> SymbolicRows:
        shape, place = self._kv_cache(cache)
        dim = shape.head_dim
        width = qkv.width - (1 if keys_as_values else 2) * shape.kv_heads * dim
        assert _query_heads(width, shape) and not shape.latent_rank
        self._record(
            "write_kv", qkv=qkv, rope=self._rope(rope, dim), eps=eps, **place,
            q_norm=_optional_vector(q_norm, dim), k_norm=_optional_vector(k_norm, dim),
            v_norm=v_norm, keys_as_values=keys_as_values, **_kv_scales(kv_scales, shape),
        )  # fmt: skip
        return _use_up(qkv, width)

    def rotate_queries(
        self,
        queries: SymbolicRows,
        cache: int,
        rope: CoreWeight,
        q_norm: CoreWeight | None,
        eps: float,
    ) -> SymbolicRows:
        shape, _ = self._kv_cache(cache)
        dim = shape.head_dim
        assert _query_heads(queries.width, shape) and not shape.latent_rank
        self._record(
            "rotate_queries", queries=queries, rope=self._rope(rope, dim), head_dim=dim,
            q_norm=_optional_vector(q_norm, dim), eps=eps,
        )  # fmt: skip
        return _use_up(queries, queries.width)

    def write_latent(
        self,
        queries: SymbolicRows,
        latent: SymbolicRows,
        cache: int,
        rope: CoreWeight,
        norm: CoreWeight,
        eps: float,
        *,
        interleaved: bool,
        kv_scales: CoreWeight | None = None,
    ) -> SymbolicRows:
        shape, _ = self._kv_cache(cache)
        assert shape is self._pool and shape.latent_rank and shape.kv_heads == 1
        assert _query_heads(queries.width, shape) and latent.width == shape.head_dim
        angles = self._rope(rope, shape.head_dim)
        assert shape.latent_rank + angles.width == shape.head_dim
        self._record(
            "write_latent", queries=queries, latent=latent, rope=angles, cache=cache,
            norm=_vector(norm, shape.latent_rank), eps=eps, interleaved=interleaved,
            key_scale=_kv_scales(kv_scales, shape)["key_scale"],
        )  # fmt: skip
        latent.used_up = True
        return _use_up(queries, queries.width)

    def attend(
        self,
        queries: SymbolicRows,
        cache: int,
        window: int,
        *,
        scale: float | None = None,
        sinks: CoreWeight | None = None,
        kv_scales: CoreWeight | None = None,
    ) -> SymbolicRows:
        shape, place = self._kv_cache(cache)
        heads = _query_heads(queries.width, shape)
        assert heads and window >= 0 and scale != 0
        out = _new_rows(heads * (shape.latent_rank or shape.head_dim))
        self._record(
            "attend", queries=queries, out=out, **place, window=min(window, _INT32_MAX),
            scale=scale or 0, sinks=_optional_vector(sinks, heads), **_kv_scales(kv_scales, shape),
        )  # fmt: skip
        return out

    def delta_rule(
        self,
        qkvz: SymbolicRows,
        ba: SymbolicRows,
        cache: int,
        weights: DeltaWeights[CoreWeight],
        eps: float,
    ) -> SymbolicRows:
        shape, cache = self._bounded, cache - self._pool.caches
        assert isinstance(shape, StateShape) and 0 <= cache < shape.caches, "expected a state"
        heads = shape.kv_heads * shape.group
        out = _new_rows(heads * shape.value_dim)
        channels, convolution = 2 * shape.kv_heads * shape.key_dim + out.width, weights.convolution
        assert qkvz.width == channels + out.width and ba.width == 2 * heads
        assert isinstance(convolution, Tensor) and convolution.shape == (channels, shape.taps)
        self._derived.append(convolution.T.contiguous())
        self._record(
            "delta_rule", qkvz=qkvz, ba=ba, out=out, convolved=_new_rows(channels), cache=cache,
            convolution=self._derived[-1].data_ptr(), log_decay=_vector(weights.log_decay, heads),
            time_bias=_vector(weights.time_bias, heads),
            norm=_vector(weights.norm, shape.value_dim), eps=eps,
        )  # fmt: skip
        qkvz.used_up = True
        return out

    def _kv_cache(self, cache: int) -> tuple[PoolShape, dict[str, int]]:
        """Its pool's shape, and the arguments that name it to the core."""
        shape, pool = self._pool, bindings.PAGED
        if cache >= shape.caches and isinstance(self._bounded, PoolShape):
            shape, pool, cache = self._bounded, bindings.BOUNDED, cache - shape.caches
        assert 0 <= cache < shape.caches, "expected a cache of keys and values"
        return shape, {"pool": pool, "cache": cache}

    def _rope(self, table: CoreWeight, head_dim: int) -> bindings.Rope:
        assert isinstance(table, Tensor) and table.ndim == 2
        positions, width = table.shape
        assert width % 2 == 0 and width <= head_dim
        self._positions = min(self._positions, positions)
        return bindings.Rope(table.data_ptr(), width)

    def route(
        self,
        x: SymbolicRows,
        router: CoreWeight,
        routing: Routing,
        selection_bias: CoreWeight | None = None,
        expert_scales: CoreWeight | None = None,
    ) -> tuple[SymbolicRows, SymbolicRows]:
        scores, settings = self.linear(x, router), routing._asdict()
        per_token = settings.pop("per_token")
        group_size, rest = divmod(scores.width, routing.groups)
        assert not rest and (routing.groups == 1 or group_size >= 2), "uneven groups of experts"
        assert routing.top_groups <= routing.groups
        assert 0 < per_token <= routing.top_groups * group_size
        chosen, weights = _new_rows(per_token), _new_rows(per_token)
        self._record(
            "route", scores=scores, chosen=chosen, weights=weights, **settings,
            selection_bias=_optional_vector(selection_bias, scores.width),
            expert_scales=_optional_vector(expert_scales, scores.width),
        )  # fmt: skip
        return chosen, weights

    def mix_experts(
        self,
        x: SymbolicRows,
        routing: tuple[SymbolicRows, SymbolicRows],
        gate_up: CoreWeight,
        down: CoreWeight,
        into: SymbolicRows | None = None,
    ) -> SymbolicRows:
        chosen, weights = routing
        (experts,) = {
            call.arguments["scores"].width
            for call in self._calls
            if call.kind == "route" and call.arguments["chosen"] is chosen
        }
        gate_up = _matrix(gate_up, x.width, gated=True, experts=experts)
        down = _matrix(down, gate_up.outputs, experts=experts)
        out = _destination(down.outputs, into)
        self._record(
            "mix_experts", gate_up=gate_up.address, down=down.address, x=x, chosen=chosen,
            weights=weights, out=out, experts=experts, accumulate=out is into,
        )  # fmt: skip
        return out

    def _record(self, kind: str, **arguments: Any) -> None:
        for name, value in arguments.items():
            assert not (isinstance(value, SymbolicRows) and value.used_up), f"{name} was used up"
        self._calls.append(Call(kind, arguments))

    def finish(self, output: SymbolicRows, take_rows: Callable[[int], bindings.Rows]) -> Recording:
        """`take_rows` gives the core's memory for rows of a width."""
        self._record("output", rows=output)
        return lay_out(self._calls, take_rows, self._positions, self._derived)


def _new_rows(width: int) -> SymbolicRows:
    return SymbolicRows(Buffer(width), width)


def _use_up(rows: SymbolicRows, width: int) -> SymbolicRows:
    """The result of an operation that works in place."""
    rows.used_up = True
    return SymbolicRows(rows.buffer, width)


def _query_heads(width: int, shape: PoolShape) -> int:
    """0 unless every KV head has equally many."""
    fits = width > 0 and width % (shape.kv_heads * shape.head_dim) == 0
    return width // shape.head_dim if fits else 0


def _kv_scales(scales: CoreWeight | None, shape: PoolShape) -> dict[str, float]:
    """A wider type than FP8 has the range for keys and values as they are."""
    scaled = scales is not None and shape.dtype == torch.float8_e4m3fn
    key, value = _numbers(scales, 2) if scaled else (1, 1)
    return {"key_scale": key, "value_scale": key if shape.latent_rank else value}


def _numbers(weight: CoreWeight | None, count: int) -> list[float]:
    assert isinstance(weight, Tensor) and weight.numel() == count, f"expected {count} floats"
    return weight.flatten().tolist()


def _destination(width: int, into: SymbolicRows | None) -> SymbolicRows:
    assert into is None or into.width == width, f"rows of {width} do not fit into {into}"
    return into or _new_rows(width)


def _vector(weight: CoreWeight, length: int) -> int:
    assert isinstance(weight, Tensor) and weight.shape == (length,), f"expected {length} floats"
    return weight.data_ptr()


def _optional_vector(weight: CoreWeight | None, length: int) -> int | None:
    return None if weight is None else _vector(weight, length)


def _matrix(
    weight: CoreWeight, inputs: int | None = None, gated: bool = False, experts: int = 0
) -> PackedMatrix:
    assert isinstance(weight, PackedMatrix), "expected a matrix"
    fits = inputs in (None, weight.inputs) and (weight.gated, weight.experts) == (gated, experts)
    assert fits, f"expected {inputs=}, {gated=} and {experts=}, not {weight}"
    return weight
