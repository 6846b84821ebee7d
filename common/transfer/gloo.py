"""A link's communicator over gloo, arranged so that no wait on it outlasts the link."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kvrelay.common.transfer.channel import Channel, ChannelStore, resolve_host
from kvrelay.common.transfer.device import PairGroup, TorchWork

_UNUSED_TAG = 1
_INSTANT = timedelta(milliseconds=1)  # gloo takes zero to mean no limit
# The timeout of each of gloo's few connection attempts, which cannot be interrupted.
_CONNECT = timedelta(seconds=3)


class GlooCommunicator:
    """Closing a gloo connection wakes the waits for messages that have not begun, and no others.

    So neither end waits on a payload that may be half sent. The receiver waits for a one-byte fence
    after it, and the sender finishes only once the receiver has said that it has both.
    """

    def __init__(self, channel: Channel, sends: bool, host: str) -> None:
        self._channel = channel
        self._sends = sends
        self._peer = int(sends)
        self._host = host
        self._store = ChannelStore(channel)
        self._fence = torch.zeros(1, dtype=torch.uint8, device="cpu")
        self._group: PairGroup | None = None
        self._posted: list[TorchWork] = []

    def open(self) -> None:
        gloo: Any = dist.ProcessGroupGloo  # torch's stubs lack the form that takes options
        options = gloo._Options()
        address = resolve_host(self._host)[1]
        options._devices = [gloo.create_device(hostname=address, lazy_init=False)]
        options._threads = 1  # they serve only collectives
        options._timeout = min(self._time_left(), _CONNECT)
        self._group = gloo(self._store, 1 - self._peer, 2, options)

    def post(self, data: Tensor) -> None:
        assert self._group is not None
        self._channel.check()
        post = self._group.send if self._sends else self._group.recv
        for tensor in (data, self._fence):
            self._posted.append(post([tensor], self._peer, 0))

    def finish(self) -> None:
        while self._posted:
            try:
                self._posted[-1].wait(self._time_left())
            except RuntimeError:
                self._channel.check()  # prefer the channel's error, which is clearer than gloo's
                raise
            self._posted.pop()

    def abort(self) -> None:
        """gloo's own `abort` does nothing, but a wait that times out closes the connection."""
        if self._group is not None:
            with suppress(RuntimeError):
                self._group.recv([torch.empty_like(self._fence)], self._peer, _UNUSED_TAG).wait(
                    _INSTANT
                )

    def close(self) -> None:
        self.abort()
        self._posted.clear()
        self._group = None

    def _time_left(self) -> timedelta:
        return timedelta(seconds=self._channel.check()) + 2 * _INSTANT
