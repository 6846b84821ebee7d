"""Nobody waits, errors arrive, and buffers are not reused early, on each kind of stream."""

import threading

import pytest
import torch

from kvrelay.common.engine.step import StepPlan, StepResult
from kvrelay.common.runner import block_copies
from kvrelay.common.runner import runner as runner_module
from kvrelay.common.runner.runner import ModelRunner
from kvrelay.common.runner.staging import Staging, send
from kvrelay.common.runner.stream import CudaStream
from support.fake_graphs import FakeCuda, FakeEvent
from support.models.driving import Driver, Seq, TableModel, config_for, described_model, run_plan

CONFIG = config_for(described_model(32, 32))
COUNTING = torch.eye(32).roll(1, 1)  # token t is followed by t + 1


class Gated(TableModel):
    def __init__(self, gate):
        super().__init__(COUNTING)
        self._gate = gate

    def forward(self, batch, keep):
        assert self._gate.wait(timeout=60)
        return super().forward(batch, keep)


@pytest.fixture(params=["host", "cuda", "cuda, where the host waits for other ranks"])
def rig(request, monkeypatch, closing):
    """A runner, and a flag without which its device makes no progress."""
    if request.param == "cuda":
        monkeypatch.setattr(runner_module, "open_stream", CudaStream)
        running, model = FakeCuda(monkeypatch).device_running, TableModel(COUNTING)
    elif request.param == "host":
        running = threading.Event()
        model = Gated(running)
    else:
        running = FakeCuda(monkeypatch).device_running
        model = Gated(running)
    running.set()
    yield closing(ModelRunner(model, CONFIG, host_waits="waits" in request.param)), running
    running.set()


def start(driver, seqs):
    plan, _ = driver.plan(seqs)
    driver.runner.forward(plan)
    return driver.runner.sample(plan, {})


def test_two_steps_start_while_the_device_is_busy(rig):
    runner, running = rig
    driver, seqs = Driver(runner), [Seq([3, 4], row=2), Seq([20], row=0)]
    running.clear()
    futures = [start(driver, seqs), start(driver, seqs)]
    assert not any(future.done() for future in futures)
    running.set()
    assert [future.result().tokens for future in futures] == [[21, 5], [6, 22]]


def test_a_third_step_waits_rather_than_overwrite_the_first(rig):
    runner, running = rig
    driver, seqs = Driver(runner), [Seq([3, 4])]
    running.clear()
    futures = [start(driver, seqs), start(driver, seqs)]
    release = threading.Timer(0.05, running.set)
    release.start()
    futures.append(start(driver, seqs))
    assert futures[0].done()
    assert [future.result().tokens for future in futures] == [[5], [6], [7]]


@pytest.mark.parametrize("method", ["forward", "logits", "sample"])
def test_an_error_of_the_model_reaches_the_future(rig, monkeypatch, method):
    runner, _ = rig
    with monkeypatch.context() as patch:
        patch.setattr(runner.model, method, lambda *args: 1 / 0)
        assert isinstance(start(Driver(runner), [Seq([1, 2])]).exception(), ZeroDivisionError)
    assert Driver(runner).generate([Seq([7, 8])], 3) == [[9, 10, 11]]


def test_a_broken_plan_or_mask_fails_its_future_and_not_the_call(rig):
    runner, _ = rig
    good, _ = Driver(runner).plan([Seq([1, 2])])
    broken = StepPlan(table_writes=[(CONFIG.max_rows, 0, 0)])
    for plan, masks, error in [(broken, {}, IndexError), (good, {0: b"\xff"}, ValueError)]:
        runner.forward(plan)
        assert isinstance(runner.sample(plan, masks).exception(), error)


@pytest.mark.parametrize("method", ["record", "synchronize"])
def test_an_error_of_the_device_reaches_the_future(monkeypatch, closing, method):
    FakeCuda(monkeypatch)
    monkeypatch.setattr(runner_module, "open_stream", CudaStream)
    monkeypatch.setattr(FakeEvent, method, lambda event: 1 / 0)
    driver = Driver(closing(ModelRunner(TableModel(COUNTING), CONFIG)))
    assert isinstance(start(driver, [Seq([1])]).exception(), ZeroDivisionError)


def test_block_copies_act_as_if_made_one_by_one(monkeypatch, closing):
    monkeypatch.setattr(block_copies, "_SCRATCH_BYTES", 5 * TableModel.block_bytes)
    runner = closing(ModelRunner(TableModel(COUNTING), CONFIG))
    generator = torch.Generator().manual_seed(0)
    copies = [tuple(pair) for pair in torch.randint(24, (40, 2), generator=generator).tolist()]
    expected = runner.model.pool.tolist()
    for source, destination in copies:
        expected[destination] = expected[source]
    assert run_plan(runner, StepPlan(block_copies=copies)) == StepResult([])
    assert runner.model.pool.tolist() == expected


def test_arrays_are_aligned_and_travel_together_unless_they_overflow():
    staging = Staging(torch.zeros(96, dtype=torch.uint8), result_bytes=16)
    arrays = [([1, 2, 3], torch.uint8), ([4] * 5, torch.int32), ([2**40], torch.int64)]
    tensors = [staging.put(*array) for array in arrays]
    together = staging.seal()
    arrays += [([0.5] * 99, torch.float32), ([6], torch.int32)]
    tensors += [staging.put(*array) for array in arrays[3:]]
    later = staging.seal()
    assert (len(together), len(later)) == (1, 2)
    send(together + later)
    assert all(tensor.data_ptr() % 16 == 0 for tensor in tensors)
    fetched = [staging.fetch(tensor) for tensor in tensors]
    assert [array.tolist() for array in fetched] == [values for values, _ in arrays]
