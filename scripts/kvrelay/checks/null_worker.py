"""A real worker whose model computes nothing: `python -m kvrelay.checks.null_worker PACE`.

Its settings come on standard input. All its CPU time is a step's CPU overhead.
"""

import sys
import time

import msgspec
import torch
from torch import Tensor

from kvrelay.checks.null_cluster import Pace
from kvrelay.common.config import RunnerConfig
from kvrelay.common.models.spec import ModelSpec
from kvrelay.common.runner.runner import ModelRunner
from kvrelay.kernels.interface import Batch, SamplingRows
from kvrelay.process.lifecycle import print_error, run_then_exit
from kvrelay.worker.leader import WorkerSpec, run_worker

WORDS = range(2000, 3000)  # ids that are ordinary text in a real vocabulary


class NullStore:
    """A pool that holds nothing."""

    block_bytes = 16

    def gather_blocks(self, blocks: Tensor, out: Tensor) -> None:
        """The staging buffer is sent as it is."""

    def scatter_blocks(self, blocks: Tensor, data: Tensor) -> None:
        """What arrives is dropped."""

    def gather_heads(self, blocks: Tensor, heads: range, out: Tensor) -> None:
        """As for whole blocks."""

    def scatter_heads(self, blocks: Tensor, heads: range, data: Tensor) -> None:
        """As for whole blocks."""


class NullModel(NullStore):
    """Sleeps through a decode step, as the host does while a GPU runs it."""

    kv_layout = "null"

    def __init__(self, spec: ModelSpec, pace: Pace) -> None:
        self.bounded = NullStore() if spec.pools.bounded else None
        self._logits = torch.zeros(1, spec.vocab_size)
        self._pace = pace

    def allocate_pool(self, num_blocks: int, bounded_blocks: int = 0) -> None:
        """The null model has no KV."""

    def forward(self, batch: Batch, keep: Tensor | None) -> Tensor:
        if batch.num_decodes not in (0, self._pace.unpaced_batch_size):
            time.sleep(self._pace.step_s)
        return torch.empty(len(batch.tokens if keep is None else keep), 1)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits.expand(len(hidden), -1)

    def sample(
        self, logits: Tensor, rows: Tensor, positions: Tensor, params: SamplingRows
    ) -> Tensor:
        return positions % len(WORDS) + WORDS.start


def main() -> None:
    spec = msgspec.json.decode(sys.stdin.buffer.read(), type=WorkerSpec)
    pace = msgspec.json.decode(sys.argv[1], type=Pace)
    torch.set_num_threads(1)

    def build(config: RunnerConfig) -> ModelRunner:
        return ModelRunner(NullModel(config.model.spec, pace), config)

    run_then_exit(lambda: run_worker(spec, False, build), print_error)


if __name__ == "__main__":
    main()
