"""The shapes of cluster that `kvrelay compare` tries, and the flags that start each."""

import re
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from kvrelay.bench.flags import flag_name
from kvrelay.common.errors import ConfigError

CPU_CHUNK_SIZES = "32,128,512"
GPU_CHUNK_SIZES = "512,2048,8192"


@dataclass(frozen=True)
class ParallelSizes:
    prefill: int = 1
    decode: int = 1
    colocated: int = 1


_ONE_EACH = ParallelSizes()


@dataclass(frozen=True)
class ClusterShape:
    prefill: int = 0
    decode: int = 0
    colocated: int = 0
    chunk_tokens: int | None = None  # the budget of a step, in the workers that prefill

    def ranks(self, sizes: ParallelSizes) -> int:
        split = self.prefill * sizes.prefill + self.decode * sizes.decode
        return split + self.colocated * sizes.colocated

    @property
    def label(self) -> str:
        chunk = f", chunk {self.chunk_tokens}" if self.chunk_tokens else ""
        if self.colocated:
            return f"{self.colocated} colocated{chunk}"
        return f"{self.prefill} prefill + {self.decode} decode{chunk}"

    def flags(self, gpus: list[str], sizes: ParallelSizes = _ONE_EACH) -> list[str]:
        if self.colocated:
            flags, budget = [f"--colocated={self.colocated}"], "--max-num-batched-tokens"
        else:
            flags = [f"--prefill={self.prefill}", f"--decode={self.decode}"]
            budget = "--prefill-max-num-batched-tokens"
        if self.chunk_tokens:
            flags.append(f"{budget}={self.chunk_tokens}")
        if gpus:
            ranks = range(self.ranks(sizes))
            flags.append("--gpus=" + ",".join(gpus[rank % len(gpus)] for rank in ranks))
        return flags


def choose_shapes(
    named: list[str],
    chunk_sizes: str | None,
    workers: int | None,
    gpus: int,
    sizes: ParallelSizes = _ONE_EACH,
) -> list[ClusterShape]:
    """A colocated shape with no chunk size of its own is tried with each of `chunk_sizes`."""
    if named and workers is not None:
        raise ConfigError("--workers chooses the shapes, so it cannot go with --shape")
    shapes = [_parse(name) for name in named] or _default_shapes(workers, gpus, sizes)
    for shape in shapes:
        if shape.ranks(sizes) < gpus:
            raise ConfigError(
                f"{shape.label} would leave some of the {gpus} GPUs idle: name fewer with --gpus"
            )
    open_ended = [shape for shape in shapes if shape.colocated and not shape.chunk_tokens]
    if chunk_sizes is not None and not open_ended:
        raise ConfigError("--chunk-sizes needs a colocated shape with no chunk size of its own")
    usual_sizes = GPU_CHUNK_SIZES if gpus else CPU_CHUNK_SIZES
    chunks = _sizes(usual_sizes if chunk_sizes is None else chunk_sizes)
    chosen = []
    for shape in shapes:
        variants = [ClusterShape(colocated=shape.colocated, chunk_tokens=size) for size in chunks]
        chosen += variants if shape in open_ended else [shape]
    return list(dict.fromkeys(chosen))


def _default_shapes(workers: int | None, gpus: int, sizes: ParallelSizes) -> list[ClusterShape]:
    total = workers or 2
    splits = [ClusterShape(p, total - p) for p in range(1, total)]
    if workers is None:
        every = (ClusterShape(p, d) for p in range(1, gpus) for d in range(1, gpus))
        splits = [shape for shape in every if shape.ranks(sizes) == gpus] or splits
    # On a CPU one worker can use every core, and may or may not beat several that split them.
    counts = [max(1, gpus // sizes.colocated)] if gpus else [1, total]
    return [*(ClusterShape(colocated=count) for count in counts), *splits]


def _parse(name: str) -> ClusterShape:
    count = r"([1-9]\d{0,5})"
    found = re.fullmatch(rf"(?:{count}p{count}d|{count}c)(?::{count})?", name.strip().lower())
    if not found:
        raise ConfigError(
            f"--shape takes 1p1d (prefill and decode workers), 2c (colocated workers) or either "
            f"with a chunk size, as in 1c:128; not {name!r}"
        )
    prefill, decode, colocated, chunk_tokens = (int(part or 0) for part in found.groups())
    return ClusterShape(prefill, decode, colocated, chunk_tokens or None)


def _sizes(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch(r"[1-9]\d{0,5}", part) for part in parts):
        raise ConfigError(f"--chunk-sizes takes token counts such as 64,256, not {text!r}")
    return [int(part) for part in parts]


def given_flags(group: Struct) -> list[str]:
    """The flags that give a group of options these values."""
    flags = []
    for field in msgspec.structs.fields(group):
        value = getattr(group, field.name)
        if value == field.default:
            continue
        if isinstance(value, bool):
            flags.append(flag_name(field.name if value else f"no_{field.name}"))
        else:
            flags.append(f"{flag_name(field.name)}={value}")
    return flags
