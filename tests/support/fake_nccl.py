"""A GPU and an NCCL that run on threads, and are as unforgiving as the real ones.

- Streams are asynchronous and a little slow, so a missing synchronise reads stale bytes.
- Operations match by order. Tags are ignored, and sizes that differ hang.
- `wait()` makes the current stream wait, not the host. `is_completed()` is true after an abort.
- Making a group holds the calling thread until the peer makes its own.
- A dead peer raises nothing. A sender's abort can end the receive, on garbage.
- An abort frees memory, and so waits for the kernels of the GPU's other groups.

What would hang or be undefined on hardware is recorded in `Fabric.violations`.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from kvrelay.common.transfer.device import Device

GARBAGE = 0xAB
_LAUNCH_DELAY_S = 0.001


class FakeStream:
    def __init__(self) -> None:
        self._work: queue.Queue = queue.Queue()
        threading.Thread(target=self._run, name="fake-stream", daemon=True).start()

    def launch(self, work: Callable[[], object] | None) -> None:
        """None destroys the stream."""
        self._work.put(work)

    def query(self) -> bool:
        return not self._work.unfinished_tasks

    def synchronize(self) -> None:
        self._work.join()

    def _run(self) -> None:
        while (work := self._work.get()) is not None:
            time.sleep(_LAUNCH_DELAY_S)
            with torch.inference_mode():
                work()
            self._work.task_done()


class Fabric:
    """What joins the fake GPUs of one test, and the faults that can be put on it."""

    def __init__(self) -> None:
        self.violations: list[str] = []
        self.corrupt = self.destroyed = False
        self.aborts_return = threading.Event()
        self.aborts_return.set()
        self.openings_return = threading.Event()
        self.openings_return.set()
        self.lock = threading.RLock()
        self.communicators: dict[bytes, _Communicator] = {}
        self.streams: list[FakeStream] = []

    def new_stream(self) -> FakeStream:
        self.streams.append(FakeStream())
        return self.streams[-1]

    def destroy(self) -> None:
        self.destroyed = True
        self.aborts_return.set()
        self.openings_return.set()
        for stream in self.streams:
            stream.launch(None)


class FakeGpu(Device):
    """One process's GPU."""

    is_gpu = True

    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        self.frozen = False  # its operations stay pending, and so do its peers'
        self.groups: list[FakeGroup] = []
        self.allocations = 0
        self._device_memory: dict[int, Tensor] = {}
        self._kernels: set[str] = set()
        self._nccl_thread: threading.Thread | None = None
        self._current = threading.local()

    @property
    def pending(self) -> int:
        """NCCL kernels that have been issued and have not ended."""
        return sum(not op.is_completed() for group in self.groups for op in group.operations)

    def thaw(self) -> None:
        self.frozen = False
        for group in self.groups:
            group.communicator.match()

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        tensor = self.pinned(count, dtype)
        self._device_memory[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    def pinned(self, count: int, dtype: torch.dtype) -> Tensor:
        self.current_stream()
        self.require_idle("an allocation")
        self.allocations += 1
        return torch.full((count,), GARBAGE, dtype=dtype)

    def new_stream(self) -> FakeStream:
        return self.fabric.new_stream()

    @contextmanager
    def use(self, stream: FakeStream) -> Iterator[None]:
        before = getattr(self._current, "stream", None)
        self._current.stream = stream
        try:
            yield
        finally:
            self._current.stream = before

    def copy(self, target: Tensor, source: Tensor) -> None:
        self.current_stream().launch(lambda: target.copy_(source))

    def launch(self, kernel: str, work: Callable[[], object], *arguments: Tensor) -> None:
        if kernel not in self._kernels:
            self.require_idle(f"the first launch of {kernel}")
            self._kernels.add(kernel)
        self.require_on_device(*arguments)
        self.current_stream().launch(work)

    def nccl_group(self, store, rank: int, timeout_s: float) -> "FakeGroup":
        self.require_nccl_thread()
        self.current_stream()
        self.require_idle("a new communicator")
        if rank == 0:
            with self.fabric.lock:
                unique_id = bytes([len(self.fabric.communicators)]) + bytes(127)
                self.fabric.communicators[unique_id] = _Communicator(self.fabric)
            store.set("0", unique_id)
        communicator = self.fabric.communicators[store.get("0")]
        store.set(f"here {rank}", b"")
        store.get(f"here {1 - rank}")
        self.fabric.openings_return.wait()
        self.groups.append(FakeGroup(self, communicator, rank))
        return self.groups[-1]

    def current_stream(self) -> FakeStream:
        stream = getattr(self._current, "stream", None)
        self.require(stream is not None, "a CUDA call from a thread that set no device and stream")
        return stream

    def require(self, holds: bool, violation: str) -> None:
        if not holds:
            self.fabric.violations.append(violation)

    def require_idle(self, what: str) -> None:
        self.require(not self.pending, f"{what} while an NCCL kernel was pending")

    def require_on_device(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            known = tensor.untyped_storage().data_ptr() in self._device_memory
            self.require(known, "host memory given to a kernel")

    def require_nccl_thread(self) -> None:
        self._nccl_thread = self._nccl_thread or threading.current_thread()
        self.require(self._nccl_thread is threading.current_thread(), "NCCL calls from two threads")


class FakeWork:
    def __init__(self, gpu: FakeGpu, tensor: Tensor) -> None:
        self.gpu = gpu
        self.tensor = tensor
        self.ended = threading.Event()

    def is_completed(self) -> bool:
        return self.ended.is_set()

    def wait(self) -> bool:
        self.gpu.current_stream().launch(self.ended.wait)
        return True


class _Communicator:
    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self.sends: deque[FakeWork] = deque()
        self.receives: deque[FakeWork] = deque()

    def match(self) -> None:
        with self._fabric.lock:
            while self.sends and self.receives:
                send, receive = self.sends[0], self.receives[0]
                if send.gpu.frozen or receive.gpu.frozen:
                    return
                if send.tensor.nbytes != receive.tensor.nbytes:
                    self._fabric.violations.append("a send and its receive differ in size")
                    return
                receive.tensor.copy_(send.tensor)
                if self._fabric.corrupt:
                    receive.tensor[-1] ^= 1
                self.sends.popleft().ended.set()
                self.receives.popleft().ended.set()

    def end_receives_on_garbage(self) -> None:
        with self._fabric.lock, torch.inference_mode():
            while self.receives:
                self.receives[0].tensor.fill_(GARBAGE)
                self.receives.popleft().ended.set()


class FakeGroup:
    def __init__(self, gpu: FakeGpu, communicator: _Communicator, rank: int) -> None:
        self.communicator = communicator
        self.operations: list[FakeWork] = []
        self.aborted = False
        self._gpu = gpu
        self._rank = rank
        self._side: deque[FakeWork] | None = None

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> FakeWork:
        return self._post(tensors, peer, self.communicator.sends)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> FakeWork:
        return self._post(tensors, peer, self.communicator.receives)

    def abort(self) -> None:
        self._gpu.current_stream()
        self._gpu.fabric.aborts_return.wait()
        with self._gpu.fabric.lock:
            self.aborted = True
            if self._side:
                self.communicator.end_receives_on_garbage()
                self._side.clear()
            for operation in self.operations:
                operation.ended.set()
        while self._gpu.pending and not self._gpu.fabric.destroyed:
            time.sleep(_LAUNCH_DELAY_S)

    def _post(self, tensors: list[Tensor], peer: int, side: deque[FakeWork]) -> FakeWork:
        gpu = self._gpu
        gpu.require_nccl_thread()
        gpu.require_on_device(*tensors)
        gpu.require(peer == 1 - self._rank, "a peer that is not the other rank")
        gpu.require(self._side is None or self._side is side, "both directions on one group")
        if self.aborted:
            raise RuntimeError("the communicator was aborted")
        if not self.operations:
            gpu.require_idle("a group's first operation")
        (tensor,) = tensors
        work = FakeWork(gpu, tensor)
        self._side = side
        self.operations.append(work)

        def start() -> None:
            with gpu.fabric.lock:
                if not self.aborted:
                    side.append(work)
                    self.communicator.match()

        gpu.current_stream().launch(start)  # an operation starts after the stream's earlier work
        return work
