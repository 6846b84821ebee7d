"""Fixtures that several test folders share."""

import os
import signal

import pytest
import torch

# A shell starts a background job with Ctrl-C ignored, which the tests' servers would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Links that keep the first release's commands working. Their tests are found at the links' targets.
collect_ignore = ["api", "operations"]

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported


def pytest_addoption(parser):
    parser.addoption("--full-chaos", action="store_true", help="2,000 requests and 50 faults")
    parser.addoption("--long", action="store_true", help="also run the tests marked long")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("runs with --long")


@pytest.fixture(scope="session")
def tiny_cluster():
    """One prefill and one decode worker on the tiny Llama."""
    from support.cluster import Cluster
    from support.models.checkpoints import tiny_checkpoint

    with Cluster(tiny_checkpoint("llama")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def smol_cluster():
    """One prefill and one decode worker on a real model."""
    from support.cluster import Cluster
    from support.models.checkpoints import SMOLLM

    with Cluster(SMOLLM, "--dtype", "float32") as cluster:  # the same on every processor
        yield cluster
