"""`kvrelay serve --launcher ray` on a real Ray cluster of two nodes. The tests share one server."""

import importlib.util
import signal

import pytest

from support.cluster import until
from support.fake_driver import build_driver, driver_env, write_torch
from support.gates import Gates
from support.ray_nodes import ray_env, start_node

pytestmark = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs Ray")

MODEL = "shape:tiny"
PROMPT = list(range(5, 75))


def serve(host, *flags):
    # The model's tokenizer is written to this cache, which no other host has.
    env = {**ray_env(host), "XDG_CACHE_HOME": str(host.scratch / "cache")}
    flags = ("--load-format", "dummy", "--launcher", "ray", *flags)
    return host.kvrelay("serve", MODEL, *flags, env=env)


def ours(host):
    lines = host.command_lines().items()
    return {pid: line for pid, line in lines if "-m kvrelay" in line or "ray::WorkerActor" in line}


@pytest.fixture(scope="module")
def gates(tmp_path_factory):
    return Gates(tmp_path_factory.mktemp("gates"))


@pytest.fixture(scope="module")
def nodes(network, gates):
    head, other, _ = network.hosts
    for starting in [start_node(host, head, cpus=2, env=gates.env) for host in (head, other)]:
        starting.wait_for("Ray runtime started")
    return {"alpha": head, "beta": other}


@pytest.fixture(scope="module")
def server(nodes):
    server = serve(nodes["alpha"], "--decode-max-num-seqs", 7)
    server.wait_for("curl ")
    return server


@pytest.fixture
def cluster(nodes, server):
    cluster = nodes["alpha"].client(MODEL)
    cluster.wait_ready(2)
    return cluster


def test_with_no_cluster_it_says_so_and_starts_none(network):
    lone = network.hosts[2]
    refused = serve(lone)
    assert refused.process.wait(240) == 1
    assert "kvrelay: error: found no running Ray cluster" in refused.output
    assert not any("raylet" in line for line in lone.command_lines().values())


@pytest.mark.long
def test_a_node_with_an_old_driver_is_named_before_the_model_is_looked_for(network, tmp_path):
    lone = network.hosts[2]
    write_torch(tmp_path, "2.13.0+cu130", "13.0")
    env = driver_env(build_driver(tmp_path)) | {"PYTHONPATH": str(tmp_path)}
    start_node(lone, lone, cpus=1, gpus=1, env=env).wait_for("Ray runtime started")
    refused = lone.kvrelay("serve", tmp_path / "no-model", "--launcher", "ray", env=ray_env(lone))
    assert refused.process.wait(240) == 1
    assert f"on node {lone.address}: the NVIDIA driver is too old" in refused.output


@pytest.mark.long
def test_a_worker_that_no_node_has_room_for_is_refused(nodes):
    refused = serve(nodes["alpha"], "--port", 0, "--decode-tensor-parallel-size", 4)
    assert refused.process.wait(240) == 1
    (line,) = refused.output.splitlines()
    assert "need 1 + 4 CPU" in line and "2 at 10.77.0.2" in line


def test_it_serves_from_both_nodes(cluster):
    assert len(cluster.tokens(PROMPT[::-1], 12)) == 12
    (prefill,), (decode,) = cluster.workers("prefill"), cluster.workers("decode")
    assert {prefill["host"], decode["host"]} == {"alpha", "beta"}
    assert decode["kv_bytes_received"] > 0 and decode["max_num_seqs"] == 7


def test_a_killed_worker_and_a_killed_actor_are_replaced(nodes, server, cluster, gates):
    sampling = {"temperature": 0.9, "seed": 7}
    expected = cluster.tokens(PROMPT, 400, **sampling)
    (prefill,), (decode,) = cluster.workers("prefill"), cluster.workers("decode")
    tokens = []
    with gates.slow():
        events = cluster.stream(PROMPT, 400, **sampling)
        while len(tokens) < 5:
            tokens += next(events)["choices"][0]["token_ids"]
        nodes[decode["host"]].run(f"kill -9 {decode['pid']}")
    tokens += [token for event in events for token in event["choices"][0]["token_ids"]]
    assert tokens == expected and cluster.describe()["counters"]["failovers"] == 1

    node = nodes[prefill["host"]]
    (actor,) = [pid for pid, line in ours(node).items() if "ray::WorkerActor" in line]
    node.run(f"kill -9 {actor}")
    until(lambda: prefill["pid"] not in ours(node), "the worker to end with its actor")
    server.wait_for("lost its actor")
    cluster.wait_ready(2)
    assert {w["id"] for w in cluster.workers()}.isdisjoint({prefill["id"], decode["id"]})
    assert "was ended by signal 9" in server.output
    assert cluster.tokens(PROMPT, 400, **sampling) == expected
    assert cluster.total("kv_bytes_received", "decode") > 0


def test_a_killed_driver_leaves_nothing_on_any_node(nodes, server, cluster):
    assert all(worker["pid"] in ours(nodes[worker["host"]]) for worker in cluster.workers())
    server.signal(signal.SIGKILL)
    until(lambda: not any(ours(node) for node in nodes.values()), "every process to end")


@pytest.mark.long
def test_each_node_finds_the_draft_model(nodes):
    drafting = ("-sc.model", MODEL, "-sc.num_speculative_tokens", 3, "-sc.adaptive", "false")
    server = serve(nodes["beta"], *drafting)
    server.wait_for("Speculation: up to 3 draft tokens from shape:tiny\n")
    cluster = nodes["beta"].client(MODEL)
    cluster.tokens(PROMPT, 40)
    assert {worker["host"] for worker in cluster.workers()} == {"alpha", "beta"}
    assert sum(cluster.workers("decode")[0]["accepted_tokens"]) > 20  # it drafts for itself
    server.signal(signal.SIGINT)
    server.process.wait(60)
