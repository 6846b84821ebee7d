"""Runs stages in processes under deadlines, and keeps what they reported before they ended."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from gpu_check.report import Check, Figure, StageResult, StageStatus

STAGE_COMMAND = (sys.executable, "-P", "-m", "gpu_check.stage")
STACKS_SIGNAL = signal.SIGUSR1  # makes a stage's process log where each of its threads is
_STACKS_WAIT_S = 0.2
_POLL_S = 0.05
_KILL_WAIT_S = 2.0


class StageEnded(Struct, tag=True):
    status: StageStatus
    seconds: float
    note: str = ""


# A line of a process's journal: the stage, and its event.
JournalLine = tuple[str, Check | Figure | StageEnded]


class StageProcess:
    """A process for some stages, started as `STAGE_COMMAND JOURNAL GPUS STAGE...`."""

    def __init__(self, stages: list[str], deadline_s: float, folder: Path) -> None:
        self._stages = stages
        self._deadline_s = deadline_s
        self._journal = folder / f"{stages[0]}.jsonl"
        self._log = folder / f"{stages[0]}.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._began_s = self._seconds = 0.0
        self._stopped = self._timed_out = False

    def start(self, gpus: int) -> None:
        self._journal.touch()
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(not gpus))}
        if not gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*STAGE_COMMAND, str(self._journal), str(gpus), *self._stages],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
            )
        self._began_s = time.monotonic()

    def has_ended(self) -> bool:
        """Also kills the process if it is past its deadline."""
        assert self._process is not None
        if not self._stopped:
            running = self._process.poll() is None
            self._timed_out = running and time.monotonic() - self._began_s > self._deadline_s
            if self._timed_out:
                self._process.send_signal(STACKS_SIGNAL)
                time.sleep(_STACKS_WAIT_S)
            if self._timed_out or not running:
                self.stop()
        return self._stopped

    def stop(self) -> None:
        """Kill it and its group. A cluster that it started ends when it does."""
        if self._process is None or self._stopped:
            return
        self._stopped, self._seconds = True, time.monotonic() - self._began_s
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # one stuck in a driver does not die
            self._process.wait(_KILL_WAIT_S)

    def outcomes(self) -> list[StageResult]:
        assert self._process is not None
        unfinished: StageStatus = "timed out" if self._timed_out else "failed"
        why = f"its process ended with status {self._process.returncode}"
        if self._timed_out:
            why = f"it did not end within {self._deadline_s:g} s"
        outcomes = {
            name: StageResult(name, unfinished, self._seconds, why) for name in self._stages
        }
        *whole_lines, _ = self._journal.read_bytes().split(b"\n")
        for line in whole_lines:
            stage, event = msgspec.json.decode(line, type=JournalLine)
            outcome = outcomes[stage]
            if isinstance(event, Check):
                outcome.checks.append(event)
            elif isinstance(event, Figure):
                outcome.figures.append(event)
            else:
                outcome.status, outcome.seconds, outcome.note = (
                    event.status,
                    event.seconds,
                    event.note,
                )
                if not all(check.passed for check in outcome.checks):
                    outcome.status = "failed"
        return list(outcomes.values())

    def log(self) -> str:
        return f"==== {', '.join(self._stages)}\n{self._log.read_text(errors='replace')}\n"


def run_together(processes: list[StageProcess], gpus: int) -> None:
    try:
        for process in processes:
            process.start(gpus)
        while [process for process in processes if not process.has_ended()]:
            time.sleep(_POLL_S)
    finally:
        for process in processes:
            process.stop()
