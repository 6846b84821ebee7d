"""The stage that times the tiles around each kernel's current one, and reports the best."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TypeVar
from unittest import mock

import torch
from torch import Tensor
from triton.errors import TritonError

from gpu_check.kernels import attention_inputs
from gpu_check.matmuls import ERROR, FORMS, FP8_ERROR, gate_ups
from gpu_check.report import Check, Figure
from gpu_check.rig import Rig, worst_row_error
from kvrelay.common.models.layers.attention import Attention
from kvrelay.common.models.shapes import SHAPES
from kvrelay.kernels.gpu import tiling
from kvrelay.kernels.gpu.kernels import TritonKernels
from kvrelay.kernels.gpu.matmul import matmul
from kvrelay.kernels.gpu.matmul_tiling import MatmulTile, matmul_tile
from kvrelay.kernels.gpu.tiling import Gpu, Tile
from kvrelay.kernels.interface import Batch

_T = TypeVar("_T", Tile, MatmulTile)
_Work = Callable[[], Tensor]

_LEAST = {"rows": 16, "columns": 16, "step": 32, "warps": 2, "stages": 2}
_MOST_SUMS_PER_WARP = 4096  # 128 registers of each thread. More would spill, and compile slowly.


@torch.inference_mode()
def sweep_tiles(rig: Rig) -> None:
    ops = TritonKernels(rig.device)  # which also chooses the assembler
    _sweep_attention(rig, ops)
    _sweep_matmuls(rig)


def _sweep_attention(rig: Rig, ops: TritonKernels) -> None:
    gpu, mixer = Gpu.of(rig.device), SHAPES[rig.sizes.model].layers[0].mixer
    assert isinstance(mixer, Attention)
    cache, decodes, prefill = attention_inputs(rig, mixer)
    queries = rig.randn(len(prefill.tokens), mixer.heads, mixer.head_dim)

    def planned(chooser: str, batch: Batch, tile: Tile) -> _Work:
        work = partial(ops.attend, queries[: len(batch.tokens)], cache, batch, plans={})
        with mock.patch.object(tiling, chooser, return_value=tile):
            work()  # the plan keeps its tile
        return work

    # A decode's rows are its query heads. Attention needs two more stages to load a step earlier.
    tile = tiling.decode_tile(gpu, mixer.heads // mixer.kv_heads, mixer.head_dim, cache.itemsize)
    what = f"decode attention, {len(decodes.rows)} sequences"
    others = neighbours(tile, ("step", "warps"), stages=2)
    sweep(rig, what, partial(planned, "decode_tile", decodes), tile, others)

    tile = tiling.prefill_tile(gpu, mixer.head_dim, cache.itemsize, False, False)
    what = f"prefill attention, {len(queries):,} tokens"
    others = neighbours(tile, ("step", "rows", "warps"), stages=2)
    sweep(rig, what, partial(planned, "prefill_tile", prefill), tile, others)


def _sweep_matmuls(rig: Rig) -> None:
    sizes, sides = rig.sizes, ("columns", "rows", "step", "warps")
    (plain,) = gate_ups(rig, "16-bit", sizes.model, sizes.matmul_tokens[-1:])
    assert isinstance(plain.weight, Tensor)
    tile, run = matmul_tile(rig.dtype.itemsize), partial(matmul, plain.x, plain.weight, None)
    others = neighbours(tile, sides)
    sweep(rig, f"deterministic {plain.what}", _bind(partial(run, rig.dtype)), tile, others)

    for model, forms, batches in (
        (sizes.model, (*FORMS, "int4"), sizes.matmul_tokens),
        (sizes.expert_model, ("16-bit", "FP8"), sizes.expert_tokens),
    ):
        for form in forms[: sizes.most_variants]:
            for one in gate_ups(rig, form, model, batches):
                # Two forms have a fixed step. The tiles of other batches test the thresholds.
                free = [side for side in sides if side != "step" or form not in ("w8a8", "int4")]
                tiles = [*neighbours(one.tile, free), *one.tiles]
                limit = FP8_ERROR if form == "FP8" else ERROR
                sweep(rig, one.what, _bind(one), one.tile, tiles, limit)


def _bind(run: Callable[[MatmulTile], Tensor]) -> Callable[[MatmulTile], _Work]:
    return lambda tile: partial(run, tile)


def neighbours(tile: _T, sides: Iterable[str], stages: int = 1) -> Iterator[_T]:
    """The tiles with one side doubled or halved, alone or with the warps, or with other stages."""
    changes = [{"stages": tile.stages + more} for more in (stages, -stages)]
    for side in sides:
        for scaled in ([side], [side, "warps"]) if side in ("rows", "columns") else ([side],):
            changes += [{name: int(getattr(tile, name) * by) for name in scaled} for by in (2, 0.5)]
    for change in reversed(changes):
        other = replace(tile, **change)  # type: ignore[arg-type]
        sums = other.rows * (other.columns if isinstance(other, MatmulTile) else other.step)
        large_enough = all(size >= _LEAST[name] for name, size in change.items())
        if large_enough and sums <= _MOST_SUMS_PER_WARP * other.warps:
            yield other


def sweep(
    rig: Rig,
    what: str,
    prepare: Callable[[_T], _Work],
    current: _T,
    others: Iterable[_T],
    limit: float = ERROR,
) -> None:
    """A tile whose results differ from the current one's fails the stage, and cannot be best."""
    work = prepare(current)
    expected, times_s = work(), {current: rig.replay_time_s(work)}
    wrong, refused = [], 0
    distinct = (tile for tile in dict.fromkeys(others) if tile != current)
    for tile in islice(distinct, rig.sizes.most_variants):
        try:
            work = prepare(tile)
            error = worst_row_error(work(), expected)
        except TritonError as refusal:  # usually for lack of shared memory
            print(f"{what}, {_describe(tile)}: {refusal}", flush=True)
            refused += 1
            continue
        if error <= limit:
            times_s[tile] = rig.replay_time_s(work)
            print(f"{what}, {_describe(tile)}: {1e6 * times_s[tile]:.1f} µs", flush=True)
        else:
            wrong.append(_describe(tile))
    detail = "; ".join(wrong) or f"{len(times_s)} timed, {refused} refused by Triton"
    rig.tell(Check(f"{what}: the tiles agree", len(times_s) > 1 and not wrong, detail))
    for name, tile in (("current", current), ("best", min(times_s, key=times_s.__getitem__))):
        rig.tell(Figure(f"{what}, {name}: {_describe(tile)}", 1e6 * times_s[tile], "µs"))


def _describe(tile: Tile | MatmulTile) -> str:
    sides = f"{tile.rows}"
    if isinstance(tile, MatmulTile):
        sides = f"{tile.method} {tile.rows}x{tile.columns}"
    return f"{sides}x{tile.step}, {tile.warps} warps, {tile.stages} stages"
