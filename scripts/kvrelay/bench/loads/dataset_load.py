"""Chooses the requests of `--dataset`, with their limits, seeds and arrival times."""

import itertools
import json
import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from tokenizers import Tokenizer

from kvrelay.bench.flags import (
    DEFAULT_DATASET_OUTPUT_LEN,
    DEFAULT_MOST_DATASET_PROMPTS,
    RECORDED,
    LoadOptions,
)
from kvrelay.bench.loads.datasets import Entry, as_messages, read_dataset, text_of
from kvrelay.bench.loads.load import (
    Conversation,
    DatasetUse,
    Lengths,
    Load,
    RealPrompt,
    Turn,
    arrival_times_s,
)
from kvrelay.common.errors import ConfigError

_KEYS_SHOWN = 8


@dataclass
class _Filter:
    """Passes the entries that can be sent, and counts the others by their cause."""

    tokenizer: Tokenizer | None
    inputs: Lengths | None
    recorded_outputs: bool
    left_out: Counter[str] = field(default_factory=Counter)

    def usable(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, int]]:
        """Each with its prompt's tokens, or with 0 if there is no tokenizer to count them."""
        for entry in entries:
            tokens = sum(self._count(text_of(message)) for message in as_messages(entry.prompt))
            if self.recorded_outputs:
                entry = replace(entry, max_tokens=self._count(entry.answer))
            if not entry.prompt:
                self.left_out["with no user turn"] += 1
            elif self.inputs and not self.inputs.least <= tokens <= self.inputs.most:
                self.left_out[f"outside --input-len {self.inputs}"] += 1
            elif entry.max_tokens == 0:
                self.left_out["with no recorded answer"] += 1
            else:
                yield entry, tokens

    def describe(self) -> str:
        return ", ".join(f"{count:,} {cause}" for cause, count in self.left_out.items())

    def _count(self, text: str) -> int:
        if self.tokenizer is None:
            return 0
        return len(self.tokenizer.encode(text, add_special_tokens=False))


def dataset_load(
    options: LoadOptions,
    tokenizer: Tokenizer | None,
    *,
    chat: bool,
    rate: float,
    seed: int,
    temperature: float,
) -> Load:
    """`chat`: plain prompts are to be sent as a user's message."""
    assert options.dataset is not None
    recorded = options.output_len == RECORDED
    outputs = None
    if options.output_len is not None and not recorded:
        outputs = Lengths.parse("--output-len", options.output_len)
    chosen, notes = _choose(options, tokenizer, seed, recorded_outputs=recorded)
    chat = chat or _all_conversations(options, [entry for entry, _ in chosen])
    overridden = [name for name in ("temperature", "seed") if getattr(options, name) is not None]
    count = options.num_prompts or len(chosen)
    lengths, seeds = random.Random(f"lengths {seed}"), random.Random(f"seeds {seed}")
    conversations = []
    for number, start_s in enumerate(arrival_times_s(count, rate, seed)):
        lap, index = divmod(number, len(chosen))
        entry, tokens = chosen[index]
        fields = {name: value for name, value in entry.fields.items() if name not in overridden}
        fields |= {"messages": as_messages(entry.prompt)} if chat else {"prompt": entry.prompt}
        prompt = RealPrompt(fields, entry.place, tokens, seeds.getrandbits(31), lap)
        limit = outputs.draw(lengths) if outputs else entry.max_tokens or DEFAULT_DATASET_OUTPUT_LEN
        conversations.append(Conversation(start_s, (Turn((), limit, prompt),)))
    if count > len(chosen):
        notes.append(f"It has only {len(chosen):,} to send, so they are sent again in turn.")
    limits = [conversation.turns[0].output_tokens for conversation in conversations]
    name = f"{count} prompts of {options.dataset.name}, {'' if options.ignore_eos else 'up to '}"
    name += f"{Lengths(min(limits), max(limits))} out"
    name += f", temperature {temperature:g}" if temperature else ""
    name += f", {options.max_concurrency} at a time" if options.max_concurrency else ""
    return Load(
        name=name,
        conversations=tuple(conversations),
        rate=rate if math.isfinite(rate) else None,
        max_concurrency=options.max_concurrency,
        temperature=temperature,
        dataset=DatasetUse(options.dataset, chat, options.ignore_eos, tuple(notes)),
    )


def _choose(
    options: LoadOptions, tokenizer: Tokenizer | None, seed: int, *, recorded_outputs: bool
) -> tuple[list[tuple[Entry, int]], list[str]]:
    """The entries to send with their lengths, and notes of what was not used."""
    assert options.dataset is not None
    inputs = None if options.input_len is None else Lengths.parse("--input-len", options.input_len)
    if tokenizer is None and (inputs or recorded_outputs):
        flag = "--input-len" if inputs else f"--output-len {RECORDED}"
        raise ConfigError(f"{flag} needs --tokenizer, to count the tokens of --dataset's texts")
    entries: Iterable[Entry] = read_dataset(options.dataset)
    if options.shuffle:
        entries = list(entries)
        random.Random(f"order {seed}").shuffle(entries)
    entry_filter = _Filter(tokenizer, inputs, recorded_outputs)
    usable = entry_filter.usable(_checked(options, entry) for entry in entries)
    chosen = list(itertools.islice(usable, options.num_prompts or DEFAULT_MOST_DATASET_PROMPTS))
    left_out = entry_filter.describe()
    if not chosen:
        why = f" that can be sent. Left out: {left_out}" if left_out else ""
        raise ConfigError(f"{options.dataset} holds no prompt{why}")
    notes = [f"Left out: {left_out}."] if left_out else []
    if unread := list(dict.fromkeys(key for entry, _ in chosen for key in entry.unread)):
        more = ", ..." if len(unread) > _KEYS_SHOWN else ""
        notes.append(f"Keys that are not sent: {', '.join(unread[:_KEYS_SHOWN])}{more}.")
    return chosen, notes


def _checked(options: LoadOptions, entry: Entry) -> Entry:
    """JSON can spell half of a surrogate pair, which no request and no tokenizer can take."""
    try:
        json.dumps([entry.prompt, entry.answer, entry.fields], ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise ConfigError(
            f"{options.dataset}, {entry.place}: {half} is half of a character"
        ) from None
    return entry


def _all_conversations(options: LoadOptions, entries: list[Entry]) -> bool:
    text = next((entry for entry in entries if isinstance(entry.prompt, str)), None)
    conversation = next((entry for entry in entries if isinstance(entry.prompt, list)), None)
    if text and conversation:
        raise ConfigError(
            f"{options.dataset} has a plain prompt ({text.place}) and a conversation "
            f"({conversation.place}): add --endpoint chat, to send each prompt as a user's message"
        )
    return text is None
