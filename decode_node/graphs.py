"""CUDA graphs of the decode step, for each padded batch size."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


def graph_sizes(max_rows: int) -> list[int]:
    """1, 2, 4, the multiples of 8, and `max_rows` itself."""
    return [size for size in (1, 2, 4, *range(8, max_rows, 8)) if size < max_rows] + [max_rows]


@dataclass(frozen=True, slots=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    output: Tensor  # each replay writes it again

    def replay(self) -> Tensor:
        self.graph.replay()
        return self.output


class DecodeGraphs:
    """The runner's `Graphs`, on the current device and in one memory pool.

    A step is captured as two graphs, split at the hidden states, so that a step with a grammar
    or penalties replays the layers and samples eagerly. Splitting at the logits would keep a
    vocabulary's worth of memory alive for every row of every size.
    """

    def __init__(self, max_rows: int) -> None:
        self.sizes = graph_sizes(max_rows)
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # the default stream cannot capture
        self._forward: dict[int, _Captured] = {}
        self._sample: dict[int, _Captured] = {}

    def padded(self, count: int) -> int:
        return self.sizes[bisect_left(self.sizes, count)]

    def capture(
        self, size: int, forward: Callable[[], Tensor], sample: Callable[[Tensor], Tensor]
    ) -> None:
        assert all(size < done for done in self._forward), (
            "smaller graphs reuse larger ones' memory"
        )
        # Kernels compile and load on first use, and cuBLAS allocates a workspace for each stream.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            sample(forward())
        torch.cuda.current_stream().wait_stream(self._stream)
        self._forward[size] = first = self._record(forward)
        self._sample[size] = self._record(lambda: sample(first.output))

    def forward(self, size: int) -> Tensor:
        return self._forward[size].replay()

    def sample(self, size: int) -> Tensor:
        return self._sample[size].replay()

    def close(self) -> None:
        self._sample.clear()
        self._forward.clear()

    def _record(self, work: Callable[[], Tensor]) -> _Captured:
        graph = torch.cuda.CUDAGraph()
        # Other threads of the process may go on using CUDA meanwhile.
        with torch.cuda.graph(
            graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
        ):
            output = work()
        return _Captured(graph, output)
