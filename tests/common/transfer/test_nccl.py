"""What only NCCL can get wrong, against the fake."""

import os
import threading
import time
from unittest import mock

import pytest

from kvrelay.common.engine.links import LinkReady
from kvrelay.common.errors import ConfigError
from kvrelay.common.transfer import multicast
from kvrelay.common.transfer.nccl import configure_nccl
from support.fake_nccl import FakeGpu
from support.link_ends import HOST, join, ship, until


@pytest.fixture
def make(make_end):
    return lambda **settings: make_end(fake_gpu=True, **settings)


def stall_transfer(sender, receiver, link: int) -> None:
    """Leave transfer 0 pending on both GPUs, as when the sender's stops."""
    join(sender, receiver, link, "nccl")
    sender.device.frozen = True
    sender.send(link, 0, [0])
    receiver.receive(link, 0, 1, [0])
    communicator = receiver.device.groups[-1].communicator
    until(lambda: communicator.sends and communicator.receives)


@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_no_kernel_waits_for_an_end_that_is_not_ready(make, first):
    sender, receiver = make(), make()
    join(sender, receiver, 1, "nccl")
    calls = [lambda: sender.send(1, 0, [0]), lambda: receiver.receive(1, 0, 1, [0])]
    calls.pop(first == "receiver")()
    time.sleep(0.05)
    assert sender.device.pending == receiver.device.pending == 0
    calls.pop()()
    receiver.events.done(1, 0)


def test_a_gather_does_not_wait_for_a_pending_send_and_adds_no_second_one(make):
    sender, receiver = make(), make()
    stall_transfer(sender, receiver, 1)
    sender.send(1, 1, [7])
    receiver.receive(1, 1, 1, [1])
    buffers = sender._links[1]._staging.buffers
    until(lambda: any(buffer.wire_bytes(512).equal(sender.pool.data[7]) for buffer in buffers))
    time.sleep(0.02)
    assert sender.device.pending == receiver.device.pending == 1
    sender.device.thaw()
    receiver.events.done(1, 0)
    receiver.events.done(1, 1)
    assert receiver.checksums([0, 1]) == sender.checksums([0, 7])


def test_a_corrupt_first_transfer_points_to_gloo(make, fabric):
    sender, receiver = make(), make()
    fabric.corrupt = True
    sender.connect(1, "nccl", receiver.listen(1, "nccl"))
    errors = [sender.events.closed(1), receiver.events.closed(1)]
    assert all("--kv-transport gloo" in error for error in errors)
    assert "checksum" in "".join(errors)


@pytest.mark.parametrize("stuck_in", ["kernel", "call"])
def test_a_first_transfer_that_hangs_points_to_gloo(make, fabric, stuck_in):
    sender, receiver = make(timeout_s=0.5), make()
    if stuck_in == "kernel":
        sender.device.frozen = True
    else:
        fabric.openings_return.clear()
    sender.connect(1, "nccl", receiver.listen(1, "nccl"))
    assert "within 0.5 s. Try `--kv-transport gloo`" in sender.events.closed(1)
    assert "--kv-transport gloo" in receiver.events.closed(1)
    fabric.openings_return.set()
    for end in (sender, receiver):
        until(lambda gpu=end.device: gpu.groups and gpu.groups[0].aborted and not gpu.pending)


@pytest.mark.parametrize("closer", ["sender", "receiver"])
def test_close_aborts_and_drains_and_scatters_no_garbage(make, fabric, closer):
    sender, receiver = make(), make()
    before = receiver.checksums()
    stall_transfer(sender, receiver, 1)
    fabric.aborts_return.clear()
    first, second = (sender, receiver) if closer == "sender" else (receiver, sender)
    first.close(1)
    time.sleep(0.05)
    assert first.events.unread(1) == 0
    fabric.aborts_return.set()
    assert first.events.closed(1) is None
    assert first.device.pending == 0
    assert second.events.closed(1)
    assert all(stream.query() for stream in fabric.streams)
    assert receiver.checksums() == before


def test_a_receive_that_ends_on_garbage_is_discarded(make):
    sender, receiver = make(timeout_s=0.5), make()
    before = receiver.checksums()
    stall_transfer(sender, receiver, 1)
    receiver.device.groups[0].communicator.end_receives_on_garbage()
    assert receiver.events.closed(1)
    assert receiver.checksums() == before


def test_a_silent_peer_meets_the_deadline(make):
    sender, receiver = make(), make(timeout_s=0.5)
    stall_transfer(sender, receiver, 1)
    assert "did not answer" in receiver.events.closed(1)
    assert receiver.device.groups[0].aborted


def test_a_pending_kernel_stalls_no_open_link_and_a_new_one_waits_for_it(make):
    frozen, lively, late, hub = make(), make(), make(), make()
    join(lively, hub, 2, "nccl")
    stall_transfer(frozen, hub, 1)
    late.connect(3, "nccl", hub.listen(3, "nccl"))
    for number in range(3):
        ship(lively, hub, 2, number, [1, 2], [3, 4])
    assert hub.events.unread(3) == 0
    frozen.device.thaw()
    hub.events.done(1, 0)
    assert hub.events.next(3) == LinkReady(3)


def test_links_that_fail_together_do_not_wait_for_each_others_abort(make):
    """As when a worker dies while one rank has transfers with several of its ranks."""
    hub = make()
    peers = dict(enumerate([make(), make()]))
    for link, peer in peers.items():
        join(hub, peer, link, "nccl")
    hub.device.frozen = True
    for link, peer in peers.items():
        hub.send(link, 0, [0])
        peer.receive(link, 0, 1, [0])
    until(lambda: hub.device.pending == 2)
    for link in peers:
        hub.close(link)
    assert [hub.events.closed(link) for link in peers] == [None, None]
    assert hub.device.pending == 0


def test_no_link_opens_while_another_is_being_aborted(make, fabric):
    old, new, hub = make(), make(), make()
    join(old, hub, 1, "nccl")
    fabric.aborts_return.clear()
    hub.close(1)
    time.sleep(0.05)
    new.connect(2, "nccl", hub.listen(2, "nccl"))
    time.sleep(0.1)
    assert len(hub.device.groups) == 1
    fabric.aborts_return.set()
    assert hub.events.next(2) == LinkReady(2)


def test_an_abort_that_hangs_ends_the_process(make, fabric, monkeypatch, caplog):
    codes, exited = [], threading.Event()
    monkeypatch.setattr(os, "_exit", lambda code: (codes.append(code), exited.set()))
    sender, receiver = make(), make(timeout_s=0.5)
    stall_transfer(sender, receiver, 1)
    fabric.aborts_return.clear()
    receiver.close(1)
    until(exited.is_set)
    fabric.aborts_return.set()
    assert codes == [os.EX_SOFTWARE]
    assert "exits to be restarted" in caplog.text


def test_a_worker_with_no_link_allocates_no_staging(make):
    with mock.patch.object(FakeGpu, "empty", autospec=True, side_effect=FakeGpu.empty) as empty:
        make(block_bytes=1 << 16)
    assert max(call.args[1] for call in empty.call_args_list) == 1 << 16


def test_a_new_link_reuses_the_staging_of_a_closed_one(make):
    sender, receiver = make(), make()
    allocations = set()
    for link in range(4):
        join(sender, receiver, link, "nccl")
        ship(sender, receiver, link, 0, [link], [0])
        sender.close(link)
        sender.events.closed(link)
        receiver.events.closed(link)
        allocations.add((sender.device.allocations, receiver.device.allocations))
    assert len(allocations) == 1
    assert all(group.aborted for group in sender.device.groups + receiver.device.groups)


def test_configuring_keeps_the_survivor_alive_and_nccl_on_loopback(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    configure_nccl(HOST)
    assert os.environ["NCCL_SOCKET_IFNAME"] in ("=lo", "=lo0")
    assert os.environ["NCCL_IB_DISABLE"] == "1"
    for switch in ("ASYNC_ERROR_HANDLING", "ENABLE_MONITORING", "DUMP_ON_TIMEOUT"):
        assert os.environ[f"TORCH_NCCL_{switch}"] == "0"
    assert int(os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"]) <= 100


def test_processes_pass_for_different_hosts_only_when_asked(monkeypatch):
    def host_id(pid, **variables):
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(os, "getpid", lambda: pid)
        configure_nccl(HOST)
        return variables.get("NCCL_HOSTID")

    assert host_id(1) is None
    assert host_id(1, KVRELAY_NCCL_SHARE_GPU="1") != host_id(2, KVRELAY_NCCL_SHARE_GPU="1")


def test_configuring_leaves_the_users_settings(monkeypatch):
    own = {"NCCL_SOCKET_IFNAME": "ib0", "TORCH_NCCL_NONBLOCKING_TIMEOUT": "90"}
    monkeypatch.setattr(os, "environ", dict(own))
    configure_nccl(HOST)
    assert own.items() < os.environ.items()
    assert "NCCL_IB_DISABLE" not in os.environ


@pytest.mark.parametrize(
    ("version", "variables", "file", "for_ranks", "for_links"),
    [
        ((2, 29, 7), {}, "# NCCL_NVLS_ENABLE=1", None, "0"),
        ((2, 28, 9), {}, "", None, "0"),
        ((2, 29, 3), {}, "", "0", "0"),  # it reads the switch only once
        ((2, 29, 3), {"NCCL_NVLS_ENABLE": "1"}, "", "1", "1"),
        ((2, 29, 7), {}, "NCCL_DEBUG=WARN\nNCCL_NVLS_ENABLE=1", None, None),
    ],
)
def test_only_links_lose_multicast_and_only_if_the_user_has_not_chosen(
    make, monkeypatch, tmp_path, version, variables, file, for_ranks, for_links
):
    (tmp_path / "nccl.conf").write_text(file)
    with monkeypatch.context() as patch:
        patch.setattr("kvrelay.common.transfer.nccl.nccl_version", lambda: version)
        patch.setattr(multicast, "_SYSTEM_FILE", tmp_path / "absent")
        patch.setattr(os, "environ", {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf"), **variables})
        configure_nccl(HOST)
        assert os.environ["NCCL_NO_CACHE"] == "NCCL_NVLS_ENABLE"
        assert os.environ.get("NCCL_NVLS_ENABLE") == for_ranks
        make()
        assert os.environ.get("NCCL_NVLS_ENABLE") == for_links


def test_configuring_refuses_an_address_that_no_interface_has(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("psutil.net_if_addrs", dict)
    with pytest.raises(ConfigError, match="no network interface"):
        configure_nccl(HOST)
