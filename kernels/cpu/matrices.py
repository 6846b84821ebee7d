"""Hands matrices to the C core, which packs them."""

from ctypes import CDLL
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.kernels.cpu import bindings
from kvrelay.kernels.cpu.shared_weights import SharedWeights
from kvrelay.kernels.cpu.tensors import address_of, type_name
from kvrelay.kernels.cpu.weight_bindings import E2M1, GLU_KINDS, INT4, SCALE_TYPES, Weights
from kvrelay.kernels.interface import FourBit, Matrix, Quantized
from kvrelay.kernels.operations import Glu

_WORD_CODES = 8
_LARGEST_ZERO = 16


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
        int8_inputs: bool,
        bfloat16_dot: bool,
        shared: SharedWeights | None,
    ) -> None:
        """int8_inputs: for 4-bit matrices. bfloat16_dot: for those in bfloat16."""
        self._library, self._core, self._shared = library, core, shared
        self._int8_inputs, self._bfloat16_dot = int8_inputs, bfloat16_dot

    def pack(self, matrix: Matrix, bias: Tensor | None, glu: Glu | None) -> PackedMatrix:
        *stack, rows, inputs = matrix.shape
        (experts,), outputs = stack or (0,), rows // 2 if glu else rows
        if isinstance(matrix, FourBit):
            native = _four_bit_weights(matrix, self._int8_inputs)
        else:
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


def _weights(matrix: Tensor | Quantized, bfloat16_dot: bool) -> Weights:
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


def _four_bit_weights(matrix: FourBit, int8_inputs: bool) -> Weights:
    *stack, rows, inputs = matrix.shape
    groups, scale_type = matrix.scales.shape[-1], type_name(matrix.scales.dtype, False)
    if not groups or inputs % (groups * _WORD_CODES):
        raise ValueError(
            f"{groups} scales do not divide a row of {inputs} weights in 4 bits into groups that "
            f"are a multiple of {_WORD_CODES}."
        )
    if scale_type not in SCALE_TYPES or matrix.floats != (matrix.scales.itemsize == 1):
        kind = "floats" if matrix.floats else "integers"
        raise ValueError(f"The CPU core cannot take 4-bit {kind} with scales of {scale_type}.")
    native = Weights(
        values=address_of(matrix.codes, torch.uint8, *stack, rows, inputs // 2),
        group_scales=address_of(matrix.scales, matrix.scales.dtype, *stack, rows, groups),
        type=bindings.ELEMENT_TYPES.index("int8 dot" if int8_inputs else "float32"),
        group=matrix.group,
    )
    form = native.four_bit
    form.codes, form.scale_type = E2M1 if matrix.floats else INT4, SCALE_TYPES.index(scale_type)
    if matrix.zeros is not None:
        native.zeros = address_of(matrix.zeros, torch.uint8, *stack, rows, groups)
        form.has_zeros = True
        if matrix.floats or matrix.zeros.max() > _LARGEST_ZERO:
            raise ValueError(f"Only 4-bit integers have zeros, and none above {_LARGEST_ZERO}.")
    if matrix.row_scales is not None:
        native.scales = address_of(matrix.row_scales, torch.float32, *stack, rows)
        form.has_row_scales = True
    if matrix.order is not None:
        native.order = address_of(matrix.order, torch.int32, *stack, inputs)
        form.has_order = True
        if (matrix.order.sort().values != torch.arange(inputs, device="cpu")).any():
            raise ValueError("The activation order of a 4-bit matrix must name each input once.")
    return native
