"""Turns recorded calls into a program: drops unwanted tokens, and gives the rows their memory."""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvrelay.kernels.cpu import bindings

_CACHE_WRITES = ("write_kv", "write_latent", "delta_rule")


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory that is needed from one operation to a later one."""

    width: int
    all_reduced: bool = False


@dataclass(eq=False, slots=True)
class SymbolicRows:
    """The first `width` floats of each of a buffer's rows."""

    buffer: Buffer
    width: int
    used_up: bool = False


class Call(NamedTuple):
    kind: str
    arguments: dict[str, Any]

    @property
    def buffers(self) -> list[Buffer]:
        return [x.buffer for x in self.arguments.values() if isinstance(x, SymbolicRows)]


@dataclass(slots=True)
class Recording:
    ops: "ctypes.Array[bindings.Op]"
    positions: int  # that every RoPE table covers
    output_width: int
    tensors: list[Tensor]  # that the recorder made, and the operations point into
    # For each all-reduce, by its index in `ops`: [SLICE_TOKENS, width].
    all_reduces: dict[int, Tensor] = field(default_factory=dict)


def lay_out(
    calls: list[Call],
    take_rows: Callable[[int], bindings.Rows],
    positions: int,
    tensors: list[Tensor],
) -> Recording:
    """The last call is the output."""
    width = calls[-1].arguments["rows"].width
    calls = _drop_unkept_tokens(calls)
    recording = Recording((bindings.Op * len(calls))(), positions, width, tensors)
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


def _drop_unkept_tokens(calls: list[Call]) -> list[Call]:
    """After the last write to a cache, only the tokens whose hidden states are wanted go on."""
    cut = max((i + 1 for i, call in enumerate(calls) if call.kind in _CACHE_WRITES), default=0)
    later = {buffer for call in calls[cut:] for buffer in call.buffers}
    live = dict.fromkeys(b for call in calls[:cut] for b in call.buffers if b in later)
    moves = [Call("keep_rows", {"rows": SymbolicRows(buffer, buffer.width)}) for buffer in live]
    return [*calls[:cut], *moves, Call("keep_tokens", {}), *calls[cut:]]


class _Place(NamedTuple):
    rows: bindings.Rows
    shared: Tensor  # the same memory if it is to be all-reduced, or else empty

    def first(self, width: int) -> bindings.Rows:
        return bindings.Rows(self.rows.data, self.rows.stride, width)


def _place_buffers(
    calls: list[Call], take_rows: Callable[[int], bindings.Rows]
) -> dict[Buffer, _Place]:
    """A buffer reuses the memory of one that is no longer read, so few are needed in all."""

    def new_place(buffer: Buffer) -> _Place:
        if not buffer.all_reduced:
            return _Place(take_rows(buffer.width), torch.empty(0))
        shared = torch.empty(bindings.SLICE_TOKENS, buffer.width, dtype=torch.float32, device="cpu")
        return _Place(bindings.Rows(shared.data_ptr(), buffer.width, buffer.width), shared)

    last_use = {buffer: index for index, call in enumerate(calls) for buffer in call.buffers}
    places: dict[Buffer, _Place] = {}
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
