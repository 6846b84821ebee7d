"""The directions in which the parts may import one another, and what gets installed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "kernels": ("kvrelay.kernels",),
    "common": ("kvrelay.common", "kvrelay.kernels"),
    "prefill_node": ("kvrelay.prefill_node", "kvrelay.common", "kvrelay.kernels"),
    "decode_node": ("kvrelay.decode_node", "kvrelay.common", "kvrelay.kernels"),
    "proxy": ("kvrelay.proxy", "kvrelay.common.config", "kvrelay.common.protocol"),
}


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_import_directions(folder):
    ours = {name for name in imports(folder) if name.startswith("kvrelay")}
    assert ours and not {name for name in ours if not name.startswith(MAY_IMPORT[folder])}


def test_nothing_uses_pickle():
    names = {name for folder in [*MAY_IMPORT, "scripts"] for name in imports(folder)}
    assert not {name for name in names if "pickle" in name}


def test_the_control_plane_and_the_command_line_load_no_torch():
    modules = "cli worker.assembly common.engine.loop proxy.cluster.service"
    program = "".join(f"import kvrelay.{name}\n" for name in modules.split())
    check = "import sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", program + check]).returncode == 0
