"""A client of the Responses API that checks all that it reads against the `openai` types."""

import json
from typing import get_args

import openai
import pydantic
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent

from support.api.served import CLOCK, WEATHER, Api

RESPONSES = "/v1/responses"
TOOLS = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
NOW = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
LOGPROBS = ["message.output_text.logprobs"]

_EVENTS = {
    f"event: {get_args(kind.model_fields['type'].annotation)[0]}": kind
    for kind in get_args(get_args(ResponseStreamEvent)[0])
}
# OpenAI sends the first three too, though its package has no field for them.
_UNTYPED_FIELDS = {"store", "bytes", "error", "breakdown"}
# The events of each kind of item, between its `output_item.added` and `output_item.done`.
_SEQUENCES = {
    "output_text": ("content_part", "content"),
    "reasoning_text": ("content_part", "content"),
    "reasoning_summary_text": ("reasoning_summary_part", "summary"),
    "function_call_arguments": (None, None),
}


def _no_unknown_fields(value) -> None:
    if isinstance(value, pydantic.BaseModel):
        assert (value.model_extra or {}).keys() <= _UNTYPED_FIELDS
        value = list(vars(value).values())
    if isinstance(value, list):
        for child in value:
            _no_unknown_fields(child)


def checked(kind, text: str) -> dict:
    _no_unknown_fields(kind.model_validate_json(text, strict=True))
    return json.loads(text)


def parse_events(text: str) -> list[dict]:
    events = []
    assert text.endswith("\n\n")
    for block in text.split("\n\n")[:-1]:
        name, data = block.split("\n")
        event = checked(_EVENTS[name], data.removeprefix("data: "))
        assert event["sequence_number"] == len(events)
        events.append(event)
    return events


def _check_item_events(events: list[dict], item: dict, index: int) -> None:
    added, *inner, done = events
    assert (added["type"], done["type"]) == tuple(
        f"response.output_item.{step}" for step in ("added", "done")
    )
    assert (added["item"]["id"], added["item"]["status"]) == (item["id"], "in_progress")
    assert not any(added["item"].get(name) for name in ("content", "summary", "arguments"))
    assert done["item"] == item
    assert {event["output_index"] for event in events} == {index}
    assert {event["item_id"] for event in inner} == {item["id"]}
    names = [event["type"].removeprefix("response.") for event in inner]
    (kind,) = (kind for kind in _SEQUENCES if f"{kind}.done" in names)
    part_name, field = _SEQUENCES[kind]
    deltas = [event for event in inner if "delta" in event]
    text = "".join(event["delta"] for event in deltas)
    expected = [f"{kind}.delta"] * len(deltas) + [f"{kind}.done"]
    if part_name is None:
        assert names == expected and inner[-1]["arguments"] == item["arguments"] == text
        return
    assert names == [f"{part_name}.added", *expected, f"{part_name}.done"]
    assert [inner[-1]["part"]] == item[field] and inner[0]["part"]["text"] == ""
    assert inner[-2]["text"] == inner[-1]["part"]["text"] == text
    rows = [row for event in deltas for row in event.get("logprobs", ())]
    assert rows == inner[-2].get("logprobs", []) == inner[-1]["part"].get("logprobs", [])


def _comparable(response: dict) -> dict:
    varying = ("id", "call_id", "created_at", "completed_at")
    output = [{k: v for k, v in item.items() if k not in varying} for item in response["output"]]
    return {k: v for k, v in response.items() if k not in varying} | {"output": output}


class Responses:
    def __init__(self, api: Api) -> None:
        self.api = api
        self.sdk = openai.OpenAI(
            base_url=f"{api.url}/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def create(self, **body) -> dict:
        return checked(Response, self._text(body))

    def events(self, **body) -> list[dict]:
        return parse_events(self._text({**body, "stream": True}))

    def streamed(self, **body) -> dict:
        """The last event's response, after checking that the other events lead up to it."""
        created, in_progress, *events, last = self.events(**body)
        response = last["response"]
        assert last["type"] == f"response.{response['status']}"
        for event, name in ((created, "created"), (in_progress, "in_progress")):
            begun = event["response"]
            assert (event["type"], begun["id"]) == (f"response.{name}", response["id"])
            assert (begun["status"], begun["output"], begun["usage"]) == ("in_progress", [], None)
        for index, item in enumerate(response["output"]):
            count = sum(event["output_index"] == index for event in events)
            _check_item_events(events[:count], item, index)
            events = events[count:]
        assert events == []
        return response

    def both(self, **body) -> dict:
        """The whole response, after checking that a stream gives the same."""
        streamed, whole = self.streamed(**body), self.create(**body)
        assert _comparable(streamed) == _comparable(whole)
        return whole

    def retrieve(self, response_id: str, **query) -> dict:
        raw = self.sdk.responses.with_raw_response.retrieve(response_id, **query)
        return checked(Response, raw.http_response.text)

    def input_items(self, response_id: str, **query) -> dict:
        raw = self.sdk.responses.input_items.with_raw_response.list(response_id, **query)
        return checked(ResponseItemList, raw.http_response.text)

    def refused(self, status: int = 400, **body) -> dict:
        return self.api.refused(RESPONSES, status, **{"input": "Hello", **body})

    def _text(self, body: dict) -> str:
        create = self.sdk.responses.with_streaming_response.create
        with create(model="", extra_body={"input": "Hello", **body}) as raw:
            return raw.text()


def texts(response: dict) -> list[tuple[str, str]]:
    """Each output item's type, with its text or its arguments."""
    return [
        (item["type"], item.get("arguments", "") + "".join(part["text"] for part in parts))
        for item in response["output"]
        for parts in [item.get("content", []) + item.get("summary", [])]
    ]
