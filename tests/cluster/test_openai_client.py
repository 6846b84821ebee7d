"""The official client against real clusters, across the hand-over from prefill to decode."""

import itertools
import json
import math
import re
from collections import Counter
from typing import Literal

import openai
import pydantic
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.api.served import COMPLETIONS, HELLO, WEATHER, Api
from support.cluster import Cluster, until
from support.models.checkpoints import EOS_IDS, TOKENIZER_SIZE, tiny_checkpoint

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

KEY = "sesame"
ENDLESS = {"max_tokens": 30_000, "extra_body": {"ignore_eos": True}}


class Client(openai.OpenAI):
    def __init__(self, cluster, api_key="unused"):
        http_client = openai.DefaultHttpxClient(trust_env=False)
        super().__init__(
            base_url=f"{cluster.url}/v1", api_key=api_key, max_retries=0, http_client=http_client
        )
        self.model = cluster.model

    def complete(self, prompt, **fields):
        return self.completions.create(model=self.model, prompt=prompt, **fields)

    def reply(self, messages, **fields):
        return self.chat.completions.create(model=self.model, messages=messages, **fields)


@pytest.fixture(scope="module")
def tiny(tiny_cluster):
    with Client(tiny_cluster) as client:
        yield client
    tiny_cluster.wait_clean()


@pytest.fixture(scope="module")
def smol(smol_cluster):
    with Client(smol_cluster) as client:
        yield client
    smol_cluster.wait_clean()


@pytest.fixture(scope="module")
def guarded_cluster():
    """With a key, a long context, and a vocabulary padded past the tokenizer's."""
    checkpoint = tiny_checkpoint("qwen2", max_position_embeddings=32_768)
    with Cluster(checkpoint, "--api-key", KEY, "--num-blocks", 2100) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def oracle(tiny_cluster):
    model = AutoModelForCausalLM.from_pretrained(tiny_cluster.model, dtype=torch.float32)
    return torch.no_grad()(lambda tokens: model(torch.tensor([tokens])).logits[0].log_softmax(-1))


def forced(text: str) -> dict:
    return {"extra_body": {"structured_outputs": {"choice": [text]}}, "max_tokens": 100}


def test_a_character_split_across_the_hand_over(tiny):
    text = "안녕 👩‍👧 세계🙂"  # a token for each byte, so the first holds a third of a character
    pieces = [chunk.choices[0].text for chunk in tiny.complete("a", stream=True, **forced(text))]
    whole = tiny.complete("a", **forced(text)).choices[0]
    assert ("".join(pieces), whole.text, whole.finish_reason) == (text, text, "stop")


def test_a_stop_string_over_three_tokens(tiny, tiny_cluster):
    tokenizer = AutoTokenizer.from_pretrained(tiny_cluster.model)
    (the,) = tokenizer.encode(" the")
    fields = {"logit_bias": {the: 100}, "stop": "he the t", "max_tokens": 2000}
    whole = tiny.complete("a", **fields)
    assert (whole.choices[0].text, whole.usage.completion_tokens) == (" t", 3)
    assert "".join(c.choices[0].text for c in tiny.complete("a", stream=True, **fields)) == " t"
    tiny_cluster.wait_clean()


def test_each_eos_stops_but_not_before_min_tokens(tiny):
    for eos, least in itertools.product(EOS_IDS, (0, 3)):
        answer = tiny.reply(HELLO, logit_bias={eos: 100}, extra_body={"min_tokens": least})
        assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == (
            "stop",
            least + 1,
        )


def test_chat_with_no_limit_runs_to_the_context(tiny):
    (card,) = tiny.models.list()
    long = [{"role": "user", "content": "#" * (card.max_model_len - 50)}]
    answer = tiny.reply(long, extra_body={"ignore_eos": True})
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (2048, "length")
    answer = tiny.reply(HELLO, max_completion_tokens=5, temperature=0)
    assert answer.usage.completion_tokens == 5


def test_cached_tokens_are_skipped_compute_only(tiny):
    prompt, fields = list(range(100, 150)), {"extra_body": {"cache_salt": "cached tokens"}}
    usages = []
    for _ in range(2):
        *_, last = tiny.complete(
            prompt, stream=True, stream_options={"include_usage": True}, **fields
        )
        assert last.choices == []
        usages.append(last.usage.prompt_tokens_details.cached_tokens)
    assert usages == [0, 48]


def test_four_seeded_choices_from_one_prefill(tiny, tiny_cluster):
    prompt, before = list(range(200, 240)), tiny_cluster.total("tokens_prefilled")
    fields = {"n": 4, "seed": 7, "extra_body": {"cache_salt": "four", "return_breakdown": True}}
    first = tiny.complete(prompt, **fields)
    assert tiny_cluster.total("tokens_prefilled") - before == first.usage.prompt_tokens == 40
    assert len(first.breakdown[0]["workers"]) == 2
    texts = [choice.text for choice in first.choices]
    assert len(set(texts)) == 4
    assert [choice.text for choice in tiny.complete(prompt, **fields).choices] == texts


def test_prompt_logprobs_equal_transformers_cold_and_warm(tiny, oracle):
    prompts = [list(range(300, 260, -1)), [9]]
    expected = oracle(prompts[0])[torch.arange(39), prompts[0][1:]].tolist()
    for _ in range(2):
        long, short = tiny.complete(prompts, echo=True, logprobs=1, max_tokens=0).choices
        first, *rest = long.logprobs.token_logprobs
        assert (first, short.logprobs.token_logprobs) == (None, [None])
        assert rest == pytest.approx(expected, abs=1e-3)


def test_stream_joined_is_the_whole_answer_with_every_extra(tiny_cluster):
    api = Api(tiny_cluster.url)
    extras = {"echo": True, "logprobs": 2, "return_token_ids": True, "stop": ["e", "the"]}
    with api.http:
        choices = api.both(
            COMPLETIONS, prompt=["Hello", "세계"], n=3, seed=1, max_tokens=30, **extras
        )
    assert len(choices) == 6


def test_top_k_1_gives_finite_logprobs(tiny):
    answer = tiny.reply(HELLO, logprobs=True, top_logprobs=5, max_tokens=4, extra_body={"top_k": 1})
    entries = answer.choices[0].logprobs.content
    values = [top.logprob for entry in entries for top in entry.top_logprobs]
    assert len(values) == 20
    assert all(math.isfinite(value) and value > -100 for value in values)


def test_vanishing_values_are_greedy_and_wide_top_k_is_off(tiny):
    def text(**fields):
        return tiny.complete("Hello", seed=3, extra_body=fields).choices[0].text

    assert text(temperature=1e-40) == text(top_p=1e-40) == text(temperature=0) != text()
    assert text(top_k=-1) == text(top_k=0) == text(top_k=10**6) == text()


def test_sampled_frequencies_match_the_filtered_distribution(tiny, oracle):
    prompt, draws = [11, 12, 13], []
    chances, tokens = (oracle(prompt)[-1] / 1.5).softmax(-1).topk(8)
    chances = chances[chances.cumsum(0) - chances < 0.8 * chances.sum()]
    expected = dict(zip(tokens.tolist(), (chances / chances.sum()).tolist(), strict=False))
    fields = {"temperature": 1.5, "top_k": 8, "top_p": 0.8, "return_token_ids": True}
    for seed in range(16):
        answer = tiny.complete(prompt, n=128, seed=seed, max_tokens=1, extra_body=fields)
        draws += [choice.token_ids[0] for choice in answer.choices]
    assert 2 < len(expected) < 8
    assert {t: count / len(draws) for t, count in Counter(draws).items()} == pytest.approx(
        expected, abs=0.04
    )


def test_errors_are_the_clients_own_exceptions(tiny):
    with pytest.raises(openai.BadRequestError) as refusal:
        tiny.complete([5] * 3000, stream=True)
    assert (refusal.value.param, refusal.value.code) == ("prompt", "context_length_exceeded")
    with pytest.raises(openai.NotFoundError):
        tiny.completions.create(model="other", prompt="a")


def test_a_regex_binds_every_choice_of_a_random_model(tiny):
    pattern = r"[a-f]{3}-\d{4}"
    answer = tiny.complete("a", n=4, seed=0, extra_body={"structured_outputs": {"regex": pattern}})
    assert all(re.fullmatch(pattern, choice.text) for choice in answer.choices)
    assert {choice.finish_reason for choice in answer.choices} == {"stop"}


def test_a_forced_call_streams_from_a_random_model(tiny):
    named = {"type": "function", "function": {"name": "weather"}}
    fields = {"model": tiny.model, "messages": HELLO, "tools": [WEATHER], "seed": 0}
    with tiny.chat.completions.stream(**fields, tool_choice=named) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    (whole,) = (
        tiny.chat.completions.create(**fields, tool_choice=named).choices[0].message.tool_calls
    )
    assert (call.function.name, call.function.arguments) == ("weather", whole.function.arguments)
    assert json.loads(call.function.arguments).keys() == {"city"}


def test_a_real_model_answers(smol):
    prompt_state = [
        {"role": "developer", "content": "Answer briefly."},
        {"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]},
    ]
    chunks = smol.reply(prompt_state, temperature=0, max_tokens=12, stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


class Person(pydantic.BaseModel):
    name: str
    age: int
    home: Literal["Oslo", "Lima"]


def test_parse_with_a_pydantic_model(smol):
    messages = [{"role": "user", "content": "Ada is 36 and lives in Lima. Describe her in JSON."}]
    answer = smol.chat.completions.parse(
        model=smol.model, messages=messages, response_format=Person, temperature=0, max_tokens=60
    )
    assert answer.choices[0].message.parsed == Person(name="Ada", age=36, home="Lima")


def test_a_required_call_and_its_result(smol):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    fields = {"tools": [WEATHER], "temperature": 0, "parallel_tool_calls": False}
    first = smol.reply(messages, tool_choice="required", **fields)
    (call,) = first.choices[0].message.tool_calls
    assert (first.choices[0].finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
    second = smol.reply([*messages, first.choices[0].message, result], max_tokens=1, **fields)
    assert second.usage.prompt_tokens > first.usage.total_tokens


def test_padding_ids_are_never_sampled(guarded_cluster):
    tokens = guarded_cluster.tokens("a", 500, temperature=100, seed=0)
    assert TOKENIZER_SIZE - 10 < max(tokens) < TOKENIZER_SIZE


def test_hanging_up_stops_generation_with_authentication_on(guarded_cluster):
    with pytest.raises(openai.AuthenticationError):
        Client(guarded_cluster).models.list()
    client, before = Client(guarded_cluster, KEY), guarded_cluster.total("tokens_decoded")
    with client.complete("a", stream=True, **ENDLESS):
        until(lambda: guarded_cluster.total("tokens_decoded") > before, "a decoded token")
    with pytest.raises(openai.APITimeoutError):
        client.complete("a", timeout=0.3, **ENDLESS)
    guarded_cluster.wait_clean()
    assert guarded_cluster.total("tokens_decoded") - before < ENDLESS["max_tokens"] - 1


def test_a_5_mb_prompt_beside_a_running_stream(guarded_cluster):
    client = Client(guarded_cluster, KEY)
    with client.complete("a", stream=True, **ENDLESS) as stream:
        next(stream)
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            client.complete("word " * 2**20)
        assert guarded_cluster.total("running") == 1
        assert len(list(itertools.islice(stream, 50))) == 50
    guarded_cluster.wait_clean()
