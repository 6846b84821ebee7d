"""Reads a file of real prompts: JSON Lines or one JSON array, of texts or conversations."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay.bench.loads.load import MAX_TOKENS
from kvrelay.common.errors import ConfigError

Message = dict[str, Any]

# Of several in one entry, the first counts: some datasets repeat a conversation's opening as
# its "prompt".
_PROMPT_KEYS = ("messages", "conversations", "conversation", "prompt", "turns")
_LIMIT_KEYS = ("max_completion_tokens", "max_tokens", "output_tokens")
_NUMBER_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_REQUEST_KEYS = (
    *(*_NUMBER_KEYS, "stop", "logit_bias"),
    *("response_format", "tools", "tool_choice", "chat_template_kwargs"),
)
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model"), "assistant"),
    "system": "system",
}
_SPACE = re.compile(r"[ \t\r\n]*")
# A table that went through pandas has NaN in its empty cells.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else name)


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    place: str  # "line 3", or in an array "line 3, entry 2"
    prompt: str | list[Message]  # a conversation ends with the user, or else is empty
    answer: str = ""  # the one that the file has to that prompt
    max_tokens: int | None = None
    fields: dict[str, Any]  # further fields of its request
    unread: tuple[str, ...] = ()  # its keys that mean nothing here


class _BadEntry(Exception):
    """The cause alone. Whoever catches it knows the place."""


def read_dataset(path: Path) -> Iterator[Entry]:
    """Entries are parsed as they are asked for, so the first few of a large file come quickly."""
    text = _read_text(path)
    line, counted = 1, 0
    try:
        for start, index, value in _values(text):
            line, counted = line + text.count("\n", counted, start), start
            place = f"line {line}" + (f", entry {index}" if index else "")
            try:
                yield _entry(value, place)
            except _BadEntry as error:
                raise ConfigError(f"{path}, {place}: {error}") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise ConfigError(f"{path}, {place}: {error.msg}") from None


def _read_text(path: Path) -> str:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text: str = file.read()
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise ConfigError(f"{path}, line {line}: this is not UTF-8: save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    return text


def _values(text: str) -> Iterator[tuple[int, int, Any]]:
    """Where each entry starts, its number if the file is an array (else 0), and its value."""
    position = _skip_space(text, 0)
    if text.startswith("[", position):
        inside = _skip_space(text, position + 1)
        if not text.startswith("]", inside) and not _is_message(_decode(text, inside)[0]):
            yield from _array_values(text, inside)
            return
    while position < len(text):
        value, end = _decode(text, position)
        yield position, 0, value
        position = _skip_space(text, end)
        if position < len(text) and "\n" not in text[end:position]:
            raise json.JSONDecodeError("a line may hold only one JSON value", text, position)


def _array_values(text: str, position: int) -> Iterator[tuple[int, int, Any]]:
    index = 1
    while True:
        value, end = _decode(text, position)
        yield position, index, value
        position = _skip_space(text, end)
        if not text.startswith(",", position):
            break
        position, index = _skip_space(text, position + 1), index + 1
    if not text.startswith("]", position):
        raise json.JSONDecodeError("the array needs a comma or its ] here", text, position)
    if (position := _skip_space(text, position + 1)) < len(text):
        cause = "an array of prompts must be the whole file, and more follows it"
        raise json.JSONDecodeError(cause, text, position)


def _skip_space(text: str, position: int) -> int:
    found = _SPACE.match(text, position)
    return found.end() if found else position


def _decode(text: str, position: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except json.JSONDecodeError as error:
        # A line that lacks its end is only noticed on the next, so the entry's start is named.
        found = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        is_prose = error.pos == position and text[position : position + 1].isalpha()
        hint = ". Plain text needs double quotes" if is_prose else ""
        cause = f"this is not valid JSON ({found}){hint}"
    except (ValueError, RecursionError) as error:
        cause = f"this JSON cannot be read ({error})"
    raise json.JSONDecodeError(cause, text, position)


def _is_message(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and ("role" in value or "from" in value)
        and not any(key in value for key in _PROMPT_KEYS)
    )


def _entry(value: Any, place: str) -> Entry:
    if isinstance(value, str | list):
        value = {"prompt": value}
    if not isinstance(value, dict):
        raise _BadEntry(f"expected a text, an object or a list of messages, not {_shown(value)}")
    if isinstance(value.get("body"), dict):  # a line of an OpenAI batch
        value = value["body"]
    # A table that was exported as JSON has nulls or empty texts in its unused columns.
    given = {key: item for key, item in value.items() if item is not None and item != ""}
    key = next((key for key in _PROMPT_KEYS if key in given), None)
    if key is None:
        if empty := next((key for key in _PROMPT_KEYS if key in value), None):
            raise _BadEntry(f'"{empty}" is empty')
        has = ", ".join(map(_shown, list(value)[:8])) or "no key"
        raise _BadEntry(f'expected "prompt", "messages" or "conversations", and it has {has}')
    prompt, answer = _prompt(key, given.pop(key))
    if prompt and isinstance(given.get("system"), str):
        prompt = [{"role": "system", "content": given.pop("system")}, *as_messages(prompt)]
    for name in _NUMBER_KEYS:
        if type(given.get(name, 0)) not in (int, float):
            raise _BadEntry(f'"{name}" must be a number, not {_shown(given[name])}')
    limit_key = next((key for key in _LIMIT_KEYS if key in given), None)
    return Entry(
        place=place,
        prompt=prompt,
        answer=answer,
        max_tokens=_limit(limit_key, given.pop(limit_key)) if limit_key else None,
        fields={key: item for key, item in given.items() if key in _REQUEST_KEYS},
        unread=tuple(key for key in given if key not in _REQUEST_KEYS),
    )


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _prompt(key: str, value: Any) -> tuple[str | list[Message], str]:
    """What to send, and the file's answer to it."""
    if key == "prompt" and isinstance(value, str):
        return value, ""
    if not isinstance(value, list):
        kind = "a text or a list of messages" if key == "prompt" else "a list"
        raise _BadEntry(f'"{key}" must be {kind}, not {_shown(value)}')
    if key == "turns" and value and isinstance(value[0], str):
        return as_messages(value[0]), ""  # MT-Bench's later questions need answers that it lacks
    messages = [_message(item, number) for number, item in enumerate(value, 1)]
    asked = [n for n, m in enumerate(messages) if m["role"] == "user" and m["content"]]
    if not asked:
        return [], ""
    reply = next((m for m in messages[asked[-1] + 1 :] if m["role"] == "assistant"), {})
    sent = messages[: asked[-1] + 1]
    if "role" not in value[0]:
        # ShareGPT cuts long chats into pieces, and many templates refuse one that opens mid-way.
        sent = [m for n, m in enumerate(sent) if n >= asked[0] or m["role"] == "system"]
    return sent, text_of(reply)


def _message(item: Any, number: int) -> Message:
    if not _is_message(item):
        raise _BadEntry(
            f'message {number} needs "role" and "content", or "from" and "value"; '
            f"it is {_shown(item)}"
        )
    if "role" not in item:
        role = _SHAREGPT_ROLES.get(str(item["from"]).lower())
        if role is None:
            raise _BadEntry(
                f"message {number} is from {_shown(item['from'])}, not from human, gpt or system"
            )
        if not isinstance(item.get("value"), str):
            raise _BadEntry(f'message {number} has no text as its "value"')
        return {"role": role, "content": item["value"]}
    if item["role"] not in ("system", "developer", "user", "assistant", "tool"):
        raise _BadEntry(
            f"message {number} has the role {_shown(item['role'])}, "
            "not system, developer, user, assistant or tool"
        )
    if not (isinstance(item.get("content"), str | list) or item.get("tool_calls")):
        raise _BadEntry(f'message {number} has no text or list of parts as its "content"')
    kept = ("role", "content", "name", "tool_calls", "tool_call_id")
    return {"content": None} | {key: item[key] for key in kept if item.get(key) is not None}


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))


def _limit(key: str, value: Any) -> int:
    """pandas writes a column of whole numbers that has gaps as 64.0, and a CSV's may be text."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}", value):
        value = int(value)
    if type(value) not in (int, float) or not 1 <= value <= MAX_TOKENS or value % 1:
        raise _BadEntry(
            f'"{key}" must be a whole number from 1 to {MAX_TOKENS}, not {_shown(value)}'
        )
    return int(value)


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
