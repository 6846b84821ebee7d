"""The stages that run the Triton kernels directly, at the shapes of real models."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from gpu_check.batches import BLOCK_SIZE, Entry, make_batch, make_tables, with_bounded
from gpu_check.report import Figure
from gpu_check.rig import Rig
from kvrelay.common.checkpoint.formats import Quantization
from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import RunnerConfig
from kvrelay.common.models.layers.attention import Attention
from kvrelay.common.models.rope_table import rope_table
from kvrelay.common.models.shapes import SHAPES
from kvrelay.common.models.spec import ModelSpec
from kvrelay.common.protocol.retention import Retention
from kvrelay.common.runner.interface import Model
from kvrelay.common.runner.load import load_model
from kvrelay.kernels.gpu.kernels import TritonKernels
from kvrelay.kernels.interface import Batch, SamplingRows
from kvrelay.kernels.operations import Glu
from kvrelay.kernels.reference.kernels import ReferenceKernels
from kvrelay.kernels.tensor_kernels import TensorKernels

_LAYERS = 2  # of a model whose two forms are compared: more would only add rounding
# Relative errors. bfloat16 rounds each value by up to 0.4%, and a decoder does so many times.
_ATTENTION_ERROR, _DECODER_ERROR = 0.02, 0.05
# Both forms round w8a8's inputs, but not always the same way. The reference leaves FP8's whole, and
# rounding them moves the worst token's logits by 12% in two random layers of Qwen3-0.6B.
_W8A8_ERROR, _FP8_ERROR = 0.1, 0.2


def _thinned(spec: ModelSpec) -> ModelSpec:
    """The first layer, and the first with another kind of cache, or else the second."""
    first = spec.layers[0]
    others = (layer for layer in spec.layers if layer.mixer.cache != first.mixer.cache)
    return replace(spec, layers=(first, next(others, spec.layers[1])))


def _decoder(
    rig: Rig,
    shape: str,
    kernels: Literal["triton", "reference"],
    tables: Tensor,
    compile: bool,
    quantization: Quantization | None = None,
) -> Model:
    model = resolve_model(shape, dummy=True)
    config = RunnerConfig(
        model=replace(model, spec=_thinned(model.spec)),
        device=str(rig.device),
        dtype="bfloat16" if rig.dtype == torch.bfloat16 else "float16",
        block_size=BLOCK_SIZE,
        max_model_len=tables.shape[1] * BLOCK_SIZE,
        compile=compile,
        quantization=quantization,
    )
    decoder = load_model(config, kernels)
    retention = config.model.spec.pools.retention
    bounded_blocks = 0 if retention is None else tables.numel() if retention.window else len(tables)
    decoder.allocate_pool(tables.numel(), bounded_blocks)
    return decoder


def check_shapes(rig: Rig) -> None:
    _check_shapes(rig, [*((one, None) for one in rig.sizes.shapes), *rig.sizes.quantized])


def check_family_shapes(rig: Rig) -> None:
    _check_shapes(rig, [(one, None) for one in rig.sizes.family_shapes])


@torch.inference_mode()
def _check_shapes(rig: Rig, shapes: list[tuple[str, Quantization | None]]) -> None:
    """A step of prompts, and then one that mixes decodes with a chunk over a cached prefix."""
    long = rig.sizes.attention_tokens // 4 + 1
    tables = make_tables(rig, 3, 2 * long + 5)
    steps = [
        make_batch(rig, tables, [(0, long), (0, 2), (0, 5)], decodes=0),
        make_batch(rig, tables, [(long, 1), (2, 1), (5, long)], decodes=2),
    ]

    def logits(decoder: Model, retention: Retention | None) -> Tensor:
        states = torch.cat(
            [decoder.forward(with_bounded(batch, retention), None) for batch in steps]
        )
        return decoder.logits(states[-long - 4 :])

    for shape, quantization in shapes:
        load = partial(
            _decoder, rig, shape, tables=tables, compile=False, quantization=quantization
        )
        what = f"logits of {_LAYERS} layers of {shape} {quantization or ''}".rstrip()
        limit = _FP8_ERROR if SHAPES[shape].weight_format.label == "FP8" else _DECODER_ERROR
        limit = _W8A8_ERROR if quantization == "w8a8" else limit
        retention = SHAPES[shape].pools.retention
        ours, theirs = logits(load("triton"), retention), logits(load("reference"), retention)
        rig.check_close(what, ours, theirs, limit)


def attention_inputs(rig: Rig, mixer: Attention) -> tuple[Tensor, Batch, Batch]:
    """A random cache, a batch that decodes at its sequences' ends, and one that prefills one."""
    sequences, tokens = rig.sizes.attention_sequences, rig.sizes.attention_tokens
    tables = make_tables(rig, sequences, tokens)
    cache = rig.randn(tables.numel(), 2, mixer.kv_heads, BLOCK_SIZE, mixer.head_dim)
    decodes = make_batch(rig, tables, [(tokens - 1, 1)] * sequences, sequences)
    return cache, decodes, make_batch(rig, tables, [(0, tokens)], 0)


def _planned(
    ops: TritonKernels, queries: Tensor, cache: Tensor, batch: Batch
) -> Callable[[], Tensor]:
    """Attention whose calls share one plan, as a step's layers do."""
    return partial(ops.attend, queries, cache, batch, plans={})


@torch.inference_mode()
def measure_attention(rig: Rig) -> None:
    mixer = SHAPES[rig.sizes.model].layers[0].mixer
    assert isinstance(mixer, Attention)
    sequences, tokens = rig.sizes.attention_sequences, rig.sizes.attention_tokens
    bandwidth, matrix_flops = rig.copy_bytes_per_s, rig.matrix_flops
    ops = TritonKernels(rig.device)
    cache, decodes, prefill = attention_inputs(rig, mixer)

    what = f"decode attention, {sequences} sequences of {tokens:,}"
    queries = rig.randn(sequences, mixer.heads, mixer.head_dim)
    attend = _planned(ops, queries, cache, decodes)
    expected = ReferenceKernels().attend(queries, cache, decodes)
    rig.check_close(what, attend(), expected, _ATTENTION_ERROR)
    share = cache.nbytes / rig.time_s(attend) / bandwidth
    rig.tell(Figure(what, 100 * share, "% of copy bandwidth", needed=80, aim=92))

    what = f"prefill attention, {tokens:,} tokens"
    queries = rig.randn(tokens, mixer.heads, mixer.head_dim)
    attend = _planned(ops, queries, cache, prefill)
    # SDPA gets the same keys and values, in one piece: [2, 1, kv_heads, tokens, head_dim].
    dense = cache[prefill.block_tables[0]].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None]
    keys, values = dense.contiguous()
    sdpa = partial(
        functional.scaled_dot_product_attention,
        queries.transpose(0, 1)[None].contiguous(),
        keys,
        values,
        is_causal=True,
        enable_gqa=True,
    )
    rig.check_close(what, attend(), sdpa()[0].transpose(0, 1), _ATTENTION_ERROR)
    ours_s = rig.time_s(attend)
    rig.tell(Figure(what, rig.time_s(sdpa) / ours_s, "x the speed of SDPA", needed=0.7, aim=1))
    flops = mixer.flops_per_key * tokens * (tokens + 1) // 2
    rig.tell(Figure(what, 100 * flops / ours_s / matrix_flops, "% of the matrix rate"))

    for what, entries in _uneven_batches(rig).items():
        _measure_uneven(rig, ops, mixer, what, entries)


def _uneven_batches(rig: Rig) -> dict[str, list[Entry]]:
    """Batches that leave most of a GPU idle unless their keys are split."""
    long, context, short = rig.sizes.long_context, rig.sizes.stream_context, rig.sizes.short_chunks
    streams = [(context - 1, 1)] * (rig.sizes.streams - 1)
    beside = f"{len(streams)} decodes at {context:,} and"
    return {
        **{f"attention, a chunk of {n} at {long:,}": [(long, n)] for n in short},
        f"attention, {beside} one at {long:,}": [*streams, (long - 1, 1)],
        f"attention, {beside} a chunk of {short[0]} at {long:,}": [*streams, (long, short[0])],
    }


def _measure_uneven(
    rig: Rig, ops: TritonKernels, mixer: Attention, what: str, entries: list[Entry]
) -> None:
    """Reports the time against that of the memory or of the tensor cores, whichever is longer.

    It is timed in a graph, since Python takes about as long to launch it as the GPU to run it.
    """
    blocks = [-(-(start + count) // BLOCK_SIZE) for start, count in entries]
    order = torch.randperm(sum(blocks), device=rig.device).int()
    tables = pad_sequence(list(order.split(blocks)), batch_first=True)
    cache = rig.randn(sum(blocks), 2, mixer.kv_heads, BLOCK_SIZE, mixer.head_dim)
    batch = make_batch(rig, tables, entries, decodes=sum(count == 1 for _, count in entries))
    queries = rig.randn(len(batch.tokens), mixer.heads, mixer.head_dim)
    attend = _planned(ops, queries, cache, batch)
    expected = ReferenceKernels().attend(queries, cache, batch)
    rig.check_close(what, attend(), expected, _ATTENTION_ERROR)

    flops = mixer.flops_per_key * int((batch.positions + 1).sum())
    least_s, unit = max(
        (cache.nbytes / rig.copy_bytes_per_s, "% of copy bandwidth"),
        (flops / rig.matrix_flops, "% of the matrix rate"),
    )
    rig.tell(Figure(what, 100 * least_s / rig.replay_time_s(attend), unit))


def _operations(rig: Rig, spec: ModelSpec) -> dict[str, Callable[[TensorKernels], object]]:
    """They run eagerly, as in a long prefill, so a short one's time may be that of its launch."""
    mixer, mlp = spec.layers[0].mixer, spec.layers[0].mlp
    assert isinstance(mixer, Attention)
    sequences, tokens = rig.sizes.attention_sequences, rig.sizes.attention_tokens
    cache, decodes, prefill = attention_inputs(rig, mixer)
    x, residual = rig.randn(2, tokens, spec.hidden_size)
    weight, eps = rig.randn(spec.hidden_size), spec.final_norm.eps
    gate_up = rig.randn(tokens, 2 * mlp.width)
    qkv = rig.randn(tokens, (mixer.heads + 2 * mixer.kv_heads) * mixer.head_dim)
    rope = rope_table(mixer.rope, mixer.head_dim, tokens).to(rig.device)
    queries = rig.randn(tokens, mixer.heads, mixer.head_dim)
    logits = 3 * rig.randn(sequences, spec.vocab_size).float()
    ones = torch.ones(sequences, device=rig.device)
    params = SamplingRows(ones, 50 * ones.int(), 0.9 * ones, 0 * ones, decodes.rows.long())
    return {
        f"add and norm, {tokens:,} tokens": lambda ops: ops.add_norm(x, residual, weight, eps),
        f"SiLU and multiply, {tokens:,} tokens": lambda ops: ops.glu(gate_up, Glu()),
        f"RoPE and KV write, {tokens:,} tokens": lambda ops: ops.write_kv(
            qkv, None, None, eps, rope, cache, prefill
        ),
        f"prefill attention, {tokens:,} tokens": lambda ops: ops.attend(queries, cache, prefill),
        f"decode attention, {sequences} sequences": lambda ops: ops.attend(
            queries[:sequences], cache, decodes
        ),
        f"top-k and top-p, {sequences} rows": lambda ops: ops.sample(
            logits, decodes.rows, decodes.positions, params
        ),
    }


@torch.inference_mode()
def measure_baseline(rig: Rig) -> None:
    compiled = bool(rig.gpus)  # Inductor takes most of a minute on a CPU
    unit = f"x the speed of the {'compiled' if compiled else 'uncompiled'} reference"
    calls = max(1, rig.sizes.calls // 5)
    ours, theirs = TritonKernels(rig.device), ReferenceKernels(compiled=compiled)
    for what, run in _operations(rig, SHAPES[rig.sizes.model]).items():
        ours_s, theirs_s = (rig.time_s(partial(run, ops), calls) for ops in (ours, theirs))
        rig.tell(Figure(what, theirs_s / ours_s, unit))

    tokens = rig.sizes.attention_tokens
    tables = make_tables(rig, 1, tokens)
    prefill = make_batch(rig, tables, [(0, tokens)], 0)
    ours_s, theirs_s = (
        rig.time_s(partial(decoder.forward, prefill, None), calls)
        for decoder in (
            _decoder(rig, rig.sizes.model, "triton", tables, compile=False),
            _decoder(rig, rig.sizes.model, "reference", tables, compile=compiled),
        )
    )
    rig.tell(Figure(f"{_LAYERS} whole layers, {tokens:,} tokens", theirs_s / ours_s, unit))
