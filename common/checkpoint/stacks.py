"""Cuts a layer's stacked experts into one tensor for each expert and projection."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from kvrelay.common.checkpoint.files import ELEMENT_TYPES, StoredTensor, Strides
from kvrelay.common.errors import ConfigError

_STACK = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(.*)")
_BIAS = "_bias"


def unstack_experts(
    tensors: Mapping[str, StoredTensor], suffixes: Collection[str], interleaved: bool
) -> dict[str, StoredTensor]:
    """suffixes: of the tensors that go with a matrix. interleaved: gate and up rows alternate."""
    unstacked = {}
    for name, tensor in tensors.items():
        match = _STACK.fullmatch(name)
        if not match or match[3] not in ("", _BIAS, *suffixes):
            unstacked[name] = tensor
            continue
        experts, projections, suffix = match[1], match[2].split("_"), match[3]
        transposed = suffix != _BIAS and is_transposed(tensors, experts)
        leaf = "bias" if suffix == _BIAS else f"weight{suffix}"
        cuts = _cut(tensor, len(projections), suffix, transposed, interleaved)
        for expert, index, part in cuts:
            unstacked[f"{experts}.{expert}.{projections[index]}_proj.{leaf}"] = part
    return unstacked


def is_transposed(tensors: Mapping[str, StoredTensor], experts: str) -> bool:
    """Whether a module's stacks are [experts, in, out].

    Either stack may be square, but no pair of shapes fits both ways round.
    """
    stacks = (tensors.get(f"{experts}.{name}_proj") for name in ("gate_up", "down"))
    match [stack and stack.shape for stack in stacks]:
        case [(_, hidden, both_widths), (_, width, down_hidden)]:
            return bool(hidden == down_hidden and both_widths == 2 * width)
    return False


def _cut(
    stack: StoredTensor, projections: int, suffix: str, transposed: bool, interleaved: bool
) -> Iterator[tuple[int, int, StoredTensor]]:
    """Gives the expert, the projection's index and its tensor."""
    dimensions = (*stack.shape, 1) if suffix == _BIAS else stack.shape
    count, rows, columns = dimensions if len(dimensions) == 3 else (0, 0, 0)
    if transposed:
        rows, columns = columns, rows
    shared = suffix not in ("", _BIAS) and rows == 1  # gate and up have one scale between them
    cuts = 1 if shared else projections
    if not count or rows % cuts:
        raise ConfigError(
            f"the tensor {stack.name} has shape {list(stack.shape)}, "
            "which is not a stack of experts."
        )
    element = ELEMENT_TYPES.get(stack.dtype)
    if element and stack.size_bytes != math.prod(stack.shape) * element.size_bytes:
        raise ConfigError(f"{stack.path} is damaged: {stack.name} has the wrong number of bytes.")
    shape = (rows // cuts,) if suffix == _BIAS else (rows // cuts, columns)
    strided = transposed or (interleaved and cuts > 1)
    row_stride, column_stride = (1, rows) if transposed else (columns, 1)
    expert_bytes = stack.size_bytes // count
    for expert in range(count):
        for index in range(projections):
            offset, size_bytes, strides = stack.offset + expert * expert_bytes, expert_bytes, None
            if strided:
                first_row, step = (
                    (index % cuts, cuts) if interleaved else (index % cuts * shape[0], 1)
                )
                strides = Strides(first_row * row_stride, step * row_stride, column_stride)
            else:
                size_bytes //= cuts
                offset += index % cuts * size_bytes
            part = replace(
                stack, shape=shape, offset=offset, size_bytes=size_bytes, strides=strides
            )
            yield expert, index, part
