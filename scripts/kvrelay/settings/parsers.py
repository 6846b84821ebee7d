"""vLLM's names for the output formats that are parsed. The chat template chooses among them."""

from collections.abc import Mapping

from kvrelay.common.errors import ConfigError
from kvrelay.proxy.text.template import ChatTemplate
from kvrelay.proxy.text.tool_calls import CallFormat

TOOL_CALL_PARSERS: Mapping[str, CallFormat] = {
    "hermes": "hermes",
    "llama3_json": "llama",
    "llama4_json": "llama",
}
# Whether each name is for a model that reasons in <think> tags.
REASONING_PARSERS: Mapping[str, bool] = {"qwen3": True, "deepseek_r1": True, "none": False}


def check_names(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    for flag, name, known in (
        ("--tool-call-parser", tool_call_parser, TOOL_CALL_PARSERS),
        ("--reasoning-parser", reasoning_parser, REASONING_PARSERS),
    ):
        if name and name not in known:
            raise ConfigError(
                f"{flag} {name} is not supported: kvrelay does not parse that format. "
                f"It has {', '.join(known)}"
            )


def check_template(
    template: ChatTemplate, tool_call_parser: str | None, reasoning_parser: str | None
) -> None:
    if tool_call_parser and TOOL_CALL_PARSERS[tool_call_parser] != template.call_format:
        own = next(name for name, kind in TOOL_CALL_PARSERS.items() if kind == template.call_format)
        raise ConfigError(
            f"--tool-call-parser {tool_call_parser} does not fit this chat template, whose calls "
            f"are parsed as {own}. Leave the flag out, or give a --chat-template in that format"
        )
    if reasoning_parser and REASONING_PARSERS[reasoning_parser] != template.thinks:
        what = "reasoning is always parsed" if template.thinks else "replies have no <think> block"
        raise ConfigError(
            f"--reasoning-parser {reasoning_parser} does not fit this chat template, whose {what}. "
            "Leave the flag out"
        )
