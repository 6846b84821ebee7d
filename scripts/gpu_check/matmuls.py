"""The stage that checks and times quantized matmuls and experts, at the shapes of real models."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from gpu_check.report import Figure
from gpu_check.rig import Rig
from kvrelay.common.models.layers.mlp import Experts
from kvrelay.common.models.shapes import SHAPES
from kvrelay.kernels.gpu import routing
from kvrelay.kernels.gpu.attention import new_counters
from kvrelay.kernels.gpu.four_bit_layout import pack
from kvrelay.kernels.gpu.grouped_matmul import GroupedMatmul
from kvrelay.kernels.gpu.kernels import TritonKernels
from kvrelay.kernels.gpu.matmul_tiling import MatmulShape, MatmulTile, choose_tile, matmul_tiles
from kvrelay.kernels.gpu.tiling import Gpu
from kvrelay.kernels.interface import FourBit, Matrix, Quantized
from kvrelay.kernels.operations import Glu, Routing
from kvrelay.kernels.reference.kernels import ReferenceKernels
from kvrelay.kernels.reference.matmul import one_expert, select

FORMS = ("int8", "w8a8", "FP8")
FOUR_BIT_FORMS = ("int4", "NVFP4", "MXFP4")
# Relative errors. Rounding inputs costs a matmul about 0.7% in int8, and 2.7% in e4m3.
ERROR, FP8_ERROR = 0.025, 0.08
_FP8_GROUP = 128
_FOUR_BIT_GROUPS = {"int4": 128, "NVFP4": 16, "MXFP4": 32}


class GateUp:
    """One batch's gate and up matmul, whose weights are too large for a GPU's L2 cache.

    It is always given its tile, so that the tiles of other batches are not compiled.
    """

    def __init__(self, what: str, x: Tensor, weight: Matrix, groups: routing.Groups | None) -> None:
        gpu, per_token = Gpu.of(x.device), groups.per_token if groups else 1
        shape = MatmulShape.of(weight, x.dtype, x.dtype, per_token)
        self.what, self.x, self.weight, self.groups = what, x, weight, groups
        self.tiles = matmul_tiles(gpu, shape, deterministic=False)
        self.tile = choose_tile(gpu, shape, self.tiles, len(x) * per_token)
        self._packed = pack(weight, x.dtype, bool(groups), gpu)
        self._multiply = GroupedMatmul(gpu, False, new_counters(x.device)).multiply

    def __call__(self, tile: MatmulTile | None = None) -> Tensor:
        x, groups, tile = self.x, self.groups, tile or self.tile
        glu = Glu() if groups else None
        return self._multiply(x, self._packed, x.dtype, groups=groups, glu=glu, tile=tile)


def gate_ups(rig: Rig, form: str, model: str, batches: Sequence[int]) -> Iterator[GateUp]:
    """`form` is one of FORMS or of FOUR_BIT_FORMS, or "16-bit"."""
    mlp, hidden = SHAPES[model].layers[0].mlp, SHAPES[model].hidden_size
    stack = (mlp.count,) if isinstance(mlp, Experts) else ()
    weight = _weight(rig, form, *stack, 2 * mlp.width, hidden)
    for tokens in batches:
        what, groups = f"{form} matmul, a batch of {tokens:,}", None
        if isinstance(mlp, Experts):
            what = f"{form} experts, a batch of {tokens:,}"
            chosen = rig.randn(tokens, mlp.count).topk(mlp.per_token).indices.int()
            groups = routing.group(chosen, mlp.count)
        yield GateUp(what, rig.randn(tokens, hidden), weight, groups)


def _weight(rig: Rig, form: str, *shape: int) -> Matrix:
    if form in FOUR_BIT_FORMS:
        return _four_bit_weight(rig, form, *shape)
    wide, width = rig.randn(*shape), shape[-1]
    if form not in FORMS:
        return wide.mul_(width**-0.5)
    dtype, groups = (
        (torch.float8_e4m3fn, -(-width // _FP8_GROUP)) if form == "FP8" else (torch.int8, 1)
    )
    scales = (1 + torch.rand(*shape[:-1], groups, device=rig.device)) / (40 * width**0.5)
    return Quantized((30 * wide).clamp(-127, 127).to(dtype), scales, form == "w8a8")


def _four_bit_weight(rig: Rig, form: str, *shape: int) -> FourBit:
    """int4 has zeros, as AWQ does."""
    *rows, width = shape
    draw = partial(torch.randint, dtype=torch.uint8, device=rig.device)
    codes, size = draw(256, (*rows, width // 2)), 1 / (8 * width**0.5)
    scales = 1 + torch.rand(*rows, -(-width // _FOUR_BIT_GROUPS[form]), device=rig.device)
    if form == "int4":
        return FourBit(codes, (size * scales).to(rig.dtype), zeros=draw(16, scales.shape))
    if form == "MXFP4":
        return FourBit(codes, (size * scales).log2().add(128).byte(), floats=True)
    row_scales = scales.new_full(rows, size)
    return FourBit(codes, scales.to(torch.float8_e4m3fn), floats=True, row_scales=row_scales)


@torch.inference_mode()
def measure_matmuls(rig: Rig) -> None:
    sizes, ops = rig.sizes, TritonKernels(rig.device)  # which also chooses the assembler
    _measure_experts(rig, ops)
    most = sizes.most_variants
    for forms, model, batches in (
        ((*FORMS, *FOUR_BIT_FORMS[:most]), sizes.model, sizes.matmul_tokens),
        ((*FORMS[:most], *FOUR_BIT_FORMS[-1:]), sizes.expert_model, sizes.expert_tokens),
    ):
        for form in forms:
            for matmul in gate_ups(rig, form, model, batches):
                _measure_quantized(rig, matmul)


def _measure_quantized(rig: Rig, matmul: GateUp) -> None:
    """Against the same weights in 16 bits: on cuBLAS, or as experts on the grouped kernel."""
    x, weight = matmul.x, matmul.weight
    parts = [one_expert(weight, i) for i in range(weight.shape[0])] if matmul.groups else [weight]
    wide = torch.cat([select(part, slice(None)).to(x.dtype) for part in parts]).view(weight.shape)
    twin = (
        GateUp("", x, wide, matmul.groups) if matmul.groups else partial(functional.linear, x, wide)
    )
    method = matmul.tile.method
    what = f"{matmul.what} ({method})"
    rig.check_close(what, matmul(), twin(), FP8_ERROR if method == "fp8" else ERROR)
    ratio = rig.replay_time_s(twin) / rig.replay_time_s(matmul)
    prefills = len(x) == rig.sizes.matmul_tokens[-1] and not matmul.groups
    aim = 1 if prefills and isinstance(weight, Quantized) else None
    rig.tell(Figure(what, ratio, "x the speed of 16 bits", aim=aim))


def _measure_experts(rig: Rig, ops: TritonKernels) -> None:
    """Both forms get the same routing, since rounding can change a router's choice."""
    spec = SHAPES[rig.sizes.expert_model]
    experts, hidden = spec.layers[0].mlp, spec.hidden_size
    assert isinstance(experts, Experts)
    gate_up = rig.randn(experts.count, 2 * experts.width, hidden) * hidden**-0.5
    down = rig.randn(experts.count, hidden, experts.width) * experts.width**-0.5
    for tokens in rig.sizes.expert_tokens:
        what, x = (
            f"experts of {rig.sizes.expert_model}, {tokens:,} tokens",
            rig.randn(tokens, hidden),
        )
        chosen, routing_weights = ops.route(
            rig.randn(tokens, experts.count).float(), Routing(experts.per_token, True)
        )
        mix = partial(ops.mix_experts, x, chosen, routing_weights, gate_up, down)
        expected = ReferenceKernels().mix_experts(x, chosen, routing_weights, gate_up, down)
        rig.check_close(what, mix(), expected, ERROR)
        per_s, weights = 1 / rig.replay_time_s(mix), 3 * hidden * experts.width
        if tokens <= rig.sizes.streams:
            read_bytes = len(chosen.unique()) * weights * rig.dtype.itemsize
            share, unit = read_bytes * per_s / rig.copy_bytes_per_s, "% of copy bandwidth"
        else:
            share = 2 * weights * chosen.numel() * per_s / rig.matrix_flops
            unit = "% of the matrix rate"
        rig.tell(Figure(what, 100 * share, unit))
