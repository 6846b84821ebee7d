"""`kvrelay doctor`: once for real on the CPU, and its GPU branches against fakes."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace

import psutil
import pytest
import torch
from typer.testing import CliRunner

from kvrelay.cli import build_app
from kvrelay.cli.doctor import examine
from kvrelay.common.errors import ConfigError
from kvrelay.common.transfer.pair_links import PairLinks
from kvrelay.doctor import gpus, host, link, link_end
from kvrelay.kernels.cpu import build
from kvrelay.settings import placement
from support.fake_nccl import Fabric, FakeGpu

GIB = 1 << 30


def doctor(*flags):
    arguments, env = ["doctor", *flags], {"COLUMNS": "200"}
    return CliRunner().invoke(build_app(), arguments, env=env, catch_exceptions=False)


class Machine:
    """A sound host with two GPUs, which a test then breaks."""

    def __init__(self, patch, folder):
        self.gpus, self.major, self.peers, self.nccl, self.free_bytes = 2, 9, True, True, 79 * GIB
        self.shared_bytes, self.cores, self.files, self.driver = 8 * GIB, 8, 1 << 20, True
        self.rates = {"nccl": 100e9, "gloo": 2e9}
        self.measured = []
        self.headers = folder / "Python.h"
        self.headers.touch()
        patch.delenv("TRITON_INTERPRET", raising=False)
        patch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.7.1"))
        patch.setattr(torch.cuda, "device_count", lambda: self.gpus)
        patch.setattr(placement, "check_driver", lambda: None)
        patch.setattr(torch.cuda, "get_device_properties", self._properties)
        patch.setattr(torch.cuda, "can_device_access_peer", lambda *_: self.peers)
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (self.free_bytes, 80 * GIB))
        patch.setattr(torch.cuda.nccl, "version", lambda: (2, 27, 5))
        patch.setattr(gpus.dist, "is_nccl_available", lambda: self.nccl)
        patch.setattr(gpus, "sysconfig", SimpleNamespace(get_config_var=lambda _: folder))
        patch.setattr(gpus, "shutil", SimpleNamespace(which=lambda name: name))
        patch.setattr(host.shutil, "disk_usage", lambda _: SimpleNamespace(free=self.shared_bytes))
        patch.setattr(host.resource, "getrlimit", lambda _: (1024, self.files))
        patch.setattr(host, "count_cores", lambda: self.cores)
        patch.setattr(host, "_vector_instructions", lambda: "AVX2")
        patch.setattr(link, "measure_link", self._measure)

    def _properties(self, _):
        if not self.driver:
            raise RuntimeError("The driver is too old\nand more")
        return SimpleNamespace(name="Fake", total_memory=80 * GIB, major=self.major, minor=0)

    def _measure(self, sender, receiver, transport, timeout_s):
        self.measured.append((sender, receiver, transport))
        if transport not in self.rates:
            raise link.LinkFault("it hung")
        return self.rates[transport]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


def troubles():
    found = [finding for finding in examine(None, 5) if finding.level != "ok"]
    assert all(finding.fix for finding in found)
    return {finding.subject: finding.level for finding in found}


def test_a_real_link_is_measured_and_its_processes_end(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    before = psutil.Process().children()
    result = doctor()
    assert result.exit_code == 0, result.output
    assert (
        float(re.search(r"shared memory, two processes on cpu: ([\d.]+) GB/s", result.output)[1])
        > 0
    )
    assert "the CPU core builds" in result.output and f"torch {torch.__version__}" in result.output
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("count", "flags", "measured", "shown"),
    [
        (2, [], ("cuda:0", "cuda:1", "nccl"), "NCCL, cuda:0 to cuda:1: 100.00 GB/s"),
        (4, ["--gpus", "3,2"], ("cuda:3", "cuda:2", "nccl"), "between all 4 GPUs"),
        (1, [], ("cuda:0", "cuda:0", "gloo"), "gloo through pinned memory"),
    ],
)
def test_the_link_is_the_one_that_serve_would_use(machine, count, flags, measured, shown):
    machine.gpus = count
    result = doctor(*flags)
    assert (result.exit_code, machine.measured) == (0, [measured])
    assert shown in result.output and "2.27.5" in result.output and "Warnings: 0" in result.output


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"gpus": 0}, {"GPUs": "warning"}),
        ({"peers": False}, {"Peer access": "warning"}),
        ({"gpus": 1, "major": 7}, {"GPU 0": "warning"}),
        ({"gpus": 1, "free_bytes": 9 * GIB}, {"GPU 0 memory": "warning"}),
        ({"gpus": 1, "nccl": False, "shared_bytes": 64 << 20}, {}),
        ({"shared_bytes": 64 << 20}, {"Shared memory": "warning"}),
        ({"files": 1024, "cores": 1}, {"Open files": "warning", "Processor": "warning"}),
        ({"rates": {"nccl": 1e9}}, {"KV link": "warning"}),
        ({"nccl": False}, {"NCCL": "fault"}),
        ({"rates": {}}, {"KV link": "fault", "Fallback link": "fault"}),
        ({"gpus": 1, "driver": False}, {"GPU 0": "fault"}),
    ],
)
def test_each_trouble_has_a_fix_and_only_faults_fail(machine, change, expected):
    vars(machine).update(change)
    assert troubles() == expected
    assert doctor().exit_code == ("fault" in expected.values())


def test_when_nccl_fails_gloo_is_tried_and_offered(machine):
    del machine.rates["nccl"]
    result = doctor()
    assert result.exit_code == 1 and "it hung" in result.output
    assert "2.00 GB/s" in result.output and "--kv-transport gloo" in result.output


def test_what_triton_needs(machine, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "TRITON_INTERPRET" in gpus.check_triton().detail
    machine.headers.unlink()
    assert "python3-dev" in gpus.check_triton().fix
    monkeypatch.setitem(sys.modules, "triton", None)
    assert troubles() == {"Triton": "warning"}


def test_no_compiler_is_a_fault_only_beside_a_gpu(machine, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert troubles() == {"C compiler": "fault"}
    assert host.check_core(on_gpu=False).level == "warning"
    with pytest.raises(build.CoreUnavailable) as error:
        build.load_core()
    assert host.check_core(on_gpu=False).detail == str(error.value)


def test_a_library_that_is_missing_or_out_of_range_is_a_fault(monkeypatch):
    wanted = ["torch<1", "absent-from-here", "rich", "also-absent; extra == 'dev'"]
    monkeypatch.setattr(host.metadata, "requires", lambda _: wanted)
    faults = [finding.fix for finding in host.check_libraries() if finding.level == "fault"]
    assert faults == ["Run `pip install 'torch<1'`.", "Run `pip install 'absent-from-here'`."]


@pytest.mark.parametrize("flags", [["--timeout", "0"], ["--timeout", "nan"], ["--gpus", "0,5"]])
def test_bad_flags_are_refused(machine, flags):
    with pytest.raises(ConfigError, match=flags[0]):
        doctor(*flags)


WRONG_CHECKSUM = """
import sys
if len(sys.argv) == 3: print('a library talks\\n{"type": "EndListening", "address": "x"}')
print('{"type": "EndFinished", "moved_bytes": 1, "elapsed_s": 1, "checksum": %d}' % len(sys.argv))
"""


@pytest.mark.parametrize(
    ("program", "timeout_s", "cause"),
    [
        ("input()", 0.2, "did not finish within 0.2 s"),
        ("raise SystemExit('no driver')", 60, "status 1. no driver"),
        (WRONG_CHECKSUM, 60, "wrong checksum"),
    ],
    ids=["hangs", "dies", "corrupts"],
)
def test_an_end_that_misbehaves_is_a_fault(monkeypatch, program, timeout_s, cause):
    monkeypatch.setattr(link, "END_COMMAND", (sys.executable, "-S", "-c", program))
    before = psutil.Process().children()
    (finding,) = link.check_link("cpu", "cpu", timeout_s)
    assert finding.level == "fault" and cause in finding.detail
    assert psutil.Process().children() == before


@pytest.mark.parametrize("transport", ["nccl", "gloo"])
def test_the_ends_keep_a_gpus_rules(transport):
    fabric, reported, ends = Fabric(), SimpleQueue(), []
    for gpu in (FakeGpu(fabric), FakeGpu(fabric)):
        pool, events = link_end.RandomPool("cpu", 4, 512), SimpleQueue()

        def launch(kernel, *tensors, gpu=gpu, pool=pool):
            gpu.launch(kernel, partial(getattr(pool, kernel), *tensors), *tensors)

        kernels = {name: partial(launch, name) for name in ("gather_blocks", "scatter_blocks")}
        store = SimpleNamespace(block_bytes=512, **kernels)
        ends.append((PairLinks(store, gpu, link_end.HOST, events.put), events, pool))
    assert not torch.equal(ends[0][2].words, ends[1][2].words)
    with ThreadPoolExecutor() as threads:
        try:
            threads.submit(link_end.run_end, *ends[0], transport, None, reported.put)
            link_end.run_end(*ends[1], transport, reported.get(timeout=30).address, reported.put)
            first, second = reported.get(timeout=30), reported.get(timeout=30)
        finally:
            for links, _, _ in ends:
                links.shutdown()
            fabric.destroy()
    assert first.checksum == second.checksum and fabric.violations == []
    assert first.moved_bytes == link_end.TRANSFERS * 4 * 512
