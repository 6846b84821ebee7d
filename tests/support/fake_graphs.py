"""CUDA's streams, events and graphs on the CPU, as strict as the real ones.

A capture records torch's operations and Triton's launches, and leaves memory as it found it. It
refuses what a real one does: reading a tensor on the host, a copy from the host, a shape that
depends on data, and a kernel that has not run before. A replay runs the recording on the same
buffers with the same scalars, and ruins the results of graphs that were captured later into the
same pool, since they may have been given its temporary memory.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

_HOST_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__"}
_HOST_COPIES = {"tensor", "as_tensor", "new_tensor", "pin_memory"}


class CaptureError(RuntimeError):
    pass


def _tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _ruin(tensor: Tensor) -> None:
    tensor.fill_(torch.nan if tensor.is_floating_point() else 1)  # an index stays in range


class FakeGraph:
    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []
        self.allocated: list[Tensor] = []
        self.captured_later: list[FakeGraph] = []
        self.replays = 0

    @torch.inference_mode()
    def replay(self) -> None:
        self.replays += 1
        for graph in (self, *self.captured_later):
            for tensor in graph.allocated:
                _ruin(tensor)
        for step in self.steps:
            step()


class _RefuseHostAccess(TorchFunctionMode):
    """On a CPU tensor most of these reach no operator, so the recorder would not see them."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in _HOST_READS | _HOST_COPIES:
            raise CaptureError(f"{func.__name__} involves the host during capture")
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    """Operations do run, to give shapes. `undo` has what they overwrote."""

    def __init__(self, graph: FakeGraph) -> None:
        super().__init__()
        self._graph = graph
        self.undo: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            # In inference mode composite operations arrive whole, and may hide a copy or a read.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        self._check(func, args)
        schema = func._schema.arguments
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        written = _tensors(
            [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
        )
        self.undo += [(tensor, tensor.clone()) for tensor in written]
        result = func(*args, **kwargs)
        if written:
            self._graph.steps.append(partial(func, *args, **kwargs))
        elif not func.is_view and func is not aten._unsafe_view.default:
            self._graph.allocated += _tensors(result)
            if "empty" not in func.__name__:
                self._graph.steps.append(partial(_rerun, func, args, kwargs, _tensors(result)))
        return result

    @staticmethod
    def _check(func, args) -> None:
        if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            on_host = any(index.dtype == torch.bool for index in _tensors(args[1]))
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            on_host = bool(tags & set(func.tags)) or func is aten.lift_fresh.default
        if on_host:
            raise CaptureError(f"{func} involves the host during capture")


def _rerun(func, args, kwargs, outputs: list[Tensor]) -> None:
    for output, value in zip(outputs, _tensors(func(*args, **kwargs)), strict=True):
        output.copy_(value)


class FakeStream:
    """Work runs as it is issued, so there is never anything to wait for."""

    def wait_stream(self, other: "FakeStream") -> None:
        pass


class FakeEvent:
    """Fires once `device_running` is set, which lets a test hold the device back."""

    def __init__(self, device_running: threading.Event, blocking: bool = False) -> None:
        assert blocking, "its waiter would spin"
        self._device_running = device_running
        self._recorded = False

    def record(self) -> None:
        self._recorded = True

    def synchronize(self) -> None:
        assert self._recorded, "an event that was not recorded waits for nothing"
        assert self._device_running.wait(timeout=60)


class _ThreadState(threading.local):
    capturing: FakeGraph | None = None


class CapturableRanks:
    """`Ranks` that behave like NCCL: a captured call talks to nobody until it is replayed."""

    def __init__(self, ranks: Any, size: int, cuda: "FakeCuda") -> None:
        self.eager: list[str] = []
        self.replayed: list[str] = []
        self._ranks, self._size, self._cuda = ranks, size, cuda

    def sum(self, x: Tensor) -> Tensor:
        return self._call("sum", x, x)

    def gather(self, x: Tensor) -> Tensor:
        return self._call("gather", x, x.new_empty((self._size, *x.shape)))

    def _call(self, name: str, x: Tensor, out: Tensor) -> Tensor:
        def run(log: list[str]) -> None:
            log.append(name)
            out.copy_(getattr(self._ranks, name)(x))

        if self._cuda.capturing is None:
            run(self.eager)
        else:
            self._cuda.capturing.steps.append(partial(run, self.replayed))
        return out


class FakeCuda:
    """Replaces parts of `torch.cuda` for one test."""

    def __init__(self, monkeypatch: pytest.MonkeyPatch) -> None:
        self.graphs: list[FakeGraph] = []  # in order of capture
        self.device_running = threading.Event()
        self.device_running.set()
        self._monkeypatch = monkeypatch
        self._thread = _ThreadState()
        self._warm_kernels: set[object] = set()
        fakes = {
            "CUDAGraph": FakeGraph,
            "graph": self._capture,
            "graph_pool_handle": list,
            "Stream": FakeStream,
            "current_stream": FakeStream,
            "stream": nullcontext,
            "device": nullcontext,
            "set_device": lambda device: None,
            "Event": partial(FakeEvent, self.device_running),
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)

    @property
    def capturing(self) -> FakeGraph | None:
        """The graph that this thread is capturing."""
        return self._thread.capturing

    def capture_triton_launches(self) -> None:
        """Triton's interpreter writes through pointers, which no mode of torch can see."""
        from kvrelay.kernels.gpu import launch

        real = launch.launch

        def record(kernel, grid, *args, **kwargs):
            run = partial(real, kernel, grid, *args, **kwargs)
            if self.capturing is None:
                self._warm_kernels.add(kernel)
                run()
            elif kernel in self._warm_kernels:
                self.capturing.steps.append(run)
            else:
                raise CaptureError(f"{kernel} would be compiled and loaded during capture")

        self._monkeypatch.setattr(launch, "launch", record)

    @contextmanager
    def _capture(
        self,
        graph: FakeGraph,
        pool: list[FakeGraph] | None = None,
        stream: FakeStream | None = None,
        capture_error_mode: str = "global",
    ) -> Iterator[None]:
        recorder, self._thread.capturing = _Recorder(graph), graph
        try:
            with _RefuseHostAccess(), recorder:
                yield
        finally:
            self._thread.capturing = None
        for tensor, before in reversed(recorder.undo):
            tensor.copy_(before)
        for tensor in graph.allocated:
            _ruin(tensor)
        if pool is not None:
            for earlier in pool:
                earlier.captured_later.append(graph)
            pool.append(graph)
        self.graphs.append(graph)
