"""Follows docs/adding-a-family.md in a copy of the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]

FOLDERS = ("common", "decode_node", "kernels", "prefill_node", "proxy", "scripts", "tests")


def blocks(language):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT / "docs/adding-a-family.md").read_text(), re.DOTALL
    )


def test_the_example_takes_three_python_files_and_matches_transformers(tmp_path):
    patch = "".join(blocks("diff"))
    changed = re.findall(r"^\+\+\+ b/(.*)", patch, re.MULTILINE)
    source = [Path(name) for name in changed if not name.startswith("tests/")]
    assert len(source) <= 3 and {path.suffix for path in source} == {".py"}

    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run(["git", "apply"], input=patch, text=True, cwd=tmp_path, check=True)

    (command,) = blocks("sh")
    pytest = [sys.executable, "-P", "-m", "pytest", "-v", *command.split()[1:]]
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "scripts")}
    run = subprocess.run(pytest, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for test in (
        "test_forward.py::test_matches_transformers[exaone4-float32]",
        "test_parallel.py::test_ranks_agree_with_one_and_are_exact[exaone4]",
        "test_decoder.py::test_logits_match_transformers[exaone4-reference]",
        "test_decoder.py::test_logits_match_transformers[exaone4-triton]",
    ):
        assert f"{test} PASSED" in run.stdout
