"""The stage that checks and times 8-bit matmuls and experts, at the shapes of real models."""

from functools import partial

import torch

from gpu_check.report import Figure
from gpu_check.rig import Rig
from kvrelay.common.models.layers.mlp import Experts
from kvrelay.common.models.shapes import SHAPES
from kvrelay.kernels.gpu.kernels import TritonKernels
from kvrelay.kernels.interface import Quantized
from kvrelay.kernels.reference.kernels import ReferenceKernels

_ERROR = 0.02
_FP8_GROUP = 128


@torch.inference_mode()
def measure_matmuls(rig: Rig) -> None:
    ops = TritonKernels(rig.device)
    _measure_8_bits(rig, ops)
    _measure_experts(rig, ops)


def _measure_8_bits(rig: Rig, ops: TritonKernels) -> None:
    """On the gate and up matrix, which is too large for a GPU's L2 cache."""
    spec = SHAPES[rig.sizes.model]
    rows, columns = 2 * spec.layers[0].mlp.width, spec.hidden_size
    wide = rig.randn(rows, columns)
    forms = {"int8": (torch.int8, 1), "FP8": (torch.float8_e4m3fn, -(-columns // _FP8_GROUP))}
    for name, (dtype, groups) in forms.items():
        scales = (1 + torch.rand(rows, groups, device=rig.device)) / (40 * columns**0.5)
        weight = Quantized((30 * wide).clamp(-127, 127).to(dtype), scales)
        for tokens in (rig.sizes.streams // 4, rig.sizes.attention_tokens):
            what, x = f"{name} matmul, a batch of {tokens:,}", rig.randn(tokens, columns)
            matmul = partial(ops.linear, x, weight, None)
            rig.check_close(what, matmul(), ReferenceKernels().linear(x, weight, None), _ERROR)
            ratio = rig.time_s(partial(ops.linear, x, wide, None)) / rig.time_s(matmul)
            rig.tell(Figure(what, ratio, "x the speed of 16 bits"))


def _measure_experts(rig: Rig, ops: TritonKernels) -> None:
    """Both forms get the same routing, since rounding can change a router's choice."""
    spec = SHAPES[rig.sizes.expert_model]
    experts, hidden = spec.layers[0].mlp, spec.hidden_size
    assert isinstance(experts, Experts)
    gate_up = rig.randn(experts.count, 2 * experts.width, hidden) * hidden**-0.5
    down = rig.randn(experts.count, hidden, experts.width) * experts.width**-0.5
    for tokens in (rig.sizes.streams, rig.sizes.attention_tokens):
        what, x = (
            f"experts of {rig.sizes.expert_model}, {tokens:,} tokens",
            rig.randn(tokens, hidden),
        )
        chosen, routing_weights = ops.route(
            rig.randn(tokens, experts.count).float(), experts.per_token, True
        )
        mix = partial(ops.mix_experts, x, chosen, routing_weights, gate_up, down)
        expected = ReferenceKernels().mix_experts(x, chosen, routing_weights, gate_up, down)
        rig.check_close(what, mix(), expected, _ERROR)
        per_s, weights = 1 / rig.time_s(mix), 3 * hidden * experts.width
        if tokens == rig.sizes.streams:
            read_bytes = len(chosen.unique()) * weights * rig.dtype.itemsize
            share, unit = read_bytes * per_s / rig.copy_bytes_per_s, "% of copy bandwidth"
        else:
            share = 2 * weights * chosen.numel() * per_s / rig.matrix_flops
            unit = "% of the matrix rate"
        rig.tell(Figure(what, 100 * share, unit))
