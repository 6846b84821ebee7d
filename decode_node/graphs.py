"""CUDA graphs of decode steps, by padded batch size, and of short mixed steps, by padded tokens."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# A longer step keeps the GPU busy for as long as Python takes to launch it.
MAX_GRAPH_TOKENS = 512


def graph_sizes(max_rows: int) -> list[int]:
    """1, 2, 4, the multiples of 8, and `max_rows` itself."""
    return _up_to(max_rows, 1, 2, 4, *range(8, max_rows, 8))


def token_buckets(max_step_tokens: int) -> list[int]:
    """16, 32, 48 and the multiples of 32, up to `MAX_GRAPH_TOKENS` or a smaller budget."""
    most = min(max_step_tokens, MAX_GRAPH_TOKENS)
    return _up_to(most, 16, 32, 48, *range(64, most, 32))


def _up_to(most: int, *sizes: int) -> list[int]:
    return [size for size in sizes if size < most] + [most]


@dataclass(frozen=True, slots=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    output: Tensor  # each replay writes it again

    def replay(self) -> Tensor:
        self.graph.replay()
        return self.output


class StepGraphs:
    """The runner's `Graphs`, on the current device and in one memory pool.

    A decode step is captured as two graphs, split at the hidden states, so that a step with a
    grammar or penalties replays the layers and samples eagerly. Splitting at the logits would keep
    a vocabulary's worth of memory alive for every row of every size. A mixed step's graph has only
    the layers, since its bucket does not tell how many tokens are sampled.
    """

    def __init__(self, max_rows: int, max_step_tokens: int) -> None:
        self.sizes = graph_sizes(max_rows)
        self.buckets = token_buckets(max_step_tokens)
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # the default stream cannot capture
        self._forward: dict[int, _Captured] = {}
        self._sample: dict[int, _Captured] = {}
        self._mixed: dict[int, _Captured] = {}

    def padded(self, count: int) -> int:
        return self.sizes[bisect_left(self.sizes, count)]

    def bucket(self, tokens: int) -> int | None:
        index = bisect_left(self.buckets, tokens)
        return self.buckets[index] if index < len(self.buckets) else None

    def capture(
        self, size: int, forward: Callable[[], Tensor], sample: Callable[[Tensor], Tensor]
    ) -> None:
        assert all(size < done for done in self._forward), (
            "smaller graphs reuse larger ones' memory"
        )
        self._warm(lambda: sample(forward()))
        self._forward[size] = first = self._record(forward)
        self._sample[size] = self._record(lambda: sample(first.output))

    def capture_mixed(self, bucket: int, forward: Callable[[], Tensor]) -> None:
        assert all(bucket < done for done in self._mixed), (
            "smaller graphs reuse larger ones' memory"
        )
        self._warm(forward)
        self._mixed[bucket] = self._record(forward)

    def forward(self, size: int) -> Tensor:
        return self._forward[size].replay()

    def sample(self, size: int) -> Tensor:
        return self._sample[size].replay()

    def forward_mixed(self, bucket: int) -> Tensor:
        return self._mixed[bucket].replay()

    def close(self) -> None:
        self._sample.clear()
        self._forward.clear()
        self._mixed.clear()

    def _warm(self, work: Callable[[], Tensor]) -> None:
        """Kernels compile and load on first use, and cuBLAS allocates a workspace for a stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.current_stream().wait_stream(self._stream)

    def _record(self, work: Callable[[], Tensor]) -> _Captured:
        graph = torch.cuda.CUDAGraph()
        # Other threads of the process may go on using CUDA meanwhile.
        with torch.cuda.graph(
            graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
        ):
            output = work()
        return _Captured(graph, output)
