"""Runs a few operations on the C core, with inputs that each token looks up in a table."""

import random
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvrelay.kernels.cpu.build import load_core
from kvrelay.kernels.cpu.executor import CpuExecutor
from kvrelay.kernels.executor import BoundedShape, PoolShape
from kvrelay.kernels.interface import Ranks
from support.kernels.core_steps import Chunk, Steps, same_bits

VOCAB = 380
UNUSED_POOL = PoolShape(caches=1, kv_heads=1, head_dim=2, block_size=16, dtype=torch.float32)
_load_core = cache(load_core)


def noise(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash((seed, *shape))))


class Program:
    """What a test's forward pass is given: the operations, and ways to make their arguments."""

    def __init__(self, executor: CpuExecutor, ops: Any) -> None:
        self.executor, self.ops = executor, ops

    def rows(self, table: Tensor) -> Any:
        """table: [VOCAB, width]."""
        return self.ops.embed(self.matrix(table), 0)

    def matrix(self, values: Tensor) -> Any:
        return self.executor.take_matrix(values.clone(), None, None)


def on_core(
    forward: Callable[[Program], Any],
    width: int,
    pool: PoolShape = UNUSED_POOL,
    bounded: BoundedShape | None = None,
    *,
    threads: int = 2,
    ranks: Ranks | None = None,
    logit_cap: float = 0,
    **steps: int,
) -> Steps:
    """width: of the result. The head is the identity, so logits are that result, capped."""
    core = _load_core()
    executor = CpuExecutor(core, threads, pool, VOCAB, torch.float32, ranks, bounded=bounded)
    head = executor.take_matrix(torch.eye(width), None, None)
    executor.set_forward(lambda ops: forward(Program(executor, ops)), head, logit_cap)
    result = Steps(executor, **steps)
    result.forward = forward  # it holds vectors that the core reads in place
    return result


def assert_any_batches_give(
    steps: Steps, prompts: Sequence[Sequence[int]], expected: Sequence[Tensor], seed: int
) -> None:
    """Runs the prompts in random chunks beside each other, and keeps random tokens' logits."""
    chance, done = random.Random(seed), [0] * len(prompts)
    while waiting := [row for row, prompt in enumerate(prompts) if done[row] < len(prompt)]:
        chunks = []
        for row in chance.sample(waiting, chance.randint(1, len(waiting))):
            count = chance.choice([1, 1, 1, 2, 3, 5, 16, 17, chance.randint(1, 200)])
            chunks.append(Chunk(row, done[row], prompts[row][done[row] :][:count]))
            done[row] += len(chunks[-1].tokens)
        wanted = torch.cat([expected[c.row][c.start :][: len(c.tokens)] for c in chunks])
        keep = sorted(chance.sample(range(len(wanted)), chance.randint(0, len(wanted))))
        assert same_bits(steps.logits(*chunks, keep=keep).flatten(), wanted[keep].flatten())
