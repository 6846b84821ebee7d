"""How a matmul is computed: its method, its tile and its grid."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from kvrelay.kernels.gpu import four_bit_layout
from kvrelay.kernels.gpu.tiling import Gpu, ceil_div, dot_width
from kvrelay.kernels.interface import ACTIVATION_GROUP, FourBit, Matrix

# direct: the weights are converted to the inputs' type in registers, by every tile of tokens.
# widened: they are converted once, into scratch memory, and no value is rounded either.
# fp8, int8: the inputs are quantized to the weights' type, for the 8-bit tensor cores.
Method = Literal["direct", "widened", "fp8", "int8"]

# Widening moves 3 bytes a weight, which takes an H100 as long as multiplying it by 350 tokens.
WIDEN_ABOVE_ROWS = 512
SCRATCH_BYTES = 256 << 20

_MAX_SPLITS = 16
_FP8_FROM_ROWS = 64  # smaller tiles wait for memory, so quantizing would only add a launch


@dataclass(frozen=True, slots=True)
class MatmulTile:
    rows: int  # tokens
    columns: int  # the result's columns, which are the weight's rows
    step: int  # a run of the summed dimension
    warps: int
    stages: int
    splits: bool = False  # whether the summed dimension may be split among programs (split-K)
    method: Method = "direct"


@dataclass(frozen=True, slots=True)
class MatmulShape:
    """All that a matmul's tiles depend on. The number of tokens then chooses among them."""

    experts: int
    per_token: int
    out_width: int
    in_width: int
    group: int  # inputs whose sum is multiplied by one of the weight's scales
    weight_dtype: torch.dtype  # int32 for words of 4-bit codes
    int8_inputs: bool
    dtype: torch.dtype  # of the inputs
    out_dtype: torch.dtype

    @classmethod
    def of(cls, weight: Matrix, dtype: torch.dtype, out_dtype: torch.dtype, per_token: int) -> Self:
        experts, out_width, in_width = (1, *weight.shape)[-3:]
        sizes = experts, per_token, out_width, in_width
        if isinstance(weight, Tensor):
            return cls(*sizes, in_width, weight.dtype, False, dtype, out_dtype)
        if isinstance(weight, FourBit):  # its groups' scales are applied as it is unpacked
            return cls(*sizes, in_width, torch.int32, False, dtype, out_dtype)
        return cls(*sizes, weight.group, weight.values.dtype, weight.int8_inputs, dtype, out_dtype)

    @property
    def in_4_bits(self) -> bool:
        return self.weight_dtype == torch.int32

    def programs(self, tile: MatmulTile, num_rows: int, columns: int) -> int:
        """How many tiles cover that many of the result's columns, under the worst routing."""
        row_tiles = (num_rows + min(self.experts, num_rows) * (tile.rows - 1)) // tile.rows
        return row_tiles * ceil_div(columns, tile.columns)

    def slab_columns(self, tile: MatmulTile) -> int:
        """How many of the result's columns are widened at a time; 0 if not even a tile's fit."""
        tile_bytes = self.experts * tile.columns * self.in_width * self.dtype.itemsize
        tiles, fit = ceil_div(self.out_width, tile.columns), SCRATCH_BYTES // tile_bytes
        return fit and ceil_div(tiles, ceil_div(tiles, fit)) * tile.columns


def matmul_tile(itemsize: int) -> MatmulTile:
    """The one tile of the batch-invariant matmul."""
    if itemsize == 4:
        return MatmulTile(64, 64, 32, warps=8, stages=2)
    return MatmulTile(128, 128, 64, warps=8, stages=4)


def head_tile(itemsize: int) -> MatmulTile:
    """The one tile of the matmul by heads, whose matrices are small and many."""
    if itemsize == 4:
        return matmul_tile(itemsize)
    return MatmulTile(64, 64, 64, warps=4, stages=3)


def matmul_tiles(gpu: Gpu, shape: MatmulShape, deterministic: bool) -> list[MatmulTile]:
    """The grouped matmul's tiles, fewest rows first.

    Small tiles are memory-bound, so they make many programs and have long steps. Their columns are
    at least twice their rows, so that they read no more activation bytes (from L2) than 8-bit
    weight bytes. With two warps Triton avoids Hopper's wgmma, for which it would load weights
    8 bytes at a time.
    """
    sizes = [(16, 32, 2), (32, 64, 2), (64, 128, 8), (128, 128, 8)]
    if shape.dtype.itemsize == 4 and not shape.int8_inputs:  # these use no tensor cores
        sizes = [(16, 64, 4), (64, 64, 8)]
    if shape.in_4_bits:
        sizes = _4_bit_sizes(gpu, shape)
    tiles = []
    for rows, columns, warps in sizes:
        method = _method(gpu, shape, rows)
        step, stages = _step_and_stages(gpu, shape, method, rows)
        splits = rows <= 64 and not deterministic
        # The order of a tensor core's sum changes with the tile, and only integers do not mind.
        if rows == min(64, sizes[-1][0]) or method == "int8" or not deterministic:
            tiles.append(MatmulTile(rows, columns, step, warps, stages, splits, method))
    # Logits are in float32, and a prefill takes few of them.
    converts = (
        shape.weight_dtype.itemsize == 1 or shape.in_4_bits
    ) and shape.out_dtype.itemsize == 2
    if converts and tiles[-1].method == "direct" and not deterministic:
        # Scales that change along the sum need registers for a second set of sums.
        rows = 256 if shape.group == shape.in_width else 128
        longest = 64 if gpu.capability == 90 or rows == 128 else 32  # or mma.sync's operands spill
        step = min(longest, dot_width(shape.group))
        widened = MatmulTile(rows, 128, step, warps=8, stages=4, method="widened")
        if shape.slab_columns(widened):
            tiles.append(widened)
    return tiles


def _4_bit_sizes(gpu: Gpu, shape: MatmulShape) -> list[tuple[int, int, int]]:
    """Rows, columns and warps. A warp takes many columns, since it unpacks its own weights.

    The codes' layout suits one kind of tensor core instruction, so on Hopper all tiles use wgmma.
    """
    if shape.dtype.itemsize == 4:
        return [(16, 32, 8)]
    if gpu.capability == 90:
        return [(16, 128, 4), (32, 128, 4), (64, 128, 8), (128, 128, 8)]
    return [(16, 64, 2), (32, 128, 4), (64, 128, 8)]


def _method(gpu: Gpu, shape: MatmulShape, rows: int) -> Method:
    if shape.int8_inputs:
        return "int8"
    # Whoever asks for float32 activations does not want them in 8 bits.
    suits_fp8 = shape.weight_dtype == torch.float8_e4m3fn and shape.dtype.itemsize == 2
    if suits_fp8 and gpu.capability >= 89 and rows >= _FP8_FROM_ROWS and shape.group >= 32:
        return "fp8"
    return "direct"


def _step_and_stages(gpu: Gpu, shape: MatmulShape, method: Method, rows: int) -> tuple[int, int]:
    on_hopper = gpu.capability == 90
    if method == "int8":
        return ACTIVATION_GROUP, 4 if on_hopper or rows < 128 else 3
    if shape.in_4_bits:
        return four_bit_layout.STEP, 2 if shape.dtype.itemsize == 4 else 4 if rows < 64 else 3
    if shape.dtype.itemsize == 4:
        return min(32, dot_width(shape.group)), 2
    # Only Hopper's tensor cores read shared memory, so elsewhere a large tile's long step spills.
    small = rows <= (64 if method == "fp8" else 32)
    has_room = small or (on_hopper and shape.weight_dtype.itemsize == 1)
    return min(128 if has_room and shape.group % 128 == 0 else 64, dot_width(shape.group)), 4


def choose_tile(gpu: Gpu, shape: MatmulShape, tiles: list[MatmulTile], num_rows: int) -> MatmulTile:
    """The smallest tile that holds one expert's rows, or the largest that fills the GPU."""
    mean_rows = num_rows // shape.experts
    # Routing is uneven, so an expert gets room for twice the mean.
    rows = min(num_rows // shape.per_token, 2 * num_rows // shape.experts)
    chosen = previous = tiles[0]
    for tile in tiles[1:]:
        if previous.rows >= rows:
            break
        programs = shape.programs(tile, num_rows, shape.out_width)
        if tile.method == "widened":
            if mean_rows > WIDEN_ABOVE_ROWS and 2 * programs >= gpu.multiprocessors:
                chosen = tile
        elif tile.splits or programs >= gpu.multiprocessors:
            chosen = tile
        previous = tile
    return chosen


def most_registers(gpu: Gpu, shape: MatmulShape, tile: MatmulTile) -> int | None:
    """With no limit given, ptxas spills in this tile for some shapes, to stay at 128."""
    dense = shape.in_4_bits and shape.experts == 1
    return 255 if dense and gpu.capability < 90 and tile.splits and tile.rows == 64 else None


def count_splits(gpu: Gpu, shape: MatmulShape, tile: MatmulTile, programs: int) -> int:
    """How many splits of the input dimension, none empty, give each SM eight warps or more."""
    if not tile.splits or programs == 0:
        return 1
    steps = shape.in_width // shape.group * ceil_div(shape.group, tile.step)
    wanted = min(ceil_div(8 * gpu.multiprocessors, programs * tile.warps), _MAX_SPLITS)
    return ceil_div(steps, ceil_div(steps, wanted))
