"""What runs a model: it owns one rank's weights, KV pool and activations."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from kvrelay.kernels.interface import Batch, Matrix, Ranks, SamplingRows
from kvrelay.kernels.operations import Glu, Operations, Weight


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolShape:
    """One rank's blocks. Each holds `block_size` tokens of every cache."""

    caches: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype
    latent_rank: int = 0  # if not 0, there is one head, whose value is this much of its key's start

    @property
    def block_bytes(self) -> int:
        heads = self.caches * (1 if self.latent_rank else 2) * self.kv_heads
        return heads * self.block_size * self.head_dim * self.dtype.itemsize


@dataclass(frozen=True, slots=True, kw_only=True)
class StateShape:
    """One rank's recurrent states, in float32. A block holds one sequence's, for every cache."""

    caches: int
    kv_heads: int  # key heads. Each has its value heads' matrices, and its convolution's inputs
    group: int  # value heads for each
    key_dim: int
    value_dim: int
    taps: int  # of the convolution, which keeps one input fewer

    @property
    def head_floats(self) -> int:
        channels = 2 * self.key_dim + self.group * self.value_dim
        return self.group * self.key_dim * self.value_dim + (self.taps - 1) * channels

    @property
    def block_bytes(self) -> int:
        return 4 * self.caches * self.kv_heads * self.head_floats


BoundedShape = PoolShape | StateShape


class BoundedStore:
    """An executor's bounded pool, as the runner's `HeadStore`."""

    def __init__(self, executor: "Executor[Any]", shape: BoundedShape) -> None:
        self.block_bytes = shape.block_bytes
        self._executor = executor
        self._heads = range(shape.kv_heads)

    def gather_heads(self, blocks: Tensor, heads: range, out: Tensor) -> None:
        self._executor.gather_heads(blocks, heads, out, bounded=True)

    def scatter_heads(self, blocks: Tensor, heads: range, data: Tensor) -> None:
        self._executor.scatter_heads(blocks, heads, data, bounded=True)

    def gather_blocks(self, blocks: Tensor, out: Tensor) -> None:
        self.gather_heads(blocks, self._heads, out)

    def scatter_blocks(self, blocks: Tensor, data: Tensor) -> None:
        self.scatter_heads(blocks, self._heads, data)


class Executor(ABC, Generic[Weight]):
    """Implements the runner's `Model`, once it has been given weights and then a forward pass.

    A tensor that it is given as a weight becomes its own: the caller must not read it again.
    """

    capturable = False  # whether a CUDA graph can hold a step

    def __init__(
        self,
        pool: PoolShape,
        vocab_size: int,
        dtype: torch.dtype,
        ranks: Ranks | None,
        bounded: BoundedShape | None = None,
    ) -> None:
        """dtype: of the weights that are not quantized. bounded: a pool of windows or states."""
        self.dtype = dtype
        self.block_bytes = pool.block_bytes
        self._pool_shape = pool
        self._vocab_size = vocab_size
        self._ranks = ranks
        self._bounded_shape = bounded

    @property
    def bounded(self) -> BoundedStore | None:
        return BoundedStore(self, self._bounded_shape) if self._bounded_shape else None

    @abstractmethod
    def take_tensor(self, tensor: Tensor) -> Weight:
        """A vector, or a table with a row for each position."""

    @abstractmethod
    def take_matrix(self, matrix: Matrix, bias: Tensor | None, glu: Glu | None) -> Weight:
        """matrix: [out, in], or a stack of them. bias: [..., out]. With a GLU, gates come first."""

    @abstractmethod
    def set_forward(
        self, forward: Callable[[Operations[Any, Weight]], Any], head: Weight, logit_cap: float = 0
    ) -> None:
        """`forward` returns the final hidden states, and `head` turns them into logits.

        After it has written its last cache, nothing more is computed for the tokens whose hidden
        states are not wanted. With a cap, logits are cap * tanh(logit / cap).
        """

    @property
    @abstractmethod
    def kv_layout(self) -> str: ...

    @abstractmethod
    def allocate_pool(self, num_blocks: int, bounded_blocks: int = 0) -> None: ...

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
    def gather_heads(
        self, blocks: Tensor, heads: range, out: Tensor, bounded: bool = False
    ) -> None: ...

    @abstractmethod
    def scatter_heads(
        self, blocks: Tensor, heads: range, data: Tensor, bounded: bool = False
    ) -> None: ...

    def gather_blocks(self, blocks: Tensor, out: Tensor) -> None:
        self.gather_heads(blocks, range(self._pool_shape.kv_heads), out)

    def scatter_blocks(self, blocks: Tensor, data: Tensor) -> None:
        self.scatter_heads(blocks, range(self._pool_shape.kv_heads), data)
