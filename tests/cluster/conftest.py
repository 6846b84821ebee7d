import random

import pytest

from support.cluster import Cluster
from support.gates import Gates
from support.models.checkpoints import TOKENIZER_SIZE, tiny_checkpoint


@pytest.fixture
def text(request):
    """Makes prompts that no other test has sent."""
    dice = random.Random(request.node.nodeid)
    return lambda length: [dice.randrange(4, TOKENIZER_SIZE) for _ in range(length)]


@pytest.fixture(scope="session")
def gates(tmp_path_factory):
    return Gates(tmp_path_factory.mktemp("gates"))


@pytest.fixture(scope="session")
def _tight(gates):
    flags = (
        "--num-blocks 30 --prefill-max-num-batched-tokens 17 --decode-max-num-seqs 6 "
        "--worker-timeout 2 --max-tries 3 --max-requests 40 --no-worker-timeout 30"
    )
    with Cluster(tiny_checkpoint("llama"), *flags.split(), env=gates.env) as cluster:
        yield cluster


@pytest.fixture
def tight(_tight):
    """The model of `tiny_cluster`, on pools of 480 tokens, in chunks of a block and a token."""
    _tight.wait_ready(2)
    yield _tight
    _tight.wait_clean()
