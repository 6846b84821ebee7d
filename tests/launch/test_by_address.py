"""A proxy and workers on separate hosts, which here are network namespaces."""

import contextlib

import pytest

from support.cluster import until
from support.gates import Gates
from support.models.checkpoints import tiny_checkpoint

SECRET = {"KVRELAY_CLUSTER_SECRET": "correct horse battery staple"}
PROMPT = list(range(5, 75))


def start_worker(host, proxy_host, role, env):
    flags = ["--role", role, "--join", f"{proxy_host.address}:8100", "--device", "cpu"]
    return host.kvrelay("worker", tiny_checkpoint("llama"), *flags, "--threads", 1, env=env)


@pytest.fixture(scope="module")
def gates(tmp_path_factory):
    return Gates(tmp_path_factory.mktemp("gates"))


@pytest.fixture(scope="module")
def _cluster(network, gates):
    front, prefill, decode = network.hosts
    model = tiny_checkpoint("llama")
    flags = f"--listen {front.address}:8100 --prefill 1 --decode 1 --worker-timeout 3"
    proxy = front.kvrelay("proxy", model, *flags.split(), env=SECRET)
    for host, role in [(prefill, "prefill"), (decode, "decode")]:
        start_worker(host, front, role, {**SECRET, **gates.env})
    proxy.wait_for("curl ")
    assert prefill.name in proxy.output and decode.name in proxy.output
    return front.client(model)


@pytest.fixture
def cluster(_cluster):
    _cluster.wait_ready(2)
    yield _cluster
    _cluster.wait_clean()


def test_they_serve_together_and_kv_crosses_the_network(cluster):
    assert len(cluster.tokens(PROMPT[::-1], 12)) == 12
    (prefill,), (decode,) = cluster.workers("prefill"), cluster.workers("decode")
    assert (prefill["host"], decode["host"]) == ("beta", "gamma")
    assert decode["kv_bytes_received"] > 0 and decode["tokens_prefilled"] == 0


def test_a_worker_without_the_secret_is_refused(network, cluster):
    front, host, _ = network.hosts
    without = start_worker(host, front, "decode", {"KVRELAY_CLUSTER_SECRET": ""})
    wrong = start_worker(host, front, "decode", {"KVRELAY_CLUSTER_SECRET": "another long secret"})
    for program, cause in [(without, "needs a cluster secret"), (wrong, "secret differs")]:
        assert program.process.wait(240) == 1
        last = program.output.splitlines()[-1]
        assert last.startswith("kvrelay: error:") and cause in last
    assert len(cluster.workers()) == 2


def test_a_partition_in_mid_stream_fails_over_and_the_worker_rejoins(network, cluster, gates):
    sampling = {"temperature": 0.9, "seed": 7}
    expected = cluster.tokens(PROMPT, 400, **sampling)
    (decode,) = cluster.workers("decode")
    failovers = cluster.describe()["counters"]["failovers"]
    tokens = []
    with contextlib.ExitStack() as partition:
        with gates.slow():
            events = cluster.stream(PROMPT, 400, **sampling)
            while len(tokens) < 5:
                tokens += next(events)["choices"][0]["token_ids"]
            partition.enter_context(network.cut_off(network.hosts[2]))
        tokens += [token for event in events for token in event["choices"][0]["token_ids"]]
        assert tokens == expected
        assert cluster.describe()["counters"]["failovers"] == failovers + 1
        assert not cluster.workers("decode")

    cluster.wait_ready(2)
    (healed,) = cluster.workers("decode")
    assert healed["pid"] == decode["pid"] and healed["id"] != decode["id"]
    cluster.tokens(PROMPT[10:])
    assert cluster.total("kv_bytes_received") > healed["kv_bytes_received"]


def test_workers_that_cannot_reach_each_other_give_up_their_idle_link(network, cluster):
    expected = cluster.tokens(PROMPT, 20)
    with network.kept_apart(*network.hosts[1:]):
        until(lambda: not [x for x in cluster.describe()["links"] if x["state"] == "up"], "no link")
        assert cluster.tokens(PROMPT, 20) == expected
        assert len(cluster.workers()) == 2
