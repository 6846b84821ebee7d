"""Reads a trace's columns of times and counts, as people and spreadsheets spell them.

A column is read whole, because one cell's spelling is often settled only by the others.
"""

import re
import unicodedata
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

from dateutil import parser as dates

from kvrelay.bench.flags import DateOrder, TimeUnit

_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([,.' ’_])\d{3})(?:\1\d{3})*(?:(?!\1)[.,]\d*)?")
_LAKHS = re.compile(r"[1-9]\d?(?:,\d\d)+,\d{3}")
_PLAIN = re.compile(r"[+-]?(?:\d{1,20}(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d{1,2})?")
_TWO_WAYS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_YEAR_LAST = re.compile(r"(\d{1,2})([./-]) ?(\d{1,2})\2 ?(\d{4}|\d\d)\b,?(.*)")
_YEAR_FIRST = re.compile(r"(\d{4})[./年] ?(\d{1,2})[./月] ?(\d{1,2})[.日]?(.*)")
_CLOCK = re.compile(r"\d:\d\d:\d\d|T\d{6}")


class Cell(NamedTuple):
    line: int
    text: str


class BadCell(Exception):
    def __init__(self, cell: Cell, cause: str) -> None:
        super().__init__(f"line {cell.line}: {cell.text[:60]!r} {cause}")
        self.line = cell.line


def make_cell(line: int, text: str) -> Cell:
    """Without padding, wide digits, or the marks that keep a spreadsheet from converting it."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u200b", "").replace("\ufeff", "")
    return Cell(line, text.strip().removeprefix("=").strip("\"'").strip())


def read_counts(cells: list[Cell], column: str) -> list[int]:
    # Among whole numbers 1.024 has a thousands mark. Only a column all like 1.000 is in doubt.
    if all(re.fullmatch(r"\d+[.,]000", cell.text) for cell in cells):
        if all(_TWO_WAYS.fullmatch(cell.text) for cell in cells):
            raise BadCell(cells[0], f"in {column} may be units or thousands: write plain digits")
        return [int(cell.text[:-4]) for cell in cells]
    counts = []
    for cell in cells:
        value = _number(cell.text, grouped=True)
        if value is None or value < 0 or value != int(value):
            raise BadCell(cell, f"in {column} is not a whole number of tokens")
        counts.append(int(value))
    return counts


def read_times_s(
    cells: list[Cell], order: DateOrder | None, unit: TimeUnit | None, usual_unit: TimeUnit | None
) -> list[float]:
    """Seconds after the earliest. `usual_unit` is what the trace's format says of numbers."""
    if _number(cells[0].text, grouped=True) is not None:
        if order is not None:
            raise BadCell(cells[0], "is a number, to which --date-order does not apply")
        return _numeric_times_s(cells, unit, usual_unit)
    if unit is not None:
        raise BadCell(cells[0], "is not a number, so --time-unit does not apply")
    if order is not None or not any(_YEAR_LAST.match(cell.text) for cell in cells):
        return _dated_times_s(cells, order or "month-first")
    readings, faults = [], []
    for candidate in ("month-first", "day-first"):
        try:
            readings.append(_dated_times_s(cells, candidate))
        except BadCell as fault:
            faults.append(fault)
    if not readings:
        raise max(faults, key=lambda fault: fault.line)
    for cell, one, other in zip(cells, readings[0], readings[-1], strict=True):
        if one != other:
            raise BadCell(cell, "may have the day or the month first: pass --date-order")
    return readings[0]


def _number(text: str, *, grouped: bool) -> Decimal | None:
    found = _GROUPED.fullmatch(text)
    if found and (grouped or not _TWO_WAYS.fullmatch(text)):
        text = text.replace(found[1], "")
    elif _LAKHS.fullmatch(text):
        text = text.replace(",", "")
    return Decimal(text.replace(",", ".")) if _PLAIN.fullmatch(text) else None


def _numeric_times_s(
    cells: list[Cell], unit: TimeUnit | None, usual_unit: TimeUnit | None
) -> list[float]:
    # 1,500 has a thousands mark in milliseconds, and a decimal one in seconds or days.
    fractions = any(
        re.fullmatch(r"\d*[.,]\d+", cell.text) and not _TWO_WAYS.fullmatch(cell.text)
        for cell in cells
    )
    grouped = (unit or usual_unit) == "ms" and not fractions
    values = []
    for cell in cells:
        value = _number(cell.text, grouped=grouped)
        if value is None:
            raise BadCell(cell, "is not a number, as the first time is")
        values.append(value)
    earliest = min(values)
    if unit is None and 10**12 <= earliest < 10**13:  # Unix time in this century
        unit = "ms"
    unit = unit or usual_unit or ("s" if 10**9 <= earliest < 10**10 else None)
    if unit is None:
        raise BadCell(cells[0], "is a time with no unit: pass --time-unit ms, s or days")
    seconds = {"ms": Decimal("0.001"), "s": Decimal(1), "days": Decimal(86400)}[unit]
    return [float((value - earliest) * seconds) for value in values]


def _dated_times_s(cells: list[Cell], order: DateOrder) -> list[float]:
    moments = [_moment(cell, order) for cell in cells]
    for cell, moment in zip(cells, moments, strict=True):
        if (moment.tzinfo is None) != (moments[0].tzinfo is None):
            raise BadCell(cell, "and the first time must both have a time zone, or neither")
    moments = [moment.replace(tzinfo=moment.tzinfo or UTC) for moment in moments]
    earliest = min(moments)
    return [(moment - earliest).total_seconds() for moment in moments]


def _moment(cell: Cell, order: DateOrder) -> datetime:
    text = cell.text
    if not _CLOCK.search(text):
        hint = ": a spreadsheet's cell format may have cut it short" if ":" in text else ""
        raise BadCell(cell, f"is not a time with hours, minutes and seconds{hint}")
    # dateutil would swap a day and a month that do not fit, row by row, without a word.
    if found := _YEAR_LAST.fullmatch(text):
        day, month = (found[1], found[3]) if order == "day-first" else (found[3], found[1])
        year = found[4] if len(found[4]) == 4 else f"20{found[4]}"
        text = f"{year}-{month:0>2}-{day:0>2}{found[5]}"
    elif found := _YEAR_FIRST.fullmatch(text):
        text = f"{found[1]}-{found[2]:0>2}-{found[3]:0>2}{found[4]}"
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        pass
    try:
        if re.match(r"\d{4}-\d\d-\d\d", text):
            datetime.fromisoformat(text[:10])
        return dates.parse(text, default=datetime(2000, 1, 1), tzinfos=_zone_offset_s)
    except (ValueError, OverflowError):
        raise BadCell(cell, "is not a date and time such as 2024-01-31 18:15:46.68") from None


def _zone_offset_s(name: str | None, offset_s: int | None) -> int | None:
    """Only differences matter, so a zone known by name alone may be taken as UTC."""
    return 0 if name and offset_s is None else offset_s
