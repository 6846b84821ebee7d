"""Lets a test hold a real worker in a chosen phase. `support.gates` puts this on its path."""

import os
import sys
import time
from pathlib import Path

POISON_SEED = 666


def _install(folder):
    from kvrelay.common.runner.runner import ModelRunner
    from kvrelay.kernels.cpu.executor import CpuExecutor

    def gate(method, name):
        original = getattr(CpuExecutor, method)
        flag = folder / f"{name}-{os.getpid()}"

        def gated(*arguments):
            while flag.exists():
                time.sleep(0.005)
            if name == "step" and (folder / "slow").exists():
                time.sleep(0.01)
            return original(*arguments)

        setattr(CpuExecutor, method, gated)

    gate("forward", "step")
    gate("gather_blocks", "transfer")
    forward = ModelRunner.forward

    def forward_or_crash(runner, plan):
        if any(setup.sampling.seed == POISON_SEED for setup in plan.setups):
            os._exit(70)
        forward(runner, plan)

    ModelRunner.forward = forward_or_crash


if "KVRELAY_TEST_GATES" in os.environ and any(a.startswith("worker") for a in sys.orig_argv):
    _install(Path(os.environ["KVRELAY_TEST_GATES"]))
