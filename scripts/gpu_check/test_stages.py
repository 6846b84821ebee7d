"""The stages that run the checkout's own tests, which use a GPU where there is one."""

import contextlib
import shlex
from collections import Counter
from pathlib import Path
from types import MappingProxyType

import pytest

from gpu_check.report import Check
from gpu_check.rig import Rig

_TESTS = Path(__file__).resolve().parents[2] / "tests"
_DETAIL_CHARS = 200
# They compile so many kernels that two stages share them.
_MATMUL_TESTS = (
    "kernels/gpu/test_grouped_matmul.py kernels/gpu/test_fp8.py common/models/test_8_bit_models.py"
)

# For each stage, pytest's arguments on a GPU, and one quick test that stands for them on a CPU.
SELECTIONS = MappingProxyType(
    {
        "attention-tests": (
            "kernels/gpu/test_attention.py kernels/gpu/test_attention_plan.py",
            "kernels/gpu/test_attention.py::test_scores_far_below_zero_still_merge",
        ),
        "kernel-tests": (
            "kernels/gpu/test_pointwise.py kernels/gpu/test_sampling.py "
            "kernels/gpu/test_large_pool.py",
            "kernels/gpu/test_large_pool.py",
        ),
        "product-tests": (
            f"{_MATMUL_TESTS} -k 'not (experts or full_size)'",
            "kernels/gpu/test_grouped_matmul.py::test_the_reference_widens_a_few_rows_at_a_time",
        ),
        "expert-tests": (
            f"{_MATMUL_TESTS} -k 'experts or full_size'",
            "kernels/gpu/test_routing.py::test_padding_is_routed_like_the_first_token",
        ),
        "mixer-tests": (
            "kernels/gpu/test_delta_rule.py kernels/gpu/test_eager.py",
            "kernels/gpu/test_delta_rule.py::test_a_slow_heads_decay_is_accurate",
        ),
        "four-bit-tests": (
            "kernels/gpu/test_four_bit.py kernels/gpu/test_routing.py",
            "kernels/gpu/test_routing.py::test_sigmoids_that_are_all_zero_give_weights_of_zero",
        ),
        "decoder-tests": (
            "common/models/test_decoder.py common/models/test_ranks.py",
            "common/models/test_decoder.py::test_triton_on_a_cpu_needs_the_interpreter",
        ),
        "graph-tests": (
            "-m gpu common/runner/test_graphs.py common/runner/test_bounded.py "
            "common/runner/test_verify.py common/checkpoint/test_weights.py "
            "common/checkpoint/test_ranks.py",
            "common/runner/test_graphs.py::test_padding_is_reset_at_every_step",
        ),
        "link-tests": (
            "common/transfer/test_on_gpu.py",
            "common/transfer/test_nccl.py::test_a_new_link_reuses_the_staging_of_a_closed_one",
        ),
    }
)


class _FailureReporter:
    """A pytest plugin that reports each failure as it happens."""

    def __init__(self, rig: Rig) -> None:
        self.counts: Counter[str] = Counter()
        self._rig = rig

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
        if report.failed:
            print(report.longreprtext, flush=True)  # pytest's own account is lost in a later hang
            errors = [line for line in report.longreprtext.splitlines() if line.startswith("E ")]
            detail = errors[0][1:].strip() if errors else ""
            self._rig.tell(Check(report.nodeid, False, detail[:_DETAIL_CHARS]))


def run_tests(rig: Rig) -> None:
    selection = SELECTIONS[rig.stage][0 if rig.gpus else 1]
    options = ["-v", "--tb=short", "--timeout=0", "-p", "no:cacheprovider"]
    reporter = _FailureReporter(rig)
    with contextlib.chdir(_TESTS):
        code = pytest.main([*options, *shlex.split(selection)], plugins=[reporter])
    counts = ", ".join(f"{count} {outcome}" for outcome, count in reporter.counts.items())
    passed = code == pytest.ExitCode.OK and reporter.counts["passed"] > 0
    rig.tell(Check(selection, passed, counts or f"pytest's status was {int(code)}"))
