"""Real workers are killed and frozen. `tiny_cluster` gives the undisturbed answers."""

import contextlib
import os
import shutil
import signal
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.test_against_transformers import assert_greedy_matches
from kvrelay.proxy.cluster.dispatcher import TRIES_PER_STRIKE
from support.cluster import Cluster, until
from support.gates import POISON_SEED
from support.models.checkpoints import tiny_checkpoint
from support.models.editing import edit_tensors

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


def outputs(events):
    tokens = defaultdict(list)
    for event in events:
        for choice in event["choices"]:
            tokens[choice["index"]] += choice["token_ids"]
    return tokens


def wait_replaced(cluster, victim):
    until(lambda: victim["id"] not in [w["id"] for w in cluster.workers()], "the loss to show")
    cluster.wait_ready(2)


# Each role is lost in each phase, by one of the faults. With --long, by the other too.
LOSSES = [
    pytest.param(phase, role, fault, marks=[pytest.mark.long] if (i + j + k) % 2 else [])
    for i, phase in enumerate(["prefill", "transfer", "decode"])
    for j, role in enumerate(["prefill", "decode"])
    for k, fault in enumerate(SIGNALS)
]


@pytest.mark.parametrize(("phase", "role", "fault"), LOSSES)
def test_a_stream_goes_on_the_same(tight, tiny_cluster, gates, text, phase, role, fault):
    what, held, (key, watched) = {
        "prefill": ("step", "prefill", ("running", "prefill")),
        "transfer": ("transfer", "prefill", ("transfers", "decode")),
        "decode": ("step", "decode", ("running", "decode")),
    }[phase]
    prompt, fields = text(60), {"temperature": 1, "seed": 5}
    victim, survivor = sorted(tight.workers(), key=lambda worker: worker["role"] != role)
    with ThreadPoolExecutor() as threads:
        with gates.holding(what, tight.workers(held)):
            answer = threads.submit(outputs, tight.stream(prompt, 50, **fields))
            until(lambda: tight.total(key, watched), phase)
            os.kill(victim["pid"], SIGNALS[fault])
        assert answer.result()[0] == tiny_cluster.tokens(prompt, 50, **fields)
    wait_replaced(tight, victim)
    assert survivor["id"] in [worker["id"] for worker in tight.workers()]
    with pytest.raises(ProcessLookupError):
        os.kill(victim["pid"], 0)


@pytest.mark.parametrize(
    ("quantization", "flags", "kv"),
    [
        ("w8a8", (), ("bfloat16", 2)),
        pytest.param("int8", ("--kv-cache-dtype", "fp8"), ("fp8", 1), marks=pytest.mark.long),
    ],
)
@pytest.mark.long
def test_experts_in_8_bits_over_a_narrow_cache_go_on_the_same(gates, text, quantization, flags, kv):
    flags = ("--quantization", quantization, *flags)
    prompt, fields = text(64), {"temperature": 1, "seed": 5}
    with Cluster(tiny_checkpoint("mixtral", "bfloat16"), *flags, env=gates.env) as cluster:
        expected = cluster.tokens(prompt, 200, **fields)
        (victim,) = cluster.workers("decode")
        assert (victim["quantization"], victim["kv_dtype"]) == (quantization, kv[0])
        # Tokens, layers, K and V, heads, width and bytes.
        assert victim["kv_bytes_received"] == 64 * 2 * 2 * 2 * 16 * kv[1]
        with gates.slow():
            stream = cluster.stream(prompt, 200, **fields)
            events = [next(stream) for _ in range(5)]
            os.kill(victim["pid"], signal.SIGKILL)
        assert outputs([*events, *stream])[0] == expected
        assert cluster.describe()["counters"]["failovers"] == 1


@pytest.mark.long
def test_a_restarted_worker_serves_no_other_weights(tmp_path, text):
    folder, prompt = shutil.copytree(tiny_checkpoint("some_windows"), tmp_path / "model"), text(60)
    with Cluster(folder) as cluster:
        assert_greedy_matches(cluster, prompt, 30)
        expected, (victim,) = cluster.tokens(prompt, 30), cluster.workers("decode")
        original = shutil.copy(folder / "model.safetensors", tmp_path)
        edit_tensors(folder, lambda tensors: tensors["lm_head.weight"].neg_())
        os.kill(victim["pid"], signal.SIGKILL)
        until(lambda: "no longer those that the server" in cluster.command.output, "the refusal")
        assert cluster.workers("decode") == []
        assert cluster.tokens(prompt, 30) == expected
        shutil.copy(original, folder)
        cluster.wait_ready(2)
        assert cluster.tokens(prompt, 30) == expected


def test_a_seeded_schema_bound_stream_with_penalties_and_two_choices(
    tight, tiny_cluster, gates, text
):
    schema = {"type": "array", "items": {"enum": ["north", "river", "hills"]}, "minItems": 20}
    fields = {
        "n": 2,
        "temperature": 1,
        "seed": 11,
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.2,
        "presence_penalty": 0.3,
        "ignore_eos": False,
        "structured_outputs": {"json": schema},
    }
    prompt, (victim,) = text(30), tight.workers("decode")
    failovers = tight.describe()["counters"]["failovers"]
    with gates.slow():
        stream = tight.stream(prompt, 150, **fields)
        events = [next(stream) for _ in range(12)]
        os.kill(victim["pid"], signal.SIGKILL)
    assert outputs([*events, *stream]) == outputs(tiny_cluster.stream(prompt, 150, **fields))
    assert tight.describe()["counters"]["failovers"] > failovers
    wait_replaced(tight, victim)


def test_a_request_that_crashes_each_worker_ends_with_an_error_event(tight, text):
    lost = tight.describe()["counters"]["workers_lost"]
    (event,) = tight.stream(text(20), temperature=1, seed=POISON_SEED)
    assert "failed" in event["error"]["message"]
    # A death that first shows as a broken link is not held against the request.
    assert 3 <= tight.describe()["counters"]["workers_lost"] - lost <= 3 * TRIES_PER_STRIKE
    assert len(tight.tokens(text(20))) == 8


@pytest.mark.long
def test_health_turns_503_when_every_worker_is_frozen_and_a_request_waits(tight, text):
    for worker in tight.workers():
        os.kill(worker["pid"], signal.SIGSTOP)
    until(lambda: tight.health() == 503, "503")
    assert len(tight.tokens(text(20))) == 8


def test_roles_swap_in_mid_stream(tight, tiny_cluster, gates, text):
    prompt, before = text(40), tight.workers()
    other = {"prefill": "decode", "decode": "prefill"}
    with gates.slow(), contextlib.closing(tight.stream(prompt, 60)) as stream:
        events = [next(stream) for _ in range(5)]
        for worker in before:
            route = f"/admin/workers/{worker['id']}/role"
            tight.http.post(route, json={"role": other[worker["role"]]}).raise_for_status()
        assert outputs([*events, *stream])[0] == tiny_cluster.tokens(prompt, 60)
    tight.wait_ready(2)
    assert {w["id"]: other[w["role"]] for w in before} == {
        w["id"]: w["role"] for w in tight.workers()
    }
    assert tight.complete(prompt)["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    assert [w["max_num_seqs"] for w in tight.workers("decode")] == [6]


def test_a_bad_role_change_is_refused(tight):
    route = f"/admin/workers/{tight.workers()[0]['id']}/role"
    response = tight.http.post(route, json={"role": "idle"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "role")
    assert tight.http.post("/admin/workers/none/role", json={"role": "decode"}).status_code == 404
