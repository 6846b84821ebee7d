"""The process in which stages run: `python -m gpu_check.stage JOURNAL GPUS STAGE...`."""

import faulthandler
import os
import pkgutil
import sys
import time
import traceback
from types import MappingProxyType

from gpu_check.processes import STACKS_SIGNAL, StageEnded
from gpu_check.report import StageStatus
from gpu_check.rig import Rig, Skipped
from gpu_check.schedule import STAGES
from kvrelay.process.lifecycle import print_error, run_then_exit

_NOTE_CHARS = 400
# By name, so that a stage imports only the libraries that it uses.
_BODIES = MappingProxyType(
    {
        **{name: "test_stages:run_tests" for name in STAGES if name.endswith("-tests")},
        "shapes": "kernels:check_shapes",
        "family-shapes": "kernels:check_family_shapes",
        "exact": "engine:check_exactness",
        "speculation": "speculation:check_speculation",
        "nccl": "cluster:check_nccl",
        "gloo": "cluster:check_gloo",
        "parallel": "cluster:check_parallel",
        "all-reduce": "cluster:check_all_reduce",
        "families": "cluster:check_families",
        "mixers": "mixers:measure_mixers",
        "products": "matmuls:measure_matmuls",
        "attention": "kernels:measure_attention",
        "serving": "engine:measure_serving",
        "baseline": "kernels:measure_baseline",
        "transfer": "cluster:measure_transfer",
        "pacing": "pacing:measure_pacing",
        "drafting": "speculation:measure_drafting",
        "tiles": "tiles:sweep_tiles",
    }
)


def run_stage(rig: Rig, name: str) -> None:
    rig.stage, began_s = name, time.monotonic()
    status: StageStatus = "passed"
    note = ""
    try:
        pkgutil.resolve_name(f"gpu_check.{_BODIES[name]}")(rig)
    except Skipped as reason:
        status, note = "skipped", str(reason)
    except Exception as error:
        traceback.print_exc()
        status, note = "failed", " ".join(f"{type(error).__name__}: {error}".split())
    rig.tell(StageEnded(status, time.monotonic() - began_s, note[:_NOTE_CHARS]))


def main() -> None:
    journal_path, gpus, *names = sys.argv[1:]
    faulthandler.register(STACKS_SIGNAL, os.dup(sys.stderr.fileno()))  # pytest redirects stderr
    with open(journal_path, "ab") as journal:
        rig = Rig(int(gpus), journal)
        for name in names:
            run_stage(rig, name)
        rig.close()


if __name__ == "__main__":
    run_then_exit(main, print_error)
