"""Whole clusters give transformers' float32 answers."""

import pytest
import torch
from transformers import AutoTokenizer

from support.cluster import Cluster
from support.models.checkpoints import fp8_checkpoint, oracle_model, tiny_checkpoint


def assert_greedy_matches(cluster, prompt, max_tokens, oracle=None):
    choice = cluster.complete(prompt, max_tokens, logprobs=0)["choices"][0]
    output = choice["token_ids"]
    model = oracle_model(oracle or cluster.model)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
    known_ids = len(AutoTokenizer.from_pretrained(cluster.model))
    assert output == logits[:, :known_ids].argmax(-1).tolist()
    expected = logits.log_softmax(-1)[range(max_tokens), output].tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.01)


def test_a_real_model(smol_cluster):
    chat = [{"role": "user", "content": "Explain, in a few sentences, why the sky is blue."}]
    tokenizer = AutoTokenizer.from_pretrained(smol_cluster.model)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    received = smol_cluster.total("kv_bytes_received", "decode")
    assert_greedy_matches(smol_cluster, prompt, 40)
    assert smol_cluster.total("kv_bytes_received", "decode") > received
    assert smol_cluster.total("tokens_prefilled", "decode") == 0


def test_llama(tiny_cluster, text):
    assert_greedy_matches(tiny_cluster, text(300), 40)


@pytest.mark.long
def test_llama3_on_two_colocated_workers(text):
    with Cluster(tiny_checkpoint("llama3"), "--colocated", 2, "--block-size", 1) as cluster:
        assert [worker["role"] for worker in cluster.workers()] == ["colocated"] * 2
        assert_greedy_matches(cluster, text(100), 20)
        assert cluster.total("kv_bytes_sent") == 0


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.long
def test_experts(family, text):
    with Cluster(tiny_checkpoint(family)) as cluster:
        assert_greedy_matches(cluster, text(150), 30)
        assert cluster.total("tokens_prefilled", "decode") == 0


@pytest.mark.long
def test_mistral_from_an_fp8_checkpoint_past_its_window(text):
    checkpoint, widened = fp8_checkpoint("mistral")
    with Cluster(checkpoint, "--prefill-max-num-batched-tokens", 17) as cluster:
        assert_greedy_matches(cluster, text(15), 30, widened)
        assert_greedy_matches(cluster, text(300), 30, widened)


def test_qwen2_with_no_compiler(text, tmp_path):
    env = {"CC": str(tmp_path / "missing"), "XDG_CACHE_HOME": str(tmp_path)}
    with Cluster(tiny_checkpoint("qwen2"), "--block-size", 256, env=env) as cluster:
        assert "Using the reference kernels" in cluster.command.output
        assert_greedy_matches(cluster, text(300), 20)


def test_qwen3_through_the_interpreted_triton_kernels(text):
    pytest.importorskip("triton")
    flags = ["--kernels", "triton", "--prefill-max-num-batched-tokens", 17]
    with Cluster(tiny_checkpoint("qwen3"), *flags, env={"TRITON_INTERPRET": "1"}) as cluster:
        assert [worker["kernels"] for worker in cluster.workers()] == ["triton"] * 2
        assert_greedy_matches(cluster, text(30), 5)
        assert cluster.total("kv_bytes_received", "decode") > 0
