"""The shapes of cluster that `kvrelay compare` tries, and the flags that start each."""

import re
from dataclasses import dataclass, replace
from typing import Annotated

import msgspec
from msgspec import Struct
from typer import Option

from kvrelay.bench.flags import flag_name
from kvrelay.common.config import DEFAULT_DISAGGREGATE, Disaggregate, Role
from kvrelay.common.errors import ConfigError

CPU_CHUNK_SIZES = "32,128,512"
GPU_CHUNK_SIZES = "512,2048,8192"
# Prefill's part of the GPUs. Of many possible splits, only those nearest to these are tried.
PREFILL_FRACTIONS = (1 / 8, 2 / 8, 3 / 8, 4 / 8, 5 / 8, 6 / 8, 7 / 8)


class ShapeOptions(Struct, frozen=True, kw_only=True):
    shape: Annotated[
        list[str] | None,
        Option(help="Try only these: 1p1d, 1p1d:auto, 2c, or 1c:128 with a chunk size."),
    ] = None
    workers: Annotated[
        int | None, Option(min=2, help="Workers in all roles. Default: as many as fill the GPUs.")
    ] = None
    chunk_sizes: Annotated[
        str | None,
        Option(
            help="Prefill chunk sizes to try in colocated shapes. "
            f"Default: {CPU_CHUNK_SIZES}; on GPUs {GPU_CHUNK_SIZES}."
        ),
    ] = None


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
    auto: bool = False  # --disaggregate auto

    @property
    def counts(self) -> dict[Role, int]:
        """The roles that have workers, and how many."""
        roles: tuple[Role, ...] = ("prefill", "decode", "colocated")
        return {role: count for role in roles if (count := getattr(self, role))}

    def ranks(self, sizes: ParallelSizes) -> int:
        split = self.prefill * sizes.prefill + self.decode * sizes.decode
        return split + self.colocated * sizes.colocated

    @property
    def label(self) -> str:
        chunk = f", chunk {self.chunk_tokens}" if self.chunk_tokens else ""
        if self.colocated:
            return f"{self.colocated} colocated{chunk}"
        return f"{self.prefill} prefill + {self.decode} decode{chunk}" + ", auto" * self.auto

    def flags(self, gpus: list[str], sizes: ParallelSizes = _ONE_EACH) -> list[str]:
        if self.colocated:
            flags, budget = [f"--colocated={self.colocated}"], "--max-num-batched-tokens"
        else:
            flags = [f"--prefill={self.prefill}", f"--decode={self.decode}"]
            flags += ["--disaggregate=auto"] * self.auto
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
    disaggregate: Disaggregate = DEFAULT_DISAGGREGATE,
) -> list[ClusterShape]:
    """A plain colocated shape is tried under the gap target, and with each of `chunk_sizes`."""
    if named and workers is not None:
        raise ConfigError("--workers chooses the shapes, so it cannot go with --shape")
    shapes = [_parse(name) for name in named] or _default_shapes(workers, gpus, sizes)
    for shape in shapes:
        if shape.ranks(sizes) < gpus:
            raise ConfigError(
                f"{shape.label} would leave some of the {gpus} GPUs idle: ask for fewer GPUs"
            )
    open_ended = [shape for shape in shapes if shape == ClusterShape(colocated=shape.colocated)]
    if chunk_sizes is not None and not open_ended:
        raise ConfigError("--chunk-sizes needs a colocated shape with no chunk size of its own")
    usual_sizes = GPU_CHUNK_SIZES if gpus else CPU_CHUNK_SIZES
    chunks = _sizes(usual_sizes if chunk_sizes is None else chunk_sizes)
    chosen = []
    for shape in shapes:
        if shape in open_ended:
            chosen += [replace(shape, chunk_tokens=size) for size in chunks]
        auto = not shape.colocated and (shape.auto or disaggregate == "auto")
        chosen.append(replace(shape, auto=auto))
    return list(dict.fromkeys(chosen))


def _default_shapes(workers: int | None, gpus: int, sizes: ParallelSizes) -> list[ClusterShape]:
    total = workers or 2
    splits = [ClusterShape(p, total - p) for p in range(1, total)]
    if workers is None:
        pairs = ((p, (gpus - p * sizes.prefill) // sizes.decode) for p in range(1, gpus))
        every = (ClusterShape(p, d) for p, d in pairs if d > 0)
        splits = [shape for shape in every if shape.ranks(sizes) == gpus] or splits
    if len(splits) > len(PREFILL_FRACTIONS):
        splits = [_nearest(splits, fraction, sizes) for fraction in PREFILL_FRACTIONS]
    # On a CPU one worker can use every core, and may or may not beat several that split them.
    counts = [max(1, gpus // sizes.colocated)] if gpus else [1, total]
    return [
        *(ClusterShape(colocated=count) for count in counts),
        *(replace(split, auto=auto) for split in splits for auto in (False, True)),
    ]


def _nearest(splits: list[ClusterShape], fraction: float, sizes: ParallelSizes) -> ClusterShape:
    return min(splits, key=lambda s: abs(s.prefill * sizes.prefill / s.ranks(sizes) - fraction))


def _parse(name: str) -> ClusterShape:
    """On a colocated shape, :auto leaves the chunks to the gap target."""
    count = r"([1-9]\d{0,5})"
    pattern = rf"(?:{count}p{count}d|{count}c)(?::{count})?(:auto)?"
    found = re.fullmatch(pattern, name.strip().lower())
    if not found or (found[3] and found[4] and found[5]):
        raise ConfigError(
            f"--shape takes 1p1d (prefill and decode workers), 2c (colocated workers) or either "
            f"with a chunk size or auto, as in 1c:128 and 1p1d:auto; not {name!r}"
        )
    prefill, decode, colocated, chunk_tokens = (int(part or 0) for part in found.groups()[:4])
    return ClusterShape(prefill, decode, colocated, chunk_tokens or None, bool(found[5]))


def _sizes(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch(r"[1-9]\d{0,5}", part) for part in parts):
        raise ConfigError(f"--chunk-sizes takes token counts such as 64,256, not {text!r}")
    return [int(part) for part in parts]


def given_fields(group: Struct) -> list[str]:
    """The fields of a group of options that differ from their defaults."""
    return [f.name for f in msgspec.structs.fields(group) if getattr(group, f.name) != f.default]


def given_flags(group: Struct) -> list[str]:
    """The flags that give a group of options these values."""
    flags = []
    for name in given_fields(group):
        if isinstance(value := getattr(group, name), bool):
            flags.append(flag_name(name if value else f"no_{name}"))
        else:
            flags.append(f"{flag_name(name)}={value}")
    return flags
