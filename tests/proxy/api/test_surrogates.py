"""Half an emoji, as from a client that cuts text by UTF-16 units, becomes U+FFFD."""

import json
import random

from kvrelay.proxy.api.parsing import parse_embedded
from support.api.served import CHAT, COMPLETIONS

CUT = "cut \ud83e"


def test_on_every_route(api):
    messages = [{"role": "user", "content": CUT}]
    for path, body in [
        (COMPLETIONS, {"prompt": CUT}),
        (CHAT, {"messages": messages}),
        ("/v1/messages", {"messages": messages, "model": "tiny", "max_tokens": 4}),
    ]:
        api.whole(path, **body)
        assert "cut \ufffd" in api.prompt_text()
    assert api.whole("/tokenize", prompt=CUT) == api.whole("/tokenize", prompt="cut \ufffd")


def test_in_json_inside_a_string(api):
    api.whole(COMPLETIONS, guided_json=json.dumps({"const": CUT}))
    assert "cut \ufffd" in api.backend.prompt.sampling.grammar


def test_whole_pairs_and_text_that_looks_like_an_escape_are_kept():
    draw = random.Random(0)
    for _ in range(2000):
        text = "".join(draw.choices(["\ud83e", "\udd16", "\\", "ud83e", "udd16", '"', "é"], k=6))
        expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert parse_embedded(json.dumps({text: [text]}), "x") == {expected: [expected]}
