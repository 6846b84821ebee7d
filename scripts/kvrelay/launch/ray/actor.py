"""The actor that holds a worker's GPUs or CPUs on a node, and runs the worker's process there."""

import os
import select
import signal
from typing import NamedTuple

import ray

from kvrelay.launch.supervised import Ending, LocalChild, read_news

POLL_S = 0.5


class Report(NamedTuple):
    output: bytes
    news: bytes
    ending: Ending | None


class WorkerActor:
    """The worker ends with this process, and Ray ends this process with the driver."""

    def locate(self) -> tuple[str, str]:
        """This node's id and address."""
        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()

    def start(self, name: str, orders: bytes) -> tuple[str, int]:
        # Ray can be set to ignore this signal, and then every exit would look like a drain.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _show_only_our_gpus()
        # The writing end stays open here, so that the pipe is readable only when it has text.
        self._output, theirs = os.pipe()
        os.set_blocking(self._output, False)
        self._child = LocalChild(name, orders, output=theirs)
        return self._child.identity

    def poll(self) -> Report:
        channel = self._child.channel
        ready, _, _ = select.select([self._output, channel.fileno()], [], [], POLL_S)
        news = read_news(channel) if channel.fileno() in ready else None
        ending = self._child.wait() if news == b"" else None
        try:
            output = os.read(self._output, 1 << 20)
        except BlockingIOError:
            output = b""
        return Report(output, news or b"", ending)

    def stop(self) -> Ending:
        self._child.kill()
        return self._child.wait()

    def gpu_memory_bytes(self) -> list[int]:
        from kvrelay.settings.placement import gpu_memory_bytes

        _show_only_our_gpus()
        return gpu_memory_bytes()


def _show_only_our_gpus() -> None:
    """Ray does this too, unless the cluster is set not to."""
    if gpus := ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
