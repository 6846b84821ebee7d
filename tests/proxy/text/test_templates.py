"""What every real template shows of a conversation, and how each is told to think."""

import pytest
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from kvrelay.proxy.text.invalid import InvalidRequest
from support.api.models import sentencepiece_tokenizer, with_tokenizer
from support.api.served import CHAT, CLOCK, HELLO, WEATHER
from support.api.templates import WRITTEN, chat_for, chat_with, source_of, template_folder

# One of each kind of gap: no system role, strict alternation, no tool role, one call a turn...
USUAL = [
    *("gemma3", "mistral", "mistral_v2", "phi4", "llama3_1", "gptoss", "deepseekv3_v3", "lfm2"),
    *("qwen3_5_think", "gemma4_v10", "mistral_medium_3_5", "deepseekv3_v5", "mistral_list"),
]
FOR_IMAGES = ("idefics", "llava", "smolvlm.")  # these take only lists of content parts
OTHERS = [
    pytest.param(path.stem, marks=pytest.mark.long)
    for path in sorted(template_folder().glob("*.jinja"))
    if path.stem not in USUAL
    and "training" not in path.stem
    and not path.name.startswith(FOR_IMAGES)
]


def said(role, text, **fields):
    return {"role": role, "content": text, **fields}


def call(call_id, city):
    return {"id": call_id, "function": {"name": "weather", "arguments": f'{{"city": "{city}"}}'}}


@pytest.mark.parametrize("name", [*USUAL, *OTHERS])
def test_the_model_sees_every_instruction_tool_call_and_result(name):
    calls = [call("toolu_01A", "Oslo"), call("call_b", "Lima")]
    messages = [
        *(said("system", "SYSTEM1"), said("developer", "SYSTEM2")),
        *(
            said("user", "USER1"),
            said("user", "USER2"),
            said("assistant", None),
            said("user", "USER3"),
        ),
        said("assistant", "So.", tool_calls=calls, reasoning_content="Well."),
        *(
            said("tool", "RESULT2", tool_call_id="call_b"),
            said("tool", "RESULT1", tool_call_id="toolu_01A"),
        ),
        *(
            said("user", "USER4"),
            said("assistant", "REPLY"),
            said("system", "SYSTEM3"),
            said("user", "USER5"),
        ),
    ]
    prompt = chat_for(name).prompt(messages, tools=[WEATHER, CLOCK])
    shown = [message["content"] for message in messages if message["content"] not in (None, "So.")]
    for text in (*shown, "Oslo", "Lima", "The weather in a city.", "clock"):
        assert text in prompt, prompt


@pytest.mark.parametrize("name", ["llama3_1", "gptoss"])
def test_with_one_call_a_turn_each_result_follows_its_own_call(name):
    results = [said("tool", f"in {city}", tool_call_id=city) for city in ("Lima", "Oslo")]
    reply = said("assistant", None, tool_calls=[call("Oslo", "Oslo"), call("Lima", "Lima")])
    prompt = chat_for(name).prompt([*HELLO, reply, *results], tools=[WEATHER])
    places = [prompt.index(text) for text in ('"Oslo"', "in Oslo", '"Lima"', "in Lima")]
    assert places == sorted(places)


def test_another_servers_ids_become_the_templates_and_still_match_their_results():
    turn = [
        said("assistant", None, tool_calls=[call("x", "Oslo")]),
        said("tool", "1", tool_call_id="x"),
    ]
    prompt = chat_for("kimi").prompt([*HELLO, *turn, *turn], tools=[WEATHER])
    assert [prompt.count(f"functions.weather:{number}") for number in range(3)] == [2, 2, 0]
    rules = chat_for("kimi").plan([*HELLO, *turn, *turn], tools=[WEATHER]).rules.calls
    assert rules.format.make_id("weather", rules.earlier_calls) == "functions.weather:2"


def test_a_name_that_the_format_cannot_write_is_refused():
    tools = [{"function": {"name": 'say "hi"'}}]
    assert "hi" in chat_for("qwen2_5").prompt(HELLO, tools=tools)
    with pytest.raises(InvalidRequest, match="cannot be written in this model's format"):
        chat_for("qwen3_coder").prompt(HELLO, tools=tools)


@pytest.mark.parametrize(
    ("name", "effort", "outcome"),
    [
        ("qwen3_thinking_2507", "none", "always thinks"),
        ("qwen3_thinking_2507", "high", "<think>\n"),
        ("deepseek_r1_distill", "none", "always thinks"),
        ("deepseek_r1_distill", "max", "<think>\n"),
        ("gptoss", "none", "always thinks"),
        ("gptoss", "max", "Reasoning: high"),
        ("gptoss", "minimal", "Reasoning: low"),
        ("qwen2_5", "none", "assistant"),
        ("qwen2_5", "low", "does not think"),
        ("qwen3", "none", "<think>\n\n</think>"),
        ("qwen3_8", "none", "<think>\n\n</think>"),
        ("qwen3_8", "high", "xhigh"),
        ("deepseekv3_v5", "low", "<think>"),
        ("deepseekv3_v5", "none", "</think>"),
        ("mistral_medium_3_5", "low", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", "none", '"reasoning_effort": "none"'),
    ],
)
def test_reasoning_effort(name, effort, outcome):
    if outcome in ("always thinks", "does not think"):
        with pytest.raises(InvalidRequest, match=f"reasoning_effort: this model {outcome}"):
            chat_for(name).prompt(HELLO, reasoning_effort=effort)
    else:
        assert outcome in chat_for(name).prompt(HELLO, reasoning_effort=effort)


def test_a_model_that_decides_for_itself_is_kept_from_thinking_by_a_ban():
    chat = chat_with(source_of("deepseek_r1_distill_v2") + "{# <think> #}")
    (opener,) = chat.encode("<think>")
    assert chat.plan(HELLO, reasoning_effort="none").prompts[0].sampling.logit_bias == {
        opener: -100
    }
    assert chat.plan(HELLO, reasoning_effort="high").prompts[0].sampling.logit_bias == {}


@pytest.mark.parametrize(
    ("name", "flag", "chosen", "warning"),
    [
        ("smollm2", "", "hermes", "has no format of tool calls"),
        ("olmo3_instruct", "", "llama3_json", "is not recognised"),
        ("smollm2", "qwen3_xml", "qwen3_coder", None),
        ("qwen3", "mistral", "mistral", "writes calls as hermes"),
        ("glm4_7", "glm45", "glm47", None),
        *((name, "mistral", "mistral", None) for name in WRITTEN if "mistral" in name),
    ],
)
def test_start_up_names_the_format_and_warns(serve_fake, caplog, name, flag, chosen, warning):
    api = serve_fake(chat_with(source_of(name), tool_call_parser=flag).model)
    assert api.app.state.formats["tool_calls"] == chosen
    warnings = [one for one in caplog.records if one.name.startswith("kvrelay.proxy.api")]
    assert [warning in record.getMessage() for record in warnings] == [True] * bool(warning)


def test_a_template_with_no_tools_describes_them_in_the_chosen_format():
    chat = chat_with(source_of("smollm2"), tool_call_parser="qwen3_xml")
    assert "<function=function_name>" in chat.prompt(HELLO, tools=[WEATHER])


@pytest.mark.parametrize("style", ["strip", "metaspace"])
def test_a_sentencepiece_reply_starts_with_no_space(serve_fake, tmp_path, style):
    native = sentencepiece_tokenizer(style)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=native, eos_token=AddedToken("</s>"))
    template = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
    api = serve_fake(with_tokenizer(tokenizer, template, tmp_path, eos_token_ids=(2,)))
    api.say("hi the")
    assert api.both(CHAT)[0]["message"]["content"] == "hi the"
    continued = {"messages": [*HELLO, said("assistant", "hi")], "continue_final_message": True}
    assert api.both(CHAT, **continued)[0]["message"]["content"] == " hi the"
