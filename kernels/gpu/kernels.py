"""The Triton kernels, with cuBLAS for plain matmuls that need not be exact."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.executor import StateShape
from kvrelay.kernels.gpu import blocks as block_copies
from kvrelay.kernels.gpu import (
    four_bit,
    four_bit_layout,
    pointwise,
    ptxas,
    qk_norm,
    routing,
    sampling,
)
from kvrelay.kernels.gpu.attention import PlannedAttention, new_counters
from kvrelay.kernels.gpu.delta_rule import PlannedDeltaRule
from kvrelay.kernels.gpu.grouped_matmul import GroupedMatmul
from kvrelay.kernels.gpu.head_matmul import head_linear
from kvrelay.kernels.gpu.latent import write_latent
from kvrelay.kernels.gpu.matmul import matmul
from kvrelay.kernels.gpu.rope import write_kv
from kvrelay.kernels.gpu.tiling import Gpu
from kvrelay.kernels.interface import Batch, FourBit, Matrix, SamplingRows
from kvrelay.kernels.operations import DeltaWeights, Glu, Routing
from kvrelay.kernels.tensor_kernels import SILU, Plans


class TritonKernels:
    """Implements `TensorKernels`, and never waits for the device.

    With `deterministic`, a token's results do not depend on its batch or on how its sequence was
    chunked. Attention and matmuls share counters on the device, so calls must not overlap.
    """

    capturable = True

    def __init__(self, device: torch.device, *, deterministic: bool = False) -> None:
        self._gpu = Gpu.of(device)
        if device.type == "cuda" and self._gpu.capability == 90:
            ptxas.use_newest(ptxas.driver_cuda_major())
        self._deterministic = deterministic
        self._counters = new_counters(device)
        self._grouped = GroupedMatmul(self._gpu, deterministic, self._counters)

    def pack(self, matrix: Matrix, dtype: torch.dtype, gated: bool) -> Matrix:
        return four_bit_layout.pack(matrix, dtype, gated, self._gpu)

    def embed(self, tokens: Tensor, embedding: Matrix, first: int, dtype: torch.dtype) -> Tensor:
        if isinstance(embedding, FourBit):
            return four_bit.embed(tokens, embedding, first, dtype)
        return pointwise.embed(tokens, embedding, first, dtype, self._gpu)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        return pointwise.norm(x, residual, weight, eps)

    def scale(self, x: Tensor, factor: Tensor | float) -> Tensor:
        return pointwise.scale(x, factor)

    def gate(self, x: Tensor, gate: Tensor, activation: Literal["sigmoid", "gelu"]) -> Tensor:
        return pointwise.gate(x, gate, activation)

    def glu(self, gate_up: Tensor, form: Glu) -> Tensor:
        return pointwise.glu(gate_up, form)

    def cap(self, logits: Tensor, cap: float) -> Tensor:
        return pointwise.cap(logits, cap)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        if not isinstance(weight, Tensor):
            return self._grouped.multiply(x, weight, x.dtype, bias=bias)
        if self._deterministic:
            return matmul(x, weight, bias, x.dtype)
        return functional.linear(x, weight, bias)

    def logits(self, x: Tensor, weight: Matrix) -> Tensor:
        if not isinstance(weight, Tensor):
            return self._grouped.multiply(x, weight, torch.float32)
        if self._deterministic:
            return matmul(x, weight, None, torch.float32)
        if x.dtype == torch.float32 or x.is_cpu or len(x) == 0:
            return functional.linear(x, weight).float()
        # cuBLAS writes its float32 sums as they are, which saves a launch and a rounding.
        return torch.mm(x, weight.t(), out_dtype=torch.float32)

    def head_linear(self, x: Tensor, matrices: Tensor) -> Tensor:
        return head_linear(x, matrices)

    def qk_squares(self, qkv: Tensor, q_width: int, k_width: int) -> Tensor:
        return qk_norm.qk_squares(qkv, q_width, k_width)

    def norm_qk(
        self, qkv: Tensor, squares: Tensor, q_norm: Tensor, k_norm: Tensor, eps: float
    ) -> Tensor:
        return qk_norm.norm_qk(qkv, squares, q_norm, k_norm, eps)

    def write_kv(
        self,
        qkv: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        eps: float,
        rope: Tensor,
        cache: Tensor,
        batch: Batch,
        *,
        v_norm: bool = False,
        keys_as_values: bool = False,
        kv_scales: Tensor | None = None,
    ) -> Tensor:
        heads = qkv.unflatten(1, (-1, cache.shape[-1]))
        return write_kv(
            heads, q_norm, k_norm, eps, rope, cache, batch, self._gpu,
            v_norm=v_norm, keys_as_values=keys_as_values, kv_scales=kv_scales,
        )  # fmt: skip

    def rotate_queries(
        self, queries: Tensor, q_norm: Tensor | None, eps: float, rope: Tensor, batch: Batch
    ) -> Tensor:
        return write_kv(queries, q_norm, q_norm, eps, rope, None, batch, self._gpu)

    def write_latent(
        self,
        queries: Tensor,
        latent: Tensor,
        norm: Tensor,
        eps: float,
        rope: Tensor,
        cache: Tensor,
        batch: Batch,
        *,
        interleaved: bool,
        kv_scales: Tensor | None = None,
    ) -> Tensor:
        return write_latent(
            queries, latent, norm, eps, rope, cache, batch, self._gpu,
            interleaved=interleaved, kv_scales=kv_scales,
        )  # fmt: skip

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        window: int = 0,
        plans: Plans | None = None,
        *,
        scale: float | None = None,
        sinks: Tensor | None = None,
        kv_scales: Tensor | None = None,
        latent_rank: int = 0,
    ) -> Tensor:
        plans = {} if plans is None else plans
        kind = (queries.shape, cache.shape, cache.dtype, window)
        if kind not in plans:
            plans[kind] = PlannedAttention(
                queries, cache, batch, window, latent_rank,
                self._gpu, self._counters, self._deterministic,
            )  # fmt: skip
        planned: PlannedAttention = plans[kind]
        return planned(queries, cache, scale, sinks, kv_scales)

    def delta_rule(
        self,
        qkvz: Tensor,
        ba: Tensor,
        weights: DeltaWeights[Tensor],
        eps: float,
        states: Tensor,
        shape: StateShape,
        batch: Batch,
        plans: Plans | None = None,
    ) -> Tensor:
        plans = {} if plans is None else plans
        if shape not in plans:
            plans[shape] = PlannedDeltaRule(shape, batch, self._gpu)
        planned: PlannedDeltaRule = plans[shape]
        return planned(qkvz, ba, weights, eps, states)

    def route(
        self,
        logits: Tensor,
        form: Routing,
        padding_mask: Tensor | None = None,
        router_bias: Tensor | None = None,
        selection_bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return routing.route(logits, form, padding_mask, router_bias, selection_bias, expert_scales)

    def mix_experts(
        self,
        x: Tensor,
        chosen: Tensor,
        routing_weights: Tensor,
        gate_up: Matrix,
        down: Matrix,
        glu: Glu = SILU,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Tensor:
        return self._grouped.mix_experts(
            x, chosen, routing_weights, gate_up, down, glu, gate_up_bias, down_bias
        )

    def gather_blocks(
        self, pool: Tensor, blocks: Tensor, out: Tensor, heads: range | None = None
    ) -> None:
        block_copies.copy_blocks(pool, blocks, out, heads, gather=True)

    def scatter_blocks(
        self, pool: Tensor, blocks: Tensor, data: Tensor, heads: range | None = None
    ) -> None:
        block_copies.copy_blocks(pool, blocks, data, heads, gather=False)

    def sample(
        self, logits: Tensor, rows: Tensor, positions: Tensor, params: SamplingRows
    ) -> Tensor:
        return sampling.sample(logits, rows, positions, params)
