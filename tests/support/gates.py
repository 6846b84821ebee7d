"""Holds real workers in a phase, so that a fault lands where a test wants it."""

import contextlib
import os
from pathlib import Path

POISON_SEED = 666  # a request with this seed kills each worker that runs it


class Gates:
    def __init__(self, folder):
        self._folder = folder
        hooks = Path(__file__).parent / "hooks"
        path = os.pathsep.join(filter(None, [str(hooks), os.environ.get("PYTHONPATH")]))
        self.env = {"KVRELAY_TEST_GATES": str(folder), "PYTHONPATH": path}

    def holding(self, what, workers):
        """While this lasts, the workers' next "step" or "transfer" does not end."""
        return self._flags([f"{what}-{worker['pid']}" for worker in workers])

    def slow(self):
        """Steps take long enough for a test to act in mid-stream."""
        return self._flags(["slow"])

    @contextlib.contextmanager
    def _flags(self, names):
        for name in names:
            (self._folder / name).touch()
        try:
            yield
        finally:
            for name in names:
                (self._folder / name).unlink()
