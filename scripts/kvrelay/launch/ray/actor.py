"""The actor that holds a worker's GPUs or CPUs on a node, and runs the worker's process there."""

import os
import select
import signal
from typing import NamedTuple

import ray

from kvrelay.launch.supervised import ExitStatus, LocalChild, read_events
from kvrelay.settings.driver import check_driver

POLL_S = 0.5


class PollResult(NamedTuple):
    output: bytes
    events: bytes
    exit_status: ExitStatus | None


class WorkerActor:
    """The worker ends with this process, and Ray ends this process with the driver."""

    def locate(self) -> tuple[str, str]:
        """This node's id and address."""
        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()

    def start(self, name: str, spec_json: bytes) -> tuple[str, int]:
        # Ray can be set to ignore this signal, and then every exit would look like a drain.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _show_only_our_gpus()
        # The writing end stays open here, so that the pipe is readable only when it has text.
        self._output, theirs = os.pipe()
        os.set_blocking(self._output, False)
        self._child = LocalChild(name, spec_json, output=theirs)
        return self._child.identity

    def poll(self) -> PollResult:
        channel = self._child.channel
        ready, _, _ = select.select([self._output, channel.fileno()], [], [], POLL_S)
        events = read_events(channel) if channel.fileno() in ready else None
        exit_status = self._child.wait() if events == b"" else None
        try:
            output = os.read(self._output, 1 << 20)
        except BlockingIOError:
            output = b""
        return PollResult(output, events or b"", exit_status)

    def stop(self) -> ExitStatus:
        self._child.kill()
        return self._child.wait()

    def check_driver(self) -> None:
        _show_only_our_gpus()
        check_driver()

    def gpu_memory_bytes(self) -> list[int]:
        from kvrelay.settings.placement import gpu_memory_bytes

        self.check_driver()
        return gpu_memory_bytes()


def _show_only_our_gpus() -> None:
    """Ray sets CUDA_VISIBLE_DEVICES too, unless the cluster is configured not to."""
    if gpus := ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
