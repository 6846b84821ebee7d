"""Hands matrices to the C core, which packs them."""

from ctypes import CDLL
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.kernels.cpu import bindings
from kvrelay.kernels.cpu.shared_weights import SharedWeights
from kvrelay.kernels.cpu.tensors import address_of, type_name
from kvrelay.kernels.cpu.weight_bindings import GLU_KINDS, Weights
from kvrelay.kernels.interface import Matrix, Quantized
from kvrelay.kernels.operations import Glu


class PackedMatrix(NamedTuple):
    address: int  # of the first matrix, in the core
    experts: int  # the matrices of a stack; 0 for a single matrix
    outputs: int
    inputs: int
    gated: bool


class Packer:
    """Packing gives a matrix's pages back to the system, so that no weight is in memory twice."""

    def __init__(
        self,
        library: CDLL,
        core: int,
        dtype: torch.dtype,
        bfloat16_dot: bool,
        shared: SharedWeights | None,
    ) -> None:
        self._library, self._core, self._shared = library, core, shared
        self._dtype, self._bfloat16_dot = dtype, bfloat16_dot

    def pack(self, matrix: Matrix, bias: Tensor | None, glu: Glu | None) -> PackedMatrix:
        if isinstance(glu, bool):
            glu = Glu() if glu else None
        *stack, rows, inputs = matrix.shape
        (experts,), outputs = stack or (0,), rows // 2 if glu else rows
        native = _weights(matrix, self._bfloat16_dot)
        native.count, native.outputs, native.inputs = experts or 1, outputs, inputs
        if glu:
            native.glu, native.limit = GLU_KINDS.index(glu.kind), glu.limit
        if bias is not None:
            bias = bias.float()
            native.bias, native.biased = address_of(bias, torch.float32, *stack, rows), True
        if self._shared is not None:
            self._shared.append(native, experts)
        return self._pack(native, experts)

    def take_shared(self) -> PackedMatrix:
        assert self._shared is not None
        return self._pack(*self._shared.read_next())

    def _pack(self, native: Weights, experts: int) -> PackedMatrix:
        address = bindings.check_address(self._library.core_pack(self._core, native))
        return PackedMatrix(address, experts, native.outputs, native.inputs, bool(native.glu))


def _weights(matrix: Matrix, bfloat16_dot: bool) -> Weights:
    shape = matrix.shape
    values = matrix if isinstance(matrix, Tensor) else matrix.values
    int8_dot = isinstance(matrix, Quantized) and matrix.int8_inputs
    kind = type_name(values.dtype, int8_dot or (bfloat16_dot and values.dtype == torch.bfloat16))
    if kind not in bindings.ELEMENT_TYPES or (values.itemsize == 1) == (values is matrix):
        raise ValueError(f"The CPU core cannot take a {type(matrix).__name__} of {kind}.")
    native = Weights(
        values=address_of(values, values.dtype, *shape), type=bindings.ELEMENT_TYPES.index(kind)
    )
    if isinstance(matrix, Quantized):
        groups = matrix.scales.shape[-1]
        if not groups or shape[-1] % groups:
            raise ValueError(f"{groups} scales do not divide a row of {shape[-1]} weights.")
        if int8_dot and groups > 1:
            raise ValueError(f"A matmul of int8 inputs takes one scale for a row, not {groups}.")
        native.scales = address_of(matrix.scales, torch.float32, *shape[:-1], groups)
        native.group = matrix.group
    return native
