"""Puts the dashboard's files together into one page, since only `/` is open without the key."""

import base64
import hashlib
from pathlib import Path
from typing import NamedTuple

_FOLDER = Path(__file__).parent
_SCRIPTS = ("elements.js", "charts.js", "workers.js", "prompt.js", "dashboard.js")


class Page(NamedTuple):
    html: str
    headers: dict[str, str]


def build_page() -> Page:
    style = _read("dashboard.css")
    script = "\n".join(map(_read, _SCRIPTS))
    html = _read("dashboard.html")
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace('<script type="module">', f'<script type="module">{script}')
    policy = (
        "default-src 'none'",
        f"script-src {_hash_source(script)}",
        f"style-src {_hash_source(style)}",
        "connect-src 'self'",
        "img-src data:",  # the icon
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # the browser refuses to turn any string into markup
    )
    headers = {
        "Content-Security-Policy": "; ".join(policy),
        "Cache-Control": "no-cache",
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
    }
    return Page(html, headers)


def _read(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8")


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
