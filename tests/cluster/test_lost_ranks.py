"""Real ranks are killed, frozen and signalled, in a cluster of a two-rank and a one-rank worker."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import psutil
import pytest

from cluster.parallel_sizes import (
    arrange,
    assert_hand_over_matches_transformers,
    living,
    pids,
    size_flags,
)
from cluster.test_failover import SIGNALS, outputs, wait_replaced
from support.cluster import Cluster, Command, free_port, until
from support.models.checkpoints import tiny_checkpoint

WORKER_TIMEOUT_S = 3


@pytest.fixture(scope="module")
def _cluster(gates):
    address = f"127.0.0.1:{free_port()}"
    flags = [*size_flags(2, 1), "--listen", address, "--worker-timeout", WORKER_TIMEOUT_S]
    with Cluster(tiny_checkpoint("llama"), *flags, env=gates.env) as cluster:
        cluster.address = address
        yield cluster


@pytest.fixture
def cluster(_cluster):
    _cluster.wait_ready(2)
    yield _cluster
    _cluster.wait_clean()
    assert "Traceback" not in _cluster.command.output


def test_logprobs_are_those_of_transformers_in_both_directions(cluster, text):
    for sizes in [(2, 1), (1, 2)]:
        arrange(cluster, *sizes)
        assert_hand_over_matches_transformers(cluster, text(150))


def test_a_grammar_and_penalties_choose_as_on_one_rank(cluster, text):
    schema = {"type": "array", "items": {"enum": ["north", "river", "hills"]}, "minItems": 6}
    fields = {"n": 2, "temperature": 1, "seed": 11, "ignore_eos": False}
    fields |= {"repetition_penalty": 1.2, "frequency_penalty": 0.2, "presence_penalty": 0.3}
    prompt, answers = text(30), []
    for sizes in [(1, 2), (2, 1)]:
        arrange(cluster, *sizes)
        stream = cluster.stream(prompt, 40, structured_outputs={"json": schema}, **fields)
        answers.append(outputs(stream))
    assert answers[0] == answers[1] and answers[0][0] != answers[0][1]


def test_the_cpu_time_of_a_worker_has_its_followers_in_it(cluster):
    (worker,) = (worker for worker in cluster.workers() if worker["followers"])
    leader_s, follower_s = (sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids(worker))
    assert worker["cpu_s"] == pytest.approx(leader_s + follower_s, abs=follower_s / 2)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [pytest.param("kill", "ended by signal 9", marks=pytest.mark.long), ("freeze", "silent")],
)
def test_a_follower_lost_in_mid_stream_takes_down_only_its_worker(
    cluster, gates, text, fault, cause
):
    arrange(cluster, 1, 2)
    (victim,), (survivor,) = cluster.workers("decode"), cluster.workers("prefill")
    prompt, fields = text(40), {"temperature": 1, "seed": 5}
    expected, logged = cluster.tokens(prompt, 60, **fields), len(cluster.command.output)
    with gates.slow():
        stream = cluster.stream(prompt, 60, **fields)
        events = [next(stream) for _ in range(4)]
        with gates.holding("step", victim["followers"]):
            os.kill(pids(victim)[1], SIGNALS[fault])
    assert outputs([*events, *stream])[0] == expected
    wait_replaced(cluster, victim)
    assert [worker["id"] for worker in cluster.workers("prefill")] == [survivor["id"]]
    assert len(pids(cluster.workers("decode")[0])) == 2 and not living(pids(victim))
    log = cluster.command.output[logged:]
    assert log.count(f"rank 1 (pid {pids(victim)[1]}) was {cause}") == 1
    assert log.count("exited with status 1; restarting it") == 1


def join_by_hand(cluster, gates):
    """A two-rank decode worker that leads a process group, as in a shell or a service."""
    flags = ["--role", "decode", "--join", cluster.address, "--tensor-parallel-size", 2]
    with mock.patch("subprocess.Popen", partial(subprocess.Popen, process_group=0)):
        return Command("worker", cluster.model, "--device", "cpu", *flags, env=gates.env)


def described(cluster, command):
    cluster.wait_ready(3)
    return next(worker for worker in cluster.workers() if worker["pid"] == command.process.pid)


@pytest.mark.long
def test_a_worker_outlives_a_pause_and_drains_when_its_group_is_terminated(cluster, gates, text):
    with join_by_hand(cluster, gates) as command, ThreadPoolExecutor() as threads:
        before = described(cluster, command)
        command.process.send_signal(signal.SIGSTOP)
        until(lambda: len(cluster.workers()) == 2, "the proxy to give it up")
        time.sleep(1)
        command.process.send_signal(signal.SIGCONT)
        worker = described(cluster, command)
        assert pids(worker) == pids(before) and worker["id"] != before["id"]

        failovers = cluster.describe()["counters"]["failovers"]
        with gates.holding("step", [*cluster.workers("decode"), *worker["followers"]]):
            answers = threads.submit(cluster.all_at_once, [text(20) for _ in range(4)], 20)
            until(lambda: described(cluster, command)["running"], "a stream on that worker")
            os.killpg(worker["pid"], signal.SIGTERM)
            until(lambda: "draining" in command.output, "the drain")
        assert list(map(len, answers.result())) == [20] * 4
        assert command.process.wait(60) == 0 and not living(pids(worker))
        assert cluster.describe()["counters"]["failovers"] == failovers
        assert "Traceback" not in command.output and "rank 1" not in command.output


@pytest.mark.long
def test_ctrl_c_ends_every_rank_quietly(cluster, gates):
    with join_by_hand(cluster, gates) as command:
        ranks = pids(described(cluster, command))
        os.killpg(ranks[0], signal.SIGINT)
        assert command.process.wait(60) == 0 and not living(ranks)
        assert "Traceback" not in command.output and "rank 1" not in command.output
