"""Real chat templates, read from the `trl` package, each with a tokenizer that has its markers."""

import functools
import re
import tempfile
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

from transformers import AutoTokenizer

from kvrelay.proxy.api.parsing import convert
from kvrelay.proxy.api.planner import Capacity, Plan, Planner
from kvrelay.proxy.api.requests import ChatRequest
from kvrelay.proxy.backend import Delta
from kvrelay.proxy.text.choices import ChoiceReader, Piece, Transcript
from support.api.models import with_tokenizer
from support.models.checkpoints import tiny_checkpoint

# What the models' own tokenizers have as single tokens. Qwen's and MiniMax's inner tags are text.
_TOKEN = re.compile(
    r"<[|｜][^<>\s]*[|｜]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|｜DSML｜"
    r"|</?(?:think|tool_call|arg_key|arg_value|minimax:tool_call)>"
)

_FOLDERS = []  # removed at exit

# trl has no template in these formats, so each is written here from the format's description.
_TURNS = """\
{%- if tools %}<|turn|>tools {{ tools | tojson }}<|end|>{% endif %}
{%- for turn in messages %}<|turn|>{{ turn.role + ' ' }}
{%- if turn.role == 'tool' %}{{ turn.tool_call_id + ' ' }}{% endif %}
{%- if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}
{{- turn.content }}
{%- if turn.tool_calls %}CALLS{% endif %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant {% endif %}"""
_NINE = (
    "{% if call.id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}"
)
_EACH = "{% for call in turn.tool_calls %}{% set f = call.function %}"
_PAIRS = "{% for key, value in f.arguments.items() %}"
_COMMA = "{{ '' if loop.last else ', ' }}{% endfor %}"
WRITTEN = {
    "minimax": "{{ '\\n' }}<minimax:tool_call>\n"
    f'{_EACH}<invoke name="{{{{ f.name }}}}">\n{_PAIRS}'
    '<parameter name="{{ key }}">{{ value if value is string else value | tojson }}</parameter>\n'
    "{% endfor %}</invoke>\n{% endfor %}</minimax:tool_call>",
    "kimi": f"<|tool_calls_section_begin|>{_EACH}<|tool_call_begin|>{{{{ call.id }}}}"
    "<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>",
    "mistral_list": f"[TOOL_CALLS] [{_EACH}{_NINE}"
    '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, "id": "{{ call.id }}"}'
    f"{_COMMA}]",
    "mistral_ids": f"{_EACH}{_NINE}[TOOL_CALLS]{{{{ f.name }}}}[CALL_ID]{{{{ call.id }}}}"
    "[ARGS]{{ f.arguments | tojson }}{% endfor %}",
    "python_list": f"[{_EACH}{{{{ f.name }}}}({_PAIRS}{{{{ key }}}}={{{{ '%r' | format(value) }}}}"
    f"{_COMMA}){_COMMA}]",
}


def template_folder() -> Path:
    return Path(distribution("trl").locate_file("trl/chat_templates"))


def source_of(name: str) -> str:
    if name in WRITTEN:
        return _TURNS.replace("CALLS", WRITTEN[name])
    return (template_folder() / f"{name}.jinja").read_text()


@dataclass
class Chat:
    """The text side of a server, with no HTTP and no backend."""

    planner: Planner
    tokenizer: AutoTokenizer
    model: object

    def plan(self, messages: list[dict], **fields) -> Plan:
        request = convert({"messages": messages, **fields}, ChatRequest)
        return self.planner.chat(request, Capacity(1 << 20, honours_priority=False))

    def prompt(self, messages: list[dict], **fields) -> str:
        return self.plan(messages, **fields).texts[0]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def read(self, plan: Plan, groups: list[list[int]], finish: str = "stop") -> Piece:
        reader, transcript = ChoiceReader(self.planner.vocabulary, plan.rules), Transcript(0)
        for left, tokens in enumerate(groups, 1 - len(groups)):
            transcript.add(reader.read(Delta(0, tokens, None, None if left else finish)))
        return transcript.joined()


def chat_with(source: str, *, spelled: bool = False, **model_fields) -> Chat:
    """Markers are tokens, unless they are `spelled`."""
    tokenizer = AutoTokenizer.from_pretrained(tiny_checkpoint("llama"))
    tokenizer.bos_token = tokenizer.bos_token or tokenizer.eos_token
    markers = set(_TOKEN.findall(source))
    if "<|channel|>" in markers:
        markers.add("<|constrain|>")
    tokenizer.add_tokens([] if spelled else sorted(markers), special_tokens=True)
    folder = tempfile.TemporaryDirectory()
    _FOLDERS.append(folder)
    model = with_tokenizer(tokenizer, source, Path(folder.name), **model_fields)
    return Chat(Planner(model, None), tokenizer, model)


@functools.cache
def chat_for(name: str, *, spelled: bool = False) -> Chat:
    return chat_with(source_of(name), spelled=spelled)


def as_message(reply: Piece) -> dict:
    """A reply as a client sends it back."""
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in reply.calls
    ]
    fields = {"content": reply.text, "reasoning_content": reply.reasoning, "tool_calls": calls}
    return {"role": "assistant", **{key: value or None for key, value in fields.items()}}


def with_results(message: dict) -> list[dict]:
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result {number}"}
        for number, call in enumerate(message["tool_calls"] or ())
    ]
    return [message, *(results or [{"role": "user", "content": "Go on."}])]
