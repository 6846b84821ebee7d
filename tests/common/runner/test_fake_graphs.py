"""The fake of graph capture catches the faults that it is there for."""

import pytest
import torch

from support.fake_graphs import CaptureError, FakeCuda


@pytest.fixture(autouse=True, params=[False, True], ids=["plain", "inference"])
def _fake_cuda(request, monkeypatch):
    FakeCuda(monkeypatch)
    with torch.inference_mode(request.param):
        yield


def capture(work, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        return graph, work()


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x[0].item(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.numpy(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x[: x.long().max()],
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 0),
        lambda x: x + torch.tensor([1.0]),
        lambda x: x[[0, 1]],
    ],
)
def test_the_host_is_out_of_reach(work):
    x = torch.ones(3)
    with pytest.raises(CaptureError):
        capture(lambda: work(x))


def test_capture_computes_nothing_and_replay_reads_the_buffers_afresh():
    x, total = torch.ones(2, 2), torch.zeros(4)
    graph, y = capture(lambda: total.add_(x.T.reshape(4)).double() * 2)
    assert not total.any() and y.isnan().all()
    graph.replay()
    x[0, 1] = 5
    graph.replay()
    assert y.tolist() == [4, 4, 12, 4]


def test_scalars_shapes_and_addresses_are_frozen():
    step = {"x": torch.ones(4), "scale": 2, "count": 2}
    graph, y = capture(lambda: step["x"][: step["count"]] * step["scale"])
    step.update(x=torch.zeros(4), scale=3, count=3)
    graph.replay()
    assert y.tolist() == [2, 2]


def test_a_replay_ruins_the_results_of_later_graphs_in_its_pool():
    x, pool = torch.ones(2), torch.cuda.graph_pool_handle()
    (first, _), (second, y) = capture(lambda: x + 1, pool), capture(lambda: x + 2, pool)
    second.replay()
    assert y.tolist() == [3, 3]
    first.replay()
    assert y.isnan().all()
