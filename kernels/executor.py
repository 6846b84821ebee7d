"""What runs a model: it owns one rank's weights, KV pool and activations."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from kvrelay.kernels.interface import Batch, Matrix, Ranks, SamplingRows
from kvrelay.kernels.operations import Operations, Weight


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolShape:
    """One rank's blocks. Each holds `block_size` tokens of every cache."""

    caches: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype

    @property
    def block_bytes(self) -> int:
        heads = self.caches * 2 * self.kv_heads
        return heads * self.block_size * self.head_dim * self.dtype.itemsize


class Executor(ABC, Generic[Weight]):
    """Implements the runner's `Model`, once it has been given weights and then a forward pass.

    A tensor that it is given as a weight becomes its own: the caller must not read it again.
    """

    capturable = False  # whether a CUDA graph can hold a step

    def __init__(
        self, pool: PoolShape, vocab_size: int, dtype: torch.dtype, ranks: Ranks | None
    ) -> None:
        """dtype: of the weights that are not in 8 bits."""
        self.dtype = dtype
        self.block_bytes = pool.block_bytes
        self._pool_shape = pool
        self._vocab_size = vocab_size
        self._ranks = ranks

    @abstractmethod
    def take_tensor(self, tensor: Tensor) -> Weight:
        """A vector, or a table with a row for each position."""

    @abstractmethod
    def take_matrix(self, matrix: Matrix, bias: Tensor | None, gated: bool) -> Weight:
        """matrix: [out, in], or [experts, out, in] with no bias. If gated, gates come first."""

    @abstractmethod
    def set_forward(self, forward: Callable[[Operations[Any, Weight]], Any], head: Weight) -> None:
        """`forward` returns the final hidden states, and `head` turns them into logits.

        It must write its caches in order. After the last, nothing more is computed for the tokens
        whose hidden states are not wanted.
        """

    @property
    @abstractmethod
    def kv_layout(self) -> str: ...

    @abstractmethod
    def allocate_pool(self, num_blocks: int) -> None: ...

    @abstractmethod
    def forward(self, batch: Batch, keep: Tensor | None) -> Tensor: ...

    def logits(self, hidden: Tensor) -> Tensor:
        if len(hidden) == 0:
            return hidden.new_empty((0, self._vocab_size), dtype=torch.float32)
        with torch.cuda.device_of(hidden):
            logits = self._rank_logits(hidden)
            if self._ranks is None:
                return logits
            parts = self._ranks.gather(logits)
            return parts.transpose(0, 1).flatten(1)[:, : self._vocab_size].contiguous()

    @abstractmethod
    def _rank_logits(self, hidden: Tensor) -> Tensor:
        """[K, hidden] to [K, this rank's rows of the head] float32."""

    @abstractmethod
    def sample(
        self, logits: Tensor, rows: Tensor, positions: Tensor, params: SamplingRows
    ) -> Tensor: ...

    @abstractmethod
    def gather_heads(self, blocks: Tensor, heads: range, out: Tensor) -> None: ...

    @abstractmethod
    def scatter_heads(self, blocks: Tensor, heads: range, data: Tensor) -> None: ...

    def gather_blocks(self, blocks: Tensor, out: Tensor) -> None:
        self.gather_heads(blocks, range(self._pool_shape.kv_heads), out)

    def scatter_blocks(self, blocks: Tensor, data: Tensor) -> None:
        self.scatter_heads(blocks, range(self._pool_shape.kv_heads), data)
