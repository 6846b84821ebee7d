"""Prints lines and tables, with control characters escaped and no markup interpreted."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_PIPE_WIDTH = 200
_COLUMN_GAP = 2


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def number(value: float | None) -> str:
    """At least three figures, and no exponent."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.{1 if value >= 9.995 else 2}f}"


class Terminal:
    def __init__(self, *, stderr: bool = False) -> None:
        self.console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
        if not self.console.is_terminal:
            self.console.width = _PIPE_WIDTH

    def line(self, text: str = "", style: str = "") -> None:
        self.console.print(Text(printable(text), style), soft_wrap=True)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
        """The first column names the rows. Columns that do not fit go on in a further table."""
        grid = [[c if isinstance(c, Text) else Text(printable(c)) for c in row] for row in rows]
        titles = [printable(title) for title in header]
        widths = [
            max([*map(len, title.split()), *(len(row[n]) for row in grid if n < len(row))])
            for n, title in enumerate(titles)
        ]
        parts: list[list[int]] = [[0]]
        for n in range(1, len(titles)):
            needed = sum(widths[column] + _COLUMN_GAP for column in [*parts[-1], n])
            if needed > self.console.width and len(parts[-1]) > 1:
                parts.append([0])
            parts[-1].append(n)
        for part in parts:
            roomy = sum(max(widths[n], len(titles[n])) + _COLUMN_GAP for n in part)
            table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
            for n in part:
                table.add_column(
                    Text(titles[n]),
                    justify="right" if n else "left",
                    overflow="fold",
                    width=widths[n] if roomy > self.console.width else None,
                )
            for row in grid:
                table.add_row(*(row[n] for n in part if n < len(row)))
            self.console.print(table)
