"""What the runner asks of a device, seen on tensors that have no data for the host to read."""

import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvrelay.common.runner import runner as runner_module
from kvrelay.common.runner.runner import ModelRunner
from kvrelay.common.runner.stream import CudaStream
from kvrelay.common.runner.warm_up import warm_up
from support.fake_graphs import FakeCuda
from support.models.driving import (
    GREEDY,
    Driver,
    Seq,
    TableModel,
    config_for,
    described_model,
    mask_of,
    run_plan,
)

VOCAB = 64
MODEL = described_model(VOCAB, VOCAB - 3)
CONFIG = config_for(MODEL, device="meta", max_model_len=4096, num_blocks=4096, max_drafts=5)


class Watch(TorchDispatchMode):
    """Lists the device's work, and refuses any that would make the host wait on a GPU."""

    def __init__(self):
        super().__init__()
        self.work = []
        self.uploaded_bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_device = [tensor.is_meta for tensor in tensors]
        if func is torch.ops.aten.copy_.default and on_device[0] != on_device[1]:
            assert args[2:] == (True,), "a blocking copy"
            self.work.append("up" if on_device[0] else "down")
            self.uploaded_bytes += args[1].nbytes * on_device[0]
            return args[0] if on_device[0] else args[0].zero_()
        assert all(on_device) or not any(on_device), f"{func} takes a tensor from the host"
        result = func(*args, **(kwargs or {}))
        if any(on_device):
            assert all(tensor.is_meta for tensor in tree_leaves(result))
            if not func.is_view:
                self.work.append(func.overloadpacket.__name__)
        return result


class Hollow(TableModel):
    """Does no work of its own, so that all of it is the runner's."""

    def __init__(self):
        super().__init__(torch.empty(CONFIG.max_step_tokens, VOCAB, device="meta"), self._sample)
        self._tokens = torch.empty(CONFIG.max_samples, dtype=torch.int32, device="meta")

    def forward(self, batch, keep):
        return self.table[: len(batch.tokens if keep is None else keep)]

    def logits(self, hidden):
        return hidden

    def _sample(self, logits, rows, positions, params):
        return self._tokens[: len(logits)]

    def gather_blocks(self, blocks, out):
        assert blocks.is_meta and out.is_meta

    scatter_blocks = gather_blocks


@pytest.fixture
def runner(monkeypatch, closing):
    FakeCuda(monkeypatch)
    monkeypatch.setattr(runner_module, "open_stream", CudaStream)
    return closing(ModelRunner(Hollow(), CONFIG))


def watch_decode(runner, sampling, context, mask=None):
    driver = Driver(runner)
    seqs = [Seq([1] * context, sampling, row, computed=context - 1) for row in range(4)]
    with Watch():
        run_plan(runner, driver.plan(seqs)[0])
    with Watch() as watch:
        run_plan(runner, driver.plan(seqs)[0], {0: mask} if mask else {})
    return watch


def test_no_path_reads_the_device_or_mixes_in_a_host_tensor(runner):
    with Watch() as watch:
        warm_up(runner, CONFIG, [1, 16], [], deep=True)
    assert {"topk", "scatter_add_", "masked_fill_", "index_put_"} <= set(watch.work)


def test_a_plain_decode_is_one_copy_each_way_and_two_launches(runner):
    expired = replace(GREEDY, temperature=1.0, top_p=0.5, min_tokens=1, stop_token_ids=(2,))
    assert watch_decode(runner, expired, 9).work == ["up", "index_select", "index_copy_", "down"]


def test_new_blocks_add_one_launch(runner):
    work = watch_decode(runner, GREEDY, 8).work
    assert work == ["up", "index_copy_", "index_select", "index_copy_", "down"]


def test_a_decode_with_every_feature_costs_the_same_in_a_long_context(runner):
    sampling = replace(
        GREEDY, repetition_penalty=1.2, frequency_penalty=1.0, logit_bias={3: 1.0}, logprobs=2
    )
    short, long = (watch_decode(runner, sampling, n, mask_of([1], VOCAB)) for n in (9, 4001))
    assert (short.work, short.uploaded_bytes) == (long.work, long.uploaded_bytes)
    assert short.work.count("up") == 2


def test_a_drafters_decode_adds_only_what_its_confidence_takes(runner):
    assert watch_decode(runner, replace(GREEDY, logprobs=0), 9).work == [
        *("up", "index_select"),
        *("index_select", "log_softmax"),
        "index_copy_",
        *("index_select", "gather", "down"),
        "down",
    ]


def watch_verify(runner, sampling, rows, drafts, mask=None):
    driver = Driver(runner)
    seqs = [Seq([1] * 8, sampling, row, output=[1], computed=8) for row in range(rows)]
    with Watch():
        driver.verify({seq: [1] * drafts for seq in seqs})  # every sample is 0
    with Watch() as watch:
        driver.verify({seq: [1] * drafts for seq in seqs}, lambda *_: mask)
    return watch


def test_a_plain_verify_is_one_copy_each_way_and_one_launch(runner):
    assert watch_verify(runner, GREEDY, 2, 2).work == ["up", "index_copy_", "down"]


def test_the_largest_verify_takes_the_launches_and_copies_of_the_smallest(runner):
    sampling = replace(GREEDY, frequency_penalty=1.0, logit_bias={3: 1.0}, logprobs=2)
    mask = mask_of([0], VOCAB)
    least = watch_verify(runner, sampling, 1, 1, mask)
    most = watch_verify(runner, sampling, CONFIG.max_rows, CONFIG.max_drafts, mask)
    assert most.work == least.work and least.work.count("up") == 2
