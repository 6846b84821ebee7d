"""What the two ends of a link say to each other, beside the KV."""

import msgspec


class LinkHello(msgspec.Struct, tag="Hello", frozen=True):
    """This end has its staging buffers and is about to create the process group."""

    transport: str
    block_bytes: int  # 0 if the link carries nothing of that pool
    max_blocks: int
    bounded_block_bytes: int = 0
    max_bounded_blocks: int = 0
    shares_memory: bool = False  # the one field in which the ends may differ


class MemoryOffer(msgspec.Struct, tag=True, frozen=True):
    """Where a receiver on the sender's host finds the sender's staging buffers."""

    pid: int
    descriptor: int
    token: str


class MemoryAnswer(msgspec.Struct, tag=True, frozen=True):
    mapped: bool  # otherwise the bytes travel over the process group


class TransferMessage(msgspec.Struct, frozen=True):
    """A message about one transfer. Those of two consecutive transfers may interleave."""

    number: int


class Begin(TransferMessage, tag=True, frozen=True):
    """This end has a staging buffer ready, and posts the transfer as soon as the wire is free."""

    count: int
    bounded: bool = False


class Received(TransferMessage, tag=True, frozen=True):
    """The receive has ended."""


class Confirmed(TransferMessage, tag=True, frozen=True):
    """The send was not aborted, so what was received is whole."""


class Checksum(msgspec.Struct, tag=True, frozen=True):
    crc32: int


class GroupEntry(msgspec.Struct, tag=True, frozen=True):
    """An entry of the store through which the process group is set up."""

    key: str
    value: bytes


ChannelMessage = (
    LinkHello | MemoryOffer | MemoryAnswer | Begin | Received | Confirmed | Checksum | GroupEntry
)
