"""Writes log-probabilities in the three shapes that responses use."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec

from kvrelay.common.protocol.request import Logprobs
from kvrelay.common.protocol.vocabulary import Vocabulary
from kvrelay.proxy.api.bodies import ChatLogprobs, CompletionLogprobs
from kvrelay.proxy.api.long_json import LongJson
from kvrelay.proxy.text.detokenizer import Detokenizer


def ranked(token: int, entry: Logprobs, count: int) -> Iterator[tuple[int, float, int | None]]:
    """The `count` likeliest tokens with logprob and rank, then `token` if it is not among them."""
    top_ids = entry.top_ids[:count]
    for rank, (top_id, logprob) in enumerate(zip(top_ids, entry.top_logprobs, strict=False), 1):
        yield top_id, logprob, rank
    if token not in top_ids:
        yield token, entry.logprob, None


def prompt_offsets(vocabulary: Vocabulary, tokens: list[int], text: str) -> list[int]:
    """Where each token starts in `text`, which lacks the BOS or space that encoding put first."""
    detokenizer, starts, length = Detokenizer(vocabulary), [], 0
    for token in tokens:
        starts.append(length)
        length += len(detokenizer.add(token))
    lead = max(0, length - len(text))
    return [max(0, start - lead) for start in starts]


class LogprobWriter:
    def __init__(self, vocabulary: Vocabulary, json: LongJson, *, as_token_ids: bool) -> None:
        self._array = json.array
        self._token_bytes = vocabulary.token_bytes
        self._label = "token_id:{}".format if as_token_ids else vocabulary.label

    def for_completion(
        self,
        tokens: list[int],
        entries: list[Sequence[Logprobs | None]],
        offsets: list[int],
        count: int,
    ) -> CompletionLogprobs:
        """`entries`, chained, has one for each token."""
        pairs, length = zip(tokens, chain(*entries), strict=True), len(tokens)
        tops = (entry and self._by_label(token, entry, count) for token, entry in pairs)
        return CompletionLogprobs(
            tokens=self._array(map(self._label, tokens), length),
            token_logprobs=self._array((e and e.logprob for e in chain(*entries)), length),
            top_logprobs=self._array(tops, length),
            text_offset=self._array(offsets, length),
        )

    def for_chat(self, tokens: list[int], entries: Sequence[Logprobs]) -> ChatLogprobs:
        def row(token: int, entry: Logprobs) -> dict[str, Any]:
            top = list(map(self._described, entry.top_ids, entry.top_logprobs))
            return {**self._described(token, entry.logprob), "top_logprobs": top}

        return ChatLogprobs(self._array(map(row, tokens, entries), len(tokens)))

    def for_prompt(self, tokens: list[int], entries: Sequence[Logprobs], count: int) -> msgspec.Raw:
        """vLLM's `prompt_logprobs`."""

        def rows() -> Iterator[dict[int, Any] | None]:
            yield None
            for token, entry in zip(tokens[1:], entries, strict=True):
                yield {
                    top_id: {"logprob": logprob, "rank": rank, "decoded_token": self._label(top_id)}
                    for top_id, logprob, rank in ranked(token, entry, count)
                }

        return self._array(rows(), len(tokens))

    def _by_label(self, token: int, entry: Logprobs, count: int) -> dict[str, float]:
        top: dict[str, float] = {}
        for top_id, logprob, _ in ranked(token, entry, count):
            top.setdefault(self._label(top_id), logprob)  # of two with one text, the likelier
        return top

    def _described(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._label(token),
            "logprob": logprob,
            "bytes": [*self._token_bytes[token]],
        }
