"""Anthropic's client, with every reply and event checked against its package's types."""

import json
import re

import anthropic
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from support.api.served import CLOCK, HELLO, WEATHER

MESSAGES = "/v1/messages"
COUNT = "/v1/messages/count_tokens"
BASE = {"model": "tiny", "max_tokens": 500, "messages": HELLO}
CHAT_TOOLS = [WEATHER, {**CLOCK, "function": {"name": "clock", "parameters": {"type": "object"}}}]
TOOLS = [
    {key.replace("parameters", "input_schema"): value for key, value in tool["function"].items()}
    for tool in CHAT_TOOLS
]
_EVENT = TypeAdapter(RawMessageStreamEvent)
_ORDER = re.compile(
    "message_start (content_block_start (content_block_delta )*content_block_stop )*"
    "message_delta message_stop"
)


def text(words: str, **more) -> dict:
    return {"type": "text", "text": words, **more}


def strictly(kind, data: str):
    """Parsed with no coercion, and with no field that the type lacks."""
    adapter = kind if isinstance(kind, TypeAdapter) else TypeAdapter(kind)
    parsed = adapter.validate_json(data, strict=True)
    _check_no_extras(parsed)
    return parsed


def _check_no_extras(value) -> None:
    if isinstance(value, BaseModel):
        assert not value.model_extra, value
        value = list(vars(value).values())
    for item in value if isinstance(value, list) else ():
        _check_no_extras(item)


def named_events(stream: str) -> list[tuple[str, str]]:
    assert stream.endswith("\n\n")
    events = [re.fullmatch(r"event: (\w+)\ndata: (.*)", one) for one in stream[:-2].split("\n\n")]
    assert all(json.loads(event[2])["type"] == event[1] for event in events)
    return [event.groups() for event in events]


def error_of(data: str) -> tuple[str, str]:
    error = strictly(ErrorResponse, data).error
    return error.type, error.message


class MessagesClient:
    """Fields go in `extra_body`, as the package has no arguments for some."""

    def __init__(self, api, **options) -> None:
        self.api = api
        options = {"api_key": "unused", "max_retries": 0, "timeout": 60, **options}
        self.client = anthropic.Anthropic(base_url=api.url, **options)

    def create(self, **body) -> Message:
        answer = self.client.messages.with_raw_response.create(**BASE, extra_body=body)
        return strictly(Message, answer.http_response.text)

    def events(self, **body) -> list:
        answer = self.api.post(MESSAGES, **BASE | body, stream=True)
        assert answer.status_code == 200, answer.text
        events = [strictly(_EVENT, data) for _, data in named_events(answer.text)]
        assert _ORDER.fullmatch(" ".join(event.type for event in events))
        return events

    def both(self, **body) -> Message:
        """The whole answer, after checking that the package joins the stream to the same."""
        self.events(**body)
        with self.client.messages.stream(**BASE, extra_body=body) as stream:
            joined = stream.get_final_message()
        whole = self.create(**body)
        assert _comparable(joined) == _comparable(whole)
        return whole

    def prompt(self, **body) -> list[int]:
        """The prompt's tokens, after checking that they are as many as are counted."""
        self.create(**body)
        tokens = self.api.backend.prompt.tokens
        counted = self.client.messages.count_tokens(model="tiny", messages=HELLO, extra_body=body)
        assert counted.to_dict() == {"input_tokens": len(tokens)}
        return tokens

    def refused(self, **body) -> str:
        answer = self.api.post(MESSAGES, **BASE | body)
        assert answer.status_code == 400, answer.text
        kind, message = error_of(answer.text)
        assert kind == "invalid_request_error"
        return message


def _comparable(message: Message) -> dict:
    """Ids are random."""
    plain = message.model_dump(exclude_none=True, exclude={"id"})
    for block in plain["content"]:
        assert block["type"] != "tool_use" or block.pop("id")
    return plain
