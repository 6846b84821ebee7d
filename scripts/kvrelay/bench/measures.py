"""The figures by which runs are set side by side, and their ratios."""

import statistics
from dataclasses import dataclass
from typing import Any

from kvrelay.bench.results import Run


@dataclass(frozen=True)
class Measure:
    name: str
    path: str  # as in the result file
    higher_is_better: bool = False
    scale: float = 1.0

    def of(self, run: Run) -> float | None:
        value: Any = run
        for field in self.path.split("."):
            value = getattr(value, field, None)
        return None if value is None else self.scale * value

    def median(self, runs: list[Run]) -> float | None:
        values = [value for run in runs if (value := self.of(run)) is not None]
        return statistics.median(values) if values else None

    def advantages(self, ours: list[Run], theirs: list[Run]) -> list[float]:
        """For each round, how many times better the first was. A flawed round gives none."""
        ratios = []
        for pair in zip(ours, theirs, strict=False):
            first, second = (self.of(run) for run in pair)
            if first and second and all(is_complete(run) for run in pair):
                ratios.append(first / second if self.higher_is_better else second / first)
        return ratios


THROUGHPUT = Measure("output tokens/s", "output_tokens_per_s", higher_is_better=True)
GOODPUT = Measure("goodput, requests/s", "goodput.requests_per_s", higher_is_better=True)
_TTFT = Measure("TTFT p50, ms", "ttft_ms.p50")
_TPOT = Measure("TPOT p50, ms", "tpot_ms.p50")
_INTERFERENCE = (
    Measure("chats' gap p50, ms", "interference.gap_ms.p50"),
    Measure("chats' gap p99, ms", "interference.gap_ms.p99"),
    Measure("chats' longest gap, ms", "interference.gap_ms.max"),
    Measure("long prompts' TTFT, ms", "interference.ttft_ms.mean"),
)
_TTFT_TAIL = Measure("TTFT p90, ms", "ttft_ms.p90")
_FINISH = Measure("mean time to finish, ms", "e2e_ms.mean")
_GAP_TAIL = Measure("gap p99, ms", "itl_ms.p99")
_LONGEST_GAP = Measure("longest gap, ms", "itl_ms.max")
_GENERAL = (
    _TTFT,
    Measure("TTFT p99, ms", "ttft_ms.p99"),
    _TPOT,
    _GAP_TAIL,
    _LONGEST_GAP,
    THROUGHPUT,
)
_STREAM_SPEED = Measure("a stream's tokens/s", "stream_tokens_per_s", higher_is_better=True)
_BURST_GAP = Measure("gap between bursts p50, ms", "burst_gap_ms.p50")
_DRAFTS = (
    Measure("acceptance, %", "drafting.acceptance", higher_is_better=True, scale=100),
    Measure("tokens a step", "drafting.tokens_per_step", higher_is_better=True),
)


def is_complete(run: Run) -> bool:
    """Only such runs are compared: a server that drops requests must not look faster for it."""
    return run.stopped is None and not run.failed


def draft_measures(runs: list[Run]) -> tuple[Measure, ...]:
    return _DRAFTS if any(run.drafting for run in runs) else ()


def stream_measures(runs: list[Run]) -> tuple[Measure, ...]:
    """What TPOT and the gaps leave out, where answers differ in length or come in bursts."""
    drafted = any(run.drafted for run in runs)
    uneven = drafted or any(run.has_real_prompts for run in runs)
    return (_STREAM_SPEED,) * uneven + (_BURST_GAP,) * drafted


def all_measures(run: Run) -> tuple[Measure, ...]:
    return (*_INTERFERENCE, THROUGHPUT) if run.load.startswith("interference:") else _GENERAL


def shape_measures(run: Run, *, brief: bool = False) -> tuple[Measure, ...]:
    """By which shapes are compared. `brief`: only as many as a picture has room for."""
    if run.load.startswith("interference:"):
        return all_measures(run)
    if brief:
        return (_TTFT_TAIL, _FINISH, _GAP_TAIL, _LONGEST_GAP)
    return (_TTFT, _TTFT_TAIL, _FINISH, _TPOT, _GAP_TAIL, _LONGEST_GAP, THROUGHPUT)


def headline_measures(run: Run) -> tuple[Measure, ...]:
    """What a named workload is there to measure."""
    return {
        "solo": (_TPOT,),
        "prefill": (_TTFT,),
        "batch": (THROUGHPUT,),
        "nano-vllm": (THROUGHPUT,),
        "interference": _INTERFERENCE,
    }.get(run.load.partition(":")[0], _GENERAL)
