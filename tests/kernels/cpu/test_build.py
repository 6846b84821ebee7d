"""The core is compiled once and cached, and works with other compilers and processors."""

import platform
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from kvrelay.kernels.cpu import build
from kvrelay.kernels.cpu.build import SOURCE_DIR, CoreUnavailable, compile_core, load_core

DRIVER = Path(__file__).with_name("driver.c")
WARNINGS = ("-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror")
CLANG = ("clang", "-Wno-ignored-optimization-argument")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")
HOST_FEATURES = Path("/proc/cpuinfo").read_text().split() if platform.system() == "Linux" else []
with_avx512 = pytest.mark.skipif("avx512bw" not in HOST_FEATURES, reason="needs AVX-512")
without_avx512 = pytest.mark.skipif("avx512bw" in HOST_FEATURES, reason="the host's build has it")


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@pytest.fixture
def links(tmp_path, monkeypatch):
    """Sets up an empty cache, sources that are quick to build, and a $CC that counts its links."""
    log, compiler, sources = tmp_path / "log", tmp_path / "my cc", tmp_path / "sources"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> {shlex.quote(str(log))}\nexec cc "$@"\n')
    compiler.chmod(0o755)
    sources.mkdir()
    (sources / "answer.c").write_text(
        '__attribute__((visibility("default"))) int answer(void) { return 42; }\n'
    )
    monkeypatch.setattr(build, "SOURCE_DIR", sources)
    monkeypatch.setattr(build, "declare_functions", lambda library: library)
    monkeypatch.setenv("CC", shlex.quote(str(compiler)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: log.read_text().count("-shared")


def test_workers_that_start_together_compile_once(links, tmp_path):
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: load_core().answer(), range(4))) == [42] * 4
    assert load_core().answer() == 42
    assert links() == 1
    assert sorted(path.suffix for path in (tmp_path / "cache/kvrelay").iterdir()) == [
        ".lock",
        ".so",
    ]


def test_new_sources_or_features_make_a_new_build(links, tmp_path, monkeypatch):
    load_core()
    source = tmp_path / "sources/answer.c"
    source.write_text(source.read_text().replace("42", "43"))
    assert load_core().answer() == 43
    # The same command on a processor with another feature defines one more macro.
    compiler = tmp_path / "my cc"
    compiler.write_text(compiler.read_text().replace("exec cc", "exec cc -D__NEW_FEATURE__"))
    load_core()
    assert links() == 3


def test_a_damaged_build_is_replaced(links, tmp_path, monkeypatch):
    damaged = tmp_path / "other/kvrelay" / Path(load_core()._name).name
    damaged.parent.mkdir(parents=True)
    damaged.write_text("not a library")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert load_core().answer() == 42
    assert damaged.stat().st_size > 1000


def test_builds_where_the_cache_cannot_be_written(links, tmp_path):
    (tmp_path / "cache").write_text("a file, which stops even root from making the folder")
    assert load_core().answer() == 42


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PATH", "", "needs a C compiler, and none was found"),
        ("CC", "no-such-compiler", "no-such-compiler, which was not found"),
        ("CC", "false", "cannot build the CPU core"),
        ("CC", "cc -include no-such-header.h", "no-such-header.h"),
        ("CC", "'cc", "not a command"),
    ],
)
def test_no_working_compiler_is_one_clear_error(variable, value, message, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(variable, value)
    with pytest.raises(CoreUnavailable, match=message):
        load_core()


def drive(library, compiler, folder, emulator=()):
    """What driver.c gives with this build: [variants, logits and samples]."""
    program = folder / "driver"
    subprocess.run([*compiler, f"-I{SOURCE_DIR}", DRIVER, library, "-o", program], check=True)
    output = subprocess.run([*emulator, program], stdout=subprocess.PIPE, check=True).stdout
    return np.frombuffer(output, dtype=np.float32).reshape(5, -1)


@pytest.fixture(scope="module")
def host_results(tmp_path_factory):
    results = drive(load_core()._name, ["cc"], tmp_path_factory.mktemp("host"))
    assert np.isfinite(results).all()
    return results


ARM_GCC = "aarch64-linux-gnu-gcc"
QEMU = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")


@pytest.mark.skipif(platform.system() != "Linux", reason="links as Linux does")
@pytest.mark.parametrize(
    ("compiler", "flags", "emulator"),
    [
        pytest.param(CLANG, ["-march=native"], (), id="clang", marks=[on_x86, needs("clang")]),
        pytest.param([ARM_GCC], [], QEMU, id="arm64", marks=needs(ARM_GCC, QEMU[0])),
        pytest.param(["cc"], ["-O0", "-DLANES=4"], (), id="portable"),
        pytest.param(
            ["cc"],
            ["-O0", "-DLANES=16", "-Wno-psabi"],
            (),
            id="shapes of AVX-512",
            marks=without_avx512,
        ),
        pytest.param(["cc"], ["-march=haswell"], (), id="AVX2", marks=with_avx512),
    ],
)
def test_other_builds_are_exact_and_agree(compiler, flags, emulator, host_results, tmp_path):
    compile_core(compiler, [*WARNINGS, *flags], tmp_path / "core.so")
    results = drive(tmp_path / "core.so", compiler, tmp_path, emulator)
    np.testing.assert_allclose(results, host_results, atol=2e-4, rtol=0)


@on_x86
@without_avx512
@needs("objdump")
def test_compiles_for_avx512(tmp_path):
    library = tmp_path / "core.so"
    compile_core(["cc"], [*WARNINGS, "-march=skylake-avx512"], library)
    code = subprocess.run(["objdump", "-d", library], capture_output=True, text=True, check=True)
    assert any("vfmadd" in line and "zmm" in line for line in code.stdout.splitlines())
