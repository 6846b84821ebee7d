"""Tile sizes, which depend on the GPU and the model.

A tile that changed with the batch would compile in the middle of serving, and would change the
order of sums that deterministic mode keeps fixed. The matmuls' tiles are in `matmul_tiling`.
"""

from dataclasses import dataclass
from typing import Self

import torch

from kvrelay.kernels.gpu import launch

MAX_SPLITS = 32  # one program merges a tile's splits, so more would lengthen that tail
_WIDE_HEAD = 256  # past this, a warp's registers cannot hold the sums of 16 whole rows


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least n."""
    return 1 << (n - 1).bit_length()


def dot_width(n: int) -> int:
    """The smallest side of a tile that holds n and that tensor cores take."""
    return max(16, power_of_two(n))


@dataclass(frozen=True, slots=True)
class Gpu:
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the shared memory that one program may use
    has_fp8: bool = False  # instructions convert to and from e4m3

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            # The interpreter runs one program at a time, so few splits serve it best.
            return cls(capability=90, multiprocessors=1, shared_bytes=227 << 10)
        gpu = torch.cuda.get_device_properties(device)
        return cls(
            10 * gpu.major + gpu.minor,
            gpu.multi_processor_count,
            gpu.shared_memory_per_block_optin,  # type: ignore[attr-defined]
            has_fp8=(gpu.major, gpu.minor) >= (8, 9) and not launch.INTERPRETED,
        )


@dataclass(frozen=True, slots=True)
class Tile:
    """Attention's rows are query heads of tokens, and a step is a run of keys."""

    rows: int
    step: int
    warps: int
    stages: int


def decode_tile(gpu: Gpu, group: int, head_dim: int, itemsize: int) -> Tile:
    """A tile small enough that three programs fit on one SM of an H100, which hides latency.

    head_dim: of the values. A wide head's tile may have fewer rows than the group, whose
    decodes then go to the prefill tile.
    """
    head_bytes = dot_width(head_dim) * itemsize
    if head_dim > _WIDE_HEAD:
        return _wide_tile(gpu, head_bytes, itemsize)
    step = 64 if head_bytes <= 256 and itemsize == 2 else 32
    warps = 4 if itemsize == 2 else 8
    return _attention_tile(gpu, head_bytes, dot_width(group), step, warps)


def decode_registers(tile: Tile, head_dim: int) -> int:
    """A thread's most registers: those of three programs on an SM, where that is enough.

    With no limit, ptxas takes more to convert FP8, and elsewhere spills to fit a fifth program for
    which shared memory has no room.
    """
    return 168 if (tile.rows, tile.warps) == (16, 4) and head_dim <= 128 else 255


def prefill_tile(gpu: Gpu, head_dim: int, itemsize: int, deterministic: bool, widens: bool) -> Tile:
    head_bytes = dot_width(head_dim) * itemsize
    # Hopper's tensor cores read shared memory directly, which frees registers for a longer step.
    step = 128 if gpu.capability == 90 else 64
    if head_dim > _WIDE_HEAD:
        return _wide_tile(gpu, head_bytes, itemsize)
    if itemsize == 4:  # exact float32 matmuls do not use tensor cores
        return _attention_tile(gpu, head_bytes, rows=32, step=32, warps=8)
    if head_bytes > 256 and gpu.capability != 90:  # 64 whole rows would spill: see `_wide_tile`
        return _attention_tile(gpu, head_bytes, rows=32, step=64, warps=8)
    if head_bytes > 256:
        return _attention_tile(gpu, head_bytes, rows=64, step=32, warps=4)
    if deterministic:  # this tile decodes too, with most of its rows idle
        return _attention_tile(gpu, head_bytes, rows=64, step=step // 2, warps=4)
    if widens and gpu.capability == 89:  # the conversions of an 8-bit cache would spill
        step //= 2
    return _attention_tile(gpu, head_bytes, rows=128, step=step, warps=8)


def latent_tile(gpu: Gpu, rank: int, itemsize: int, deterministic: bool, widens: bool) -> Tile:
    """The prefill tile of a latent cache. With no values to load, it has room for more keys."""
    if not _WIDE_HEAD < rank <= 512 or itemsize != 2 or gpu.shared_bytes < 128 << 10:
        return prefill_tile(gpu, rank, itemsize, deterministic, widens)
    rows = 16 if widens and deterministic and gpu.capability == 90 else 32  # 32 would spill there
    return Tile(rows, step=64, warps=8, stages=5 if gpu.shared_bytes >= 192 << 10 else 3)


def _wide_tile(gpu: Gpu, head_bytes: int, itemsize: int) -> Tile:
    """With fewer rows than keys, Triton gives each warp some columns of every row.

    Hopper's own instruction needs 64 rows, with which heads this wide spill, as they do in 4 warps.
    """
    return _attention_tile(gpu, head_bytes, rows=16, step=64 // itemsize, warps=8)


def _attention_tile(gpu: Gpu, head_bytes: int, rows: int, step: int, warps: int) -> Tile:
    """Load keys two steps ahead if shared memory has the room.

    Triton splits the stages between the block ids and the keys that they address, so each step
    ahead takes two stages.
    """
    buffers = 3 if gpu.capability >= 90 and rows >= 64 else 2
    weight_bytes = 4 * rows * step if rows < 128 else 0  # where warps may share rows
    needed = (rows + 2 * buffers * step) * head_bytes + weight_bytes + 2048
    return Tile(rows, step, warps, stages=5 if needed <= gpu.shared_bytes else 3)


@dataclass(frozen=True, slots=True)
class Splitting:
    """How finely attention may split sequences' keys among programs (split-KV)."""

    items: int  # for each KV head, the splits that all of a step's keys are shared out among
    most: int  # splits of one tile
    least_steps: int  # in a split; a shorter one would cost more to merge than it saves


def decode_splitting(gpu: Gpu, kv_heads: int) -> Splitting:
    return _splitting(gpu, kv_heads, resident=3, programs=8, least_steps=2)


def prefill_splitting(gpu: Gpu, kv_heads: int) -> Splitting:
    return _splitting(gpu, kv_heads, resident=1, programs=4, least_steps=4)


def _splitting(
    gpu: Gpu, kv_heads: int, resident: int, programs: int, least_steps: int
) -> Splitting:
    """An SM holds `resident` programs at once, and gets `programs`, which evens out their ends.

    One tile alone is split no further than fills the GPU once.
    """
    most = min(resident * gpu.multiprocessors // kv_heads, MAX_SPLITS)
    return Splitting(programs * gpu.multiprocessors // kv_heads, max(most, 1), least_steps)


def state_columns(gpu: Gpu, heads: int, value_dim: int) -> int:
    """The columns of a recurrent matrix that one warp holds.

    Narrow tiles let one prompt keep an SM's four schedulers busy. Eight are a sector of memory.
    """
    columns = 16 if heads * value_dim >= 16 * 4 * gpu.multiprocessors else 8
    return min(columns, power_of_two(value_dim))
