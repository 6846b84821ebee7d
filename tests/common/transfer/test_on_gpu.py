"""Real NCCL, and gloo through real pinned memory."""

import signal

import pytest
import torch

from kvrelay.common.engine.links import DISCARD
from kvrelay.common.transfer.nccl import SHARE_GPU_VARIABLE
from support.link_ends import join, ship

pytestmark = pytest.mark.gpu

POOL = {"blocks": 32, "block_bytes": 2 << 20}


def placement(rank: int) -> dict:
    if torch.cuda.device_count() > 1:
        return {"device": f"cuda:{rank}"}
    return {"device": "cuda:0", "env": {SHARE_GPU_VARIABLE: "1"}}


@pytest.mark.parametrize("transport", ["nccl", "gloo"])
def test_blocks_arrive_and_the_receiver_outlives_its_senders(make_remote, transport):
    receiver = make_remote(**POOL, **placement(0))
    blocks = list(range(POOL["blocks"]))
    for link, fault in enumerate((signal.SIGSTOP, signal.SIGKILL)):
        sender = make_remote(**POOL, **placement(1))
        join(sender, receiver, link, transport)
        ship(sender, receiver, link, 0, [3], [5])
        ship(sender, receiver, link, 1, blocks, blocks[::-1])

        # Queued together, so that gathers and scatters run beside sends and receives.
        quarters = dict(enumerate([blocks[start::4] for start in range(4)], start=2))
        for number, quarter in quarters.items():
            sender.send(link, number, quarter)
        for number, quarter in quarters.items():
            receiver.receive(link, number, len(quarter), quarter)
        for number in quarters:
            sender.events.done(link, number)
            receiver.events.done(link, number)
        assert receiver.checksums() == sender.checksums()

        # Among a transfer's blocks, those of a cancelled request are left out.
        expected, sent = receiver.checksums(), sender.checksums()
        sender.send(link, 6, [0, 1, 2, 3])
        receiver.receive(link, 6, 4, [DISCARD, 9, DISCARD, 8])
        sender.events.done(link, 6)
        receiver.events.done(link, 6)
        expected[9], expected[8] = sent[1], sent[3]
        assert receiver.checksums() == expected

        # The sender has announced this transfer by the time that it stops, so the receiver posts
        # a receive that nothing will match.
        sender.send(link, 7, [1])
        sender.checksums()
        sender.process.send_signal(signal.SIGSTOP)
        before = receiver.checksums()
        receiver.receive(link, 7, 1, [0])
        if fault == signal.SIGKILL:
            sender.process.kill()
            assert receiver.events.closed(link)
        else:
            receiver.close(link)
            assert receiver.events.closed(link) is None
        assert receiver.checksums() == before
    assert receiver.leave() == 0
