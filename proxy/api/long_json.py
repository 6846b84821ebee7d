"""Encodes JSON whose long arrays are made only as they are sent."""

import itertools
from collections.abc import Iterable, Iterator

import msgspec

ROWS_PER_CALL = 64  # one long call would hold the GIL, even in a thread
_MARK = b"\0"  # JSON never has this byte


class LongJson:
    def __init__(self) -> None:
        self._pending: dict[int, tuple[Iterator[object], int]] = {}
        self._numbers = itertools.count()

    @property
    def pending(self) -> bool:
        """Whether some array has been marked and not yet made."""
        return bool(self._pending)

    def array(self, rows: Iterable[object], length: int, step: int = ROWS_PER_CALL) -> msgspec.Raw:
        """A value for a body. If there are more than `step` rows, it only marks their place."""
        if length <= step:
            return msgspec.Raw(msgspec.json.encode(list(rows)))
        number = next(self._numbers)
        self._pending[number] = iter(rows), step
        return msgspec.Raw(b"%b%d%b" % (_MARK, number, _MARK))

    def parts(self, encoded: bytes) -> Iterator[bytes]:
        """An encoded body, with its arrays in place of their marks."""
        for place, part in enumerate(encoded.split(_MARK)):
            if not place % 2:
                yield part
                continue
            rows, step = self._pending.pop(int(part))
            before = b"["
            while some := list(itertools.islice(rows, step)):
                yield from self.parts(before + msgspec.json.encode(some)[1:-1])
                before = b","
            yield b"]"
