import itertools
import os
from unittest import mock

import pytest

from support.fake_nccl import Fabric, FakeGpu
from support.link_ends import End, RemoteEnd


@pytest.fixture
def fabric():
    fabric = Fabric()
    yield fabric
    fabric.destroy()
    assert fabric.violations == []


@pytest.fixture
def make_end(fabric):
    """Makes ends whose pools all differ, on the CPU or on a fake GPU each."""
    ends, seeds = [], itertools.count()

    def make(fake_gpu: bool = False, **settings) -> End:
        ends.append(End(next(seeds), FakeGpu(fabric) if fake_gpu else "cpu", **settings))
        return ends[-1]

    with mock.patch.dict(os.environ):  # links on a GPU set NCCL's variables
        yield make
    for end in ends:
        end.shutdown()


@pytest.fixture
def make_remote():
    ends, seeds = [], itertools.count(100)

    def make(**settings) -> RemoteEnd:
        ends.append(RemoteEnd(seed=next(seeds), **settings))
        return ends[-1]

    yield make
    for end in ends:
        end.kill()
