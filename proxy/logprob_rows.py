"""Holds the log-probabilities of many tokens in a sixth of the memory that objects take."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

from kvrelay.common.protocol.request import Logprobs


def row_bytes(alternatives: int) -> int:
    return 16 + 12 * alternatives


class LogprobRows(Sequence[Logprobs]):
    __slots__ = ("_ends", "_logprobs", "_top_ids", "_top_logprobs")

    def __init__(self, rows: Iterable[Logprobs] = ()) -> None:
        self._logprobs = array("d")
        self._top_ids = array("i")
        self._top_logprobs = array("d")
        self._ends = array("q", [0])  # where each row's alternatives begin, and the last one's end
        self.extend(rows)

    def append(self, row: Logprobs) -> None:
        self._logprobs.append(row.logprob)
        self._top_ids.fromlist(row.top_ids)
        self._top_logprobs.fromlist(row.top_logprobs)
        self._ends.append(len(self._top_ids))

    def extend(self, rows: Iterable[Logprobs]) -> None:
        for row in rows:
            self.append(row)

    def __len__(self) -> int:
        return len(self._logprobs)

    def __iter__(self) -> Iterator[Logprobs]:
        return map(self._row, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    @overload
    def __getitem__(self, index: int) -> Logprobs: ...

    @overload
    def __getitem__(self, index: slice) -> list[Logprobs]: ...

    def __getitem__(self, index: int | slice) -> Logprobs | list[Logprobs]:
        places = range(len(self))[index]
        return self._row(places) if isinstance(places, int) else list(map(self._row, places))

    def _row(self, place: int) -> Logprobs:
        top = slice(self._ends[place], self._ends[place + 1])
        return Logprobs(
            self._logprobs[place], self._top_ids[top].tolist(), self._top_logprobs[top].tolist()
        )
