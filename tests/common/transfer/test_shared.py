"""Links whose ends share their staging buffers, and their fallback to the process group."""

import gc
import os
import signal
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from kvrelay.common.transfer import shared
from support.link_ends import join, ship, until

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")


def mappings() -> int:
    return Path("/proc/self/maps").read_text().count("memfd:kvrelay-link-")


@pytest.fixture(autouse=True)
def _no_earlier_mappings():
    gc.collect()
    until(lambda: not mappings())


def test_a_buffer_is_kept_until_it_is_scattered_even_if_the_sender_opens_another_link(make_end):
    sender, receiver, third = (make_end(share_memory=True) for _ in range(3))
    join(sender, receiver, 1)
    may_scatter, began, scatter = threading.Event(), threading.Event(), receiver.pool.scatter_blocks
    receiver.pool.scatter_blocks = lambda *call: (began.set(), may_scatter.wait(), scatter(*call))
    for number in range(3):
        sender.send(1, number, [number])
        receiver.receive(1, number, 1, [8 + number])
    try:
        until(began.is_set)
        sender.close(1)
        assert sender.events.closed(1) is None
        join(sender, third, 2)
        ship(sender, third, 2, 0, [5], [5])
    finally:
        may_scatter.set()
    receiver.events.done(1, 0)
    assert receiver.checksums([8]) == sender.checksums([0])


def test_a_peer_in_another_process_that_freezes_and_dies_leaves_no_memory(make_end, make_remote):
    remote, local = make_remote(share_memory=True), make_end(share_memory=True)
    join(remote, local, 1)
    join(local, remote, 2)
    ship(remote, local, 1, 0, [2, 3], [5, 4])
    ship(local, remote, 2, 0, [6], [7])
    assert mappings() == 2
    remote.process.send_signal(signal.SIGSTOP)
    local.send(2, 1, [0])
    local.receive(1, 1, 1, [0])
    local.close(2)
    assert local.events.closed(2) is None
    remote.process.kill()
    assert "closed the link or died" in local.events.closed(1)
    until(lambda: gc.collect() >= 0 and not mappings())
    assert remote.stray_output == []


@pytest.mark.parametrize("cause", ["sender unwilling", "receiver unwilling", "another file"])
def test_without_shared_memory_the_process_group_carries_the_blocks(
    make_end, monkeypatch, tmp_path, cause
):
    sender = make_end(share_memory=cause != "sender unwilling")
    receiver = make_end(share_memory=cause != "receiver unwilling")
    with open(tmp_path / "unrelated", "w+b") as file:
        file.truncate(1 << 24)
        # As from another host, where the sender's numbers name something else.
        attach, other = shared._attach, {"descriptor": file.fileno()}
        monkeypatch.setattr(shared, "_attach", lambda offer, n: attach(replace(offer, **other), n))
        join(sender, receiver, 1)
    ship(sender, receiver, 1, 0, [1, 2], [3, 4])
    assert not mappings()
