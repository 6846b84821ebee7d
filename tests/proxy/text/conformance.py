"""An adapter through which the `canitoolcall` suite replays its cases. docs/tools.md runs it.

The models' tokenizers are not downloaded. A stand-in has each marker as one special token, and
cuts other text into pieces of one to four bytes.
"""

import random
import re
from importlib.metadata import version
from types import SimpleNamespace

from canitoolcall.adapters.base import Adapter, Support
from canitoolcall.results import ParsedToolCall, ParseResult

from kvrelay.proxy.backend import Delta
from kvrelay.proxy.text.choices import ChoiceReader, TextRules, Transcript
from kvrelay.proxy.text.formats import registry
from kvrelay.proxy.text.formats.tool import Tool
from kvrelay.proxy.text.tool_calls import CallRules

# By a part of the model's name: --tool-call-parser and --reasoning-parser.
PARSERS = {
    "Qwen3-Coder": ("qwen3_coder", "none"),
    "Qwen3.": ("qwen3_xml", "qwen3"),
    "Qwen3-": ("hermes", "qwen3"),
    "Llama-3": ("llama3_json", "none"),
    "Llama-4": ("llama4_pythonic", "none"),
    "Magistral-Small-2506": ("mistral", "deepseek_r1"),
    "mistralai/": ("mistral", "mistral"),
    "gemma-4": ("gemma4", "gemma4"),
    "gpt-oss": ("openai", "openai_gptoss"),
    "GLM-4.5": ("glm45", "glm45"),
    "GLM-": ("glm47", "glm47"),
    "Kimi-K2": ("kimi_k2", "kimi_k2"),
    "DeepSeek-V3-": ("deepseek_v3", "none"),
    "DeepSeek-V3.1": ("deepseek_v31", "deepseek_v3"),
    "DeepSeek-V3.2": ("deepseek_v32", "deepseek_v3"),
    "DeepSeek-V4-": ("deepseek_v4", "deepseek_v4"),
    "DeepSeek-V4.1": ("deepseek_v41", "deepseek_v4"),
}
MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


def parsers(model):
    return next((names for part, names in PARSERS.items() if part in model), None)


def token_bytes(text):
    rng, tokens = random.Random(text), []
    for place, piece in enumerate(MARKER.split(text)):
        data = piece.encode()
        while data:
            length = len(data) if place % 2 else rng.randint(1, 4)
            tokens.append(data[:length])
            data = data[length:]
    return tokens


class KvrelayAdapter(Adapter):
    name = "kvrelay"
    pinned_version = version("kvrelay")

    def version(self):
        return self.pinned_version

    def supports(self, family, model):
        return Support(True) if parsers(model) else Support(False, "no such format")

    def parser_config(self, raw):
        return dict(zip(("tool_call_parser", "reasoning_parser"), parsers(raw.model), strict=True))

    def units(self, raw):
        return list(range(len(token_bytes(raw.text))))

    def special_token_ids(self, raw):
        spelled = (data.decode(errors="replace") for data in token_bytes(raw.text))
        return [token for token, text in enumerate(spelled) if MARKER.fullmatch(text)]

    def parse(self, raw, tools):
        return self.parse_stream(raw, [self.units(raw)], tools)

    def parse_stream(self, raw, chunks, tools):
        call_parser, reasoning_parser = parsers(raw.model)
        kind = registry.recognise_reasoning("", (), reasoning_parser)
        thinking = kind.state_after(raw.generation_prompt or "", None) if kind else "off"
        functions = [tool["function"] for tool in tools]
        offered = {one["name"]: Tool(one["name"], one.get("parameters", {})) for one in functions}
        calls = CallRules(registry.recognise_calls("", (), call_parser), offered)
        rules = TextRules(
            reasoning=None if thinking == "off" else kind,
            reasoning_opened=thinking == "open",
            calls=calls if offered else None,
        )
        spelling = token_bytes(raw.text)
        vocabulary = SimpleNamespace(token_bytes=spelling, texts=[None] * len(spelling))
        reader, transcript = ChoiceReader(vocabulary, rules), Transcript(0)
        ending = "length" if raw.truncated else "stop"
        for left, chunk in enumerate(chunks, 1 - len(chunks)):
            transcript.add(reader.read(Delta(0, list(chunk), None, None if left else ending)))
        whole = transcript.joined()
        found = tuple(ParsedToolCall(call.name, call.arguments) for call in whole.calls)
        return ParseResult(whole.text, whole.reasoning, found)
