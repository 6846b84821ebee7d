"""Every call that the links make to CUDA, so that a fake can stand in for a GPU."""

from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from kvrelay.common.transfer.channel import ChannelStore, LinkError

# Thread blocks for one link's kernels. Each adds bandwidth over NVLink, and takes an SM from the
# model while a transfer runs. More would outgrow the memory that is reserved for a communicator.
_NCCL_CTAS = 16


class DeviceStream(Protocol):
    def query(self) -> bool:
        """Whether all queued work has finished."""

    def synchronize(self) -> None: ...


class TorchWork(Protocol):
    def wait(self, timeout: timedelta = ...) -> bool: ...


class PairGroup(Protocol):
    """What the links use of `ProcessGroupGloo` and `ProcessGroupNCCL`."""

    def send(self, tensors: list[Tensor], peer: int, tag: int, /) -> TorchWork: ...

    def recv(self, tensors: list[Tensor], peer: int, tag: int, /) -> TorchWork: ...

    def abort(self) -> None: ...


class Device:
    """The CPU, where all work has ended by the time that its call returns."""

    is_gpu = False

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device="cpu")

    def pinned(self, count: int, dtype: torch.dtype) -> Tensor:
        """Host memory that `copy` can use without making the host wait."""
        return torch.empty(count, dtype=dtype, device="cpu")

    def new_stream(self) -> DeviceStream:
        return _HostStream()

    def use(self, stream: DeviceStream) -> AbstractContextManager[object]:
        """Make this the calling thread's device, and the stream its current one."""
        return nullcontext()

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy on the current stream."""
        target.copy_(source, non_blocking=True)

    def nccl_group(self, store: ChannelStore, rank: int, timeout_s: float) -> PairGroup:
        raise LinkError("the KV pool is not on a GPU")


class CudaDevice(Device):
    is_gpu = True

    def __init__(self, name: str) -> None:
        index = torch.device(name).index
        self._device = torch.device("cuda", torch.cuda.current_device() if index is None else index)

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device=self._device)

    def pinned(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)

    def new_stream(self) -> DeviceStream:
        # Torch hands out streams from a pool for each priority. Neither the model nor NCCL uses
        # this priority, so a link's stream never aliases one of theirs.
        return torch.cuda.Stream(self._device, priority=-1)

    def use(self, stream: Any) -> AbstractContextManager[object]:
        torch.cuda.set_device(self._device)  # a new thread starts on device 0
        return torch.cuda.stream(stream)

    def nccl_group(self, store: ChannelStore, rank: int, timeout_s: float) -> PairGroup:
        if not dist.is_nccl_available():
            raise LinkError("this build of torch has no NCCL")
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.blocking = 0  # or a peer that dies while connecting blocks us for ever
        options.config.max_ctas = _NCCL_CTAS
        options._timeout = timedelta(seconds=2 * timeout_s)  # the link's deadline comes first
        group: Any = dist.ProcessGroupNCCL(store, rank, 2, options)
        try:
            group.eager_connect_single_device(self._device)
        except BaseException:
            group.abort()  # its destructor would warn
            raise
        connected: PairGroup = group
        return connected


def nccl_version() -> tuple[int, ...]:
    """Empty if torch has no NCCL. Asking does not start CUDA."""
    return torch.cuda.nccl.version()[:3] if dist.is_nccl_available() else ()


class _HostStream:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Nothing is ever queued."""
