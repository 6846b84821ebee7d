"""The kernels that the eager executor calls, in Triton or in plain PyTorch."""

from collections.abc import Callable, Hashable
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.kernels.interface import Batch, Matrix, SamplingRows

# Below this a temperature counts as 0, since dividing by it could overflow float32.
LEAST_TEMPERATURE = 1e-30

# For each kind of layer, one batch's attention as a function of the queries and the cache.
AttentionPlans = dict[Hashable, Callable[[Tensor, Tensor], Tensor]]


class TensorKernels(Protocol):
    """Each kernel computes in float32 and rounds its result to the type of its inputs.

    The pool is [caches, blocks, 2, kv_heads, block_size, head_dim], keys before values.
    It has the activations' type, or is float8 e4m3: see `FP8_MAX`.
    Tensors are contiguous unless a method says otherwise. The results for a padding token are
    finite, and it writes nothing to the pool.
    """

    @property
    def capturable(self) -> bool:
        """Whether a step can be held in a CUDA graph."""

    def embed(self, tokens: Tensor, embedding: Matrix, first: int, dtype: torch.dtype) -> Tensor:
        """Look tokens up in a part of the vocabulary. Those outside it give zeros.

        tokens: [T] int32. embedding: [rows, hidden], from token `first` on.
        Returns [T, hidden] in `dtype`.
        """

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Return the RMSNorm of x + residual, and that sum.

        x, residual: [T, hidden]; None adds nothing. weight: [hidden].
        """

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        """x: [T, in]. weight: [out, in]. bias: [out]. Returns [T, out]."""

    def logits(self, x: Tensor, weight: Matrix) -> Tensor:
        """x: [K, hidden]. weight: [vocab, hidden]. Returns [K, vocab] float32."""

    def write_kv(
        self,
        qkv: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        eps: float,
        rope: Tensor,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        """Normalise and rotate queries and keys, and write keys and values to their slots.

        qkv: [T, (heads + 2 * kv_heads) * head_dim]. q_norm, k_norm: [head_dim], both or neither.
        rope: [positions, head_dim] float32, cosines then sines.
        Returns the queries, [T, heads, head_dim].
        """

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        window: int = 0,
        plans: AttentionPlans | None = None,
    ) -> Tensor:
        """Causal attention over the cache, which already holds the batch's own keys and values.

        queries and the result: [T, heads, head_dim]. Padding gives zeros.
        window: a query sees this many keys, its own included; 0: all.
        plans: empty for a new batch. Calls for one batch keep there what its layers can share.
        """

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """[T, 2 * width], gate then up, to silu(gate) * up: [T, width]."""

    def route(
        self, logits: Tensor, per_token: int, normalise: bool, padding_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each token's experts, best first and the lowest among equals, and their weights.

        A routing weight is the softmax over all experts or, with `normalise`, over those chosen.
        logits: [T, experts] float32. Returns int32 and float32, each [T, per_token].
        padding_mask: [T] int32, negative for padding, which is routed like the first token so that
        no expert's weights are read for it alone.
        """

    def mix_experts(
        self, x: Tensor, chosen: Tensor, routing_weights: Tensor, gate_up: Matrix, down: Matrix
    ) -> Tensor:
        """The sum of the chosen experts' gated MLPs, with their routing weights.

        x and the result: [T, hidden]. chosen, routing_weights: from `route`.
        gate_up: [experts, 2 * width, hidden]. down: [experts, hidden, width].
        """

    def gather_blocks(
        self, pool: Tensor, blocks: Tensor, out: Tensor, heads: range | None = None
    ) -> None:
        """Copy these KV heads of the blocks, or all heads.

        blocks: [N] int32. out: [N, bytes] uint8, each row a block's caches in order. It starts on
        a 16-byte boundary, or a whole number of heads past one.
        """

    def scatter_blocks(
        self, pool: Tensor, blocks: Tensor, data: Tensor, heads: range | None = None
    ) -> None:
        """The inverse of `gather_blocks`."""

    def sample(
        self, logits: Tensor, rows: Tensor, positions: Tensor, params: SamplingRows
    ) -> Tensor:
        """Choose a token from each row as `SamplingRows` describes. NaN bans a token, like -inf.

        logits: [K, V] float32, with any stride between rows. rows: [K] int32 into params, or -1
        for padding, which is sampled greedily. positions: [K] int32. Returns [K] int32.
        """
