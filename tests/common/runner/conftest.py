import pytest
import torch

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
