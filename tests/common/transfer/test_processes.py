"""Real gloo between real processes that are frozen and killed."""

import gc
import signal
import threading
import time

import psutil
import pytest

from kvrelay.common.transfer.gloo import GlooCommunicator
from support.link_ends import join, ship, until

# A transfer of the whole pool is far more than the sockets' buffers hold.
LARGE = {"blocks": 32, "block_bytes": 1 << 20}
EVERY_BLOCK = list(range(LARGE["blocks"]))


def held() -> tuple[set[int], int]:
    gc.collect()
    process = psutil.Process()
    return {thread.id for thread in process.threads()}, process.num_fds()


def freed_since(before: tuple[set[int], int]) -> bool:
    threads, descriptors = held()
    return threads <= before[0] and descriptors <= before[1]


def freeze(remote) -> None:
    remote.process.send_signal(signal.SIGSTOP)
    until(lambda: psutil.Process(remote.process.pid).status() == psutil.STATUS_STOPPED)


@pytest.fixture
def stall_transfer(monkeypatch):
    """Starts a large transfer, and freezes the remote end once its bytes are on their way."""
    post = GlooCommunicator.post

    def start(local, remote, link: int, local_sends: bool) -> None:
        posted = threading.Event()

        def post_and_freeze(communicator, data):
            monkeypatch.setattr(GlooCommunicator, "post", post)
            if local_sends:
                time.sleep(0.05)  # for the remote to post its receive, which lets the bytes start
                freeze(remote)
                post(communicator, data)
            else:
                first_bytes = data[:8].numpy()
                first_bytes[:] = 0
                post(communicator, data)
                until(first_bytes.any, pause_s=0)
                freeze(remote)
            posted.set()

        sender, receiver = (local, remote) if local_sends else (remote, local)
        join(sender, receiver, link)
        monkeypatch.setattr(GlooCommunicator, "post", post_and_freeze)
        calls = [
            lambda: sender.send(link, 0, EVERY_BLOCK),
            lambda: receiver.receive(link, 0, len(EVERY_BLOCK), EVERY_BLOCK),
        ]
        calls.pop(local_sends)()  # the remote's first, while it can still answer
        calls.pop()()
        until(posted.is_set)

    return start


@pytest.mark.long
def test_a_peer_frozen_in_mid_transfer_and_then_killed(
    make_end, make_remote, stall_transfer, capfd
):
    remote, local, third = make_remote(**LARGE), make_end(**LARGE), make_end(**LARGE)
    join(local, third, 0)
    join(remote, local, 1)
    ship(local, third, 0, 0, [0, 1], [0, 1])
    ship(remote, local, 1, 0, [2, 3], [5, 4])
    before, contents = held(), local.checksums()

    for link, local_sends in ((2, False), (3, True)):
        stall_transfer(local, remote, link, local_sends)
        ship(local, third, 0, link - 1, [6], [link])
        local.close(link)
        assert local.events.closed(link) is None
        until(lambda: freed_since(before))  # while the peer is still frozen
        remote.process.send_signal(signal.SIGCONT)
        assert remote.events.closed(link)

    stall_transfer(local, remote, 4, local_sends=False)
    remote.process.kill()
    assert local.events.closed(4)
    assert "closed the link or died" in local.events.closed(1)  # the idle link hears of it too
    until(lambda: freed_since(before))
    ship(local, third, 0, 3, [7], [8])
    assert local.checksums() == contents
    assert remote.stray_output == []
    assert capfd.readouterr() == ("", "")


def test_deadlines_end_the_links_of_a_frozen_peer_which_later_exits_quietly_in_mid_transfer(
    make_end, make_remote, stall_transfer, monkeypatch
):
    remote, local = make_remote(**LARGE), make_end(**LARGE, timeout_s=1.5)
    address = remote.listen(2, "gloo")
    stall_transfer(local, remote, 1, local_sends=False)
    local.connect(2, "gloo", address)
    local.connect(3, "gloo", address)
    local.close(3)
    assert local.events.closed(3) is None
    assert "did not answer" in local.events.closed(1)
    assert "did not answer" in local.events.closed(2)

    remote.process.send_signal(signal.SIGCONT)
    patient = make_end(**LARGE)
    join(patient, remote, 4)
    remote.listen(5, "gloo")
    announced = threading.Event()
    monkeypatch.setattr(GlooCommunicator, "post", lambda communicator, data: announced.set())
    remote.receive(4, 0, 1, [0])
    patient.send(4, 0, [0])
    until(announced.is_set)
    assert remote.leave() == 0
    assert remote.stray_output == []


@pytest.mark.parametrize("cycles", [8, pytest.param(40, marks=pytest.mark.long)])
def test_links_come_and_go_without_leaking(make_end, cycles):
    sender, receiver = make_end(**LARGE), make_end(**LARGE)

    def cycle(link: int) -> None:
        join(sender, receiver, link)
        ship(sender, receiver, link, 0, [0], [1])
        (sender, receiver)[link % 2].close(link)
        sender.events.closed(link)
        receiver.events.closed(link)

    for link in range(5):
        cycle(link)
    before, resident = held(), psutil.Process().memory_info().rss
    for link in range(5, 5 + cycles):
        cycle(link)
    until(lambda: freed_since(before))
    assert psutil.Process().memory_info().rss - resident < 20 << 20  # a link touches 4 MiB
