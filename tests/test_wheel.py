"""The built wheel: what it holds, and that it serves with no checkout in reach."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support.cluster import Cluster
from support.models.checkpoints import tiny_checkpoint

ROOT = Path(__file__).parent.parent
NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info")
NO_CHECKOUT = {"PYTHONPATH": ""}


def run(*command, cwd):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | NO_CHECKOUT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of an sdist, and from a copy, so that nothing is left in the checkout."""
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=NOT_SOURCE)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", ".", "source", cwd=folder)
    shutil.rmtree(folder / "source")
    (built,) = folder.glob("*.whl")
    return built


def test_it_holds_every_file_of_the_package_and_nothing_else(wheel):
    expected = set()
    for folder, subfolders, files in os.walk(ROOT / "scripts/kvrelay", followlinks=True):
        subfolders[:] = set(subfolders) - NOT_SOURCE(folder, subfolders)
        inside = Path(folder).relative_to(ROOT / "scripts")
        expected |= {str(inside / name) for name in set(files) - NOT_SOURCE(folder, files)}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert {".py", ".c", ".h", ".html", ".css", ".js"} <= {Path(name).suffix for name in expected}


def test_nothing_in_it_imports_the_tests_or_their_tools(wheel):
    with zipfile.ZipFile(wheel) as archive:
        sources = [archive.read(name) for name in archive.namelist() if name.endswith(".py")]
    modules = set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules}
    assert "torch" in packages and not packages & {"pytest", "tests", "support", "gpu_check"}


def test_installed_it_compiles_its_core_and_serves(wheel, tiny_cluster, tmp_path):
    venv = tmp_path / "venv"
    python = venv / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    install = ["--python", python, "install", "--no-deps", "--no-index", "--no-compile", wheel]
    run(sys.executable, "-m", "pip", "--disable-pip-version-check", *install, cwd=tmp_path)
    # This lends our libraries. Python reads no .pth file in a folder that it finds in this way,
    # so the editable install of the checkout stays out.
    (site,) = venv.glob("lib/python*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    found = run(python, "-c", "import kvrelay; print(*kvrelay.__path__)", cwd=tmp_path)
    assert Path(found.strip()).samefile(site / "kvrelay")

    env = NO_CHECKOUT | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    model, prompt = tiny_checkpoint("llama"), list(range(3, 60))
    with Cluster(model, env=env, program=[venv / "bin/kvrelay"], cwd=tmp_path) as cluster:
        assert cluster.tokens(prompt) == tiny_cluster.tokens(prompt, cache_salt="wheel")
        breakdown = cluster.complete(prompt[::-1], return_breakdown=True)["breakdown"][0]
        assert breakdown["kv_bytes"] > 0 and len(breakdown["workers"]) == 2
        assert [worker["kernels"] for worker in cluster.workers()] == ["cpu", "cpu"]
        assert cluster.http.get("/").raise_for_status().text == tiny_cluster.http.get("/").text
    assert list(tmp_path.glob("cache/kvrelay/core-*.so"))
