"""Turns messages into frames and back, and refuses what is not exactly a message of ours.

A frame is the byte 2, eight bytes of the schema's digest, which are the protocol version, and the
message in MessagePack. `Refused` has the byte 1 and no digest. Its frame must never change, so
that any two releases can tell each other that they differ. Version 1, which has no digest, starts
every frame that way.

Several frames can travel as one batch: the same nine bytes, the byte 0, and an array of the frames.
"""

from collections.abc import Iterator
from typing import Any, cast

import msgspec

from kvrelay.common.protocol.link_messages import ChannelMessage
from kvrelay.common.protocol.messages import Message, Refused, ToProxy, ToWorker
from kvrelay.common.protocol.schema import schema_digest

_BARE, _WITH_DIGEST = b"\x01", b"\x02"
_DIGEST_BYTES = 8
_BATCH_BYTES = 1 << 20  # a larger frame travels alone


class Malformed(Exception):
    """A frame that is not a message of this protocol version. The text says why."""


class Codec:
    def __init__(self) -> None:
        # Workers that share a proxy's version must also understand one another's links.
        digest = schema_digest(ToWorker, ToProxy, ChannelMessage)
        self._header = _WITH_DIGEST + digest[:_DIGEST_BYTES]
        self._batch_header = self._header + b"\x00"
        self._batch = msgspec.msgpack.Decoder(list[bytes])
        self._encoder = msgspec.msgpack.Encoder()
        self._refusal = msgspec.msgpack.Decoder(Refused)
        self._to_worker = msgspec.msgpack.Decoder(ToWorker)
        self._to_proxy = msgspec.msgpack.Decoder(ToProxy)

    def encode(self, message: Message) -> bytes:
        header = _BARE if isinstance(message, Refused) else self._header
        return header + self._encoder.encode(message)

    def join(self, frames: list[bytes]) -> Iterator[bytes]:
        """The same frames in order, in few batches. A refusal stays readable by any release."""
        batch: list[bytes] = []
        room = 0
        for frame in frames:
            size = _BATCH_BYTES + 1 if frame.startswith(_BARE) else len(frame)
            if size > room:
                yield from self._as_batch(batch)
                batch, room = [], _BATCH_BYTES
            batch.append(frame)
            room -= size
        yield from self._as_batch(batch)

    def split(self, frame: bytes) -> list[bytes]:
        """The frames in a batch, or else the frame itself."""
        if not frame.startswith(self._batch_header):
            return [frame]
        try:
            return self._batch.decode(frame[len(self._batch_header) :])
        except msgspec.DecodeError as error:
            raise Malformed(f"a batch of messages is malformed: {error}") from None

    def for_worker(self, frame: bytes) -> ToWorker:
        if frame.startswith(_BARE):
            return cast(Refused, self._decode(self._refusal, frame[1:]))
        return cast(ToWorker, self._decode(self._to_worker, self._body(frame, "proxy", "worker")))

    def for_proxy(self, frame: bytes) -> ToProxy:
        return cast(ToProxy, self._decode(self._to_proxy, self._body(frame, "worker", "proxy")))

    def _as_batch(self, frames: list[bytes]) -> list[bytes]:
        return frames if len(frames) < 2 else [self._batch_header + self._encoder.encode(frames)]

    def _body(self, frame: bytes, sender: str, receiver: str) -> bytes:
        if not frame.startswith(self._header):
            raise Malformed(
                f"protocol differs: the {sender} speaks version {_version(frame)}, "
                f"the {receiver} version {_version(self._header)}. "
                "Install the same release of kvrelay for both."
            )
        return frame[len(self._header) :]

    def _decode(self, decoder: msgspec.msgpack.Decoder[Any], body: bytes) -> object:
        try:
            message = decoder.decode(body)
            # msgspec fills in defaults and skips unknown fields. Either changes the encoding.
            if (whole := self._encoder.encode(message)) != body:
                sent, expected = map(msgspec.msgpack.decode, (body, whole))
                _compare_fields(sent, expected, type(message).__name__)
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
            raise Malformed(f"a message is malformed: {error}") from None
        return message


def _version(frame: bytes) -> str:
    if frame.startswith(_WITH_DIGEST):
        return f"2.{frame[1 : 1 + _DIGEST_BYTES].hex()}"
    return str(frame[0]) if frame else "none"


def _compare_fields(sent: Any, expected: Any, path: str) -> None:
    """Values are not compared: a float field may have been sent as an integer."""
    if isinstance(expected, dict):
        for name in sent:
            if name not in expected:
                raise ValueError(f"{path} has the unknown field `{name}`")
        for name in expected:
            if name not in sent:
                raise ValueError(f"{path} lacks the field `{name}`")
            _compare_fields(sent[name], expected[name], f"{path}.{name}")
    elif isinstance(expected, list) and sent != expected:
        if len(sent) != len(expected):
            raise ValueError(f"{path} has {len(sent)} fields, not {len(expected)}")
        for index, pair in enumerate(zip(sent, expected, strict=True)):
            _compare_fields(pair[0], pair[1], f"{path}[{index}]")
