"""The whole decoder, on both forms of the operations."""

import functools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import RunnerConfig
from kvrelay.common.errors import ConfigError
from kvrelay.common.runner.load import load_model
from kvrelay.kernels.gpu import launch
from kvrelay.kernels.reference import matmul
from support.kernels.batches import DEVICE, DTYPES, PADDING, Entry, make_batch
from support.models.checkpoints import FAMILIES
from support.models.decoders import (
    BLOCK_SIZE,
    FORMS,
    TABLES,
    TEXTS,
    check_against_transformers,
    load,
    of_entries,
    oracle,
    step,
)


@pytest.mark.parametrize("kernels", FORMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(family, kernels):
    check_against_transformers(load(kernels, family), oracle(family), atol=2e-4)


@pytest.mark.parametrize("kernels", FORMS)
def test_odd_shapes_in_float16_match_transformers(kernels):
    shape = {
        "hidden_size": 42,
        "intermediate_size": 75,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 10,
        "vocab_size": 387,
    }
    decoder = load(kernels, "qwen3", shape, dtype="float16")
    check_against_transformers(decoder, oracle("qwen3", **shape), atol=0.05)


@pytest.mark.parametrize("kernels", FORMS)
def test_kv_written_with_nothing_kept_serves_another_decoder(kernels):
    sender, receiver = load(kernels), load(kernels)
    assert step(sender, [Entry(0, 0, 10)], keep=[]).shape == (0, 384)
    blocks = TABLES[0, :3].to(DEVICE)
    staging = torch.empty((3, sender.block_bytes), dtype=torch.uint8, device=DEVICE)
    sender.gather_blocks(blocks, staging)
    receiver.scatter_blocks(blocks, staging)
    logits = step(receiver, [Entry(0, 10, 1)], 1)
    torch.testing.assert_close(logits[0], oracle("qwen3")[0, 10], atol=2e-4, rtol=0)


def test_padding_reads_no_more_experts():
    decoder = load("reference", "qwen3_moe")
    with mock.patch.object(matmul, "mix_experts", wraps=matmul.mix_experts) as mix:
        step(decoder, [Entry(0, 0, 1), PADDING], 2)
    chosen = [call.args[1] for call in mix.call_args_list]
    assert chosen and all(torch.equal(real, padding) for real, padding in chosen)


def test_reference_refuses_to_promise_determinism():
    with pytest.raises(ConfigError, match="--deterministic"):
        load("reference", deterministic=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.usefixtures("dot_treats_rows_alike")
def test_deterministic_logits_do_not_depend_on_chunks_or_neighbours(dtype):
    decoder = load("triton", deterministic=True, dtype=str(dtype).removeprefix("torch."))
    whole = step(decoder, [Entry(0, 0, 70)])
    if dtype == torch.float32:
        torch.testing.assert_close(whole, oracle("qwen3")[0, :70], atol=2e-4, rtol=0)
    pieces = [
        step(decoder, [Entry(1, 0, 3), Entry(0, 0, 63)])[3:],
        step(decoder, [PADDING, Entry(0, 63, 1)], 2)[1:],
        step(decoder, [Entry(1, 3, 1), Entry(0, 64, 5)], 1, keep=[1, 2, 3, 4, 5]),
        step(decoder, [Entry(0, 69, 1)], 1),
    ]
    assert torch.equal(torch.cat(pieces), whole)


def test_compile_sends_the_pointwise_parts_through_torch_compile(monkeypatch):
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph

    # Inductor takes most of a minute on a CPU. Tracing is the part that depends on this code.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    decoder = load("reference", compile=True)
    check_against_transformers(decoder, oracle("qwen3"), atol=2e-4)
    traced = len(graphs)
    step(decoder, [Entry(2, 4, 23)])
    assert len(graphs) == traced >= 4


def test_blocks_can_be_copied_while_a_step_runs():
    decoder = load("triton")
    blocks = TABLES[2, :8].to(DEVICE)
    data = torch.randint(256, (8, decoder.block_bytes), dtype=torch.uint8, device=DEVICE)
    with ThreadPoolExecutor(1) as link:
        logits = link.submit(step, decoder, [Entry(0, 0, 10)])
        while not logits.done():
            back = torch.zeros_like(data)
            decoder.scatter_blocks(blocks, data)
            decoder.gather_blocks(blocks, back)
            assert torch.equal(back, data)
    torch.testing.assert_close(logits.result(), oracle("qwen3")[0, :10], atol=2e-4, rtol=0)


@pytest.mark.skipif(DEVICE != "cpu", reason="the kernels are compiled, not interpreted")
def test_the_interpreter_refuses_bfloat16_and_computes_such_checkpoints_in_float32():
    assert load("triton", shape={"dtype": "bfloat16"}).dtype == torch.float32
    with pytest.raises(ConfigError, match="bfloat16"):
        load("triton", dtype="bfloat16")


def test_triton_on_a_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    with pytest.raises(ConfigError, match="TRITON_INTERPRET"):
        load_model(RunnerConfig(model=resolve_model("shape:tiny", dummy=True)), "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_captured_decode_step_follows_its_inputs(deterministic):
    decoder = load("triton", dtype="bfloat16", deterministic=deterministic)
    step(decoder, [Entry(0, 0, 70), Entry(1, 0, 5)])
    batch = make_batch([PADDING] * 3, 3, TABLES, BLOCK_SIZE)
    decoder.logits(decoder.forward(batch, None))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = decoder.logits(decoder.forward(batch, None))
    entries = [Entry(0, 70, 1), Entry(1, 5, 1), PADDING]
    live = make_batch(entries, 3, TABLES, BLOCK_SIZE, of_entries(TEXTS, entries).tolist())
    for name in ("tokens", "positions", "slots", "rows"):
        getattr(batch, name).copy_(getattr(live, name))
    graph.replay()
    assert torch.equal(logits.cpu(), step(decoder, entries, 3))
