"""The directions in which the parts may import one another, and that every import can be found."""

import ast
import functools
import graphlib
import os
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "kernels": ("kvrelay.kernels",),
    "common": ("kvrelay.common", "kvrelay.kernels"),
    "prefill_node": ("kvrelay.prefill_node", "kvrelay.common", "kvrelay.kernels"),
    "decode_node": ("kvrelay.decode_node", "kvrelay.common", "kvrelay.kernels"),
    "proxy": (
        "kvrelay.proxy",
        *(f"kvrelay.common.{name}" for name in ("config", "errors", "models", "protocol")),
        *(f"kvrelay.common.checkpoint.{name}" for name in ("fingerprint", "tokenizer")),
    ),
}
# The groups of scripts/kvrelay. Each may import the top-level folders and the groups before it.
GROUPS = (
    *("settings", "process", "worker", "launch", "llm", "doctor"),
    *("bench", "simulate", "checks", "cli"),
)
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
distributions = functools.cache(packages_distributions)


@functools.cache
def syntax(path):
    return list(ast.walk(ast.parse(path.read_text())))


def imports_of(path):
    for node in syntax(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sources(folder):
    """Links to folders are not followed."""
    for parent, _, names in os.walk(ROOT / folder):
        yield from (Path(parent, name) for name in names if name.endswith(".py"))


def imports(folder):
    return {name for path in sources(folder) for name in imports_of(path)}


@functools.cache
def find_module(name):
    """The file or the folder that an editor finds for one of our modules, or None."""
    for root in PROJECT["tool"]["pyright"]["extraPaths"]:
        base = ROOT.joinpath(root, *name.split("."))
        for path in (base / "__init__.py", base.with_suffix(".py"), base):
            if path.exists():
                return path
    return None


def defined_names(path):
    names = set()
    for node in syntax(path) if path.is_file() else ():
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.alias):
            names.add(getattr(node, "asname", None) or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def undeclared(packages, requirements):
    """Those of these top-level packages that neither Python nor a requirement provides."""
    declared = {canonicalize_name(Requirement(line).name) for line in requirements}
    return {
        package
        for package in packages - sys.stdlib_module_names
        if not declared & set(map(canonicalize_name, distributions().get(package, [])))
    }


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_import_directions(folder):
    ours = {name for name in imports(folder) if name.startswith("kvrelay")}
    assert ours and not {name for name in ours if not name.startswith(MAY_IMPORT[folder])}


def test_the_groups_of_scripts_import_in_one_direction():
    folders = {path.parent.name for path in (ROOT / "scripts/kvrelay").glob("*/__init__.py")}
    assert folders - MAY_IMPORT.keys() == set(GROUPS)
    for position, group in enumerate(GROUPS):
        names = imports(f"scripts/kvrelay/{group}")
        used = {name.split(".")[1] for name in names if name.startswith("kvrelay.")}
        assert used and used <= {*MAY_IMPORT, *GROUPS[: position + 1]}, group


def test_no_modules_of_scripts_import_each_other_in_a_cycle():
    graph = {
        path: {find_module(n) or find_module(n.rpartition(".")[0]) for n in imports_of(path)}
        for path in sources("scripts")
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(graph)  # or it raises


def test_the_package_imports_only_the_libraries_that_it_requires():
    names = {name for folder in [*MAY_IMPORT, "scripts/kvrelay"] for name in imports(folder)}
    project = PROJECT["project"]
    extras = project["optional-dependencies"]
    requirements = [*project["dependencies"], *extras["ray"], *extras["otel"]]
    assert undeclared({name.partition(".")[0] for name in names}, requirements) == {"kvrelay"}


def test_an_editor_finds_every_import():
    """By pyright's settings. pyright itself takes minutes, as it reads torch and transformers."""
    included = PROJECT["tool"]["pyright"]["include"]
    assert set(included) >= {*MAY_IMPORT, "scripts", "tests"}
    names = {name for folder in included for name in imports(folder)}
    project = PROJECT["project"]
    extras = project["optional-dependencies"]
    requirements = [*project["dependencies"], *extras["dev"], *extras["otel"]]
    ours = undeclared({name.partition(".")[0] for name in names}, requirements)
    ours.remove("canitoolcall")  # an outside tool, which runs our adapter in its own environment
    missing = set()
    for name in names:
        if name.partition(".")[0] in ours and not find_module(name):
            module, _, item = name.rpartition(".")
            if not (module and find_module(module) and item in defined_names(find_module(module))):
                missing.add(name)
    assert "kvrelay" in ours and not missing


def test_nothing_uses_pickle():
    names = {name for folder in [*MAY_IMPORT, "scripts"] for name in imports(folder)}
    assert not {name for name in names if "pickle" in name}


def test_the_control_plane_and_the_command_line_load_no_torch():
    modules = "cli worker.assembly common.engine.loop proxy.cluster.service simulate.simulator"
    program = "".join(f"import kvrelay.{name}\n" for name in modules.split())
    check = "import sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", program + check]).returncode == 0
