"""The matmuls' tile sizes."""

from dataclasses import dataclass

from kvrelay.kernels.gpu.tiling import Gpu, dot_width


@dataclass(frozen=True, slots=True)
class MatmulTile:
    rows: int  # tokens
    columns: int  # the result's columns, which are the weight's rows
    step: int
    warps: int
    stages: int
    splits: bool  # whether the summed dimension may be split among programs (split-K)


def matmul_tiles(
    gpu: Gpu, itemsize: int, weight_itemsize: int, group: int, deterministic: bool
) -> list[MatmulTile]:
    """The grouped matmul's tiles, fewest rows first. `group` is the number of inputs per scale.

    Small tiles are memory-bound, so they make many programs and have long steps. Their columns are
    at least twice their rows, so that they read no more activation bytes (from L2) than 8-bit
    weight bytes. With two warps Triton avoids Hopper's wgmma, for which it would load weights
    8 bytes at a time.
    """
    long_step = 128 if gpu.capability == 90 and weight_itemsize == 1 else 64
    shapes = [(16, 32, 128, 2), (32, 64, 128, 2), (64, 128, long_step, 8), (128, 128, long_step, 8)]
    if itemsize == 4:  # exact float32 matmuls do not use tensor cores
        shapes = [(16, 64, 32, 4), (64, 64, 32, 8)]
    tiles = []
    for rows, columns, longest, warps in shapes:
        step = min(longest, dot_width(group))
        if step > 64 and group % step:
            step = 64
        if rows == 64 or not deterministic:
            splits = rows <= 64 and not deterministic
            tiles.append(MatmulTile(rows, columns, step, warps, 2 if itemsize == 4 else 4, splits))
    return tiles


def matmul_tile(itemsize: int) -> MatmulTile:
    if itemsize == 4:
        return MatmulTile(64, 64, 32, warps=8, stages=2, splits=False)
    return MatmulTile(128, 128, 64, warps=8, stages=4, splits=False)
