"""Records the launches of a full-sized decoder on meta tensors, and derives Triton's keys."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import RunnerConfig
from kvrelay.common.models.cuts import Shard
from kvrelay.common.models.spec import ModelSpec
from kvrelay.common.runner.interface import Model
from kvrelay.common.runner.load import load_model
from kvrelay.kernels.executor import StateShape
from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.tiling import Gpu
from support.kernels.batches import Entry, Filters, make_batch, make_rows
from support.models.specs import reshaped

GPUS = {
    "H100": Gpu(90, 132, 227 << 10, has_fp8=True),
    "A100": Gpu(80, 108, 163 << 10),
    "L40S": Gpu(89, 142, 99 << 10, has_fp8=True),
}
LAYERS = 2


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__.removeprefix("_").removesuffix("_kernel")

    def bind(self, capability: int = 90) -> tuple[dict[str, Any], list[Any], dict[str, Any]]:
        """The arguments, specialisation and options, as Triton's own launcher computes them."""
        return _binder(self.kernel, capability)(*self.args, **self.kwargs)

    def key(self) -> str:
        """Two launches run the same compiled kernel if their keys are equal."""
        _, specialisation, options = self.bind()
        return f"{self.name} {specialisation} {options}"


@functools.cache
def _binder(kernel: Any, capability: int) -> Any:
    if not isinstance(kernel, JITFunction):  # the interpreter's stand-in
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    backend = make_backend(GPUTarget("cuda", capability, 32))
    return create_function_from_signature(kernel.signature, kernel.params, backend)


@contextmanager
def recorded() -> Iterator[list[Launch]]:
    """Collect launches instead of running them."""
    launches = []

    def record(kernel, grid, *args, **kwargs):
        launches.append(Launch(kernel, grid, args, kwargs))

    with mock.patch.object(launch, "launch", record):
        yield launches


class MetaRanks(NamedTuple):
    size: int

    def sum(self, x):
        return x

    def gather(self, x):
        return x.new_empty((self.size, *x.shape))


def first_layers(spec: ModelSpec) -> ModelSpec:
    """Cut to LAYERS layers, or to as many as hold every kind of layer in each of its formats."""
    if spec.layer_inputs:  # their tables have a part for every layer
        return spec
    placements = getattr(spec.weight_format, "placements", ())
    kinds = [
        (layer, [one for one in placements if index in one.layers])
        for index, layer in enumerate(spec.layers)
    ]
    return replace(spec, layers=spec.layers[: max(LAYERS, 1 + max(map(kinds.index, kinds)))])


def meta_decoder(shape: str, gpu: str = "H100", spec=None, size=1, **settings: Any) -> Model:
    """The `first_layers` of a model, `reshaped` by `spec`, on a device with no data.

    shape: a built-in one, or the absolute path of a folder with a config.
    """
    model = resolve_model(shape if shape.startswith("/") else f"shape:{shape}", dummy=True)
    model = replace(model, spec=reshaped(first_layers(model.spec), **(spec or {})))
    config = RunnerConfig(
        model=model, device="meta", max_model_len=64, shard=Shard(size - 1, size), **settings
    )
    with (
        mock.patch.object(Gpu, "of", return_value=GPUS[gpu]),
        mock.patch.object(launch, "INTERPRETED", False),
    ):
        decoder = load_model(config, "triton", MetaRanks(size) if size > 1 else None)
    decoder.allocate_pool(16, 16 if decoder.bounded else 0)
    return decoder


def run_step(
    decoder: Model, decodes: int, chunks: Sequence[int] = (), kept: int | None = None
) -> torch.Tensor:
    """Forward, logits and sample, for decodes and then chunks of the given lengths."""
    entries = [Entry(0, 0, count) for count in [1] * decodes + list(chunks)]
    tables = torch.zeros((1, max(chunks, default=1)), dtype=torch.int32)
    batch = make_batch(entries, decodes, tables, 1, device="meta")
    if decoder.bounded:
        pairs = batch.block_tables.new_empty((1, 2))  # a state's source and destination
        holds_states = isinstance(decoder._bounded_shape, StateShape)
        tables = pairs if holds_states else batch.block_tables
        batch = dataclasses.replace(batch, bounded_slots=batch.slots, bounded_tables=tables)
    hidden = decoder.forward(batch, None if kept is None else batch.slots[:kept])
    count = len(hidden)
    params = make_rows([Filters()], "meta")
    return decoder.sample(
        decoder.logits(hidden), batch.slots[:count], batch.positions[:count], params
    )


def run_copies(decoder: Model, count: int, skip: int = 0) -> None:
    """Gather and scatter `count` blocks, through buffers that start `skip` blocks in."""
    blocks = torch.empty(skip + count, dtype=torch.int32, device="meta")[skip:]
    for store in filter(None, (decoder, decoder.bounded)):
        data = torch.empty((skip + count, store.block_bytes), dtype=torch.uint8, device="meta")
        store.gather_blocks(blocks, data[skip:])
        store.scatter_blocks(blocks, data[skip:])
