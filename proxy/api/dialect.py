"""What a dialect gives to the shared path of a request."""

from typing import Protocol

from kvrelay.proxy.api.errors import ApiError
from kvrelay.proxy.api.long_json import LongJson
from kvrelay.proxy.text.choices import Piece


class Renderer(Protocol):
    """Writes one generation in a dialect's shapes. Any method may be called in a thread.

    What it returns goes through `json`, which fills in the long arrays.
    """

    @property
    def json(self) -> LongJson: ...

    @property
    def prompt_work(self) -> int:
        """The work, in tokens, of repeating the request as one choice starts or as it all ends."""

    def first_events(self) -> bytes:
        """The start of a stream, sent as soon as the request is admitted."""

    def event(self, piece: Piece) -> bytes:
        """Nothing, if the piece has nothing that the client asked for."""

    def last_events(self) -> bytes:
        """The end of a stream whose choices have all finished."""

    def error_events(self, error: ApiError) -> bytes:
        """The end of a stream that has failed."""

    def whole(self, pieces: list[Piece]) -> bytes:
        """The answer that is not streamed, from one piece for each choice."""
