"""What the runner and the links need of a model, whichever kernels it is built on."""

from typing import Protocol

from torch import Tensor

from kvrelay.kernels.interface import Batch, SamplingRows


class BlockStore(Protocol):
    """One rank's KV pool as whole blocks, all layers together.

    Gather and scatter may be called from any thread while a step runs on other blocks. On a GPU
    they use the caller's current stream and neither allocate nor synchronise.
    """

    @property
    def block_bytes(self) -> int: ...

    def gather_blocks(self, blocks: Tensor, out: Tensor) -> None:
        """blocks: [N] int32 on the device. out: [N, block_bytes] uint8 on the device."""

    def scatter_blocks(self, blocks: Tensor, data: Tensor) -> None:
        """The inverse of `gather_blocks`."""


class HeadStore(BlockStore, Protocol):
    """A pool whose blocks can be moved a few KV heads at a time, between any parallel sizes.

    `heads` counts within this rank's own. A row of the packed form is, byte for byte, the block
    of a pool that has only those heads.
    """

    def gather_heads(self, blocks: Tensor, heads: range, out: Tensor) -> None:
        """out: [N, block_bytes // this rank's KV heads * len(heads)] uint8."""

    def scatter_heads(self, blocks: Tensor, heads: range, data: Tensor) -> None:
        """The inverse of `gather_heads`. Other heads are left alone."""


class PoolStores(HeadStore, Protocol):
    """A rank's pools. Its own methods are those of the paged one."""

    @property
    def bounded(self) -> HeadStore | None:
        """The pool of windows or recurrent states, if the model has either."""


class Model(PoolStores, Protocol):
    """One rank's part of a decoder, with its weights and its KV pool.

    Hidden states, logits and samples are whole, and the same bits on every rank.
    """

    @property
    def kv_layout(self) -> str:
        """Names the element type and order within a block. Equal at every parallel size."""

    def allocate_pool(self, num_blocks: int, bounded_blocks: int = 0) -> None:
        """Replace the pools. Their contents may be anything, NaN included."""

    def forward(self, batch: Batch, keep: Tensor | None) -> Tensor:
        """Write the batch's KV and return the final, normalised hidden states: [K, hidden].

        keep: [K] int32, ascending, maybe empty: the tokens whose states are wanted. None: all.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """[K, hidden] to [K, vocab] float32, which the caller may overwrite."""

    def sample(
        self, logits: Tensor, rows: Tensor, positions: Tensor, params: SamplingRows
    ) -> Tensor:
        """Choose a token from each row of logits, and return them as [K] int32.

        logits: [K, V] float32, left unchanged; rows may be strided, and -inf bans a token.
        rows: [K] int32 into params, -1 for padding.
        positions: [K] int32, of the token that each row of logits came from.
        """


def bounded_block_bytes(model: PoolStores) -> int:
    return model.bounded.block_bytes if model.bounded else 0
