"""Fills a load's lengths with random token ids or words, and keeps a conversation's history."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from kvrelay.bench.client.stream import AnswerReader
from kvrelay.bench.loads.load import PromptSegment, Turn
from kvrelay.common.errors import ConfigError

# Each is one token in the common tokenizers. They are of one length, so that they cost the same
# in a tokenizer that splits them too.
WORDS = tuple(
    """
    able also area away back ball bank base best bill blue body book both call card care case
    city club come cost dark data date deal deep door down draw drop each east easy else even
    face fact fall farm fast feel file film find fire fish five food foot form four free full
    game girl give goal gold good grow hair half hand hard head hear heat help here high hold
    home hope hour idea into join just keep kind king know land last late lead left less life
    line list live long look love main make many mind more move much name near need news next
    note once only open over page park part past plan play rain read real rest rich road rock
    room rule safe same ship show side sign size song soon star stay step stop take talk team
    """.split()  # noqa: SIM905
)


def load_tokenizer(name: str) -> Tokenizer:
    path = Path(name).expanduser()
    try:
        if path.exists():
            tokenizer = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        else:
            tokenizer = Tokenizer.from_pretrained(name)
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(f"--tokenizer {name}: cannot load its tokenizer.json: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


@dataclass(frozen=True, kw_only=True)
class PromptStyle:
    """How prompts are written for one server."""

    chat: bool = False
    ids: range | None = None  # None: text
    tokenizer: Tokenizer | None = None
    tokens_per_word: float = 1.0


class PromptHistory:
    """One conversation so far. The same `salt` gives the same prompts."""

    def __init__(self, style: PromptStyle, salt: str) -> None:
        self.tokens = 0
        self._style = style
        self._salt = salt
        self._ids: list[int] = []
        self._texts: list[str] = []  # the user's and the assistant's in turn

    def add_prompt(self, turn: Turn) -> dict[str, Any]:
        """The fields of a request that carry its prompt."""
        self.tokens += turn.input_tokens
        if turn.real is not None:
            return turn.real.fields
        if self._style.ids is not None:
            for segment in turn.segments:
                self._ids += self._random_ids(segment)
            return {"prompt": list(self._ids)}
        self._texts.append("".join(self._random_text(segment) for segment in turn.segments))
        if not self._style.chat:
            return {"prompt": "".join(self._texts)}
        roles = ("user", "assistant")
        return {
            "messages": [{"role": roles[i % 2], "content": t} for i, t in enumerate(self._texts)]
        }

    def add_answer(self, answer: AnswerReader, tokens: int) -> None:
        self.tokens += tokens
        if self._style.ids is None:
            self._texts.append("".join(answer.texts))
        else:
            # A server that does not return its token ids gets random ones in their place.
            filler = PromptSegment(f"answer to {self._ids[-8:]}", tokens)
            self._ids += answer.token_ids or self._random_ids(filler)

    def _random(self, segment: PromptSegment) -> random.Random:
        return random.Random(f"{self._salt} {segment.key}")

    def _random_ids(self, segment: PromptSegment) -> list[int]:
        assert self._style.ids is not None
        return self._random(segment).choices(self._style.ids, k=segment.tokens)

    def _random_text(self, segment: PromptSegment) -> str:
        count = max(1, round(segment.tokens / self._style.tokens_per_word))
        text = " " + " ".join(self._random(segment).choices(WORDS, k=count))
        if self._style.tokenizer is None:
            return text
        offsets = self._style.tokenizer.encode(text, add_special_tokens=False).offsets
        return text[: offsets[segment.tokens - 1][1]] if len(offsets) > segment.tokens else text
