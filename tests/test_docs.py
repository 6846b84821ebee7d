"""Every link, anchor, repository path and `python -m` module that the docs name exists."""

import re
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = ["common", "decode_node", "docs", "kernels", "prefill_node", "proxy", "scripts", "tests"]

CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\((?!https?://)([^)#]*)(?:#([^)]*))?\)")
FULL_PATH = re.compile(rf"(?<![\w./-])(?:{'|'.join(FOLDERS)})/[\w./-]*(?<!\.)")
# A source file or a folder that is named without the folders above it, such as `rope.py`.
SHORT_PATH = re.compile(r"`(\w[\w/]*(?:\.(?:py|c|h|sh)|/))`")
MODULE = re.compile(r"python -m ((?:kvrelay|support)[\w.]*)")


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def dead_references(page: Path) -> Iterator[str]:
    text = page.read_text()
    for path, anchor in RELATIVE_LINK.findall(CODE_BLOCK.sub("", text)):
        linked = page.parent / (path or page.name)
        if not linked.exists() or (anchor and anchor not in anchors(linked)):
            yield f"{path}#{anchor}" if anchor else path
    for path in FULL_PATH.findall(text):
        if not (ROOT / path).exists():
            yield path
    for path in SHORT_PATH.findall(text):
        if not FULL_PATH.match(path) and not any(any((ROOT / f).rglob(path)) for f in FOLDERS):
            yield path
    for module in MODULE.findall(text):
        paths = [ROOT / folder / module.replace(".", "/") for folder in ("scripts", "tests")]
        if not any(p.with_suffix(".py").exists() or (p / "__main__.py").exists() for p in paths):
            yield module


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_everything_that_a_page_names_exists(page):
    assert list(dead_references(page)) == []


def test_each_kind_of_dead_reference_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `kvrelay` here\n```sh\n# comment\npytest tests/gone.py\n```\n"
        "[a](#kvrelay-here) [b](page.md#comment) [c](gone.md) [d](https://example.com/gone)\n"
        "`gone.py`, `gone/`, `config.py`, `engine/`, common/config.py.\n"
        "`python -m kvrelay.gone`, `python -m kvrelay.checks.host`\n"
    )
    dead = ["page.md#comment", "gone.md", "tests/gone.py", "gone.py", "gone/", "kvrelay.gone"]
    assert list(dead_references(page)) == dead


def test_the_readme_links_to_every_page():
    linked = {ROOT / path for path, _ in RELATIVE_LINK.findall(PAGES[0].read_text())}
    assert [page.name for page in PAGES[1:] if page not in linked] == []
