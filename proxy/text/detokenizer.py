"""Turns tokens into text one at a time, and cuts it at stop strings."""

from codecs import utf_8_decode

from kvrelay.common.protocol.vocabulary import Vocabulary


class Detokenizer:
    """Keeps only the bytes of an unfinished character, so each token costs the same."""

    __slots__ = ("_hidden", "_pending", "_texts", "_token_bytes")

    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int] = frozenset()) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._texts = vocabulary.texts
        self._hidden = hidden
        self._pending = b""

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        text = self._texts[token]
        if text is None or self._pending:
            data = self._pending + self._token_bytes[token]
            text, used = utf_8_decode(data, "replace", False)
            self._pending = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD if the output ended inside a character, as transformers gives."""
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")


class StopStrings:
    """Passes text through, holding back only what may yet turn out to start a stop string."""

    __slots__ = ("_held", "_include", "_initials", "_stops", "matched")

    def __init__(self, stops: tuple[str, ...], *, include: bool) -> None:
        self._stops = stops
        self._initials = frozenset(stop[0] for stop in stops)
        self._include = include
        self._held = ""
        self.matched: str | None = None

    def feed(self, new: str, *, enabled: bool = True) -> str:
        """A stop string that is completed while not `enabled` is ordinary text."""
        if not self._held and self._initials.isdisjoint(new):
            return new
        text = self._held + new
        if enabled and (found := self._first_to_end(text)):
            end, start, self.matched = found
            self._held = ""
            return text[: end if self._include else start]
        start = self._possible_start(text)
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_to_end(self, text: str) -> tuple[int, int, str] | None:
        # Ranking by the end makes the result the same however the text was split into tokens.
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        return min(matches, default=None)

    def _possible_start(self, text: str) -> int:
        for start, char in enumerate(text):
            if char in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
