"""The collectives, and what ranks agree on while they start. Each rank is a thread here."""

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.cuts import Shard
from kvrelay.common.parallel import ranks as ranks_module
from kvrelay.common.parallel.messages import Setup
from kvrelay.common.parallel.ranks import GlooRanks, NcclRanks, group_reserve_bytes, join_ranks
from kvrelay.common.parallel.rendezvous import RankLost, RendezvousStore
from kvrelay.common.runner import build
from kvrelay.common.runner.pool_size import PoolSize
from kvrelay.decode_node.graphs import StepGraphs
from kvrelay.worker import rank as rank_module
from support.fake_graphs import FakeCuda
from support.models.driving import TableModel, config_for, described_model
from support.models.ranks import on_ranks

MODEL = described_model(64, 64, heads=4, kv_heads=2)


def over_gloo(size, work):
    stores = [
        RendezvousStore(lambda entry: [s.set_local(entry) for s in stores]) for _ in range(size)
    ]
    joined = []  # a group that is freed hangs up on the others

    def run(rank):
        config = config_for(MODEL, shard=Shard(rank, size))
        joined.append(ranks := join_ranks(config, ("cpu",) * size, stores[rank]))
        return work(rank, ranks, stores[rank])

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, range(size)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_all_reduce_is_in_rank_order_whatever_the_batch(dtype):
    generator = torch.Generator().manual_seed(0)
    parts = torch.randn(4, 33, 50, generator=generator).mul(4).exp().to(dtype)
    expected = functools.reduce(torch.add, parts.float()).to(dtype)

    def work(rank, ranks, rendezvous):
        assert torch.equal(ranks.gather(parts[rank]), parts)
        return [ranks.sum(parts[rank, :rows].clone()) for rows in (33, 1, 0)]

    for whole, one, none in over_gloo(4, work):
        assert torch.equal(whole, expected) and torch.equal(one, expected[:1])
        assert none.shape == (0, 50)


def test_a_wait_for_a_rank_that_never_comes_ends_with_the_worker():
    def work(rank, ranks, rendezvous):
        if rank == 0:
            rendezvous.fail(RankLost("rank 1 was silent"))
            with pytest.raises(RankLost, match="silent"):
                ranks.sum(torch.ones(3))

    over_gloo(2, work)


def test_no_rank_starts_to_connect_before_all_have_their_device(monkeypatch):
    monkeypatch.setattr(rank_module, "join_ranks", lambda *_: pytest.fail("NCCL would hang here"))
    rendezvous = RendezvousStore(lambda entry: rendezvous.fail(ConfigError("There is no cuda:1")))
    setup = Setup(config_for(MODEL, shard=Shard(0, 2)), ("cpu", "cpu"), "127.0.0.1")
    with pytest.raises(ConfigError, match="no cuda:1"):
        rank_module.build_rank(setup, rendezvous)


def test_the_ranks_take_the_smallest_pool():
    def work(shard, ranks):
        config = config_for(MODEL, shard=shard, num_blocks=[9, 5][shard.rank], max_model_len=None)
        runner = build.build_runner(config, None, ranks)
        runner.close()
        return runner.num_blocks, runner.max_model_len, len(runner.notices)

    assert on_ranks(2, work) == [(5, 20, 0), (5, 20, 1)]


def test_ranks_that_share_a_gpu_say_so_and_capture_nothing(monkeypatch):
    FakeCuda(monkeypatch)
    monkeypatch.setattr(build, "select_device", lambda name: True)
    monkeypatch.setattr(build, "gpu_budget_bytes", lambda config: 1 << 30)
    monkeypatch.setattr(TableModel, "capturable", True, raising=False)
    monkeypatch.setattr(build, "load_model", lambda *_, **__: TableModel(torch.eye(64)))
    for name in ("reset_peak_memory_stats", "max_memory_reserved"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    pool = lambda config, *_: PoolSize(30 - config.shard.rank, 64)  # noqa: E731
    monkeypatch.setattr(build, "size_gpu_pool", pool)

    def work(rank, ranks, rendezvous):
        config = config_for(MODEL, shard=Shard(rank, 2), kernels="reference", max_model_len=64)
        with closing(build.build_runner(config, StepGraphs, ranks)) as runner:
            return runner

    for runner in over_gloo(2, work):
        assert (runner.graph_sizes, runner.num_blocks) == ([], 29)
        assert "share a GPU" in runner.notices[0]


def test_ranks_that_would_use_different_kernels_are_refused():
    def work(shard, ranks):
        config = config_for(MODEL, shard=shard, kernels=["cpu", "reference"][shard.rank])
        with pytest.raises(ConfigError, match="these would use cpu, reference"):
            build.build_runner(config, None, ranks)

    on_ranks(2, work)


@pytest.fixture
def nccl(monkeypatch):
    """Torch's `ProcessGroupNCCL`, for rank 0 of 3 whose peers hold 1 and -2**24."""

    def all_gather(out, x, options):
        assert options.asyncOp is False
        out.copy_(torch.stack([x, torch.ones_like(x), torch.full_like(x, -(2**24))]))

    def all_reduce(tensors, options):
        assert options.asyncOp is False
        tensors[0].add_(1 - 2**24)

    backend = mock.Mock()
    backend.return_value._allgather_base = all_gather
    backend.return_value.allreduce = all_reduce
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", backend, raising=False)
    return backend


@pytest.mark.parametrize(("deterministic", "total"), [(False, 1.0), (True, 0.0)])
def test_nccl_chooses_the_order_of_an_all_reduce_unless_it_is_deterministic(
    nccl, deterministic, total
):
    config = config_for(MODEL, shard=Shard(0, 3), deterministic=deterministic)
    rendezvous = RendezvousStore(print)
    assert (
        NcclRanks(config, rendezvous).sum(torch.full((2, 4), 2.0**24)).tolist() == [[total] * 4] * 2
    )
    rendezvous.on_failure()
    nccl.return_value.abort.assert_called_once()


def test_nccl_is_for_ranks_on_different_gpus(nccl, monkeypatch):
    monkeypatch.setattr(ranks_module, "GlooRanks", lambda config, rendezvous: GlooRanks)
    config = replace(config_for(MODEL), device="cuda:0")

    def uses_nccl(*devices):
        chosen = isinstance(join_ranks(config, devices, RendezvousStore(print)), NcclRanks)
        assert chosen == (group_reserve_bytes(devices) > 0)
        return chosen

    assert uses_nccl("cuda:0", "cuda:1") and not uses_nccl("cuda:0", "cuda:1", "cuda:0")
    monkeypatch.setenv("KVRELAY_NCCL_SHARE_GPU", "1")
    assert uses_nccl("cuda:0", "cuda:0") and not uses_nccl("cpu", "cpu")
