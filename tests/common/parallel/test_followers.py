"""How a leader supervises real follower processes, which here have no model."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from cluster.parallel_sizes import living
from kvrelay.common.engine.step import StepPlan
from kvrelay.common.errors import ConfigError
from kvrelay.common.parallel.followers import Followers
from kvrelay.common.parallel.lockstep import LockstepRunner
from kvrelay.common.parallel.messages import Setup
from kvrelay.common.parallel.rendezvous import RankLost
from support.cluster import until
from support.models.driving import config_for, described_model
from support.puppet import CRASH, DISAGREE, Echo

CONFIG = config_for(described_model(32, 32))


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    followers = Followers("support.puppet", 2)

    def start(last_device="cpu"):
        setup = Setup(CONFIG, ("cpu", "cpu", last_device), "127.0.0.1")
        followers.start()
        followers.set_up(setup)
        followers.wait_ready(setup)
        return followers

    yield start
    followers.close()
    assert not any(psutil.pid_exists(rank.pid) for rank in followers.ranks)


def step(followers, *tokens, masks=None, own=None):
    runner, plan = LockstepRunner(own or Echo(), followers), StepPlan(tokens=list(tokens))
    runner.forward(plan)
    return runner.sample(plan, masks or {})


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED, "it to stop")


def test_steps_start_while_a_follower_is_frozen_and_end_only_when_it_has_run_them(start):
    followers = start()
    freeze(followers.ranks[0].pid)
    more_than_a_socket_holds = range(1 << 19)
    steps = [step(followers, *more_than_a_socket_holds), step(followers, 7, masks={3: b"\xff"})]
    time.sleep(0.2)
    assert not any(future.done() for future in steps)
    os.kill(followers.ranks[0].pid, signal.SIGCONT)
    assert [future.result(60).tokens for future in steps] == [[0, 1, 2, 3], [7, 3]]


@pytest.mark.parametrize(
    ("fault", "message"),
    [(signal.SIGKILL, "ended by signal 9"), (signal.SIGSTOP, "silent for 1 s")],
)
def test_a_lost_follower_fails_this_step_and_later_ones_and_ends_the_others(start, fault, message):
    followers, heard = start(), []
    followers.on_lost = heard.append
    victim = followers.ranks[1].pid
    freeze(victim)
    followers.silence_s = 1.0
    unfinished = step(followers, 1)
    os.kill(victim, fault)
    with pytest.raises(RankLost, match=rf"rank 2 \(pid {victim}\) was {message}"):
        unfinished.result(60)
    assert heard == [unfinished.exception()] == [step(followers, 1).exception(60)]
    assert not any(psutil.pid_exists(rank.pid) for rank in followers.ranks)


@pytest.mark.parametrize(
    ("command", "message"),
    [(CRASH, "(?s)rank 2 .* failed: .*on purpose"), (DISAGREE, "ranks 0 and 2 sampled different")],
)
def test_a_step_that_goes_wrong_on_one_rank_fails(start, command, message):
    with pytest.raises(RankLost, match=message):
        step(start(), command).result(60)


def test_the_leaders_own_error_is_kept_and_ends_the_followers(start, monkeypatch):
    monkeypatch.setattr("kvrelay.common.parallel.followers._EXPLAIN_S", 0.1)
    followers = start()
    assert isinstance(step(followers, 5, own=Failing()).exception(60), KeyError)
    until(lambda: not psutil.pid_exists(followers.ranks[0].pid), "the followers to end")


class Failing(Echo):
    def sample(self, plan, masks):
        with ThreadPoolExecutor() as threads:
            return threads.submit({}.__getitem__, "missing")


def test_an_error_that_a_death_caused_in_the_leader_is_reported_as_that_death(start):
    followers = start()
    with pytest.raises(RankLost, match=r"rank 1 .* signal 9"), followers.explaining():
        os.kill(followers.ranks[0].pid, signal.SIGKILL)
        raise RuntimeError("Connection closed by peer")


def test_a_setting_that_only_a_follower_refuses_is_the_leaders_error(start):
    with pytest.raises(ConfigError, match=r"^There is no such device\.$"):
        start("missing")


def test_followers_outlive_the_thread_that_asked_for_them_and_a_groups_signals(start):
    started = []
    thread = threading.Thread(target=lambda: started.append(start()))
    thread.start()
    thread.join()
    (followers,) = started
    for rank in followers.ranks:
        os.kill(rank.pid, signal.SIGINT)
        os.kill(rank.pid, signal.SIGTERM)
    until(lambda: followers.cpu_s > 0, "an answer to a ping")
    assert step(followers, 4).result(60).tokens == [4]


LEADER = """
import time
from kvrelay.common.parallel.followers import Followers
followers = Followers("kvrelay.worker.follower", 1)
followers.start()
while not followers.cpu_s:
    time.sleep(0.01)
print("it has answered", flush=True)
input()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it ends once it is continued")
def test_even_a_stopped_follower_ends_with_a_leader_that_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", "-c", LEADER], **pipes) as leader:
        assert leader.stdout.readline()
        (follower,) = psutil.Process(leader.pid).children()
        freeze(follower.pid)
        leader.kill()
    until(lambda: not living([follower.pid]), "the follower to end", 20)
