"""The GPU check: rehearsals on the CPU, and how it treats stages that go wrong."""

import io
import json
import os
import signal
import subprocess
import sys
import sysconfig
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import typer
from msgspec.structs import replace
from triton import knobs
from triton.runtime.errors import OutOfResources
from typer.testing import CliRunner

from gpu_check import cluster, processes
from gpu_check.engine import decode_step_bytes, prefill_flops
from gpu_check.main import main, run_check
from gpu_check.processes import StageProcess
from gpu_check.report import Figure, GpuCheckReport, StageResult, render
from gpu_check.rig import Rig
from gpu_check.schedule import CPU_SIZES, GPU_SIZES, STAGES, choose_stages, plan_waves
from gpu_check.stage import run_stage
from gpu_check.test_stages import SELECTIONS
from gpu_check.tiles import neighbours, sweep
from kvrelay.bench.client.requests import Address
from kvrelay.common.models.shapes import SHAPES
from kvrelay.kernels.gpu.tiling import Tile
from kvrelay.settings import placement
from support.kernels.interpreter import quick_interpreter  # noqa: F401
from support.link_ends import until
from support.models.checkpoints import tiny_checkpoint

ROOT = Path(__file__).parents[2]
# Stands for a stage's process. It tells of one check, and then its stage decides what follows.
STAND_IN = """
import json, os, signal, subprocess, sys
journal, _, stage = sys.argv[1:]
def tell(event):
    with open(journal, "a") as file:
        print(json.dumps([stage, event]), file=file)
if stage == "nccl":
    child = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    tell({"type": "Check", "what": str(child.pid), "passed": True})
    signal.pause()
tell({"type": "Check", "what": "first", "passed": stage != "exact"})
if stage == "shapes":
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
tell({"type": "StageEnded", "status": "passed", "seconds": 1.0})
"""


def gpu_check(*arguments):
    """On the interpreter behind this environment, which sees its libraries and no install."""
    variables = {"PYTHON": sys._base_executable, "CUDA_VISIBLE_DEVICES": ""}
    variables["PYTHONPATH"] = sysconfig.get_path("purelib")
    command = [ROOT / "scripts/gpu_check.sh", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


CLUSTER_STAGES = {"nccl", "gloo", "parallel", "all-reduce", "families", "transfer", "pacing"}
# The reference values of each stage's figures: what is needed, and the aim.
LIMITS = {
    "attention": [(80, 92), (0.7, 1)],
    "products": [(None, 1)] * 3,
    "serving": [(6.4, 5.5), (60, 85), (60, 80)],
    "transfer": [(1.5, None), (None, 1)],
    "pacing": [(99, None)],
}


def limits_of(figures):
    return [(f["needed"], f["aim"]) for f in figures if f.get("needed") or f.get("aim")]


@pytest.mark.parametrize(
    "named", [["product-tests"], pytest.param([], marks=pytest.mark.long)], ids=["one", "all"]
)
def test_a_rehearsal_runs_its_stages_and_says_that_it_had_no_gpu(tmp_path, named):
    result = gpu_check("--cpu", "--out", tmp_path, *named)
    assert result.returncode == 0, (
        result.stdout + result.stderr + (tmp_path / "log.txt").read_text()
    )

    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["version"], report["on_gpu"], report["gpus"]) == (1, False, [])
    statuses = {stage["stage"]: stage["status"] for stage in report["stages"]}
    assert statuses == {name: "skipped" if name == "nccl" else "passed" for name in named or STAGES}
    ran = [stage for stage in report["stages"] if stage["status"] == "passed"]
    assert all(stage["checks"] or stage["figures"] for stage in ran)
    assert all(limits_of(stage["figures"]) == LIMITS.get(stage["stage"], []) for stage in ran)

    table = (tmp_path / "report.txt").read_text()
    assert table.startswith("THESE FIGURES ARE NOT A GPU'S") and table in result.stdout
    assert " met" not in table and "missed" not in table


def rehearse_here(name, **stand_ins):
    """Runs a stage in this process, which has its libraries loaded already."""
    journal = io.BytesIO()
    with closing(Rig(0, journal)) as rig, knobs.runtime.scope():  # a stage sets a hook
        vars(rig).update(stand_ins)
        run_stage(rig, name)
    *events, ended = (json.loads(line)[1] for line in journal.getvalue().splitlines())
    assert ended["status"] == "passed", ended["note"]
    assert events and [event for event in events if not event.get("passed", True)] == []
    assert limits_of(events) == LIMITS.get(name, [])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.long] * (name in ("family-shapes", "mixers")))
        for name in STAGES
        if name not in {*CLUSTER_STAGES, *SELECTIONS}
    ],
)
def test_a_stage_with_no_cluster_passes(name):
    rehearse_here(name)


def events_of(name):
    journal = io.BytesIO()
    with closing(Rig(0, journal)) as rig:
        run_stage(rig, name)
    return [json.loads(line)[1] for line in journal.getvalue().splitlines()]


@pytest.mark.long
def test_drafting_is_measured_on_the_checkpoints_that_are_given(monkeypatch):
    folder = str(tiny_checkpoint("qwen2", max_position_embeddings=2048))
    monkeypatch.setenv("GPU_CHECK_MODEL", folder)
    assert "set both" in events_of("drafting")[-1]["note"]
    monkeypatch.setenv("GPU_CHECK_DRAFTER", folder)
    *figures, ended = events_of("drafting")
    assert ended["status"] == "passed", ended["note"]
    assert all(figure["what"].startswith(f"{folder}, ") for figure in figures)


@pytest.mark.parametrize("name", ["gloo", "transfer"])
def test_a_stage_passes_on_a_cluster_that_is_already_running(name, tiny_cluster, monkeypatch):
    """Other tests share this cluster, so only the long rehearsal kills workers."""
    monkeypatch.setattr(cluster, "measure_link", lambda *_: 1e9)
    rehearse_here(
        name,
        sizes=replace(CPU_SIZES, kills=()),
        cluster=mock.AsyncMock(return_value=Address(tiny_cluster.url)),
        prompt=lambda length: [index % 300 for index in range(length)],
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["warp"], "no stage 'warp'"), (["--deadline-scale=0"], "above 0"), ([], "sees no GPU")],
)
def test_what_cannot_run_is_refused_in_one_line(tmp_path, monkeypatch, arguments, message):
    monkeypatch.setattr(placement, "count_gpus", lambda: 0)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    app = typer.Typer()
    app.command()(main)
    result = CliRunner().invoke(app, ["--out", str(tmp_path), *arguments], catch_exceptions=False)
    assert result.exit_code == 1 and message in result.stderr and result.stderr.count("\n") == 1


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(processes, "STAGE_COMMAND", (sys.executable, "-c", STAND_IN))


def test_a_crash_or_a_failed_check_fails_its_own_stage_and_no_other(stand_in, tmp_path):
    report = run_check(["shapes", "exact", "gloo", "serving"], ["a GPU"], tmp_path, False, 1.0)
    assert [stage.status for stage in report.stages] == ["failed", "failed", "passed", "passed"]
    crashed = report.stages[0]
    assert [check.what for check in crashed.checks] == ["first"]
    assert f"status {-signal.SIGKILL}" in crashed.note
    assert not report.passed and "FAILED" in (tmp_path / "report.txt").read_text()
    assert "last words" in (tmp_path / "log.txt").read_text()


def test_a_stage_that_hangs_is_ended_with_its_children_and_keeps_what_it_told(stand_in, tmp_path):
    process = StageProcess(["nccl"], deadline_s=0, folder=tmp_path)
    process.start(gpus=1)
    try:
        until(lambda: process.outcomes()[0].checks)
        child = psutil.Process(int(process.outcomes()[0].checks[0].what))
        assert process.has_ended()
    finally:
        process.stop()
    (outcome,) = process.outcomes()
    assert outcome.status == "timed out" and len(outcome.checks) == 1

    def child_is_gone():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(child_is_gone)


def test_on_a_gpu_timed_stages_run_alone_and_the_deadlines_fit_in_nine_minutes():
    usual = choose_stages([], on_gpu=True)
    assert (
        [*usual, "pacing", "drafting", "tiles"] == list(STAGES) == choose_stages([], on_gpu=False)
    )
    assert choose_stages(["tiles", "shapes"], on_gpu=True) == ["shapes", "tiles"]
    waves = plan_waves(usual, on_gpu=True, serial=False)
    assert [stages for wave in waves for stages in wave] == [[name] for name in usual]
    assert all(len(wave) == 1 for wave in waves if any(STAGES[name].timed for (name,) in wave))
    assert sum(max(STAGES[name].deadline_s for (name,) in wave) for wave in waves) < 540
    assert plan_waves(list(STAGES), on_gpu=True, serial=True) == [[[name]] for name in STAGES]


def test_the_manual_lists_every_stage():
    table = (ROOT / "docs/gpu.md").read_text().partition("| Stage | What it does |")[2]
    names = "".join(row.split("|")[1] for row in table.partition("\n\n")[0].splitlines()[2:])
    assert sorted(names.split("`")[1::2]) == sorted(STAGES)


def test_the_tests_that_a_gpu_runs_exist_and_leave_out_none_that_needs_one():
    words = {word for on_gpu, _ in SELECTIONS.values() for word in on_gpu.split()}
    selected = {ROOT / "tests" / word for word in words if word.endswith(".py")}
    marked = {
        path
        for path in (ROOT / "tests").rglob("test_*.py")
        if "pytest.mark." + "gpu" in path.read_text()
    }
    assert marked <= selected and all(path.exists() for path in selected)
    for _, on_cpu in SELECTIONS.values():
        path, _, test = on_cpu.partition("::")
        assert f"def {test}" in (ROOT / "tests" / path).read_text()


def test_a_gpus_figures_are_judged_in_their_own_direction():
    higher = [Figure("share", value, "%", needed=80, aim=92) for value in (79, 80, 92)]
    lower = [Figure("step", value, "ms", 6.4, 5.5, "lower") for value in (6.5, 6.4, 5.5)]
    for figures in (higher, lower):
        assert [figure.verdict for figure in figures] == ["missed", "met", "aim met"]
    stages = [StageResult("serving", "passed", figures=lower[:1])]
    text = render(
        GpuCheckReport(on_gpu=True, gpus=["H100"], software={}, sizes=GPU_SIZES, stages=stages)
    )
    assert "step 6.50 ms <= 6.4 <= 5.5 missed" in " ".join(text.split())
    assert "NOT A GPU" not in text


@pytest.mark.parametrize(("fault", "passed"), [(1.0, True), (1.2, False), (torch.nan, False)])
def test_one_wrong_row_among_many_fails_a_comparison(fault, passed):
    journal, actual = io.BytesIO(), torch.ones(1000, 8)
    actual[3] *= fault
    Rig(0, journal).check_close("rows", actual, torch.ones(1000, 8), limit=0.02)
    assert json.loads(journal.getvalue())[1]["passed"] is passed


def test_a_sweep_names_the_quickest_tile_that_fits_and_is_right():
    journal, current = io.BytesIO(), Tile(16, 64, warps=4, stages=3)
    rig = Rig(1, journal)
    # Less is quicker. The longest step does not fit, and the fewest warps give wrong results.
    rig.replay_time_s = lambda work: 1e-6 * work.args[0].step * work.args[0].warps ** 2

    def run(tile):
        if tile.step == 128:
            raise OutOfResources(2, 1, "shared memory")
        return torch.full((2, 2), 1.0 if tile.warps > 2 else 2.0)

    sweep(rig, "it", lambda t: partial(run, t), current, neighbours(current, ("step", "warps")))
    check, *figures = (json.loads(line)[1] for line in journal.getvalue().splitlines())
    assert (check["passed"], check["detail"]) == (False, "16x64, 2 warps, 3 stages")
    assert [(figure["what"], round(figure["value"])) for figure in figures] == [
        ("it, current: 16x64, 4 warps, 3 stages", 1024),
        ("it, best: 16x32, 4 warps, 3 stages", 512),
    ]


def test_bytes_and_flops_follow_from_llamas_parameters():
    spec = SHAPES["shape:llama-3.1-8b"]
    embedding, norms = 128_256 * 4096, 65 * 4096
    read = 8_030_261_248 - embedding - norms
    assert decode_step_bytes(spec, 0) == 2 * read
    assert decode_step_bytes(spec, 10) - decode_step_bytes(spec, 0) == 10 * 128 * 1024
    whole = 2 * 8192 * (read - embedding) + 32 * 4 * 4096 * 8192**2 // 2
    assert 31 / 32 < prefill_flops(spec, 8192) / whole < 1
