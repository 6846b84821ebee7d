"""Bad requests, authentication, overload and failures."""

import json

import pytest
from msgspec.structs import replace

from kvrelay.proxy.api import limits
from kvrelay.proxy.api.errors import ApiError
from kvrelay.proxy.backend import Overloaded, Rejected, Unavailable
from support.api.fake_backend import Script
from support.api.served import CHAT, CLOCK, COMPLETIONS, HELLO, WEATHER

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
JSON_OBJECT = {"response_format": {"type": "json_object"}}
DEEP = json.loads('{"a":' * 100 + "1" + "}" * 100)


def schema(value: dict) -> dict:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


BAD_ON_BOTH = [
    ({"temperature": -1}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"top_p": 1.1}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"n": 0}, "n"),
    ({"n": limits.MAX_N + 1}, "n"),
    ({"seed": 2**63}, "seed"),
    ({"max_tokens": 10**30}, "max_tokens"),
    ({"max_tokens": 2048}, "max_tokens"),
    ({"max_completion_tokens": 2048}, "max_completion_tokens"),
    ({"max_tokens": 3, "min_tokens": 4}, "min_tokens"),
    ({"min_tokens": 1, "stop_token_ids": list(range(384))}, "min_tokens"),
    ({"stop": [""]}, "stop[0]"),
    ({"stop": ["a"] * (limits.MAX_STOP_STRINGS + 1)}, "stop"),
    ({"stop_token_ids": [416]}, "stop_token_ids"),
    ({"stop_token_ids": [-1]}, "stop_token_ids[0]"),
    ({"logit_bias": {"384": 1}}, "logit_bias"),
    ({"logit_bias": {"-1": 1}}, "logit_bias"),
    ({"logit_bias": {"word": 1}}, "logit_bias"),
    ({"logit_bias": {"1": 101}}, "logit_bias"),
    ({"priority": 1}, "priority"),
    ({"best_of": 2}, "best_of"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
    (schema({"type": "nothing"}), "response_format"),
    (schema({"$ref": "#/$defs/missing"}), "response_format"),
    (schema({"type": "array", "uniqueItems": True}), "response_format"),
    (schema({"description": "x" * limits.MAX_GRAMMAR_CHARS}), "response_format"),
    (schema(DEEP), "response_format"),
    ({**JSON_OBJECT, "min_tokens": 1}, "min_tokens"),
    ({**JSON_OBJECT, "ignore_eos": True}, "ignore_eos"),
    ({**JSON_OBJECT, "guided_regex": "a"}, "guided_regex"),
    ({"structured_outputs": {}}, "structured_outputs"),
    ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
    ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
    ({"structured_outputs": {"grammar": "nonsense"}}, "structured_outputs.grammar"),
    ({"structured_outputs": {"grammar": "start: start"}}, "structured_outputs.grammar"),
    ({"structured_outputs": {"grammar": "start: <[400]>"}}, "structured_outputs.grammar"),
]
BAD_COMPLETIONS = [
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": None}, "prompt"),
    ({"prompt": [[1], []]}, "prompt[1]"),
    ({"prompt": [1, "a"]}, "prompt"),
    ({"prompt": [1, 416]}, "prompt"),
    ({"prompt": [[1], [-1]]}, "prompt[1][0]"),
    ({"prompt": [1] * 2048}, "prompt"),
    ({"prompt": ["a"] * (limits.MAX_PROMPTS + 1)}, "prompt"),
    ({"prompt": ["a"] * 17, "n": 128}, "n"),
    ({"prompt": [1] * 2000, "n": 128, "echo": True, "logprobs": 20}, "prompt"),
    ({"logprobs": limits.MAX_LOGPROBS + 1}, "logprobs"),
    ({"suffix": "end"}, "suffix"),
]
BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": [{"content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages[0].content"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
    ({"messages": HELLO * 1000}, "messages"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [CLOCK], "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
    ({"tools": [CLOCK, CLOCK]}, "tools"),
    ({"tools": [{"function": {"name": "f", "parameters": DEEP}}]}, "tools[0].function.parameters"),
    ({"tools": [WEATHER], **schema({"type": "nothing"})}, "response_format"),
    ({"functions": [CLOCK["function"]]}, "functions"),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"store": True}, "store"),
    ({"store": 0}, "store"),
]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [(COMPLETIONS, *case) for case in BAD_ON_BOTH + BAD_COMPLETIONS]
    + [(CHAT, *case) for case in BAD_ON_BOTH + BAD_CHATS],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_a_400_that_names_the_field_before_any_stream(api, path, body, param):
    error = api.refused(path, **body, stream=True)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert error["message"].startswith(param)
    assert not api.backend.generations


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b'{"prompt": "a"',
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800\xff"}',
        b'{"prompt": "\\ud800',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "top_p": 1e999}',
        b'{"prompt": "a", "guided_json": {"maximum": 1e999}}',
        b'{"prompt": "a", "extra": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
        b'{"prompt": "a", "stream_options": {"include_usage": true}}',
    ],
    ids=lambda content: repr(content[:40]),
)
def test_a_bad_body_is_a_400(api, content):
    response = api.http.post(COMPLETIONS, content=content)
    assert (response.status_code, response.json()["error"]["type"]) == (
        400,
        "invalid_request_error",
    )


def test_neutral_values_and_unknown_fields_are_accepted(api):
    neutral = {"best_of": 1, "use_beam_search": False, "length_penalty": 1.0, "bad_words": []}
    extra = {"user": "u", "metadata": {"a": "b"}, "from_some_client": [1]}
    assert api.post(COMPLETIONS, suffix="", **neutral, **extra).status_code == 200
    assert api.post(CHAT, store=False, modalities=["text"], **neutral, **extra).status_code == 200


def test_large_bodies(api):
    assert api.refused(COMPLETIONS, prompt="word " * 2**20)["code"] == "context_length_exceeded"
    api.refused(COMPLETIONS, 413, prompt="a" * limits.MAX_BODY_BYTES)
    for small in ([], ""):
        api.refused(COMPLETIONS, 413, extra=[small] * limits.MAX_BODY_MARKS)
    assert api.post(COMPLETIONS, extra='"' * limits.MAX_BODY_MARKS).status_code == 200
    unannounced = (b" " * 2**20 for _ in range(9))
    assert api.http.post(COMPLETIONS, content=unannounced).status_code == 413


def test_an_overlong_prompt_in_a_batch_is_named_with_its_length(api):
    def refusal(prompt, **body) -> tuple[str, str]:
        error = api.refused(COMPLETIONS, prompt=[prompt[:1], prompt, prompt[:1]], **body)
        assert error["code"] == "context_length_exceeded"
        return error["param"], error["message"]

    for prompt, length in ([5] * 3000, 3000), ("word " * 3000, len(api.encode("word " * 3000))):
        param, message = refusal(prompt)
        assert param == "prompt[1]" and f"the prompt has {length};" in message
    param, message = refusal("word " * 50_000)
    at_least = int(message.split("at least ")[1].split(";")[0])
    assert param == "prompt[1]" and 2048 < at_least <= len(api.encode("word " * 50_000))
    param, message = refusal([5] * 2000, max_tokens=100)
    assert param == "max_tokens" and "prompt's 2000" in message and "prompt[1]" in message


def test_unknown_model_route_and_method(api):
    for path in (COMPLETIONS, CHAT, "/tokenize"):
        error = api.refused(path, 404, model="other")
        assert (error["param"], error["code"]) == ("model", "model_not_found")
    api.refused("/docs", 404)
    api.refused("/v1/models", 405)


def test_overloaded_and_unavailable(api):
    api.backend.overloaded = Overloaded()
    response = api.post(CHAT, stream=True)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    api.backend.unavailable = Unavailable("No worker came.")
    assert api.refused(CHAT, 503, stream=True)["message"] == "No worker came."


@pytest.mark.parametrize(
    ("failure", "status"), [(Unavailable("gone"), 503), (Rejected("gone"), 400), (KeyError(), 500)]
)
def test_a_failure_after_some_tokens_never_looks_like_a_finish(api, failure, status):
    api.backend.script = Script(interrupt_at=2, failure=failure)
    *chunks, last = api.events(CHAT, stream_options={"include_usage": True})
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None]
    response = api.http.post(CHAT, json={"messages": HELLO}, headers={"connection": "close"})
    assert (response.status_code, response.json()) == (status, last)
    assert [generation.closed for generation in api.backend.generations] == [True, True]


def test_a_token_that_only_the_tokenizer_knows_is_refused(tagged, serve_fake):
    spec = replace(tagged.model.spec, vocab_size=384)
    small = serve_fake(replace(tagged.model, spec=spec, token_limit=384))
    assert "out of range" in small.refused(COMPLETIONS, prompt="<think>")["message"]


def test_the_key_guards_every_path_but_two_and_later_routes_too(api, serve_fake):
    def add_routes(app):
        @app.get("/")
        def page() -> str:
            return "page"

        @app.get("/admin")
        def admin(count: int) -> None:
            raise ApiError(409, "Not now.")

    http = serve_fake(api.model, add_routes, api_key="sesame").http
    assert [http.get(path).status_code for path in ("/", "/health")] == [200, 200]
    for path in ("/v1/models", "/cluster", "/openapi.json", "/admin", "/health/", "/healthy"):
        assert http.get(path).json()["error"]["code"] == "invalid_api_key"
    for header in (b"Bearer sesam", b"Bearer sesame2", b"Basic sesame", b"sesame", b"Bearer \xff"):
        assert http.get("/v1/models", headers={b"authorization": header}).status_code == 401
    http.headers["authorization"] = "bearer sesame"
    assert http.get("/v1/models").status_code == 200
    assert http.get("/admin?count=1").status_code == 409
    response = http.get("/admin?count=many")
    assert (response.status_code, response.json()["error"]["param"]) == (400, "count")
    described = http.get("/openapi.json").json()["paths"]["/admin"]["get"]
    assert (list(described["responses"]), len(described["security"])) == (["200", "4XX", "503"], 2)
