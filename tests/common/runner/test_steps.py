"""Whole steps on real models, against transformers."""

import functools

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvrelay.common.engine.step import PromptScoring
from kvrelay.common.protocol.request import Sampling
from kvrelay.common.runner.build import build_runner
from support.models.checkpoints import FAMILIES, tiny_checkpoint
from support.models.driving import (
    BLOCK_SIZE,
    Driver,
    Seq,
    config_for,
    fill_pool_with_nan,
    prompt_of,
    run_plan,
    tiny_model,
)

PENALISED = Sampling(
    max_tokens=99,
    seed=-5,
    temperature=0.9,
    top_p=0.95,
    repetition_penalty=1.3,
    frequency_penalty=0.4,
    presence_penalty=-1.5,
    logprobs=3,
)


@functools.cache
def oracle(family):
    return AutoModelForCausalLM.from_pretrained(tiny_checkpoint(family), dtype=torch.float32)


@torch.no_grad()
def oracle_logprobs(tokens, family="qwen2"):
    return oracle(family)(torch.tensor([tokens])).logits[0].log_softmax(1)


def assert_greedy(seq, family="qwen2"):
    logprobs = oracle_logprobs(seq.prompt + seq.output, family)[len(seq.prompt) - 1 : -1]
    assert seq.output == logprobs[:, : tiny_model(family).token_limit].argmax(1).tolist()


def assert_close(reported, logprobs, tokens, alternatives):
    for entry, row, token in zip(reported, logprobs, tokens, strict=True):
        values, ids = row[: tiny_model().token_limit].topk(alternatives)
        assert entry.logprob == pytest.approx(row[token].item(), abs=0.01)
        assert entry.top_ids == ids.tolist()
        assert entry.top_logprobs == pytest.approx(values.tolist(), abs=0.01)


@pytest.fixture(params=["cpu", "reference"])
def build(request, closing):
    def build(family="qwen2", **settings):
        config = config_for(tiny_model(family), kernels=request.param, **settings)
        runner = closing(build_runner(config))
        fill_pool_with_nan(runner)
        return runner

    return build


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_output_equals_transformers(build, family):
    lengths = [1, BLOCK_SIZE - 1, BLOCK_SIZE, BLOCK_SIZE + 1, 2 * BLOCK_SIZE + 1, 37]
    seqs = [Seq(prompt_of(n, seed=n), row=15 - 3 * i) for i, n in enumerate(lengths)]
    outputs = Driver(build(family)).generate(seqs, [9, 3, 12, 1, 7, 6], chunk=BLOCK_SIZE + 1)
    assert [len(output) for output in outputs] == [9, 3, 12, 1, 7, 6]
    for seq in seqs:
        assert_greedy(seq, family)


def test_sampled_logprobs_are_the_raw_ones(build):
    seq = Seq(prompt_of(9, seed=1), PENALISED, row=3)
    Driver(build()).generate([Seq(prompt_of(5, seed=2)), seq], 8)
    assert_close(seq.logprobs, oracle_logprobs(seq.prompt + seq.output)[8:-1], seq.output, 3)


def test_prompts_are_scored_beside_decodes_and_sampled_chunks(build):
    driver = Driver(build(num_blocks=256))
    decoding = Seq(prompt_of(3, seed=1), row=0)
    driver.generate([decoding], 1)
    middle, whole, plain = (Seq(prompt_of(n, n), row=i + 1) for i, n in enumerate([200, 6, 5]))
    plan, sampled = driver.plan([decoding, middle, whole, plain], chunk=150)
    plan.scorings = [
        PromptScoring(2, whole.prompt[1:], 0),
        PromptScoring(1, middle.prompt[1:151], 2),
        PromptScoring(0, [], 1),
    ]
    result = run_plan(driver.runner, plan)
    assert_close(result.scores[0], oracle_logprobs(whole.prompt)[:-1], whole.prompt[1:], 0)
    assert_close(result.scores[1], oracle_logprobs(middle.prompt)[:150], middle.prompt[1:151], 2)
    assert result.scores[2] == []
    assert sampled == [decoding, whole, plain]
    for seq, token in zip(sampled, result.tokens, strict=True):
        seq.output.append(token)
        assert_greedy(seq)


def test_a_middle_chunk_is_scored_with_no_sample(build):
    driver, seq = Driver(build()), Seq(prompt_of(20, seed=3))
    plan, _ = driver.plan([seq], chunk=7)
    plan.scorings = [PromptScoring(0, seq.prompt[1:8], 1)]
    result = run_plan(driver.runner, plan)
    assert result.tokens == []
    assert_close(result.scores[0], oracle_logprobs(seq.prompt)[:7], seq.prompt[1:8], 1)


def test_fed_forward_tokens_give_what_explicit_ones_do(build):
    def generate(overlap):
        seqs = [Seq(prompt_of(3 + 4 * i, i), PENALISED, row=i, choice=i) for i in range(4)]
        return Driver(build(), overlap).generate(seqs, 20, chunk=5)

    assert generate(overlap=True) == generate(overlap=False)


def test_a_received_sequence_starts_with_a_decode(build):
    (whole,) = Driver(build()).generate([Seq(prompt_of(10, seed=4), PENALISED)], 16)
    sender, receiver = build(), build()
    sent = Seq(prompt_of(10, seed=4), PENALISED)
    Driver(sender).generate([sent], 1)
    data = torch.empty(3, sender.model.block_bytes, dtype=torch.uint8)
    sender.model.gather_blocks(torch.tensor(sent.blocks, dtype=torch.int32), data)
    receiver.model.scatter_blocks(torch.tensor([127, 90, 91], dtype=torch.int32), data)
    received = Seq(sent.prompt, PENALISED, 7, output=sent.output, blocks=[127, 90, 91], computed=10)
    assert Driver(receiver).generate([received], 16) == [whole]


def test_a_fork_copies_the_last_block_and_reruns_the_last_prompt_token(build):
    prompt = prompt_of(11, seed=5)
    (alone,) = Driver(build()).generate([Seq(prompt, PENALISED, choice=1)], 10)
    driver, first = Driver(build()), Seq(prompt, PENALISED)
    driver.generate([first], 1)
    fork = Seq(prompt, PENALISED, row=1, choice=1, blocks=[*first.blocks[:2], 99], computed=10)
    plan, _ = driver.plan([fork])
    plan.block_copies = [(first.blocks[2], 99)]
    assert plan.num_decodes == 1
    fork.output += run_plan(driver.runner, plan).tokens
    driver.generate([first, fork], 10)
    assert fork.output == alone != first.output


def test_the_last_position_of_the_context_can_run(build):
    seq = Seq(prompt_of(13, seed=6), row=15)
    Driver(build(max_model_len=18)).generate([seq], 6)
    assert seq.computed == 18
    assert_greedy(seq)


@pytest.mark.parametrize("cut", [1, 2, 9])
def test_the_core_resumes_bit_for_bit_among_other_sequences(closing, cut):
    config = config_for(tiny_model(), kernels="cpu")
    whole = Seq(prompt_of(12, seed=7), PENALISED)
    Driver(closing(build_runner(config))).generate([whole], 24)
    resumed = Seq(whole.prompt, PENALISED, row=5, output=whole.output[:cut])
    others = [Seq(prompt_of(4 + 9 * i, i), PENALISED, row=i) for i in range(4)]
    Driver(closing(build_runner(config))).generate([*others, resumed], [5, 9, 30, 2, 24], chunk=7)
    assert resumed.output == whole.output
    assert resumed.logprobs == whole.logprobs[cut:]
