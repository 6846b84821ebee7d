"""What the Ray launcher decides, and what a worker checks on its node, with no Ray running."""

import random
import shutil
import socket
from collections import Counter
from itertools import product

import msgspec
import pytest
from msgspec.structs import replace

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import Speculation
from kvrelay.common.errors import ConfigError
from kvrelay.launch import remote_worker
from kvrelay.launch.ray.nodes import spread
from kvrelay.launch.remote_worker import RemoteWorkerSpec, resolve_on_node
from kvrelay.settings import placement
from kvrelay.settings.options import EngineOptions, WorkerOptions
from kvrelay.settings.placement import Place
from kvrelay.worker.leader import WorkerSpec
from support.models.checkpoints import tiny_checkpoint


@pytest.mark.parametrize(
    ("needs", "room", "nodes"),
    [
        ([1, 1], {"a": 8, "b": 2}, "ab"),
        ([1, 1, 1], {"a": 0, "b": 8}, "bbb"),
        ([2, 2, 4], {"a": 4, "b": 4}, "bba"),
        ([3, 3, 2, 2], {"a": 6, "b": 4}, None),
        ([3, 2, 2], {"a": 4, "b": 3}, "baa"),
        ([4], {"a": 3, "b": 3}, None),
    ],
)
def test_workers_are_spread_and_each_is_whole_on_one_node(needs, room, nodes):
    assert spread(needs, room) == (nodes and list(nodes))


def test_sizes_that_are_powers_of_two_are_placed_whenever_they_can_be():
    def holds(needs, nodes, room):
        used = Counter()
        for need, node in zip(needs, nodes, strict=True):
            used[node] += need
        return all(used[node] <= room[node] for node in room)

    dice = random.Random(0)
    for _ in range(300):
        room = {node: dice.randint(0, 8) for node in "abc"}
        needs = dice.choices([1, 2, 4], k=dice.randint(1, 5))
        possible = any(holds(needs, nodes, room) for nodes in product(room, repeat=len(needs)))
        nodes = spread(needs, room)
        assert holds(needs, nodes, room) if possible else nodes is None


@pytest.fixture
def spec(tmp_path, monkeypatch):
    """For a model that the user named by a relative path."""
    shutil.copytree(tiny_checkpoint("llama"), tmp_path / "model")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            model = replace(
                resolve_model("model"), weights_dir="/nowhere", tokenizer_dir="/nowhere"
            )
            worker = WorkerSpec(
                model=model,
                role="decode",
                place=Place("cpu"),
                engine=EngineOptions(),
                worker=WorkerOptions(),
                join=f"127.0.0.1:{proxy.getsockname()[1]}",
                secret=None,
            )
            remote = RemoteWorkerSpec.of(worker)
        yield remote


def test_a_node_finds_the_model_itself_and_says_when_its_copy_is_wrong(spec, tmp_path):
    folder = tmp_path / "model"
    assert resolve_on_node(spec).model.weights_dir == str(folder.resolve())
    shutil.rmtree(folder)
    with pytest.raises(ConfigError, match="at that path on every node"):
        resolve_on_node(spec)
    shutil.copytree(tiny_checkpoint("qwen3"), folder)
    with pytest.raises(ConfigError, match="differs from the one that the proxy has"):
        resolve_on_node(spec)


def test_a_node_finds_the_draft_model_in_the_same_way(spec, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_checkpoint("qwen3"), tmp_path / "small")
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        drafter = replace(resolve_model("small"), weights_dir="/nowhere")
        speculation = Speculation(method="draft_model", max_drafts=3, drafter=drafter)
        sent = RemoteWorkerSpec.of(replace(spec.worker, speculation=speculation))
    sent = msgspec.json.decode(msgspec.json.encode(sent), type=RemoteWorkerSpec)
    found = resolve_on_node(sent).speculation
    assert (found.max_drafts, found.drafter.weights_dir) == (3, str(folder.resolve()))
    shutil.rmtree(folder)
    with pytest.raises(ConfigError, match=r"no folder .*small\. Put"):
        resolve_on_node(sent)


def test_a_node_that_cannot_reach_the_proxy_says_so(spec, monkeypatch):
    monkeypatch.setattr(remote_worker, "REACH_TIMEOUT_S", 0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        worker = replace(spec.worker, join=f"127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(ConfigError, match=r"cannot reach the proxy.*--listen"):
            resolve_on_node(replace(spec, worker=worker))


def test_a_node_whose_gpus_torch_does_not_see_says_so(spec, monkeypatch):
    monkeypatch.setattr(placement, "count_gpus", lambda: 0)
    with pytest.raises(ConfigError, match="torch sees none"):
        resolve_on_node(replace(spec, worker=replace(spec.worker, place=Place("cuda:0"))))
