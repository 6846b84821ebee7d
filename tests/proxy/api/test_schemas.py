"""Schemas and grammars that cannot be served are a 400 before any token."""

import json

import pytest

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.proxy.text import grammars
from kvrelay.proxy.text.grammar_check import BadGrammar, GrammarChecker
from kvrelay.proxy.text.schemas import schema_part
from support.api.served import CHAT
from support.models.checkpoints import SMOLLM


def forced(pattern: str, strict: bool) -> dict:
    parameters = {"properties": {"host": {"type": "string", "pattern": pattern}}}
    function = {"name": "look_up", "parameters": parameters, "strict": strict}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


def test_only_a_strict_tool_is_refused_for_its_pattern(api):
    for strict in (False, True):
        api.whole(CHAT, **forced(r"^(?!\.)[a-z.]+$", strict))
        assert "pattern" in api.backend.prompt.sampling.grammar
    api.whole(CHAT, **forced(r"^(a+)\1$", False))
    assert "pattern" not in api.backend.prompt.sampling.grammar
    error = api.refused(CHAT, **forced(r"^(a+)\1$", True))
    assert error["param"].startswith("tools")
    assert all(word in error["message"] for word in ("look_up", "`pattern`", "back-reference"))


def test_text_that_the_vocabulary_cannot_spell_is_refused():
    checker = GrammarChecker(resolve_model(SMOLLM))

    def check(part: dict) -> None:
        checker.check(json.dumps({"grammars": [part]}))

    rare = "a\U00040000"  # SmolLM2 has no token for its byte 0xF1, nor for 0x04
    try:
        for part in [
            grammars.choice_part(["a", "b\x04"]),
            grammars.regex_part(r"a+[\x04\x06]"),
            grammars.lark_part('start: /a+/ "\\u0004"'),
            schema_part({"type": "array", "items": {"const": rare}}),
            schema_part({"type": "object", "required": [rare]}),
            schema_part({"type": "string", "pattern": rare}),
        ]:
            with pytest.raises(BadGrammar, match=r"no tokens that spell U\+(0004|40000)"):
                check(part)
        check(schema_part({"const": "a\x04"}))
        check(grammars.regex_part(r"[\x04-\x20][^\x04]"))
    finally:
        checker.close()
