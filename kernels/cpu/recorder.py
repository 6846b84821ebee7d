"""Records a model's operations once, as the program that the C core runs at every step."""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvrelay.kernels.cpu import bindings
from kvrelay.kernels.cpu.matrices import PackedMatrix
from kvrelay.kernels.executor import PoolShape
from kvrelay.kernels.operations import Routing

_INT32_MAX = 2**31 - 1


CoreWeight = Tensor | PackedMatrix  # a tensor is contiguous float32, and is read in place


@dataclass(eq=False, slots=True)
class _Buffer:
    """Memory that is needed from one operation to a later one."""

    width: int
    all_reduced: bool = False


@dataclass(eq=False, slots=True)
class SymbolicRows:
    """The first `width` floats of each of a buffer's rows."""

    buffer: _Buffer
    width: int
    used_up: bool = False


class _Call(NamedTuple):
    kind: str
    arguments: dict[str, Any]

    @property
    def buffers(self) -> list[_Buffer]:
        return [x.buffer for x in self.arguments.values() if isinstance(x, SymbolicRows)]


@dataclass(slots=True)
class Recording:
    ops: "ctypes.Array[bindings.Op]"
    positions: int  # that every RoPE table covers
    output_width: int
    # For each all-reduce, by its index in `ops`: [SLICE_TOKENS, width].
    all_reduces: dict[int, Tensor] = field(default_factory=dict)


class Recorder:
    """Implements `Operations`. The core trusts a program, so every size is checked here."""

    def __init__(self, pool: PoolShape, parallel: bool) -> None:
        self.parallel = parallel
        self._pool = pool
        self._calls: list[_Call] = []
        self._positions = _INT32_MAX

    def embed(self, table: CoreWeight, first_token: int) -> SymbolicRows:
        matrix = _matrix(table)
        out = _new_rows(matrix.inputs)
        self._record("embed", table=matrix.address, out=out, first_token=first_token)
        return out

    def norm(self, x: SymbolicRows, weight: CoreWeight, eps: float) -> SymbolicRows:
        out = _new_rows(x.width)
        self._record("norm", x=x, out=out, weight=_vector(weight, x.width), eps=eps)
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

    def write_kv(
        self,
        qkv: SymbolicRows,
        cache: int,
        rope: CoreWeight,
        q_norm: CoreWeight | None,
        k_norm: CoreWeight | None,
        eps: float,
    ) -> SymbolicRows:
        head_dim = self._pool.head_dim
        queries = SymbolicRows(qkv.buffer, qkv.width - 2 * self._pool.kv_heads * head_dim)
        self._check_heads(queries, cache)
        assert isinstance(rope, Tensor) and rope.shape[1:] == (head_dim,)
        self._positions = min(self._positions, len(rope))
        norms = {
            name: None if norm is None else _vector(norm, head_dim)
            for name, norm in {"q_norm": q_norm, "k_norm": k_norm}.items()
        }
        self._record("write_kv", qkv=qkv, rope=rope.data_ptr(), eps=eps, cache=cache, **norms)
        qkv.used_up = True
        return queries

    def attend(self, queries: SymbolicRows, cache: int, window: int) -> SymbolicRows:
        self._check_heads(queries, cache)
        out = _new_rows(queries.width)
        self._record(
            "attend", queries=queries, out=out, cache=cache, window=min(window, _INT32_MAX)
        )
        return out

    def _check_heads(self, queries: SymbolicRows, cache: int) -> None:
        assert 0 <= cache < self._pool.caches
        assert queries.width > 0 == queries.width % (self._pool.kv_heads * self._pool.head_dim)

    def route(
        self, x: SymbolicRows, router: CoreWeight, routing: Routing
    ) -> tuple[SymbolicRows, SymbolicRows]:
        per_token, normalise = routing[:2]
        scores, chosen, weights = self.linear(x, router), _new_rows(per_token), _new_rows(per_token)
        assert per_token <= scores.width
        self._record("route", scores=scores, chosen=chosen, weights=weights, normalise=normalise)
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
        self._calls.append(_Call(kind, arguments))

    def finish(self, output: SymbolicRows, take_rows: Callable[[int], bindings.Rows]) -> Recording:
        """`take_rows` gives the core's memory for rows of a width."""
        self._record("output", rows=output)
        calls = _drop_unkept_tokens(self._calls)
        recording = Recording((bindings.Op * len(calls))(), self._positions, output.width)
        places = _place_buffers(calls, take_rows)
        for index, (kind, arguments) in enumerate(calls):
            native = {
                name: places[x.buffer].first(x.width) if isinstance(x, SymbolicRows) else x
                for name, x in arguments.items()
            }
            recording.ops[index] = bindings.make_op(kind, native)
            if kind == "all_reduce":
                recording.all_reduces[index] = places[arguments["rows"].buffer].shared
        return recording


def _drop_unkept_tokens(calls: list[_Call]) -> list[_Call]:
    """After the last KV write, only the tokens whose hidden states are wanted go on."""
    cut = max((i + 1 for i, call in enumerate(calls) if call.kind == "write_kv"), default=0)
    later = {buffer for call in calls[cut:] for buffer in call.buffers}
    live = dict.fromkeys(b for call in calls[:cut] for b in call.buffers if b in later)
    moves = [_Call("keep_rows", {"rows": SymbolicRows(buffer, buffer.width)}) for buffer in live]
    return [*calls[:cut], *moves, _Call("keep_tokens", {}), *calls[cut:]]


class _Place(NamedTuple):
    rows: bindings.Rows
    shared: Tensor  # the same memory if it is to be all-reduced, or else empty

    def first(self, width: int) -> bindings.Rows:
        return bindings.Rows(self.rows.data, self.rows.stride, width)


def _place_buffers(
    calls: list[_Call], take_rows: Callable[[int], bindings.Rows]
) -> dict[_Buffer, _Place]:
    """A buffer reuses the memory of one that is no longer read, so few are needed in all."""

    def new_place(buffer: _Buffer) -> _Place:
        if not buffer.all_reduced:
            return _Place(take_rows(buffer.width), torch.empty(0))
        shared = torch.empty(bindings.SLICE_TOKENS, buffer.width, dtype=torch.float32, device="cpu")
        return _Place(bindings.Rows(shared.data_ptr(), buffer.width, buffer.width), shared)

    last_use = {buffer: index for index, call in enumerate(calls) for buffer in call.buffers}
    places: dict[_Buffer, _Place] = {}
    free: defaultdict[tuple[int, bool], list[_Place]] = defaultdict(list)
    for index, call in enumerate(calls):
        buffers = dict.fromkeys(call.buffers)
        for buffer in buffers:
            if buffer not in places:
                spare = free[buffer.width, buffer.all_reduced]
                places[buffer] = spare.pop() if spare else new_place(buffer)
        for buffer in buffers:
            if last_use[buffer] == index:
                free[buffer.width, buffer.all_reduced].append(places[buffer])
    return places


def _new_rows(width: int) -> SymbolicRows:
    return SymbolicRows(_Buffer(width), width)


def _destination(width: int, into: SymbolicRows | None) -> SymbolicRows:
    assert into is None or into.width == width, f"rows of {width} do not fit into {into}"
    return into or _new_rows(width)


def _vector(weight: CoreWeight, length: int) -> int:
    assert isinstance(weight, Tensor) and weight.shape == (length,), f"expected {length} floats"
    return weight.data_ptr()


def _matrix(
    weight: CoreWeight, inputs: int | None = None, gated: bool = False, experts: int = 0
) -> PackedMatrix:
    assert isinstance(weight, PackedMatrix), "expected a matrix"
    fits = inputs in (None, weight.inputs) and (weight.gated, weight.experts) == (gated, experts)
    assert fits, f"expected {inputs=}, {gated=} and {experts=}, not {weight}"
    return weight
