"""Links between workers of any sizes, whose ranks are pools in this process."""

import functools
import itertools
import queue
import random
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from kvrelay.common.engine.links import DISCARD, LinkClosed, LinkListening, LinkReady, TransferDone
from kvrelay.common.models.cuts import Shard
from kvrelay.common.parallel import messages as pm
from kvrelay.common.transfer import link as link_module
from kvrelay.common.transfer import sizes as link_sizes
from kvrelay.common.transfer.link import LinkEnd
from kvrelay.common.transfer.rank_links import RankLinks, whole_block_bytes
from kvrelay.common.transfer.worker_links import WorkerLinks
from support.fake_nccl import Fabric, FakeGpu
from support.link_ends import HOST, NO_DEADLINE_S, Events, until
from support.models.driving import config_for, described_model

HEADS, HEAD_BYTES, BLOCKS = 6, 32, 8
MODEL = described_model(32, 32, heads=12, kv_heads=HEADS, width=48)
BOUNDED_HEAD_BYTES = 200


def windowed_model(heads, window_heads):
    """Its two pools have those numbers of heads."""
    first, second = (described_model(32, 32, heads=12, kv_heads=n, width=48, window=window)
                     for n, window in ((heads, 0), (window_heads, 8)))  # fmt: skip
    return replace(first, spec=replace(first.spec, layers=first.spec.layers + second.spec.layers))


class HeadPool:
    """A `HeadStore`. On a fake GPU, each shape of block is a kernel of its own."""

    bounded = None

    def __init__(self, data, gpu):
        self.data = data  # [blocks, heads, bytes]
        self.block_bytes = data[0].numel()
        self._gpu = gpu

    def gather_blocks(self, blocks, out):
        self.gather_heads(blocks, range(self.data.shape[1]), out)

    def scatter_blocks(self, blocks, data):
        self.scatter_heads(blocks, range(self.data.shape[1]), data)

    def gather_heads(self, blocks, heads, out):
        part = self.data[:, heads.start : heads.stop]
        self._run(f"gather {part.shape}", lambda: out.copy_(part[blocks].flatten(1)), blocks, out)

    def scatter_heads(self, blocks, heads, data):
        part = self.data[:, heads.start : heads.stop]
        rows = data.view(len(blocks), len(heads), part.shape[2])
        self._run(f"scatter {part.shape}", lambda: part.index_put_((blocks,), rows), blocks, data)

    def _run(self, kernel, work, *arguments):
        self._gpu.launch(kernel, work, *arguments) if self._gpu else work()


class Side:
    """A worker with nothing but pools and links. One thread plays its loop."""

    def __init__(self, model, size, seed, fabric, timeout_s):
        self.size, self.events = size, Events()
        self.gpus = [fabric and FakeGpu(fabric) for _ in range(size)]
        self._caches = [model.spec.pools.paged, model.spec.pools.bounded]
        self._generator = torch.Generator().manual_seed(seed)
        self.pools = self._deal(False, HEAD_BYTES)
        if model.spec.pools.bounded:
            for pool, bounded in zip(self.pools, self._deal(True, BOUNDED_HEAD_BYTES), strict=True):
                pool.bounded = bounded
        self._calls = queue.SimpleQueue()
        self._ranks = []
        for rank, (pool, gpu) in enumerate(zip(self.pools, self.gpus, strict=True)):
            config = config_for(model, shard=Shard(rank, size))
            self._ranks.append(RankLinks(pool, config, HOST, self.rank_link_event, gpu, timeout_s))
        commands, sizes = [rank.execute for rank in self._ranks], whole_block_bytes(pool, config)
        self.links = WorkerLinks(model.spec, commands, *sizes, self.events.put)
        threading.Thread(target=self._loop, daemon=True).start()

    def __getattr__(self, method):
        return lambda *arguments: self._calls.put((getattr(self.links, method), arguments))

    def holds(self, whole, bounded=False):
        pairs = zip(self._data(bounded), self._heads(bounded), strict=True)
        return all(torch.equal(data, whole[:, heads]) for data, heads in pairs)

    def whole(self, bounded=False):
        step = max(1, self.size // self._caches[bounded].heads.units)
        return torch.cat(self._data(bounded)[::step], dim=1)

    def _deal(self, bounded, head_bytes):
        shape = (BLOCKS, self._caches[bounded].heads.units, head_bytes)
        whole = torch.randint(256, shape, generator=self._generator).byte()
        pairs = zip(self._heads(bounded), self.gpus, strict=True)
        return [HeadPool(whole[:, heads], gpu) for heads, gpu in pairs]

    def _heads(self, bounded):
        axis = self._caches[bounded].heads
        return [axis.held_units(Shard(rank, self.size)) for rank in range(self.size)]

    def _data(self, bounded):
        return [(pool.bounded if bounded else pool).data for pool in self.pools]

    def shutdown(self):
        self._calls.put(None)
        for rank in self._ranks:
            rank.shutdown()

    def _loop(self):
        for call, arguments in iter(self._calls.get, None):
            call(*arguments)


@pytest.fixture(params=["gloo", "nccl"])
def transport(request):
    return request.param


@pytest.fixture
def make(make_on, transport):
    return functools.partial(make_on, transport)


@pytest.fixture
def make_on():
    fabric, sides, seeds = Fabric(), [], itertools.count()

    def make_on(transport, size, timeout_s=NO_DEADLINE_S, model=MODEL):
        gpus = fabric if transport == "nccl" else None
        sides.append(Side(model, size, next(seeds), gpus, timeout_s))
        return sides[-1]

    yield make_on
    for side in sides:
        side.shutdown()
    fabric.destroy()
    assert fabric.violations == []


def join(sender, receiver, link, transport):
    receiver.listen(link, transport, sender.size)
    sender.connect(link, transport, receiver.events.next(link).address, receiver.size)
    assert sender.events.next(link) == receiver.events.next(link) == LinkReady(link)


@pytest.mark.parametrize("sizes", [(1, 1), (2, 1), (2, 3), (2, 12), (12, 3)], ids=str)
def test_every_rank_gets_its_own_heads_and_nothing_else_changes(make, transport, sizes):
    sender, receiver = map(make, sizes)
    assert sender.links.block_bytes == receiver.links.block_bytes == HEADS * HEAD_BYTES
    join(sender, receiver, 7, transport)
    rng, source, expected = random.Random(0), sender.whole(), receiver.whole()
    for number in range(4):
        taken, given = rng.sample(range(BLOCKS), 3), rng.sample(range(BLOCKS), 3)
        sender.send(7, number, taken)
        receiver.receive(7, number, 3, None if number == 2 else given)
        if number != 2:
            expected[given] = source[taken]
    for number in range(4):
        sender.events.done(7, number)
        receiver.events.done(7, number)
    assert receiver.holds(expected) and sender.holds(source)


@pytest.fixture(params=["gloo", "shared memory", "nccl"])
def wire(request, monkeypatch):
    """The transport, with gloo once over TCP and once through shared memory."""
    if request.param == "gloo":
        monkeypatch.setattr(link_module, "share_memory", lambda *_: None)
    return request.param.replace("shared memory", "gloo")


@pytest.mark.parametrize(
    ("heads", "sizes"), [((2, 12), (4, 1)), ((2, 12), (2, 4)), ((6, 1), (3, 2))], ids=str
)
def test_both_pools_travel_in_any_order_though_their_heads_differ(make_on, wire, heads, sizes):
    sender, receiver = (make_on(wire, size, model=windowed_model(*heads)) for size in sizes)
    for links in (sender.links, receiver.links):
        assert links.block_bytes == heads[0] * HEAD_BYTES
        assert links.bounded_block_bytes == heads[1] * BOUNDED_HEAD_BYTES
    join(sender, receiver, 7, wire)
    rng, pools = random.Random(0), [True, False, False, True, True, False, True]
    source, expected = ([side.whole(), side.whole(True)] for side in (sender, receiver))
    for number, bounded in enumerate(pools):
        taken, given = rng.sample(range(BLOCKS), 3), rng.sample(range(BLOCKS), 3)
        sender.send(7, number, taken, bounded)
        receiver.receive(7, number, 3, [DISCARD, *given[1:]], bounded)
        expected[bounded][given[1:]] = source[bounded][taken[1:]]
    for number in range(len(pools)):
        sender.events.done(7, number)
        receiver.events.done(7, number)
    for bounded in (False, True):
        assert receiver.holds(expected[bounded], bounded) and sender.holds(source[bounded], bounded)


def test_a_block_that_is_larger_than_a_buffer_travels_alone(make_on, wire, monkeypatch):
    monkeypatch.setattr(link_sizes, "BUFFER_BYTES", 4 * 2 * HEAD_BYTES)
    sender, receiver = (make_on(wire, size, model=windowed_model(2, 12)) for size in (1, 2))
    assert (sender.links.max_blocks, sender.links.max_bounded_blocks) == (4, 1)
    join(sender, receiver, 1, wire)
    for block in range(BLOCKS):
        sender.send(1, block, [block], True)
        receiver.receive(1, block, 1, [block], True)
    for block in range(BLOCKS):
        receiver.events.done(1, block)
    assert receiver.holds(sender.whole(True), True)
    receiver.receive(1, BLOCKS, 2, [0, 1], True)
    assert "the limit is 1" in receiver.events.closed(1)


@pytest.mark.parametrize("bounded", [False, True])
def test_ends_that_disagree_on_a_transfers_pool_both_close(make_on, wire, bounded):
    sender, receiver = (make_on(wire, size, model=windowed_model(1, 2)) for size in (2, 1))
    join(sender, receiver, 1, wire)
    for number in range(2):  # a rank link with one pool pairs the first with the second
        sender.send(1, number, [0], bounded != number)
        receiver.receive(1, number, 1, [0], bounded == number)
    errors = [side.events.closed(1) for side in (sender, receiver)]  # no transfer came first
    assert all(errors) and "1 bounded blocks" in "".join(errors)


def test_a_rank_that_fails_closes_the_link_at_both_ends_and_the_next_one_works(make, transport):
    sender, receiver, other = make(2), make(3), make(1)
    join(sender, receiver, 1, transport)
    sender.pools[1].gather_heads = lambda *_: 1 / 0
    sender.send(1, 0, [0])
    receiver.receive(1, 0, 1, [0])
    assert "ZeroDivisionError" in sender.events.closed(1)
    assert "other end closed" in receiver.events.closed(1)
    join(other, receiver, 2, transport)
    other.send(2, 0, list(range(BLOCKS)))
    receiver.receive(2, 0, BLOCKS, list(range(BLOCKS)))
    receiver.events.done(2, 0)
    assert receiver.holds(other.whole())


def test_a_fault_is_named_even_if_the_peers_reaction_is_heard_first(make, transport, monkeypatch):
    sender, receiver = make(2), make(3)
    join(sender, receiver, 1, transport)
    report = LinkEnd._report_closed

    def report_late(end):
        if "ZeroDivisionError" in end._channel.failure:
            until(lambda: end._close_requested)
        report(end)

    monkeypatch.setattr(LinkEnd, "_report_closed", report_late)
    sender.pools[1].gather_heads = lambda *_: 1 / 0
    sender.send(1, 0, [0])
    receiver.receive(1, 0, 1, [0])
    assert "ZeroDivisionError" in sender.events.closed(1)


@pytest.mark.parametrize("transport", ["nccl"])
def test_a_rank_stuck_in_a_transfer_meets_the_deadline_and_no_kernel_is_left(make, transport):
    sender, receiver = make(2), make(3)
    join(sender, receiver, 1, transport)
    for end in (end for rank in receiver._ranks for end in rank._links._links.values()):
        end._channel._timeout_s = 0.5  # only now, so that a slow opening does not meet it
    sender.gpus[1].frozen = True
    sender.send(1, 0, [0])
    receiver.receive(1, 0, 1, [0])
    assert "did not answer" in receiver.events.closed(1)
    assert sender.events.closed(1)
    assert not any(gpu.pending for gpu in sender.gpus + receiver.gpus)


@pytest.mark.parametrize("transport", ["nccl"])
def test_a_rank_link_that_waits_for_its_turn_does_not_run_out_of_time(make, transport):
    sender, receiver = make(1), make(6, timeout_s=2.0)
    make_group = sender.gpus[0].nccl_group
    sender.gpus[0].nccl_group = lambda *arguments: time.sleep(0.45) or make_group(*arguments)
    join(sender, receiver, 1, transport)


@pytest.mark.parametrize("transport", ["gloo"])
def test_ends_that_were_told_different_sizes_do_not_open(make, transport):
    sender, receiver = make(1), make(2)
    receiver.listen(1, transport, 1)
    sender.connect(1, transport, receiver.events.next(1).address, 3)
    assert sender.events.closed(1) == "the other end has 2 rank links instead of 3"
    receiver.listen(2, transport, 5)
    assert receiver.events.closed(2) == "no worker of this model has 5 ranks"
    receiver.listen(1, transport, 1)
    until(lambda: receiver.events.unread(1))
    assert receiver.events.closed(1) == "the link was opened twice"


@pytest.fixture
def script():
    """Three ranks that only record their commands, with rank links 0 to 2 to a one-rank worker."""
    commands, events = [], []
    links = WorkerLinks(MODEL.spec, [commands.append] * 3, 1, 0, events.append)
    return SimpleNamespace(
        links=links, hear=links.rank_link_event, commands=commands, events=events
    )


def test_rank_links_open_in_turn_and_early_transfers_wait_for_the_last(script):
    script.links.connect(9, "nccl", "a,b,c", 1)
    script.links.send(9, 0, [5])
    for rank_link, address in enumerate("abc"):
        assert script.commands[rank_link:] == [
            pm.OpenRankLink(rank_link, "nccl", (2 * rank_link, 2 * rank_link + 2), (0, 0), address)
        ]
        assert script.events == []
        script.hear(LinkReady(rank_link))
    assert script.events == [LinkReady(9)]
    assert script.commands[3:] == [pm.Send(rank_link, 0, [5]) for rank_link in range(3)]


def test_a_link_reports_only_what_is_true_of_every_rank_link(script):
    script.links.listen(9, "gloo", 1)
    for event, whole in [
        (lambda i: LinkListening(i, "abc"[i]), LinkListening(9, "a,b,c")),
        (LinkReady, LinkReady(9)),
        (lambda i: TransferDone(i, 0, [0.1, 0.3, 0.2][i]), TransferDone(9, 0, 0.3)),
        (lambda i: LinkClosed(i, [None, None, "lost"][i]), LinkClosed(9, "lost")),
    ]:  # fmt: skip
        for rank_link in (2, 0, 1):
            assert script.events == []
            script.hear(event(rank_link))
        assert script.events.pop() == whole
        if whole == LinkReady(9):
            script.links.receive(9, 0, 1, [5])
    assert script.commands[-2:] == [pm.CloseRankLink(0), pm.CloseRankLink(1)]


def test_closing_a_link_that_is_opening_opens_no_more_of_it(script):
    script.links.connect(9, "gloo", "a,b,c", 1)
    script.links.close(9)
    script.hear(LinkReady(0))
    script.links.send(9, 0, [5])
    script.links.close(9)
    assert script.commands[1:] == [pm.CloseRankLink(0)] and script.events == []
    script.hear(LinkClosed(0, "the other end closed the link or died"))
    assert script.events == [LinkClosed(9, None)]


def test_each_rank_link_numbers_its_own_transfers_and_they_are_reported_in_order():
    commands, events = [], []
    links = WorkerLinks(windowed_model(1, 2).spec, [commands.append], 1, 1, events.append)
    links.listen(0, "gloo", 2)
    assert [(c.heads, c.bounded_heads) for c in commands] == [((0, 1), (0, 1)), ((0, 0), (1, 2))]
    for rank_link in (0, 1):
        links.rank_link_event(LinkReady(rank_link))
    commands.clear()
    for number, bounded in enumerate([False, True, False]):
        links.receive(0, number, 1, None, bounded)
    assert [(c.rank_link, c.number) for c in commands] == [(0, 0), (0, 1), (1, 0), (0, 2)]
    for number in range(3):
        links.rank_link_event(TransferDone(0, number, 0.1))
    assert events[1:] == [TransferDone(0, 0, 0.1)]
    links.rank_link_event(TransferDone(1, 0, 0.2))
    assert events[2:] == [TransferDone(0, 1, 0.2), TransferDone(0, 2, 0.1)]


@pytest.mark.parametrize(
    ("number", "bounded", "cause"), [(1, False, "where 0 was expected"), (0, True, "model lacks")]
)
def test_an_impossible_transfer_closes_every_rank_link(script, number, bounded, cause):
    script.links.listen(9, "gloo", 1)
    for rank_link in range(3):
        script.hear(LinkReady(rank_link))
    script.links.receive(9, number, 1, None, bounded)
    assert script.commands[-3:] == [pm.CloseRankLink(rank_link) for rank_link in range(3)]
    for rank_link in range(3):
        script.hear(LinkClosed(rank_link, None))
    assert cause in script.events[-1].error
