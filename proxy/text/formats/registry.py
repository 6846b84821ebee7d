"""Every format of tool calls and of reasoning, under vLLM's names."""

import re
from collections.abc import Collection
from dataclasses import replace

from kvrelay.proxy.text.formats.call_format import CallFormat
from kvrelay.proxy.text.formats.harmony import HarmonyCalls, HarmonyChannels
from kvrelay.proxy.text.formats.json_calls import (
    DeepSeekCalls,
    HeadedCalls,
    KimiCalls,
    MistralCalls,
    MistralList,
    ObjectCalls,
)
from kvrelay.proxy.text.formats.literal_calls import GemmaCalls, LlamaJson, LlamaPython, PythonCalls
from kvrelay.proxy.text.formats.reasoning import ReasoningFormat
from kvrelay.proxy.text.formats.tag_calls import TagCalls
from kvrelay.proxy.text.formats.values import GEMMA_QUOTE

_DEEPSEEK_SECTION = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
_MISTRAL_MARKERS = ("[CALL_ID]", "[ARGS]")


def _glm(names: tuple[str, ...], gap: str) -> CallFormat:
    return TagCalls(
        names=names,
        sign=f"probe{gap}<arg_key>",
        call=("<tool_call>", ""),
        between=gap,
        lead=gap,
        name=("", gap),
        key=("<arg_key>", f"</arg_key>{gap}<arg_value>"),
        value_close="</arg_value>",
        gap=gap,
        close="</tool_call>",
    )


def _invoke(name: str, section: str, prefix: str = "") -> CallFormat:
    return TagCalls(
        names=(name,),
        sign=re.escape(f"<{prefix}{section}>"),
        section=(f"<{prefix}{section}>\n", f"\n</{prefix}{section}>"),
        between="\n",
        lead="\n\n" if prefix else "\n",
        name=(f'<{prefix}invoke name="', '">\n'),
        key=(f'<{prefix}parameter name="', '">'),
        value_close=f"</{prefix}parameter>",
        close=f"</{prefix}invoke>",
        says_string=bool(prefix),
    )


def _mistral_list(space: str) -> CallFormat:
    return MistralList(
        names=("mistral",),
        sign=re.escape(f"[TOOL_CALLS]{space}["),
        section=(f"[TOOL_CALLS]{space}[", "]"),
        between=", ",
        head=("", "[ARGS]"),
        inner_markers=_MISTRAL_MARKERS,
    )


def _mistral(*, writes_id: bool) -> CallFormat:
    return MistralCalls(
        names=("mistral",),
        sign=re.escape("probe[CALL_ID]" if writes_id else "probe[ARGS]"),
        call=("[TOOL_CALLS]", ""),
        head=("", "[ARGS]"),
        inner_markers=_MISTRAL_MARKERS,
        writes_id=writes_id,
    )


HERMES = ObjectCalls(
    names=("hermes",),
    sign=r'<tool_call>\s*\[?\{\s*"(name|arguments)": ?("probe"|\{"key)',
    call=("<tool_call>\n", "\n</tool_call>"),
    between="\n",
    lead="\n",
)
# For a model that knows the format only from a description, and often leaves the tags out.
DESCRIBED = replace(HERMES, bare_starts=("{",))
# One call at a time: Llama 3's templates have no way to write more in one message.
LLAMA_JSON = LlamaJson(
    names=("llama3_json", "llama4_json"),
    sign=r'\{"name": "probe", "parameters"',
    key="parameters",
    between="; ",
    parallel=False,
)
DEEPSEEK_V3 = DeepSeekCalls(
    names=("deepseek_v3",),
    sign="<｜tool▁sep｜>probe",
    section=_DEEPSEEK_SECTION,
    call=("<｜tool▁call▁begin｜>", "\n```<｜tool▁call▁end｜>"),
    between="\n",
    head=("function<｜tool▁sep｜>", "\n```json\n"),
)
KIMI = KimiCalls(
    names=("kimi_k2",),
    sign=r"<\|tool_call_argument_begin\|>",
    section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    call=("<|tool_call_begin|>", "<|tool_call_end|>"),
    head=("functions.", "<|tool_call_argument_begin|>"),
)
HARMONY_CALLS = HarmonyCalls(names=("openai",), sign=r"to=functions\.probe", parallel=False)

# A template gets the first format whose sign it shows. Of those that share a name, a flag
# chooses the one whose sign the template shows, or else the first.
CALL_FORMATS: tuple[CallFormat, ...] = (
    HARMONY_CALLS,
    GemmaCalls(
        names=("gemma4",),
        sign=r"<\|tool_call>call:probe",
        call=("<|tool_call>", "<tool_call|>"),
        head=("call:", ""),
        inner_markers=(GEMMA_QUOTE,),
    ),
    KIMI,
    DEEPSEEK_V3,
    HeadedCalls(
        names=("deepseek_v31",),
        sign="probe<｜tool▁sep｜>",
        section=_DEEPSEEK_SECTION,
        call=("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
        head=("", "<｜tool▁sep｜>"),
    ),
    _invoke("deepseek_v32", "function_calls", "｜DSML｜"),
    _invoke("deepseek_v4", "tool_calls", "｜DSML｜"),
    _invoke("deepseek_v41", "calls", "｜DSML｜ "),
    _invoke("minimax_m2", "minimax:tool_call"),
    TagCalls(
        names=("qwen3_coder", "qwen3_xml"),
        sign=r"<tool_call>\s*<function=probe>\s*<parameter=",
        call=("<tool_call>\n", "\n</tool_call>"),
        between="\n",
        lead="\n\n",
        name=("<function=", ">\n"),
        key=("<parameter=", ">"),
        value_close="</parameter>",
        padding="\n",
        close="</function>",
    ),
    _glm(("glm45",), "\n"),
    _glm(("glm47", "glm45"), ""),
    _mistral(writes_id=False),
    _mistral(writes_id=True),
    _mistral_list(""),
    _mistral_list(" "),
    PythonCalls(
        names=("lfm2",),
        sign=r"<\|tool_call_start\|>\[probe\(",
        section=("<|tool_call_start|>[", "]<|tool_call_end|>"),
        between=", ",
    ),
    LlamaPython(
        names=("pythonic", "llama4_pythonic"), sign=r"\[probe\(", section=("[", "]"), between=", "
    ),
    HERMES,
    LLAMA_JSON,
)

HARMONY = HarmonyChannels(names=("openai_gptoss",), always=True, efforts=("low", "medium", "high"))
THINK = ReasoningFormat(
    names=(
        *("qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47"),
        *("kimi_k2", "minimax_m2", "nemotron_v3", "olmo3"),
    ),
    opener="<think>",
    closer="</think>",
)
REASONING_FORMATS: tuple[ReasoningFormat, ...] = (
    HARMONY,
    ReasoningFormat(names=("gemma4",), opener="<|channel>", label="thought\n", closer="<channel|>"),
    ReasoningFormat(names=("mistral",), opener="[THINK]", closer="[/THINK]"),
    THINK,
)
NO_REASONING = "none"

CALL_PARSERS = sorted({name for one in CALL_FORMATS for name in one.names})
REASONING_PARSERS = [*sorted(n for one in REASONING_FORMATS for n in one.names), NO_REASONING]


def recognise_calls(written: str, added: Collection[str], parser: str = "") -> CallFormat | None:
    """`written` is what a template makes of a call to `probe`, and `added` the added tokens."""
    formats = [one for one in CALL_FORMATS if not parser or parser in one.names]
    shown = next((one for one in formats if re.search(one.sign, written)), None)
    if shown or parser:
        return shown or formats[0]
    # Some of these models' templates fail to write calls, but no other model has their tokens.
    return next((one for one in (DEEPSEEK_V3, KIMI) if one.section[0] in added), None)


def recognise_reasoning(
    source: str, added: Collection[str], parser: str = ""
) -> ReasoningFormat | None:
    """`source` is the template's."""
    if parser:
        return next((one for one in REASONING_FORMATS if parser in one.names), None)
    for one in REASONING_FORMATS:
        if one.opener in source or (one is not HARMONY and one.closer in source):
            return one
    for one in REASONING_FORMATS:
        if one is not HARMONY and one.closer in added:
            return one
    return THINK if "enable_thinking" in source else None
