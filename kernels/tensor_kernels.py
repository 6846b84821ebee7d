"""The kernels that the eager executor calls, in Triton or in plain PyTorch."""

from collections.abc import Hashable
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from kvrelay.kernels.executor import StateShape
from kvrelay.kernels.interface import Batch, Matrix, SamplingRows
from kvrelay.kernels.operations import DeltaWeights, Glu, Routing

# Below this a temperature counts as 0, since dividing by it could overflow float32.
LEAST_TEMPERATURE = 1e-30

# The delta rule adds this to the sums of squares of q and k.
UNIT_NORM_EPS = 1e-6

SILU = Glu()

# What the layers of one pool share in one batch, by kind of layer. It starts empty.
Plans = dict[Hashable, Any]


class TensorKernels(Protocol):
    """Each kernel computes in float32 and rounds its result to the type of its inputs.

    A pool is [caches, blocks, parts, kv_heads, block_size, head_dim]. The parts are keys and then
    values, or a latent cache's keys alone. It has the activations' type, or is float8 e4m3: see
    `FP8_MAX`. A pool of states is [caches, blocks, 1, key heads, 1, head_floats] float32.
    A batch has the slots and block tables of the pool that it is passed with.
    Tensors are contiguous unless a method says otherwise. The results for a padding token are
    finite, and it writes nothing to a pool.
    """

    @property
    def capturable(self) -> bool:
        """Whether a step can be held in a CUDA graph."""

    def pack(self, matrix: Matrix, dtype: torch.dtype, gated: bool) -> Matrix:
        """A matrix in the layout that the other methods read, for activations of `dtype`."""

    def embed(self, tokens: Tensor, embedding: Matrix, first: int, dtype: torch.dtype) -> Tensor:
        """Look tokens up in a part of the vocabulary. Those outside it give zeros.

        tokens: [T] int32. embedding: [rows, hidden], from token `first` on.
        Returns [T, hidden] in `dtype`.
        """

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Return the RMSNorm of x + residual, and that sum.

        x, residual: [T, hidden]; None adds nothing. weight: [hidden].
        """

    def scale(self, x: Tensor, factor: Tensor | float) -> Tensor:
        """x: [T, width]. factor: a number, or [1]."""

    def gate(self, x: Tensor, gate: Tensor, activation: Literal["sigmoid", "gelu"]) -> Tensor:
        """x * activation(gate). x: [T, width]. gate: [T, width] or [T, 1]."""

    def glu(self, gate_up: Tensor, form: Glu) -> Tensor:
        """[T, 2 * width], gate then up, to [T, width]."""

    def cap(self, logits: Tensor, cap: float) -> Tensor:
        """cap * tanh(logits / cap). logits: [K, vocab] float32, which may be overwritten."""

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        """x: [T, in]. weight: [out, in]. bias: [out]. Returns [T, out]."""

    def logits(self, x: Tensor, weight: Matrix) -> Tensor:
        """x: [K, hidden]. weight: [vocab, hidden]. Returns [K, vocab] float32."""

    def head_linear(self, x: Tensor, matrices: Tensor) -> Tensor:
        """x: [T, heads * (in + rest)]. matrices: [heads, out, in]. See `Operations.head_linear`."""

    def qk_squares(self, qkv: Tensor, q_width: int, k_width: int) -> Tensor:
        """[T, 4] float32: the sum of q's squares, q_width, the sum of k's, and k_width.

        Summed over the ranks, they give the means, even where ranks hold copies of a KV head.
        """

    def norm_qk(
        self, qkv: Tensor, squares: Tensor, q_norm: Tensor, k_norm: Tensor, eps: float
    ) -> Tensor:
        """Normalise q and k in place by `qk_squares`' sums, and return qkv."""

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
        """As `Operations.write_kv`. rope: [positions, width] float32, cosines then sines.

        Returns the queries, [T, heads, head_dim].
        """

    def rotate_queries(
        self, queries: Tensor, q_norm: Tensor | None, eps: float, rope: Tensor, batch: Batch
    ) -> Tensor:
        """As `write_kv` treats them. queries and the result: [T, heads, head_dim]."""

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
        """As `Operations.write_latent`. queries: [T, heads, head_dim], which may be overwritten."""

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
        """As `Operations.attend`, over a cache that already holds the batch's own tokens.

        queries: [T, heads, head_dim]. Returns [T, heads, latent_rank or head_dim], in which padding
        has zeros. Neither a key nor a table entry behind an entry's first window is read.
        """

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
        """As `Operations.delta_rule`. No entry may start from a block that another one writes.

        A snapshot's block is neither a destination nor another snapshot's in the same batch.
        states: [blocks, key heads, head_floats]. A head is its matrices, [group, key_dim,
        value_dim], and then its last inputs, oldest first: [taps - 1, its q, k and v].
        """

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        padding_mask: Tensor | None = None,
        router_bias: Tensor | None = None,
        selection_bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each token's experts, best first and the lowest among equals, and their weights.

        logits: [T, experts] float32, without the router's bias. The three vectors are [experts].
        Returns int32 and float32, each [T, per_token].
        padding_mask: [T] int32, negative for padding, which is routed like the first token so that
        no expert's weights are read for it alone.
        """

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
        """The sum of the chosen experts' gated MLPs, with their routing weights.

        x and the result: [T, hidden]. chosen, routing_weights: from `route`.
        gate_up: [experts, 2 * width, hidden]. down: [experts, hidden, width].
        Their biases are [experts, 2 * width] and [experts, hidden].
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
