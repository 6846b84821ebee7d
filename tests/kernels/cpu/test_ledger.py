"""Workers on one host lend each other their cores through a ledger."""

import subprocess
import sys
import threading
import time

import psutil
import pytest

from kvrelay.kernels.cpu import ledger as ledgers
from kvrelay.kernels.cpu.ledger import Ledger
from kvrelay.worker.host_cores import share_cores
from support.kernels.core_steps import (
    Chunk,
    Stepper,
    helpers_since,
    is_asleep,
    random_tokens,
    same_bits,
    thread_ids,
)
from support.models.checkpoints import tiny_checkpoint

NEIGHBOUR = """
import pathlib, sys
from kvrelay.kernels.cpu import ledger
ledger.LAPSE_MS = 600_000
own = ledger.Ledger(pathlib.Path(sys.argv[1]))
print(own.entry, flush=True)
for line in sys.stdin:
    own.post(*map(int, line.split()))
    print(flush=True)
"""


class Neighbour:
    """Another process, since a process owns an entry."""

    def __init__(self, path):
        command = [sys.executable, "-c", NEIGHBOUR, path]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        self.process = subprocess.Popen(command, text=True, **pipes)
        self.entry = int(self.process.stdout.readline())

    def post(self, streaming, prefilling, claimed):
        print(int(streaming), int(prefilling), claimed, file=self.process.stdin, flush=True)
        self.process.stdout.readline()

    def kill(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture
def neighbour(tmp_path):
    started = Neighbour(tmp_path / "cores")
    yield started
    if started.process.returncode is None:
        started.kill()


def test_workers_see_each_others_demands_until_they_lapse(tmp_path, neighbour, monkeypatch):
    own = Ledger(tmp_path / "cores")
    own.post(False, True, 0)
    assert own.entry != neighbour.entry
    assert own.others() == []
    neighbour.post(True, False, 3)
    assert own.others() == [(True, False, 3)]
    neighbour.post(False, False, 0)
    assert own.others() == []
    neighbour.post(False, True, 0)
    assert own.others() == [(False, True, 0)]
    later_ms = ledgers._now_ms() + 600_001
    monkeypatch.setattr(ledgers, "_now_ms", lambda: later_ms)
    assert own.others() == []


def test_a_dead_workers_entry_is_cleared_and_taken_again(tmp_path, neighbour):
    second = Neighbour(tmp_path / "cores")
    for worker in (neighbour, second):
        worker.post(True, False, 2)
        worker.kill()
    own = Ledger(tmp_path / "cores")
    assert (own.entry, own.others()) == (neighbour.entry, [])


def test_without_a_ledger_a_worker_keeps_its_share_and_says_so(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert share_cores(2) is None
    assert "keeps a fixed share of the cores" in caplog.text


def test_a_step_gives_way_to_claims_and_its_logits_stay_the_same(tmp_path, neighbour):
    chunk = Chunk(0, 0, random_tokens(600))
    expected = Stepper(tiny_checkpoint("llama")).logits(chunk)
    stepper, results = Stepper(tiny_checkpoint("llama"), threads=4), []
    stepper.model.share_cores(Ledger(tmp_path / "cores"))
    neighbour.post(True, False, 4)
    steps = threading.Thread(target=lambda: results.extend(stepper.logits(chunk) for _ in range(4)))
    steps.start()
    steps.join(0.2)
    assert not results  # it has no core at all
    turn = 0
    while steps.is_alive():
        neighbour.post(True, False, (turn := turn + 3) % 5)
        time.sleep(0.001)
    assert len(results) == 4
    assert all(same_bits(logits, expected) for logits in results)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("own_claim", "posted", "helpers"),
    [(0, (0, 0, 0), 3), (0, (1, 0, 3), 0), (0, (0, 1, 0), 1), (3, (1, 0, 4), 2)],
)
def test_only_the_threads_of_its_share_run(
    tmp_path, neighbour, monkeypatch, own_claim, posted, helpers
):
    def sleeps(thread):
        return psutil.Process(thread).num_ctx_switches().voluntary

    def step_and_rest():
        stepper.logits(Chunk(0, 0, random_tokens(600)))
        while not all(map(is_asleep, team)):
            time.sleep(0.01)
        return [sleeps(thread) for thread in team]

    Stepper(tiny_checkpoint("llama"))  # so that any library has started its own threads
    before = thread_ids()
    stepper = Stepper(tiny_checkpoint("llama"), threads=4)
    team = helpers_since(before, most=3)
    monkeypatch.setattr(ledgers, "LAPSE_MS", 600_000)
    stepper.model.share_cores(own := Ledger(tmp_path / "cores"))
    own.post(bool(own_claim), True, own_claim)
    neighbour.post(*posted)
    first, second = step_and_rest(), step_and_rest()
    assert sum(a != b for a, b in zip(first, second, strict=True)) == helpers
