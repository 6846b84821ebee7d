"""Loads tiny models on the C core and feeds them steps, as a runner would."""

import random
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import RunnerConfig
from kvrelay.common.runner.load import load_model
from kvrelay.kernels.interface import Batch, Ranks
from support.link_ends import until
from support.models.checkpoints import tiny_checkpoint


class Chunk(NamedTuple):
    row: int
    start: int
    tokens: Sequence[int]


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
    return AutoModelForCausalLM.from_pretrained(folder, **settings).requires_grad_(False)


class Stepper:
    """A model whose pool is full of NaN and dealt out to `rows` sequences in a shuffled order."""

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
        self.model = load_model(config, "cpu", ranks)
        self.block_size = config.block_size
        blocks = list(range(rows * -(-length // config.block_size)))
        random.Random(seed).shuffle(blocks)
        self.tables = int32(blocks).view(rows, -1)
        self.model.allocate_pool(len(blocks))
        self.poison(int32(blocks))

    def poison(self, blocks: Tensor) -> None:
        nans = torch.full((len(blocks), self.model.block_bytes), 255, dtype=torch.uint8)
        self.model.scatter_blocks(blocks, nans)

    def batch(self, chunks: Sequence[Chunk]) -> Batch:
        size, tables = self.block_size, self.tables.tolist()
        places = [(c.row, c.start + i) for c in chunks for i in range(len(c.tokens))]
        return Batch(
            tokens=int32([token for chunk in chunks for token in chunk.tokens]),
            positions=int32([position for _, position in places]),
            slots=int32([tables[row][at // size] * size + at % size for row, at in places]),
            rows=int32([chunk.row for chunk in chunks]),
            offsets=int32([0, *accumulate(len(chunk.tokens) for chunk in chunks)]),
            block_tables=self.tables,
            num_decodes=0,
            longest_chunk=max(len(chunk.tokens) for chunk in chunks),
        )

    def logits(self, *chunks: Chunk, keep: Sequence[int] | None = None) -> Tensor:
        hidden = self.model.forward(self.batch(chunks), None if keep is None else int32(keep))
        return self.model.logits(hidden)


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
