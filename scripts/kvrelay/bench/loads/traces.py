"""Reads request traces in Azure's CSV and Mooncake's JSON Lines formats."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kvrelay.bench.flags import DateOrder, TimeUnit
from kvrelay.bench.loads.trace_cells import BadCell, Cell, make_cell, read_counts, read_times_s
from kvrelay.common.errors import ConfigError

HASH_BLOCK_TOKENS = 512

_HEADER_WITHIN_LINES = 50
_EXPECTED = "TIMESTAMP,ContextTokens,GeneratedTokens or timestamp,input_length,output_length"
# The last form keeps a first request that has lost its brace from passing for a title.
_JSON_START = re.compile(r'\s*(?:\{|\[\s*(?:\{|$))|.*"timestamp"\s*:')
_COLUMNS = (
    ("time", ("timestamp",)),
    ("input", ("contexttokens", "inputlength")),
    ("output", ("generatedtokens", "outputlength")),
    ("hashes", ("hashids",)),
)


@dataclass(frozen=True, slots=True)
class TraceRow:
    line: int
    at_s: float
    input_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...]


class _RawRow(NamedTuple):
    time: Cell
    input: Cell
    output: Cell
    hashes: Cell
    mooncake: bool


class _BadLine(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def read_trace(
    path: Path,
    limit: int | None = None,
    order: DateOrder | None = None,
    unit: TimeUnit | None = None,
) -> list[TraceRow]:
    """The file's first `limit` requests, in order of time, which counts from the earliest."""
    try:
        with path.open("rb") as file:
            raw = list(itertools.islice(_rows(_text(file)), limit))
        if not raw:
            raise ConfigError(f"{path} holds no request")
        times_s = read_times_s(
            [r.time for r in raw], order, unit, "ms" if raw[0].mooncake else None
        )
        inputs = read_counts([row.input for row in raw], "the prompt's length")
        outputs = read_counts([row.output for row in raw], "the answer's length")
        rows = [
            TraceRow(row.time.line, at_s, tokens_in, tokens_out, _hash_ids(row.hashes))
            for row, at_s, tokens_in, tokens_out in zip(raw, times_s, inputs, outputs, strict=True)
        ]
    except (BadCell, _BadLine) as error:
        raise ConfigError(f"{path}, {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    return sorted(rows, key=lambda row: row.at_s)


def _text(file: io.BufferedReader) -> Iterator[str]:
    source: io.BufferedReader | gzip.GzipFile = file
    if file.peek(2).startswith(b"\x1f\x8b"):
        source = gzip.GzipFile(fileobj=file)
    head = source.peek(4)[:4]
    if not head:
        raise _BadLine(1, "the file is empty")
    if head in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"):
        raise _BadLine(1, "this is a workbook, an archive or Parquet: save it as CSV")
    # All that is read is ASCII, so a legacy encoding in a title or a note can do no harm.
    encoding = "utf-8-sig"
    if head in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        encoding = "utf-32"
    elif head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding = "utf-16"
    elif b"\0" in head[:2]:
        encoding = "utf-16-le" if head[0] else "utf-16-be"
    for line in io.TextIOWrapper(source, encoding, errors="replace"):
        yield line.lstrip("\ufeff").replace("\x1a", "")


def _rows(lines: Iterator[str]) -> Iterator[_RawRow]:
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN_LINES), 1):
        rest = itertools.chain([line], lines)
        if _JSON_START.match(line):
            return _json_rows(rest, number)
        for delimiter in ",;\t| ":
            names: list[str] = next(_split([line.strip("\n")[:10_000]], delimiter), [])
            if _missing(_columns(names, number)) is None:
                return _table_rows(rest, number, delimiter)
    raise _BadLine(1, f"neither this line nor those after it name the columns {_EXPECTED}")


def _split(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", make_cell(0, name).text.lower())


def _columns(names: Iterable[str], line: int) -> dict[str, int]:
    found: dict[str, int] = {}
    for position, name in enumerate(names):
        plain = _plain(name)
        for column, aliases in _COLUMNS:
            if plain in aliases and found.setdefault(column, position) != position:
                raise _BadLine(line, f"{name!r} repeats an earlier column")
    return found


def _missing(columns: dict[str, int]) -> str | None:
    return next((name for name in ("time", "input", "output") if name not in columns), None)


def _raw_row(line: int, values: list[str], names: list[str], columns: dict[str, int]) -> _RawRow:
    cells = {"hashes": Cell(line, "")}
    for column, position in columns.items():
        cells[column] = make_cell(line, values[position] if position < len(values) else "")
        if column != "hashes" and not cells[column].text:
            raise _BadLine(line, f"there is no value for {names[position].strip()!r}")
    return _RawRow(**cells, mooncake=_plain(names[columns["input"]]) == "inputlength")


def _table_rows(lines: Iterator[str], first_line: int, delimiter: str) -> Iterator[_RawRow]:
    reader = _split(lines, delimiter)
    names = next(reader)
    columns = _columns(names, first_line)
    try:
        for values in reader:
            line = first_line + reader.line_num - 1
            joined = "".join(values).strip()
            if (
                values == names
                or joined.startswith(("#", "```"))
                or not joined.strip("-=:+| \u200b")
            ):
                continue
            if any(value.strip() for value in values[len(names) :]):
                raise _BadLine(
                    line,
                    f"there are {len(values)} values for {len(names)} columns: "
                    f"a value that holds {delimiter!r} needs quotes",
                )
            yield _raw_row(line, values, names, columns)
    except csv.Error as error:
        raise _BadLine(first_line + reader.line_num - 1, str(error)) from None


def _json_rows(lines: Iterator[str], first_line: int) -> Iterator[_RawRow]:
    """One object a line, or objects spread over lines or wrapped in an array."""
    text, position, line = "".join(lines), 0, first_line
    between = re.compile(r"(?:[\s,\[\]]|(?:#|//|```).*)*")
    # A point in JSON is never a thousands mark, and an exponent keeps it from looking like one.
    decoder = json.JSONDecoder(parse_float=lambda s: s if "e" in s.lower() else f"{s}e0")
    while (start := _end_of(between, text, position)) < len(text):
        line += text.count("\n", position, start)
        try:
            entry, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _BadLine(
                line, f"this is not valid JSON: {getattr(error, 'msg', error)}"
            ) from None
        columns = _columns(entry, line) if isinstance(entry, dict) else {}
        if (missing := _missing(columns)) is not None:
            key = {"time": "timestamp"}.get(missing, f"{missing}_length")
            raise _BadLine(line, f"expected an object with {key!r}")
        values = ["" if value is None else str(value) for value in entry.values()]
        yield _raw_row(line, values, list(entry), columns)
        line += text.count("\n", start, position)


def _end_of(pattern: re.Pattern[str], text: str, position: int) -> int:
    found = pattern.match(text, position)
    return found.end() if found else position


def _hash_ids(cell: Cell) -> tuple[int, ...]:
    ids = [part for part in re.split(r"[\s,;\[\]']+", cell.text) if part]
    found = [re.fullmatch(r"(-?\d{1,40})(\.0+(e0)?)?", part) for part in ids]
    if not all(found):
        raise BadCell(cell, "in hash_ids is not a list of whole numbers")
    return tuple(int(match[1]) for match in found if match)
