"""Rearranges a 4-bit matrix at load, so that a kernel unpacks it with few instructions.

Codes. A block of 32 inputs of a row is four 32-bit words, and the same block of all rows is
contiguous, so a tile reads whole cache lines. A word holds the eight inputs that one thread gives
to the tensor cores, as four pairs of neighbours: pair q is at bits 4 * q and 16 + 4 * q. One shift
and one mask thus leave a pair in the two halves of a register.

Scales. A kernel multiplies weights by their group's scale in 16 bits, and sums by their row's in
float32. Each row's scales are moved by a power of two to where float16 neither overflows nor loses
them, and the row's scale undoes that. Scales come in words too, since Triton prefetches nothing
smaller. A word holds one of these:

- Floats: up to four scales, each a float16's exponent and the first three bits of its mantissa.
  They multiply 2 ** -14 times a code's value.
- Integers: a scale in the activations' type at the top, and the zero in the last five bits. With
  small groups and no zeros, two 16-bit scales. They multiply 2 ** -9 times a code's value.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.gpu.tiling import Gpu, ceil_div
from kvrelay.kernels.interface import FourBit, Matrix

STEP = 128  # inputs that a kernel unpacks at a time
_BYTES_AT_ONCE = 64 << 20  # of a stack's codes, which bounds the temporary tensors


@dataclass(frozen=True, slots=True, kw_only=True)
class PackedFourBit(FourBit):
    """Only the Triton kernels can read it. It always has `row_scales`, and never `zeros`.

    codes: [..., blocks, out, 4] int32. scales: [..., words, out] int32.
    """

    in_width: int
    groups: int
    per_word: int  # scales
    thread_run: int  # a word of codes holds runs of this many consecutive inputs
    interleaved: bool  # in `codes` and `scales`, gate and up rows alternate as in a gated tile

    @property
    def group(self) -> int:
        return self.in_width // self.groups

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scales.shape[:-2], self.scales.shape[-1], self.in_width)


def pack(matrix: Matrix, dtype: torch.dtype, gated: bool, gpu: Gpu) -> Matrix:
    """The matrix as the Triton kernels take it. dtype: of the activations."""
    if not isinstance(matrix, FourBit):
        return matrix
    *stack, out_width, in_width = matrix.shape
    count, groups = matrix.codes.shape[:-2].numel(), matrix.scales.shape[-1]
    interleaved = gated and bool(stack)  # only experts join their halves within the matmul
    per_word = _scales_per_word(matrix, dtype)
    # Triton gives a thread runs of 2 inputs for Hopper's wgmma, and of 4 for mma.sync. The other
    # layout would give the same results, but through shared memory.
    thread_run = 2 if gpu.capability == 90 else 4

    def take(tensor: Tensor, part: slice) -> Tensor:
        return tensor.reshape(count, out_width, -1)[part]

    def in_tile_order(rows: Tensor) -> Tensor:
        """[count, out, n, ...] to [count, n, out, ...]."""
        if interleaved:
            rows = rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        return rows.transpose(1, 2)

    new = matrix.codes.new_empty
    codes = new((count, ceil_div(in_width, 32), out_width, 4), dtype=torch.int32)
    words = new((count, ceil_div(groups, per_word), out_width), dtype=torch.int32)
    row_scales = new((count, out_width, 1), dtype=torch.float32)
    step = max(1, _BYTES_AT_ONCE // (out_width * in_width // 2))
    for first in range(0, count, step):
        part = slice(first, first + step)
        pairs = take(matrix.codes, part)
        scales, row_scales[part] = _move_scales(take(matrix.scales, part), matrix.floats)
        if matrix.floats:
            pairs, fields = _float_scales(pairs, scales)
        else:
            zeros = None if matrix.zeros is None else take(matrix.zeros, part)
            fields = _integer_scales(scales.to(dtype), zeros, per_word)
        codes[part] = in_tile_order(_code_words(pairs, thread_run))
        words[part] = in_tile_order(_scale_words(fields, per_word))
    if matrix.row_scales is not None:
        row_scales *= take(matrix.row_scales, slice(None))
    return PackedFourBit(
        codes.view(*stack, *codes.shape[1:]),
        words.view(*stack, *words.shape[1:]),
        matrix.floats,
        row_scales=row_scales.view(*stack, out_width),
        order=matrix.order,
        in_width=in_width,
        groups=groups,
        per_word=per_word,
        thread_run=thread_run,
        interleaved=interleaved,
    )


def _scales_per_word(matrix: FourBit, dtype: torch.dtype) -> int:
    """The groups that share a word are all within one step."""
    room = 4 if matrix.floats else 2 if matrix.zeros is None and dtype.itemsize == 2 else 1
    return 1 if STEP % matrix.group else min(room, STEP // matrix.group)


def _move_scales(scales: Tensor, floats: bool) -> tuple[Tensor, Tensor]:
    """[count, out, groups] to the groups' scales and the rows', [count, out, 1], in float32."""
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    # The largest goes just below 2 ** 16, or 2 ** 15 for integers, whose scales may be rounded up.
    exponents = (scales.abs().amax(2, keepdim=True).view(torch.int32) >> 23).clamp(min=16)
    powers = (exponents - (15 if floats else 14) << 23).view(torch.float32)
    return scales / powers, powers * (2**14 if floats else 2**9)


def _float_scales(pairs: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and the scales as bytes. A byte has no sign and no zero, so the codes take those.

    A group whose scale is under 2 ** -29 of its row's largest becomes zeros.
    """
    grouped = pairs.unflatten(2, (scales.shape[2], -1)) ^ (0x88 * (scales < 0).byte())[..., None]
    grouped *= ~(scales.abs() < 2**-14)[..., None]
    return grouped.flatten(2), scales.abs().half().view(torch.int16).int() >> 7


def _integer_scales(scales: Tensor, zeros: Tensor | None, per_word: int) -> Tensor:
    if scales.itemsize == 4:
        top = scales.view(torch.int32) + 16 & ~31
    elif per_word == 1:
        top = scales.view(torch.int16).int() << 16
    else:
        return scales.view(torch.int16).int() & 0xFFFF
    return top | (8 if zeros is None else zeros)


def _scale_words(fields: Tensor, per_word: int) -> Tensor:
    """[count, out, groups] int32 to [count, out, words], in which neighbours are 16 bits apart."""
    words = fields[..., ::per_word].clone()
    for place in range(1, per_word):
        later = fields[..., place::per_word]
        words[..., : later.shape[2]] |= later << (0, 16, 8, 24)[place]
    return words


def _code_words(pairs: Tensor, thread_run: int) -> Tensor:
    """[count, out, in // 2] uint8 to [count, out, blocks, 4] int32."""
    padded = functional.pad(pairs, (0, -pairs.shape[2] % 16))
    # Each is [..., q // 2, thread]: the pairs with an even q, and those with an odd one.
    if thread_run == 2:
        even, odd = padded.unflatten(2, (-1, 2, 2, 4)).unbind(4)
    else:
        even, odd = padded.unflatten(2, (-1, 2, 4, 2)).unbind(5)
    halves = torch.stack((even & 15 | odd << 4, even >> 4 | odd & 0xF0), 3)
    return halves.movedim(5, 3).flatten(3).contiguous().view(torch.int32)
