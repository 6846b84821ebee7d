"""A link between CPU workers on one Linux host, whose two ends share the staging buffers."""

import fcntl
import mmap
import os
import secrets
from contextlib import suppress

import torch
from torch import Tensor

from kvrelay.common.protocol.link_messages import Begin, MemoryAnswer, MemoryOffer, Received
from kvrelay.common.transfer.channel import Channel, LinkError
from kvrelay.common.transfer.pipeline import Pipeline, Transfer
from kvrelay.common.transfer.staging import StagingBuffer

_NAME = "kvrelay-link-"


def share_memory(channel: Channel, sends: bool, size: int) -> Tensor | None:
    """[size] uint8 that both ends have mapped, or None at both if the receiver cannot reach it.

    The memory has no path, so it ends with the two processes and does not count against /dev/shm.
    """
    if not sends:
        memory = _attach(channel.expect(MemoryOffer), size)
        channel.send(MemoryAnswer(memory is not None))
        return memory
    token, descriptor, memory = secrets.token_hex(16), -1, None
    try:
        with suppress(OSError):
            descriptor = os.memfd_create(_NAME + token, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            os.ftruncate(descriptor, size)
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            memory = _map(descriptor, size)
        channel.send(MemoryOffer(os.getpid(), -1 if memory is None else descriptor, token))
        return memory if channel.expect(MemoryAnswer).mapped else None
    finally:
        if descriptor >= 0:
            os.close(descriptor)


def _attach(offer: MemoryOffer, size: int) -> Tensor | None:
    path = f"/proc/{offer.pid}/fd/{offer.descriptor}"
    name = f"/memfd:{_NAME}{offer.token} (deleted)"
    with suppress(OSError, ValueError):  # the second: the memory is smaller than `size`
        # On another host or in another container, those numbers can name any other file.
        if os.readlink(path) == name:
            with open(path, "r+b", buffering=0) as file:
                same = os.readlink(f"/proc/self/fd/{file.fileno()}") == name
                # Reading a file that has been cut short would kill this process.
                if same and fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
                    return _map(file.fileno(), size)
    return None


def _map(descriptor: int, size: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)


class SharedPipeline(Pipeline):
    """The receiver scatters from the buffer that the sender gathered into.

    A buffer is not written between `Begin` and `Received`, and no later link reuses it. So what
    `Begin` announces stays whole even if the sender dies, and needs no confirmation.
    """

    def _move(self, transfer: Transfer, buffer: StagingBuffer) -> None:
        # Both ends must pick the same buffer. It is free, as two threads finish transfers in order.
        super()._move(transfer, self._buffers[transfer.number % 2])

    def _exchange(self, begin: Begin, data: Tensor) -> None:
        if self._sends:
            self._channel.send(begin)
        else:
            self._expect_same(begin)
        with self._wire.take(begin.number):
            if self._sends and begin.number >= 0:  # a checksum is the answer to the probe
                self._channel.expect(Received, begin.number)
            self._channel.restart_deadline()

    def _scattered(self, number: int) -> None:
        with suppress(LinkError):  # the blocks are in, whatever has become of the sender
            self._channel.send(Received(number))
