"""One end of the measured link: `python -m kvrelay.doctor.link_end DEVICE TRANSPORT [ADDRESS]`.

With no address it listens, and receives. It prints its events as lines of JSON, and exits when its
input closes, whatever it is doing.
"""

import os
import sys
import threading
import time
import zlib
from collections.abc import Callable
from queue import SimpleQueue
from typing import cast

import msgspec
import torch
from torch import Tensor

from kvrelay.common.config import Transport
from kvrelay.common.engine.links import LinkClosed, LinkEvent
from kvrelay.common.transfer.channel import LinkError
from kvrelay.common.transfer.nccl import configure_nccl
from kvrelay.common.transfer.pair_links import PairLinks
from kvrelay.doctor.link import EndEvent, EndFailed, EndFinished, EndListening

HOST = "127.0.0.1"
BLOCK_BYTES = 2 << 20  # 16 tokens of an 8B Llama
BLOCKS = 32  # one whole staging buffer
TRANSFERS = 8
_WARM_UP_TRANSFERS = 2  # one through each staging buffer
_LINK = 0


class RandomPool:
    """A `BlockStore` that needs no model."""

    def __init__(self, device: str, blocks: int, block_bytes: int) -> None:
        self.block_bytes = block_bytes
        generator = torch.Generator()
        generator.seed()  # afresh, so that the two ends agree only if the blocks have crossed
        self.words = torch.randint(1 << 62, (blocks, block_bytes // 8), generator=generator)
        self.words = self.words.to(device)

    def gather_blocks(self, blocks: Tensor, out: Tensor) -> None:
        torch.index_select(self.words, 0, blocks, out=out.view(torch.int64))

    def scatter_blocks(self, blocks: Tensor, data: Tensor) -> None:
        self.words.index_put_((blocks,), data.view(torch.int64))


def run_end(
    links: PairLinks,
    events: SimpleQueue[LinkEvent],
    pool: RandomPool,
    transport: Transport,
    address: str | None,
    report: Callable[[EndEvent], None],
) -> None:
    """Ship the whole pool several times. The first are not timed: they touch fresh pages."""

    def wait() -> None:
        if isinstance(event := events.get(), LinkClosed):
            raise LinkError(event.error or "the link closed")

    def ship(numbers: range) -> None:
        for number in numbers:
            if address is None:
                links.receive(_LINK, number, len(blocks), blocks)
            else:
                links.send(_LINK, number, blocks)
        for _ in numbers:
            wait()

    blocks = list(range(len(pool.words)))
    if address is not None:
        links.connect(_LINK, transport, address)
    elif own_address := links.listen(_LINK, transport):
        report(EndListening(own_address))
    wait()
    ship(range(_WARM_UP_TRANSFERS))
    began_s = time.perf_counter()
    ship(range(_WARM_UP_TRANSFERS, _WARM_UP_TRANSFERS + TRANSFERS))
    elapsed_s = time.perf_counter() - began_s
    moved_bytes = TRANSFERS * len(blocks) * pool.block_bytes
    report(EndFinished(moved_bytes, elapsed_s, zlib.crc32(pool.words.cpu().numpy().data)))


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    device, transport, *address = sys.argv[1:]
    parent_watch = threading.Thread(target=_exit_with_parent, daemon=True)
    parent_watch.start()
    # NCCL writes its own messages to standard output.
    to_parent = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def report(event: EndEvent) -> None:
        to_parent.write(msgspec.json.encode(event) + b"\n")

    try:
        torch.set_num_threads(1)
        if device != "cpu":
            configure_nccl(HOST)
        events: SimpleQueue[LinkEvent] = SimpleQueue()
        pool = RandomPool(device, BLOCKS, BLOCK_BYTES)
        links = PairLinks(pool, device, HOST, events.put)
        run_end(links, events, pool, cast(Transport, transport), next(iter(address), None), report)
    except Exception as error:
        report(EndFailed(" ".join(str(error).split()) or type(error).__name__))
    parent_watch.join()  # leaving now would fail the link for a peer that has not finished


if __name__ == "__main__":
    main()
