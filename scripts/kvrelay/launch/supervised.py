"""The launcher's handle on a child process, and its implementation for this host."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from typing import NamedTuple, Protocol


class ExitStatus(NamedTuple):
    clean: bool
    how: str  # completes a sentence that begins with the child's name


class Child(Protocol):
    channel: socket.socket  # brings its events, and closes when it ends

    @property
    def identity(self) -> tuple[str, int] | None:
        """Its host's name and its pid, once it has them."""

    def kill(self) -> None:
        """Does not wait."""

    def wait(self) -> ExitStatus: ...


class LocalChild:
    def __init__(
        self,
        name: str,
        spec_json: bytes,
        shared_fds: tuple[int, ...] = (),
        output: int | None = None,
    ) -> None:
        """`spec_json` is its spec in JSON. It writes to the descriptor `output`, or where we do."""
        self.channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # -P keeps the current folder, which may hold any module, off the import path.
                [sys.executable, "-P", "-m", "kvrelay.launch.child", name, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno(), *shared_fds],
                process_group=0,  # Ctrl-C reaches only the launcher
            )
        try:
            self.channel.sendall(spec_json + b"\n")
        except OSError:
            self.kill()  # it died at once, which the channel shows

    @property
    def identity(self) -> tuple[str, int]:
        return socket.gethostname(), self._process.pid

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with its followers, or a compiler

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def wait(self) -> ExitStatus:
        status = self._process.wait()
        self.kill()  # a frozen follower would keep its GPU from the successor
        if status < 0:
            return ExitStatus(False, f"was ended by signal {-status} ({signal.strsignal(-status)})")
        return ExitStatus(status == 0, f"exited with status {status}")


def read_events(channel: socket.socket) -> bytes:
    """Empty once the child has ended."""
    try:
        return channel.recv(1 << 16)
    except ConnectionResetError:
        return b""
