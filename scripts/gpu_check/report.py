"""The GPU check's report, as versioned JSON and as tables."""

import io
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from rich import box
from rich.console import Console
from rich.table import Table

from gpu_check.schedule import Sizes
from kvrelay.bench.report.terminal import number

VERSION = 1
NOT_A_GPU = (
    "THESE FIGURES ARE NOT A GPU'S. They come from a CPU at tiny sizes, and show only that the "
    "check runs."
)

StageStatus = Literal["passed", "failed", "timed out", "skipped"]


class Check(Struct, tag=True):
    what: str
    passed: bool
    detail: str = ""


class Figure(Struct, tag=True):
    """`needed` and `aim` are for an H100."""

    what: str
    value: float
    unit: str
    needed: float | None = None
    aim: float | None = None
    better: Literal["higher", "lower"] = "higher"

    @property
    def verdict(self) -> str:
        sign = 1 if self.better == "higher" else -1
        for limit, words in ((self.aim, "aim met"), (self.needed, "met")):
            if limit is not None and sign * self.value >= sign * limit:
                return words
        return "" if self.needed is None else "missed"


class StageResult(Struct):
    stage: str
    status: StageStatus
    seconds: float = 0.0
    note: str = ""
    checks: list[Check] = []
    figures: list[Figure] = []


class GpuCheckReport(Struct, kw_only=True):
    version: int = VERSION
    on_gpu: bool
    gpus: list[str]
    software: dict[str, str]
    sizes: Sizes
    seconds: float = 0.0
    stages: list[StageResult] = []

    @property
    def passed(self) -> bool:
        """Whether nothing failed. A figure that misses its limit is reported, and is no failure."""
        return all(outcome.status in ("passed", "skipped") for outcome in self.stages)


def save(report: GpuCheckReport, folder: Path) -> None:
    (folder / "report.json").write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    (folder / "report.txt").write_text(render(report), encoding="utf-8")


def render(report: GpuCheckReport) -> str:
    text = io.StringIO()
    console = Console(file=text, width=140, markup=False, highlight=False, emoji=False)
    heading = f"On {', '.join(report.gpus)}. The limits are for an H100."
    console.print(heading if report.on_gpu else NOT_A_GPU)
    console.print(", ".join(f"{name} {version}" for name, version in report.software.items()))

    stages = _table("stage", "status", "seconds", "")
    checks = _table("stage", "check", "result", "")
    figures = _table("figure", "measured", "unit", "needed", "aim", "")
    for outcome in report.stages:
        stages.add_row(outcome.stage, outcome.status, f"{outcome.seconds:.0f}", outcome.note)
        for check in outcome.checks:
            result = "ok" if check.passed else "FAILED"
            checks.add_row(outcome.stage, check.what, result, check.detail)
        for figure in outcome.figures:
            sign = ">=" if figure.better == "higher" else "<="
            limits = ["" if n is None else f"{sign} {n:g}" for n in (figure.needed, figure.aim)]
            verdict = figure.verdict if report.on_gpu else ""
            figures.add_row(figure.what, number(figure.value), figure.unit, *limits, verdict)
    console.print(*(table for table in (stages, checks, figures) if table.row_count))
    ending = "No stage failed" if report.passed else "Some stages FAILED; see log.txt"
    console.print(f"{ending}. It took {report.seconds:.0f} s.")
    return "".join(line.rstrip() + "\n" for line in text.getvalue().splitlines())


def _table(*titles: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in titles:
        table.add_column(title, overflow="fold")
    return table
