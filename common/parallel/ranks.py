"""The collectives between a worker's ranks, over `torch.distributed`."""

import ctypes
import os
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllreduceOptions, AllToAllOptions

from kvrelay.common.config import RunnerConfig
from kvrelay.common.parallel.rendezvous import RendezvousStore
from kvrelay.common.transfer.channel import ChannelStore
from kvrelay.common.transfer.nccl import SHARE_GPU_VARIABLE

# An allowance, not a measurement: this communicator uses all NCCL channels, unlike a KV link's.
_GROUP_BYTES = 1 << 30

# The leader decides when a rank is lost. One that only loads slowly is waited for.
_NEVER = timedelta(days=365)
_CONNECT = timedelta(minutes=2)  # from when all of gloo's addresses are known
_CHECK = timedelta(seconds=1)


def join_ranks(
    config: RunnerConfig, devices: tuple[str, ...], rendezvous: RendezvousStore
) -> "GlooRanks | NcclRanks":
    """Returns once every rank has called it. On a GPU, make that the current device first."""
    if _uses_nccl(devices):
        return NcclRanks(config, rendezvous)
    return GlooRanks(config, rendezvous)


def group_reserve_bytes(devices: tuple[str, ...]) -> int:
    """Device memory that each rank's communicator takes outside torch's allocator."""
    return _GROUP_BYTES if _uses_nccl(devices) else 0


def _uses_nccl(devices: tuple[str, ...]) -> bool:
    apart = len(set(devices)) == len(devices) or os.environ.get(SHARE_GPU_VARIABLE) == "1"
    return len(devices) > 1 and "cpu" not in devices and apart


class GlooRanks:
    """Implements `Ranks` through host memory. Calls block, so no CUDA graph can hold one."""

    def __init__(self, config: RunnerConfig, rendezvous: RendezvousStore) -> None:
        self._size = config.shard.size
        self._rendezvous = rendezvous
        self._store = ChannelStore(rendezvous)
        gloo: Any = dist.ProcessGroupGloo  # torch's stubs lack the form that takes options
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1", lazy_init=False)]
        options._threads = 1
        options._timeout = _CONNECT
        self._group = gloo(self._store, config.shard.rank, self._size, options)
        self._options = AllToAllOptions()
        self._options.timeout = _NEVER

    def sum(self, x: Tensor) -> Tensor:
        return add_in_order(self.gather(x))

    def gather(self, x: Tensor) -> Tensor:
        # An all-to-all of copies takes one hop. gloo's all-gather goes round a ring, twice as slow.
        copies = torch.stack([x.cpu()] * self._size)
        gathered = torch.empty_like(copies)
        if x.numel():
            received, sent = (part.view(-1).view(torch.uint8) for part in (gathered, copies))
            self._wait(self._group.alltoall_base(received, sent, [], [], self._options))
        return gathered.to(x.device)

    def _wait(self, work: Any) -> None:
        """gloo does not notice a peer that dies with a message half sent."""
        while not work.is_completed():
            if self._rendezvous.failure is not None:
                # The group's destructor would wait for that message.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
                raise self._rendezvous.failure
            with suppress(RuntimeError):  # a timeout, or an error that the last wait raises again
                work.wait(_CHECK)
        work.wait()


class NcclRanks:
    """Implements `Ranks` on the caller's current stream, where a graph can capture it.

    Only the thread that runs steps uses this communicator. KV links use theirs on `NcclThread`.
    """

    def __init__(self, config: RunnerConfig, rendezvous: RendezvousStore) -> None:
        self._size = config.shard.size
        self._in_order = config.deterministic
        self._store = ChannelStore(rendezvous)
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        # Blocking, unlike a KV link's. A non-blocking communicator launches from NCCL's own
        # threads, and gives up on a rank that takes longer to load than the links' timeout.
        options.config.blocking = 1
        options._timeout = _NEVER
        self._group = nccl(self._store, config.shard.rank, self._size, options)
        self._group.eager_connect_single_device(torch.device(config.device))
        rendezvous.on_failure = self._group.abort  # a kernel would wait for a dead rank for ever
        rendezvous.check()

    def sum(self, x: Tensor) -> Tensor:
        if self._in_order:  # NCCL's order of addition depends on an element's place in the batch
            return add_in_order(self.gather(x))
        if x.numel():
            _finish(self._group.allreduce([x], _on_current_stream(AllreduceOptions())))
        return x

    def gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self._size, *x.shape)
        if x.numel():
            options = _on_current_stream(AllgatherOptions())
            _finish(self._group._allgather_base(gathered, x, options))
        return gathered


def add_in_order(parts: Tensor) -> Tensor:
    """parts: [ranks, ...], which may be overwritten. Adds in float32, and rounds once."""
    total = parts[0].float()
    for rank in range(1, len(parts)):
        total += parts[rank]
    return total.to(parts.dtype)


def _on_current_stream(options: Any) -> Any:
    options.asyncOp = False
    return options


def _finish(work: Any) -> None:
    """Torch returns None for a call on the current stream. Waiting blocks only the stream."""
    if work is not None:
        work.wait()
