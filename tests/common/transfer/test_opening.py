"""Addresses, refusals, deadlines and limits, which are the same on every transport."""

import socket
import threading
import time

import psutil
import pytest

from kvrelay.common.engine.links import LinkReady
from kvrelay.common.transfer.channel import Channel
from support.link_ends import HOST, PATIENCE_S, join, ship, until

TOKEN = "0" * 32


def dial(address: str) -> socket.socket:
    host, port = address.split("/")[0].split(":")
    return socket.create_connection((host, int(port)))


@pytest.mark.parametrize(
    "address",
    ["", "nonsense", f"{HOST}:1", f"{HOST}:0/{TOKEN}", f"{HOST}:70000/{TOKEN}", f"x:1/{TOKEN}"],
)
def test_a_malformed_address_is_an_event(make_end, address):
    end = make_end()
    end.connect(1, "gloo", address)
    assert "is not the address of a link" in end.events.closed(1)


def test_a_refused_connection_is_an_event(make_end):
    end = make_end()
    with socket.socket() as deaf:
        deaf.bind((HOST, 0))
        end.connect(1, "gloo", f"{HOST}:{deaf.getsockname()[1]}/{TOKEN}")
        assert "cannot connect" in end.events.closed(1)


def test_a_host_that_cannot_be_advertised_is_an_event(make_end):
    end = make_end(host="0.0.0.0")
    assert end.listen(1, "gloo") == ""
    assert "0.0.0.0 is not an address" in end.events.closed(1)


def test_listening_after_shutdown_is_an_event(make_end):
    end = make_end()
    end.shutdown()
    assert end.listen(1, "gloo") == ""
    assert "shutting down" in end.events.closed(1)


def test_opening_a_link_twice_ends_it_once_and_frees_its_id(make_end):
    sender, receiver = make_end(), make_end()
    receiver.listen(1, "gloo")
    assert receiver.listen(1, "gloo") == ""
    assert "opened twice" in receiver.events.closed(1)
    join(sender, receiver, 1)


def test_clients_without_the_token_neither_take_nor_block_the_link(make_end):
    sender, receiver = make_end(), make_end()
    address = receiver.listen(1, "gloo")
    with dial(address), dial(address) as talker:
        talker.sendall(b"GET / HTTP/1.1\r\n")
        assert talker.recv(1) == b""
        sender.connect(2, "gloo", address[:-32] + TOKEN)
        assert sender.events.closed(2)
        sender.connect(1, "gloo", address)
        assert receiver.events.next(1) == LinkReady(1)


@pytest.mark.parametrize("frame", [b"\xff\xff\xff\xff", b"\x03\x00\x00\x00abc"])
def test_a_peer_that_sends_rubbish_ends_only_its_link(make_end, frame):
    sender, receiver = make_end(), make_end()
    address = receiver.listen(1, "gloo")
    with dial(address) as client:
        client.sendall(bytes.fromhex(address[-32:]) + frame)
        assert receiver.events.closed(1)
    join(sender, receiver, 2)


def test_every_socket_is_on_the_given_host(make_end):
    before = set(psutil.Process().net_connections())
    sender, receiver = make_end(), make_end()
    join(sender, receiver, 1)
    receiver.listen(2, "gloo")
    ours = set(psutil.Process().net_connections()) - before
    assert {connection.laddr.ip for connection in ours} == {HOST}


def test_ends_with_different_blocks_are_refused(make_end):
    sender, receiver = make_end(block_bytes=512), make_end(block_bytes=1024)
    sender.connect(1, "gloo", receiver.listen(1, "gloo"))
    assert "block_bytes=1024" in sender.events.closed(1) + receiver.events.closed(1)


def test_nccl_without_a_gpu_points_to_gloo(make_end):
    sender, receiver = make_end(), make_end()
    sender.connect(1, "nccl", receiver.listen(1, "nccl"))
    assert "--kv-transport gloo" in sender.events.closed(1) + receiver.events.closed(1)


def test_an_opening_has_a_deadline_and_can_be_closed_before_it(make_end):
    hasty, patient = make_end(timeout_s=0.05), make_end()
    hasty.listen(1, "gloo")
    assert "did not answer within 0.05 s" in hasty.events.closed(1)
    patient.listen(1, "gloo")
    patient.close(1)
    assert patient.events.closed(1) is None


@pytest.mark.parametrize("closer", [0, 1])
def test_a_close_inside_gloos_set_up_leaves_no_peer_stuck(make_end, monkeypatch, capfd, closer):
    ends, may_go_on, arrived = (make_end(), make_end()), threading.Event(), []
    publish, threads = Channel.publish, set(threading.enumerate())

    def pause_and_publish(channel, key, value):
        arrived.append(key)
        may_go_on.wait()
        publish(channel, key, value)

    monkeypatch.setattr(Channel, "publish", pause_and_publish)
    ends[0].connect(1, "gloo", ends[1].listen(1, "gloo"))
    until(lambda: len(arrived) == 2)
    ends[closer].close(1)
    ends[closer].close(1)
    assert ends[closer].events.closed(1) is None
    time.sleep(0.05)
    peer_was_left = ends[1 - closer].events.unread(1)
    may_go_on.set()
    assert not peer_was_left
    until(lambda: set(threading.enumerate()) <= threads)
    assert ends[closer].events.unread(1) == 0
    assert capfd.readouterr() == ("", "")


def test_a_deadline_counts_neither_idling_nor_queueing(make_end):
    sender, receiver = make_end(timeout_s=1.0), make_end()
    join(sender, receiver, 1)
    sender._links[1]._channel._deadline = 0  # as after a long idle time
    for number in range(6):
        sender.send(1, number, [number])
    for number in range(6):
        time.sleep(0.2)
        receiver.receive(1, number, 1, [number])
        sender.events.done(1, number)


def test_two_transfers_after_an_idle_time_both_get_the_new_deadline(make_end, monkeypatch):
    sender, receiver = make_end(), make_end()
    join(sender, receiver, 1)
    channel = sender._links[1]._channel
    channel._deadline, restart = 0, channel.restart_deadline
    monkeypatch.setattr(channel, "restart_deadline", lambda: (time.sleep(0.05), restart()))
    for number in range(2):
        sender.send(1, number, [number])
    time.sleep(0.02)  # so that the second has to wait for the receiver
    for number in range(2):
        receiver.receive(1, number, 1, [number])
        sender.events.done(1, number)


def test_a_transfer_behind_a_stalled_one_does_not_put_off_its_deadline(make_end):
    sender, receiver = make_end(), make_end()
    join(sender, receiver, 1)
    channel, gathered = sender._links[1]._channel, threading.Semaphore(0)
    sender.pool.gather_blocks = lambda *_: gathered.release()
    deadlines = set()
    for number in range(2):
        sender.send(1, number, [0])
        assert gathered.acquire(timeout=PATIENCE_S)
        deadlines.add(channel._deadline)
    assert len(deadlines) == 1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda end: end.receive(1, 5, 1, [0]), "where 0 was expected"),
        (lambda end: end.receive(1, 0, end.max_blocks + 1, None), "the limit is"),
        (lambda end: end.receive(1, 0, -1, None), "the limit is"),
        (lambda end: end.receive(1, 0, 2, [0]), "but 1 destinations"),
        (lambda end: end.send(1, 0, [0]), "direction"),
        (lambda end: end.receive(1, 0, 1, [0], True), "a pool that this link does not carry"),
    ],
)
def test_an_impossible_transfer_ends_the_link(make_end, call, cause):
    sender, receiver = make_end(), make_end()
    join(sender, receiver, 1)
    call(receiver)
    assert cause in receiver.events.closed(1)


def test_the_largest_transfer_fits(make_end):
    sender, receiver = make_end(blocks=1024), make_end(blocks=1024)
    join(sender, receiver, 1)
    blocks = list(range(sender.max_blocks))
    ship(sender, receiver, 1, 0, blocks, blocks[::-1])
