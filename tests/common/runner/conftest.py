import pytest
import torch

from kvrelay.common.runner import runner as runner_module
from kvrelay.common.runner.stream import CudaStream
from support.fake_graphs import FakeCuda
from support.kernels.interpreter import quick_interpreter  # noqa: F401


@pytest.fixture
def closing():
    """Closes the runners that it is given, and undoes their choice of torch's thread count."""
    runners, threads = [], torch.get_num_threads()

    def keep(runner):
        runners.append(runner)
        return runner

    yield keep
    for runner in runners:
        runner.close()
    torch.set_num_threads(threads)


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(runner_module, "open_stream", CudaStream)
    fake = FakeCuda(monkeypatch)
    fake.capture_triton_launches()
    return fake
