"""Flags become the loads that they describe, or are refused."""

import itertools
import math
import statistics

import pytest
from pytest import approx
from tokenizers import Tokenizer, models, pre_tokenizers

from kvrelay.bench.flags import LoadOptions, RunOptions, Workload
from kvrelay.bench.loads.load import PromptSegment, Turn
from kvrelay.bench.loads.prompts import PromptHistory, PromptStyle
from kvrelay.bench.loads.workloads import build_loads
from kvrelay.common.errors import ConfigError


def load(**flags):
    (built,) = build_loads(LoadOptions(**flags), RunOptions())
    return built


def test_arrivals_are_poisson():
    starts_s = [c.start_s for c in load(num_prompts=4000, request_rate=8.0).conversations]
    gaps_s = [later - earlier for earlier, later in itertools.pairwise(starts_s)]
    assert statistics.mean(gaps_s) == approx(1 / 8, rel=0.05)
    assert statistics.median(gaps_s) == approx(math.log(2) / 8, rel=0.08)


def test_the_seed_fixes_the_load_and_the_rate_moves_only_its_times():
    slow, fast = (load(input_len="5-9", request_rate=rate, seed=3) for rate in (1.0, 4.0))
    assert slow.at_rate(4.0) == fast
    assert {c.turns[0].input_tokens for c in slow.conversations} == {5, 6, 7, 8, 9}
    assert slow != load(input_len="5-9", request_rate=1.0, seed=4)


@pytest.mark.parametrize(
    ("name", "count", "tokens_in", "tokens_out"),
    [("solo", 1, 32, 96), ("prefill", 1, 1024, 1), ("batch", 16, 64, 128)],
)
def test_named_workloads(name, count, tokens_in, tokens_out):
    conversations = load(workload=[Workload(name)]).conversations
    found = [(c.start_s, c.turns[0].input_tokens, c.turns[0].output_tokens) for c in conversations]
    assert found == [(0, tokens_in, tokens_out)] * count


def test_nano_vllms_workload():
    built = load(workload=[Workload.NANO_VLLM])
    turns = [conversation.turns[0] for conversation in built.conversations]
    assert (len(turns), built.temperature, built.rate) == (256, 0.6, None)
    for lengths in ([t.input_tokens for t in turns], [t.output_tokens for t in turns]):
        assert 100 <= min(lengths) < 130 and 990 < max(lengths) <= 1024


def test_a_tokenizer_cuts_text_to_the_exact_length():
    letters = {c: n for n, c in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    history = PromptHistory(PromptStyle(tokenizer=tokenizer), "salt")
    assert (
        len(tokenizer.encode(history.add_prompt(Turn((PromptSegment("a", 37),), 1))["prompt"]))
        == 37
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--input-len 9-3", "the lower first"),
        ("--output-len many", "--output-len takes a number"),
        ("--request-rate 0", "--request-rate must be positive"),
        ("--request-rate nan", "--request-rate must be positive"),
        ("--tpot-limit-ms -1", "--tpot-limit-ms must be positive"),
        ("--workload solo --request-rate 2", "--request-rate does not apply to --workload"),
        ("--trace t.csv --input-len 5", "--input-len does not apply to --trace"),
        ("--time-scale 0", "--time-scale needs --trace"),
        ("--num-prefixes 2", "needs --prefix-len"),
        ("--think-time 1", "needs --turns"),
        ("--sweep-steps 3", "needs --sweep"),
        ("--sweep --max-concurrency 2", "open loop"),
        ("--sweep --workload batch", "all at once"),
        ("--sweep --repeat 2", "--repeat does not apply"),
        ("--endpoint chat --prompt-format ids", "contradicts"),
        ("--against-model m", "need --against"),
        ("--against ftp://127.0.0.1", "--against takes an address"),
        ("--against http://me:secret@127.0.0.1", "no password"),
        ("--input-len 5000", "5,064 tokens in and out, and the context of .* is 4,096"),
    ],
)
def test_flags_that_cannot_be_honoured(bench, server, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        bench(flags)
    assert not server.seen
