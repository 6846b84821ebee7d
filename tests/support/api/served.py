"""A client for the tests, which reads every answer in the same form, streamed or whole."""

import json

import httpx
from transformers import AutoTokenizer

from kvrelay.common.config import ModelInfo
from support.api.fake_backend import FakeBackend, Script

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 20}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


class Api:
    def __init__(self, url: str) -> None:
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)

    def post(self, path: str, **body) -> httpx.Response:
        default = {COMPLETIONS: {"prompt": "Hello"}, CHAT: {"messages": HELLO}}.get(path, {})
        return self.http.post(path, content=json.dumps({**default, **body}))

    def whole(self, path: str, **body) -> dict:
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path: str, **body) -> list:
        response = self.post(path, stream=True, **body)
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        data = [event.removeprefix("data: ") for event in response.text.split("\n\n")[:-1]]
        return [item if item == "[DONE]" else json.loads(item) for item in data]

    def both(self, path: str, **body) -> list[dict]:
        """The choices of the whole answer, after checking that they are the stream joined."""
        choices = self.whole(path, **body)["choices"]
        *chunks, done = self.events(path, **body)
        assert done == "[DONE]"
        joined: dict[int, dict] = {}
        for chunk in chunks:
            for choice in chunk["choices"]:
                so_far = joined.setdefault(choice["index"], {})
                assert so_far.get("finish_reason") is None
                _merge(so_far, choice)
        assert _comparable([joined[index] for index in sorted(joined)]) == _comparable(choices)
        return choices

    def refused(self, path: str, status: int = 400, **body) -> dict:
        response = self.post(path, **body)
        assert response.status_code == status, response.text
        error = response.json()["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return error


class FakeApi(Api):
    def __init__(self, url: str, backend: FakeBackend, model: ModelInfo) -> None:
        super().__init__(url)
        self.backend = backend
        self.model = model
        self.tokenizer = AutoTokenizer.from_pretrained(model.tokenizer_dir)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def say(self, text: str, **script) -> None:
        """Make the model write this and then an EOS."""
        self.backend.script = Script([*self.encode(text), self.model.eos_token_ids[0]], **script)

    def prompt_text(self) -> str:
        return self.tokenizer.decode(self.backend.prompt.tokens)


def _merge(into: dict, part: dict) -> None:
    for key, value in part.items():
        key = "message" if key == "delta" else key
        if key == "tool_calls":
            calls = into.setdefault(key, [])
            for call in value:
                if (index := call.pop("index")) == len(calls):
                    calls.append({})
                _merge(calls[index], call)
        elif into.get(key) is None and not isinstance(value, dict):
            into[key] = value
        elif isinstance(value, dict):
            _merge(into.setdefault(key, {}), value)
        elif isinstance(value, str | list):
            into[key] += value


def _comparable(choices: list[dict]) -> list[dict]:
    """Call ids are random, and a stream cannot know at its start that content will be null."""
    choices = json.loads(json.dumps(choices))
    for message in (choice["message"] for choice in choices if "message" in choice):
        message["content"] = message["content"] or ""
        for call in message.get("tool_calls", ()):
            assert call.pop("id").startswith("call_")
    return choices
