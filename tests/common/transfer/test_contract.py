"""The guarantees of pair links, on each path that blocks can take."""

import functools
import random
import threading
import time
from unittest import mock

import pytest

from kvrelay.common.engine.links import DISCARD, LinkReady
from support.link_ends import join, ship, until

PROCESS_GROUPS = ["gloo", "gloo through pinned memory", "nccl"]
SHARED = "gloo through shared memory"
over_a_process_group = pytest.mark.parametrize("path", PROCESS_GROUPS)


@pytest.fixture(params=[*PROCESS_GROUPS, SHARED])
def path(request):
    return request.param


@pytest.fixture
def transport(path):
    return path.split()[0]


@pytest.fixture
def make(make_end, path):
    on_cpu = path in ("gloo", SHARED)
    return functools.partial(make_end, fake_gpu=not on_cpu, share_memory=path != "gloo")


@pytest.fixture
def pair(make, transport):
    sender, receiver = make(), make()
    join(sender, receiver, 1, transport)
    return sender, receiver


def test_transfers_land_in_order_and_only_where_they_are_told(pair):
    sender, receiver = pair
    rng = random.Random(0)
    sources, expected = sender.checksums(), receiver.checksums()
    for number in range(20):
        count = rng.randint(0, 16)
        source, target = rng.choices(range(16), k=count), rng.sample(range(16), count)
        scratch = number % 3 == 1
        if number % 3 == 2:
            target = [rng.choice([place, DISCARD]) for place in target]
        sender.send(1, number, source)
        receiver.receive(1, number, count, None if scratch else target)
        if not scratch:
            for origin, place in zip(source, target, strict=True):
                if place != DISCARD:
                    expected[place] = sources[origin]
        source.clear()  # the lists are the caller's again
        target.clear()
    for number in range(20):
        sender.events.done(1, number)
        receiver.events.done(1, number)
    assert receiver.checksums() == expected
    assert sender.checksums() == sources


def test_transfers_given_while_opening_wait_for_the_link(make, transport):
    sender, receiver = make(), make()
    address = receiver.listen(1, transport)
    receiver.receive(1, 0, 1, [3])
    sender.connect(1, transport, address)
    sender.send(1, 0, [7])
    assert receiver.events.next(1) == LinkReady(1)
    receiver.events.done(1, 0)
    assert receiver.checksums([3]) == sender.checksums([7])


def test_a_finished_send_lands_although_the_sender_closes_at_once(make, transport):
    sender, receiver = make(), make()
    for link in range(5):
        join(sender, receiver, link, transport)
        sender.send(link, 0, [link])
        receiver.receive(link, 0, 1, [0])
        sender.events.done(link, 0)
        sender.close(link)
        receiver.events.done(link, 0)
        assert receiver.checksums([0]) == sender.checksums([link])
        assert "other end closed" in receiver.events.closed(link)


def test_two_workers_can_send_to_each_other_at_once(pair, transport):
    first, second = pair
    join(second, first, 2, transport)
    for number in range(5):
        for link, sender, receiver in ((1, first, second), (2, second, first)):
            sender.send(link, number, [number])
            receiver.receive(link, number, 1, [8 + number])
    for number in range(5):
        first.events.done(2, number)
        second.events.done(1, number)
    assert first.checksums()[8:13] == second.checksums()[:5]
    assert second.checksums()[8:13] == first.checksums()[:5]


def test_close_gives_one_event_and_later_calls_do_nothing(pair):
    sender, receiver = pair
    before = receiver.checksums()
    receiver.receive(1, 0, 1, [0])
    receiver.close(1)
    sender.send(1, 0, [0])
    assert receiver.events.closed(1) is None
    assert "other end closed" in sender.events.closed(1)
    for link in (1, 99):
        receiver.close(link)
        receiver.receive(link, 1, 1, [0])
        sender.send(link, 1, [0])
    for end in pair:
        end.shutdown()
        assert end.events.unread(1) == end.events.unread(99) == 0
    assert receiver.checksums() == before


def test_the_last_event_waits_for_a_scatter_that_has_begun(pair, monkeypatch):
    sender, receiver = pair
    began, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr("kvrelay.common.transfer.link._GRACE_S", 0.0)
    receiver.pool.scatter_blocks = lambda blocks, data: (began.set(), may_end.wait())
    sender.send(1, 0, [0])
    receiver.receive(1, 0, 1, [0])
    until(began.is_set)
    receiver.close(1)
    time.sleep(0.1)
    assert receiver.events.unread(1) == 0
    may_end.set()
    receiver.events.done(1, 0)
    assert receiver.events.closed(1) is None


def hold_first_scatter(receiver) -> threading.Event:
    """Scatters wait until the event is set."""
    may_scatter, scatter = threading.Event(), receiver.pool.scatter_blocks
    receiver.pool.scatter_blocks = lambda *call: (may_scatter.wait(), scatter(*call))
    return may_scatter


@over_a_process_group
def test_the_sender_gathers_the_next_transfer_while_the_last_is_on_the_wire(pair, monkeypatch):
    sender, receiver = pair
    gathered, gather, may_finish = [], sender.pool.gather_blocks, threading.Event()
    sender.pool.gather_blocks = lambda blocks, out: gathered.append(gather(blocks, out))
    posted, communicator = threading.Event(), receiver._links[1]._communicator
    finish = communicator.finish
    monkeypatch.setattr(communicator, "finish", lambda: (posted.set(), may_finish.wait(), finish()))
    for number in range(3):
        sender.send(1, number, [number])
        receiver.receive(1, number, 1, [8 + number])
        until(posted.is_set)
    until(lambda: len(gathered) >= 2)
    time.sleep(0.02)
    held = len(gathered), sender.events.unread(1)
    may_finish.set()
    assert held == (2, 0)  # the third has no buffer yet
    for number in range(3):
        receiver.events.done(1, number)
    assert receiver.checksums([8, 9, 10]) == sender.checksums([0, 1, 2])


@over_a_process_group
def test_the_next_transfer_arrives_during_a_scatter_and_both_outlive_the_sender(pair):
    sender, receiver = pair
    may_scatter, began_s = hold_first_scatter(receiver), time.perf_counter()
    for number in range(3):
        sender.send(1, number, [number])
        receiver.receive(1, number, 1, [8 + number])
    untouched = receiver.checksums([10])
    try:
        sender.events.done(1, 0)
        sender.events.done(1, 1)
        sender.close(1)
        assert sender.events.closed(1) is None
        time.sleep(0.02)
    finally:
        may_scatter.set()
    busy_s = sum(receiver.events.done(1, number).busy_s for number in range(2))
    assert 0.02 < busy_s < time.perf_counter() - began_s  # the overlap counts once
    assert "other end closed" in receiver.events.closed(1)
    assert receiver.checksums([8, 9, 10]) == sender.checksums([0, 1]) + untouched


@over_a_process_group
def test_a_failing_scatter_is_not_overtaken_by_the_next_transfer(pair):
    sender, receiver = pair
    receiver.pool.scatter_blocks = mock.Mock(side_effect=[IndexError("no such block"), None])
    may_scatter = hold_first_scatter(receiver)
    for number in range(2):
        sender.send(1, number, [number])
        receiver.receive(1, number, 1, [number])
        sender.events.done(1, number)
    may_scatter.set()
    assert receiver.events.closed(1) == "IndexError: no such block"


def test_ends_that_disagree_on_a_size_move_nothing(pair):
    sender, receiver = pair
    before = receiver.checksums()
    sender.send(1, 0, [0])
    receiver.receive(1, 0, 2, [0, 1])
    assert "out of step" in receiver.events.closed(1) + sender.events.closed(1)
    assert receiver.checksums() == before


def test_a_silent_peer_stalls_no_other_link(make, transport):
    hub, silent, lively = make(), make(), make()
    join(hub, silent, 1, transport)
    hub.send(1, 0, [0])
    join(hub, lively, 2, transport)
    ship(hub, lively, 2, 0, [1, 2], [3, 4])
    assert hub.events.unread(1) == 0


def test_a_failing_gather_ends_the_link_with_its_cause(pair):
    sender, receiver = pair

    def refuse(blocks, out):
        raise IndexError("no such block")

    sender.pool.gather_blocks = refuse
    sender.send(1, 0, [0])
    assert sender.events.closed(1) == "IndexError: no such block"
    assert receiver.events.closed(1)
