"""Keeps responses in the proxy's memory, within a limit in bytes."""

import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from kvrelay.proxy.logprob_rows import LogprobRows, row_bytes

_TURN_BYTES = 256  # its object and its id
_STORED_BYTES = 256  # its object, and its place in the order of use
_INDEX_BYTES = 112  # an item's place in the index, at the emptiest that a dict gets before it grows
_SCORES_BYTES = 1024  # their objects, when empty
_ARRAY_SLACK = 1.125  # what an array allocates, over what it holds


def encode_compactly(value: object) -> bytes:
    """msgspec leaves spare room in what it returns, which `sys.getsizeof` does not see."""
    return bytes(memoryview(msgspec.json.encode(value)))


@dataclass(slots=True)
class Scores:
    """The tokens of a message's text, with their logprobs."""

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    rows: LogprobRows = field(default_factory=LogprobRows)

    def held_bytes(self) -> int:
        each = self.tokens.itemsize + row_bytes(len(self.rows[0].top_ids) if self.rows else 0)
        return _SCORES_BYTES + int(_ARRAY_SLACK * each * len(self.tokens))


class Turn:
    """The items that one response added to its conversation, as JSON by their ids.

    Later responses and open requests keep a turn alive, so it has only what they need. Only the
    store's count of holders changes.
    """

    __slots__ = (
        *("chain_bytes", "held_bytes", "history_bytes", "holders"),
        *("id", "inputs", "outputs", "previous"),
    )

    def __init__(
        self,
        response_id: str,
        previous: "Turn | None",
        inputs: dict[str, bytes],
        outputs: dict[str, bytes],
    ) -> None:
        self.id = response_id
        self.previous = previous
        self.inputs = inputs
        self.outputs = outputs
        self.holders = 0  # the store's list, and each kept turn that continues this one
        items = [*inputs.values(), *outputs.values()]
        objects = (inputs, outputs, *inputs, *outputs, *items)
        self.held_bytes = _TURN_BYTES + _INDEX_BYTES * len(items) + sum(map(sys.getsizeof, objects))
        # With the turns before it: their memory, and the length of their JSON.
        self.chain_bytes: int = self.held_bytes + (previous.chain_bytes if previous else 0)
        self.history_bytes: int = sum(map(len, items)) + (previous.history_bytes if previous else 0)

    def chain(self) -> Iterator["Turn"]:
        """This turn and those before it, latest first."""
        turn: Turn | None = self
        while turn is not None:
            yield turn
            turn = turn.previous

    def context(self) -> dict[str, bytes]:
        """The items that this turn's output followed, in order."""
        items: dict[str, bytes] = {}
        for turn in reversed(list(self.chain())):
            items |= turn.inputs
            if turn is not self:
                items |= turn.outputs
        return items


class Stored:
    """A response that can be read. `body` is its JSON without the output."""

    __slots__ = ("body", "held_bytes", "scores", "turn")

    def __init__(self, turn: Turn, body: bytes, scores: dict[str, Scores] | None) -> None:
        self.turn = turn
        self.body = body
        self.scores = scores  # None: logprobs were not asked for
        scores_bytes = sum(one.held_bytes() for one in (scores or {}).values())
        self.held_bytes = _STORED_BYTES + sys.getsizeof(body) + scores_bytes  # beside its turn's


class ResponseStore:
    """Evicts the response that was used least recently. Any thread may call it.

    A response that is evicted or deleted can no longer be found. Its turn stays, and is counted,
    for as long as a kept turn continues it, so a conversation is either whole or gone.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.held_bytes = 0
        self._responses: OrderedDict[str, Stored] = OrderedDict()
        self._turn_of_item: dict[str, Turn] = {}
        self._lock = threading.Lock()

    def add(self, stored: Stored) -> bool:
        """False if its conversation alone is over the limit. Then nothing is evicted for it."""
        turn = stored.turn
        if stored.held_bytes + turn.chain_bytes > self.limit_bytes:
            return False
        chain = list(turn.chain())
        index = dict.fromkeys((*turn.inputs, *turn.outputs), turn)
        with self._lock:
            self._responses[turn.id] = stored
            self._turn_of_item |= index
            self.held_bytes += stored.held_bytes
            for one in reversed(chain):  # evicting an earlier one would free none of its items
                if one.id in self._responses:
                    self._responses.move_to_end(one.id)
            for one in chain:  # earlier turns may have been released since it began
                one.holders += 1
                if one.holders > 1:
                    break
                self.held_bytes += one.held_bytes
            while self.held_bytes > self.limit_bytes:
                self._remove(next(iter(self._responses.values())))
        return True

    def find(self, response_id: str) -> Stored | None:
        with self._lock:
            if stored := self._responses.get(response_id):
                self._responses.move_to_end(response_id)
            return stored

    def find_item(self, item_id: str) -> bytes | None:
        with self._lock:
            if (turn := self._turn_of_item.get(item_id)) is None:
                return None
            self._responses.move_to_end(turn.id)
            return turn.outputs.get(item_id) or turn.inputs[item_id]

    def delete(self, response_id: str) -> bool:
        with self._lock:
            if stored := self._responses.get(response_id):
                self._remove(stored)
            return stored is not None

    def _remove(self, stored: Stored) -> None:
        turn = stored.turn
        del self._responses[turn.id]
        self.held_bytes -= stored.held_bytes
        for item_id in (*turn.inputs, *turn.outputs):
            del self._turn_of_item[item_id]
        for one in turn.chain():
            one.holders -= 1
            if one.holders:
                break
            self.held_bytes -= one.held_bytes
