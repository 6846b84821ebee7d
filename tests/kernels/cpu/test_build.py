"""The core is compiled once and cached, and works with other compilers and processors."""

import platform
import re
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
SANITIZED = ("cc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")
HOST_FEATURES = Path("/proc/cpuinfo").read_text().split() if platform.system() == "Linux" else []


def having(feature):
    return pytest.mark.skipif(feature not in HOST_FEATURES, reason=f"needs {feature}")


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
        ".sha256",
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


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        (".so", lambda data: b"not a library"),
        (".so", lambda data: data[: len(data) // 2]),
        (".so", lambda data: data[:4096] + bytes(len(data) - 4096)),
        (".sha256", lambda data: b""),
    ],
    ids=["replaced", "cut in half", "zeroed", "no checksum"],
)
def test_a_damaged_build_is_replaced(suffix, damage, links, tmp_path, monkeypatch):
    name = Path(load_core()._name).with_suffix(suffix).name
    damaged = shutil.copytree(tmp_path / "cache", tmp_path / "other") / "kvrelay" / name
    damaged.write_bytes(damage(damaged.read_bytes()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert load_core().answer() == load_core().answer() == 42
    assert links() == 2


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
    """What driver.c gives with this build: [variants, logits and samples], and its instructions."""
    program = folder / "driver"
    subprocess.run([*compiler, f"-I{SOURCE_DIR}", DRIVER, library, "-o", program], check=True)
    result = subprocess.run([*emulator, program], capture_output=True)
    assert result.returncode == 0, result.stderr
    return np.frombuffer(result.stdout, dtype=np.float32).reshape(17, -1), result.stderr.decode()


@pytest.fixture(scope="module")
def host_results(tmp_path_factory):
    results, _ = drive(load_core()._name, ["cc"], tmp_path_factory.mktemp("host"))
    assert np.isfinite(results).all()
    return results


ARM_GCC = "aarch64-linux-gnu-gcc"
QEMU = ("qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu")
ARM_DOTS = "-march=armv8.2-a+dotprod+bf16"
on_arm = [needs(ARM_GCC, QEMU[0])]
long = pytest.mark.long
NATIVE = ("-march=native",)
PORTABLE = ("-O0", "-Wno-psabi")
# A compiler, its flags, an emulator, the instructions that result (None: the host's), and marks.
BUILDS = {
    "clang": (CLANG, NATIVE, (), None, [on_x86, needs("clang"), long]),
    "sanitizers": (SANITIZED, [*NATIVE, "-O1"], (), None, [on_x86, long]),
    "arm64": ([ARM_GCC], [], QEMU, "NEON", [*on_arm, long]),
    "arm64 with dot products": ([ARM_GCC], [ARM_DOTS], QEMU, "NEON BF16 DotProd", on_arm),
    "portable": (["cc"], [*PORTABLE, "-DLANES=4"], (), "portable", []),
    "shapes of AVX-512": (
        ["cc"],
        [*PORTABLE, "-DLANES=16", "-DEMULATE_BFLOAT16_DOT"],
        (),
        "portable emulated-BF16",
        [],
    ),
    "AVX2": (["cc"], ["-O1", "-march=haswell"], (), "AVX2", [having("avx512bw")]),
    "AVX-VNNI": (
        ["cc"],
        ["-march=haswell", "-mavxvnni"],
        (),
        "AVX2 VNNI",
        [having("avx_vnni"), long],
    ),
}
FLOAT32_VARIANTS, ROUNDING_VARIANTS, MATMULS = slice(8), slice(8, 14), slice(14, None)
LOGITS = slice(300 * 131)


@pytest.mark.skipif(platform.system() != "Linux", reason="links as Linux does")
@pytest.mark.parametrize("name", [pytest.param(n, marks=build[-1]) for n, build in BUILDS.items()])
def test_other_builds_are_exact_and_agree(name, host_results, tmp_path):
    compiler, flags, emulator, instructions, _ = BUILDS[name]
    compile_core(compiler, [*WARNINGS, *flags], tmp_path / "core.so")
    results, used = drive(tmp_path / "core.so", compiler, tmp_path, emulator)
    assert used == (instructions or load_core().core_instructions().decode())
    for part in FLOAT32_VARIANTS, MATMULS:
        np.testing.assert_allclose(results[part], host_results[part], atol=2e-4, rtol=0)
    for found, expected in zip(
        results[ROUNDING_VARIANTS, LOGITS], host_results[ROUNDING_VARIANTS, LOGITS], strict=True
    ):
        assert np.abs(found - expected).mean() < 0.03 * np.abs(expected).mean()


@on_x86
@pytest.mark.parametrize(
    ("flags", "source", "instructions"),
    [
        ("-march=cooperlake", "tile.c", {"vdpbf16ps": 24, "vpdpbusd": 24}),
        pytest.param("-march=cooperlake", "span.c", {"vdpbf16ps": 24}, marks=long),
        pytest.param("-march=haswell -mavxvnni", "tile.c", {"vpdpbusd": 12}, marks=long),
    ],
)
def test_dot_products_keep_a_whole_tile_in_registers(flags, source, instructions):
    command = ["cc", *build._FLAGS, *WARNINGS, *flags.split(), "-S", "-o-", SOURCE_DIR / source]
    assembly = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    blocks = re.finditer(r"^((?:\t[^j].*\n)+)(?:\tj\w+\t(\.L\d+)\n)?", assembly, re.MULTILINE)
    loops = [b[1] for b in blocks if b[2] and b.start() - assembly.find(f"{b[2]}:") in range(500)]
    for instruction, count in instructions.items():
        whole = [body for body in loops if body.count(instruction) == count]
        assert whole
        # With no spills, nothing but the operands' loads moves a vector.
        assert not [b for b in whole if re.search(r"vmov\w+\t%[yz]mm", b)]


@on_x86
@pytest.mark.parametrize(
    ("processor", "used"),
    [
        ("cooperlake", True),
        ("znver3 -mavx512bw -mavx512bf16 -mavxvnni", True),  # Zen 5
        ("sapphirerapids", False),
        ("icelake-server", False),
    ],
)
def test_bfloat16_dot_products_are_used_unless_they_are_slower(processor, used):
    command = ["cc", *f"-march={processor}".split(), "-dM", "-E", SOURCE_DIR / "dot.h"]
    macros = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert ("#define USE_AVX512_BF16" in macros) == used


@pytest.mark.parametrize(("compiler", "flags"), [("true", ("-mcpu=native",)), ("false", ())])
def test_arm64_takes_the_processors_features_if_the_compiler_can(compiler, flags, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert build._native_target([compiler]) == flags
