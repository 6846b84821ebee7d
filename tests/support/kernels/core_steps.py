"""Loads tiny models on the C core and feeds them steps, as a runner would."""

import random
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import RunnerConfig
from kvrelay.common.runner.load import load_model
from kvrelay.kernels.executor import Executor, PoolShape, StateShape
from kvrelay.kernels.interface import Batch, Ranks
from support.link_ends import until
from support.models.checkpoints import oracle_model, tiny_checkpoint

SPARE_STATES = 8


class Chunk(NamedTuple):
    row: int
    start: int
    tokens: Sequence[int]
    # With recurrent states: the block to start from, if not the row's own, and by position the
    # blocks that get the state after that token.
    source: int | None = None
    snapshots: Mapping[int, int] = {}


def int32(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def random_tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(380), k=count)


def odd_checkpoint(heads: int = 6, kv_heads: int = 2, head_dim: int = 22) -> Path:
    """No dimension is a whole number of vectors."""
    return tiny_checkpoint(
        "qwen3",
        "bfloat16",
        vocab_size=389,
        hidden_size=43,
        intermediate_size=77,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
    )


def odd_experts() -> Path:
    """Likewise, with more experts than a vector holds, and a dense layer before them."""
    sizes = {"vocab_size": 389, "hidden_size": 43, "moe_intermediate_size": 38}
    experts = {"num_experts": 19, "norm_topk_prob": True, "mlp_only_layers": [0]}
    return tiny_checkpoint("qwen3_moe", "bfloat16", **sizes, **experts)


def windowed(window: int) -> Path:
    return tiny_checkpoint("mistral", sliding_window=window)


def load_oracle(folder: Path) -> torch.nn.Module:
    # The grouped form of the experts refuses odd sizes.
    settings = {"dtype": torch.float32, "experts_implementation": "eager"}
    return oracle_model(folder, **settings).requires_grad_(False)


class Steps:
    """A model whose pools are full of NaN and dealt out to `rows` sequences in a shuffled order.

    Of recurrent states each row has one, and the blocks below `SPARE_STATES` are left over.
    """

    def __init__(self, model: Executor, rows: int = 1, length: int = 1024, seed: int = 0) -> None:
        self.model, self.bounded = model, model._bounded_shape
        self.block_size = model._pool_shape.block_size
        self.tables = _shuffled(range(rows * -(-length // self.block_size)), seed).view(rows, -1)
        self.bounded_tables, bounded_blocks = None, 0
        if isinstance(self.bounded, PoolShape):
            bounded_blocks = self.tables.numel()
            self.bounded_tables = _shuffled(range(bounded_blocks), seed + 100).view(rows, -1)
        elif self.bounded:
            bounded_blocks = SPARE_STATES + rows
            own = _shuffled(range(SPARE_STATES, bounded_blocks), seed)
            self.bounded_tables = torch.stack([own, own], dim=1)
        model.allocate_pool(self.tables.numel(), bounded_blocks)
        self.poison(self.tables.flatten())
        if self.bounded:
            self.poison(int32(range(bounded_blocks)), bounded=True)

    def poison(self, blocks: Tensor, bounded: bool = False) -> None:
        store = self.model.bounded if bounded else self.model
        nans = torch.full((len(blocks), store.block_bytes), 255, dtype=torch.uint8)
        store.scatter_blocks(blocks, nans)

    def batch(self, chunks: Sequence[Chunk]) -> Batch:
        places = [(c, c.start + i) for c in chunks for i in range(len(c.tokens))]

        def slots(tables: Tensor) -> Tensor:
            size, blocks = self.block_size, tables.tolist()
            return int32([blocks[c.row][at // size] * size + at % size for c, at in places])

        bounded_slots, bounded_tables = None, self.bounded_tables
        if isinstance(self.bounded, StateShape):
            bounded_slots = int32([chunk.snapshots.get(at, -1) for chunk, at in places])
            bounded_tables = bounded_tables.clone()
            for chunk in chunks:
                if chunk.source is not None:
                    bounded_tables[chunk.row, 0] = chunk.source
        elif self.bounded:
            bounded_slots = slots(bounded_tables)
        return Batch(
            tokens=int32([token for chunk in chunks for token in chunk.tokens]),
            positions=int32([position for _, position in places]),
            slots=slots(self.tables),
            rows=int32([chunk.row for chunk in chunks]),
            offsets=int32([0, *accumulate(len(chunk.tokens) for chunk in chunks)]),
            block_tables=self.tables,
            num_decodes=0,
            longest_chunk=max(len(chunk.tokens) for chunk in chunks),
            bounded_slots=bounded_slots,
            bounded_tables=bounded_tables,
        )

    def hidden(self, *chunks: Chunk, keep: Sequence[int] | None = None) -> Tensor:
        return self.model.forward(self.batch(chunks), None if keep is None else int32(keep))

    def logits(self, *chunks: Chunk, keep: Sequence[int] | None = None) -> Tensor:
        return self.model.logits(self.hidden(*chunks, keep=keep))


class Stepper(Steps):
    """The steps of a checkpoint."""

    def __init__(
        self,
        folder: Path,
        rows: int = 1,
        length: int = 1024,
        seed: int = 0,
        ranks: Ranks | None = None,
        **settings: Any,
    ) -> None:
        config = RunnerConfig(model=resolve_model(str(folder)), **settings)
        super().__init__(load_model(config, "cpu", ranks), rows, length, seed)


def _shuffled(blocks: range, seed: int) -> Tensor:
    order = list(blocks)
    random.Random(seed).shuffle(order)
    return int32(order)


def thread_ids() -> set[int]:
    return {thread.id for thread in psutil.Process().threads()}


def helpers_since(before: set[int], most: int) -> set[int]:
    """Threads that read the checkpoint stay listed for a moment after they are joined."""
    until(lambda: len(thread_ids() - before) <= most)
    return thread_ids() - before


def is_asleep(thread: int) -> bool:
    return psutil.Process(thread).status() == psutil.STATUS_SLEEPING


def same_bits(a: Tensor, b: Tensor) -> bool:
    return bool(a.isfinite().all()) and torch.equal(a.view(torch.int32), b.view(torch.int32))
