"""Runs a runner's device work in order, without making its caller wait."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

import torch

T = TypeVar("T")


class RunnerStream(Protocol):
    def start(self, work: Callable[[], T]) -> Future[T]:
        """Issue `work`'s operations. The future is done before any later work starts."""

    def finish(self, work: Callable[[], Callable[[], T]]) -> Future[T]:
        """Issue `work`'s operations and, once the device has run them, call what it returned."""

    def close(self) -> None:
        """Wait for all submitted work."""


class HostStream:
    """On a CPU, one thread acts as the device, and runs queued steps back to back."""

    def __init__(self) -> None:
        # OpenMP and MKL keep their thread counts for each calling thread.
        self._thread = ThreadPoolExecutor(1, "runner", initializer=torch.init_num_threads)

    def start(self, work: Callable[[], T]) -> Future[T]:
        return self._thread.submit(_infer, work)

    def finish(self, work: Callable[[], Callable[[], T]]) -> Future[T]:
        return self._thread.submit(lambda: _infer(work)())

    def close(self) -> None:
        self._thread.shutdown()


class CudaStream:
    """The caller's thread enqueues on its current stream, and another thread awaits the results."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # A thread that never chose a device would open a context on GPU 0.
        self._thread = ThreadPoolExecutor(1, "runner", lambda: torch.cuda.set_device(device))

    def start(self, work: Callable[[], T]) -> Future[T]:
        def enqueue() -> T:
            # Triton launches on the thread's current device, wherever the tensors are.
            with torch.cuda.device(self._device):
                return _infer(work)

        issued: Future[T] = Future()
        try:
            issued.set_result(enqueue())
        except Exception as error:
            issued.set_exception(error)
        return issued

    def finish(self, work: Callable[[], Callable[[], T]]) -> Future[T]:
        # Work that fails half-way still has kernels in flight, so it gets its event too.
        read, event = self.start(work), self.start(_record_event)

        def await_and_read() -> T:
            event.result().synchronize()
            return read.result()()

        return self._thread.submit(await_and_read)

    def close(self) -> None:
        self._thread.shutdown()


class ThreadedCudaStream(HostStream):
    """Runs steps that block the host half-way on its own thread, so that the caller never waits."""

    def __init__(self, device: torch.device) -> None:
        self._thread = ThreadPoolExecutor(1, "runner", lambda: torch.cuda.set_device(device))

    def finish(self, work: Callable[[], Callable[[], T]]) -> Future[T]:
        def run_and_read() -> T:
            try:
                read = _infer(work)
            finally:
                _record_event().synchronize()
            return read()

        return self._thread.submit(run_and_read)


def open_stream(device: torch.device) -> RunnerStream:
    return CudaStream(device) if device.type == "cuda" else HostStream()


def _infer(work: Callable[[], T]) -> T:
    with torch.inference_mode():
        return work()


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)  # its waiter sleeps; by default it would spin
    event.record()
    return event
