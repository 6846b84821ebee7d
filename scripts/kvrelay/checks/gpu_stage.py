"""The process in which stages run: `python -m kvrelay.checks.gpu_stage JOURNAL GPUS STAGE...`."""

import faulthandler
import os
import pkgutil
import sys
import time
import traceback
from types import MappingProxyType

from kvrelay.checks.gpu_processes import STACKS_SIGNAL, Ended
from kvrelay.checks.gpu_report import Status
from kvrelay.checks.gpu_rig import Rig, Skipped
from kvrelay.checks.gpu_schedule import STAGES
from kvrelay.process import print_error, run_then_exit

_NOTE_CHARS = 400
# By name, so that a stage imports only the libraries that it uses.
_BODIES = MappingProxyType(
    {
        **{name: "gpu_tests:run_tests" for name in STAGES if name.endswith("-tests")},
        "shapes": "gpu_kernels:check_shapes",
        "exact": "gpu_engine:check_exactness",
        "nccl": "gpu_cluster:check_nccl",
        "gloo": "gpu_cluster:check_gloo",
        "parallel": "gpu_cluster:check_parallel",
        "products": "gpu_products:measure_products",
        "attention": "gpu_kernels:measure_attention",
        "serving": "gpu_engine:measure_serving",
        "baseline": "gpu_kernels:measure_baseline",
        "transfer": "gpu_cluster:measure_transfer",
    }
)


def run_stage(rig: Rig, name: str) -> None:
    rig.stage, began_s = name, time.monotonic()
    status: Status = "passed"
    note = ""
    try:
        pkgutil.resolve_name(f"kvrelay.checks.{_BODIES[name]}")(rig)
    except Skipped as reason:
        status, note = "skipped", str(reason)
    except Exception as error:
        traceback.print_exc()
        status, note = "failed", " ".join(f"{type(error).__name__}: {error}".split())
    rig.tell(Ended(status, time.monotonic() - began_s, note[:_NOTE_CHARS]))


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
