"""Hosts for tests: namespaces joined by a bridge, with no way out.

Each host has its own network, name, process ids and scratch folder. The bridge is in a namespace
too, so nothing changes in the machine's own. All of it ends when the test's process does.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil

from support.cluster import Client, until

_HOLD = ["sh", "-c", "echo ready; cat; exit"]  # until its input closes; the shell reaps orphans
_HOST = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
HTTP_PORT = 8000


class NoNamespaces(Exception):
    pass


def _run(*command):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env={**os.environ, "PATH": _PATH}
    )
    if done.returncode:
        raise NoNamespaces(done.stderr.strip())
    return done.stdout


class _Holder:
    def __init__(self, command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = subprocess.Popen([*command, *_HOLD], text=True, **pipes)
        if (said := self.process.stdout.readline().strip()) != "ready":
            self.close()
            raise NoNamespaces(said)

    def close(self):
        if self.process.returncode is None:
            self.process.communicate(timeout=60)


class Network:
    def __init__(self):
        if missing := [t for t in ("unshare", "nsenter", "ip") if not shutil.which(t, path=_PATH)]:
            raise NoNamespaces(f"{missing[0]} is not installed")
        self._stack = contextlib.ExitStack()
        self.hosts = []

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            # Short, as Unix sockets go in it.
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            (self.folder / "own").mkdir()
            try:
                hub, self.as_user = _Holder(["unshare", "--net"]), []
            except NoNamespaces:
                hub = _Holder(["unshare", "--map-root-user", "--net"])
                self.as_user = ["--user", "--preserve-credentials"]
            stack.callback(hub.close)
            self.enter = ["nsenter", f"--target={hub.process.pid}", *self.as_user, "--net"]
            self.ip("link add name hub up type bridge")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def ip(self, command):
        _run(*self.enter, "ip", *command.split())

    def add_host(self, name):
        host = Host(self, name, f"10.77.0.{len(self.hosts) + 1}")
        self.hosts.append(host)
        self._stack.callback(host.power_off)
        self.ip(
            f"link add name {name} up master hub type veth peer name eth0 netns {host.init.pid}"
        )
        host.run(
            f"ip link set lo up && ip address add {host.address}/24 dev eth0 && "
            f"ip link set eth0 up && mount -t tmpfs none {host.scratch} && hostname {name}"
        )
        return host

    @contextlib.contextmanager
    def cut_off(self, host):
        """Its packets vanish, and neither end is told."""
        self.ip(f"link set {host.name} nomaster")
        try:
            yield
        finally:
            self.ip(f"link set {host.name} master hub")

    @contextlib.contextmanager
    def kept_apart(self, *hosts):
        """They reach all others, but not one another."""
        for host in hosts:
            self.ip(f"link set {host.name} type bridge_slave isolated on")
        try:
            yield
        finally:
            for host in hosts:
                self.ip(f"link set {host.name} type bridge_slave isolated off")


class Host:
    def __init__(self, network, name, address):
        self.name, self.address = name, address
        self.scratch = network.folder / "own"  # the same path on every host, and another folder
        self._folder = network.folder
        self._holder = _Holder([*network.enter, "unshare", *_HOST])
        (self.init,) = psutil.Process(self._holder.process.pid).children()
        spaces = ["--net", "--uts", "--pid", "--mount"]
        self.enter = ["nsenter", f"--target={self.init.pid}", *network.as_user, *spaces]
        self._programs = []

    def run(self, script):
        return _run(*self.enter, "sh", "-c", script)

    def start(self, *command, env=None):
        self._programs.append(Program(self, command, env or {}))
        return self._programs[-1]

    def kvrelay(self, *arguments, env=None):
        return self.start(sys.executable, "-P", "-m", "kvrelay", *arguments, env=env)

    def client(self, model):
        """For a proxy on this host's default port."""
        path = self._folder / f"{self.name}.http"
        if not path.exists():
            self.start(sys.executable, Path(__file__).with_name("doorway.py"), path, HTTP_PORT)
            until(path.exists, "the doorway")
        client = Client(HTTP_PORT, model)
        transport = httpx.HTTPTransport(uds=str(path))
        client.http = httpx.Client(base_url=client.url, transport=transport, timeout=120)
        return client

    def command_lines(self):
        """Of the processes that run on it, by pid."""
        lines = {}
        for folder in Path(f"/proc/{self.init.pid}/root/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                lines[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
        return lines

    def power_off(self):
        """The end of its first process is the end of them all."""
        self._holder.close()
        while self._programs:
            program = self._programs.pop()
            program.process.wait(60)
            print(f"--- {self.name}: {program.command}\n{program.output}")


class Program:
    def __init__(self, host, command, env):
        self.command = " ".join(map(str, command))
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lives as long as the process
        self.process = subprocess.Popen(
            [*host.enter, *map(str, command)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**os.environ, **env},
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def wait_for(self, text, timeout_s=240):
        def said():
            ended = self.process.poll() is not None
            assert text in self.output or not ended, self.output
            return text in self.output

        until(said, repr(text), timeout_s)

    def signal(self, number=signal.SIGINT):
        (inner,) = psutil.Process(self.process.pid).children()  # nsenter passes none on
        inner.send_signal(number)
