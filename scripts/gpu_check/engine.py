"""The stages that run one colocated engine in their own process."""

import statistics
import time
from contextlib import ExitStack, closing
from typing import NamedTuple

import torch
from msgspec.structs import replace
from triton import knobs

from gpu_check.report import Check, Figure
from gpu_check.rig import Rig
from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import ModelInfo
from kvrelay.common.models.costs import StepCosts, Steps, element_bytes
from kvrelay.common.models.shapes import SHAPES
from kvrelay.common.models.spec import DType, ModelSpec
from kvrelay.common.models.tensors import Linear
from kvrelay.common.protocol.request import Logprobs, Sampling
from kvrelay.llm.in_process import InProcessEngine
from kvrelay.proxy.backend import Prompt
from kvrelay.settings.options import EngineOptions

_DTYPE: DType = "bfloat16"  # the size of every shape's elements
_SOLO_CONTEXT = 32
_RANDOM = Sampling(max_tokens=24, seed=1, temperature=0.9, top_k=50, top_p=0.9)


class Output(NamedTuple):
    tokens: list[int]
    logprobs: list[Logprobs]


def start_engine(rig: Rig, model: ModelInfo, options: EngineOptions) -> InProcessEngine:
    """Kernels are named, since a fallback to the reference would pass for a slow GPU."""
    if rig.gpus:
        options = replace(options, device="cuda", kernels="triton")
    else:
        options = replace(options, device="cpu", threads=1)
    return InProcessEngine(model, options)


def generate(engine: InProcessEngine, prompts: list[Prompt]) -> list[Output]:
    outputs = [Output([], []) for _ in prompts]
    with closing(engine.run(prompts)) as run:
        while deltas := run.read():
            for delta in deltas:
                outputs[delta.index].tokens.extend(delta.tokens)
                outputs[delta.index].logprobs.extend(delta.logprobs or [])
    return outputs


def check_exactness(rig: Rig) -> None:
    """Log-probabilities are compared too, since a token survives most small errors."""
    length, chunk = rig.sizes.small_prompt_tokens, rig.sizes.small_chunk_tokens
    options = EngineOptions(
        deterministic=True,
        max_num_seqs=16,
        max_num_batched_tokens=chunk,
        max_model_len=2 * length,
        num_blocks=length,
    )
    tokens, sampling = rig.prompt(length), replace(_RANDOM, logprobs=5)
    model = resolve_model(rig.sizes.small_model, dummy=True)
    with closing(start_engine(rig, model, options)) as engine:
        (alone,) = generate(engine, [Prompt(tokens, sampling)])

        prefilled = engine.stats.tokens_prefilled
        (cached,) = generate(engine, [Prompt(tokens, sampling)])
        hit = engine.stats.tokens_prefilled - prefilled < length
        rig.tell(Check("a cache hit changes no bit", hit and cached == alone))

        crowd = [
            Prompt(rig.prompt(1 + 7 * i), replace(_RANDOM, max_tokens=9 * i)) for i in range(1, 11)
        ]
        among = generate(engine, [*crowd, Prompt(tokens, sampling, cache_salt="crowd")])[-1]
        rig.tell(Check("other chunks and neighbours change no bit", among == alone))

        longer = Prompt(tokens + alone.tokens[:-1], replace(sampling, max_tokens=1))
        longer.cache_salt = "resumed"
        (resumed,) = generate(engine, [longer])
        last = Output(alone.tokens[-1:], alone.logprobs[-1:])
        rig.tell(Check("prefilling what was decoded changes no bit", resumed == last))

        # Without log-probabilities, sampling is replayed from a graph.
        (plain,) = generate(engine, [Prompt(tokens, _RANDOM, cache_salt="plain")])
        same = plain.tokens == alone.tokens
        rig.tell(Check("asking for no log-probabilities changes no token", same))


def measure_serving(rig: Rig) -> None:
    sizes, spec = rig.sizes, SHAPES[rig.sizes.model]
    bandwidth, matrix_flops = rig.copy_bytes_per_s, rig.matrix_flops
    torch.cuda.empty_cache()
    compiled: list[object] = []
    knobs.runtime.jit_post_compile_hook = lambda **call: compiled.append(call["repr"])
    began_s = time.perf_counter()
    options = EngineOptions(max_num_batched_tokens=sizes.chunk_tokens)
    with closing(start_engine(rig, resolve_model(sizes.model, dummy=True), options)) as engine:
        rig.tell(Figure(f"{sizes.model}, start-up", time.perf_counter() - began_s, "s"))
        warmed = len(compiled)

        step_s, _ = _decode_step(rig, engine, [_SOLO_CONTEXT])
        what = f"{sizes.model}, one stream"
        rig.tell(Figure(what, 1e3 * step_s, "ms a token", needed=6.4, aim=5.5, better="lower"))

        step_s, kv_tokens = _decode_step(rig, engine, [sizes.stream_context] * sizes.streams)
        what = f"{sizes.model}, {sizes.streams} streams of {sizes.stream_context:,}"
        share = decode_step_bytes(spec, kv_tokens) / step_s / bandwidth
        rig.tell(Figure(what, 100 * share, "% of copy bandwidth", needed=60, aim=85))
        rig.tell(Figure(what, 1e3 * step_s, "ms a step"))

        prefill_s = _first_token_s(rig, engine, [], sizes.prefill_tokens)
        what = f"{sizes.model}, prefill of {sizes.prefill_tokens:,}"
        share = prefill_flops(spec, sizes.prefill_tokens) / prefill_s / matrix_flops
        rig.tell(Figure(what, 100 * share, "% of the matrix rate", needed=60, aim=80))
        rig.tell(Figure(what, 1e3 * prefill_s, "ms"))

        _measure_uneven_steps(rig, engine)
        _use_every_feature(rig, engine)
    if rig.gpus:  # the interpreter compiles nothing, early or late
        late = compiled[warmed:]
        detail = f"{warmed} at start-up, {len(late)} later {late or ''}"
        rig.tell(Check("no kernel compiles after warm-up", warmed > 0 and not late, detail))


def _measure_uneven_steps(rig: Rig, engine: InProcessEngine) -> None:
    """Short chunks, alone and beside decodes, and one long sequence among short ones."""
    sizes, long = rig.sizes, rig.sizes.long_context
    prefix, contexts = rig.prompt(long), [sizes.stream_context] * sizes.streams
    streams = f"{sizes.model}, {sizes.streams} streams of {sizes.stream_context:,}"
    generate(engine, [Prompt(prefix, Sampling(max_tokens=1))])
    for tokens in sizes.short_chunks:
        for cached in ([], prefix):
            what = f"{sizes.model}, prefill of {tokens} after {len(cached):,} cached"
            rig.tell(Figure(what, 1e3 * _first_token_s(rig, engine, cached, tokens), "ms"))
    for tokens in sizes.short_chunks:
        step_s, _ = _decode_step(rig, engine, contexts, arriving_tokens=tokens)
        rig.tell(Figure(f"{streams}, and a prompt of {tokens} a step", 1e3 * step_s, "ms a step"))

    step_s, kv_tokens = _decode_step(rig, engine, [long, *contexts[1:]])
    what = f"{streams}, but one of {long:,}"
    share = decode_step_bytes(SHAPES[sizes.model], kv_tokens) / step_s / rig.copy_bytes_per_s
    rig.tell(Figure(what, 100 * share, "% of copy bandwidth"))
    rig.tell(Figure(what, 1e3 * step_s, "ms a step"))


def decode_step_bytes(spec: ModelSpec, kv_tokens: float) -> float:
    """The matrices that a step reads, and the keys and values of that many tokens."""
    costs = StepCosts(spec, _DTYPE)
    step = Steps(count=1, tokens=1, sampled=1, attention_pairs=kv_tokens, kv_tokens_read=kv_tokens)
    return costs.weight_bytes_read(step) + element_bytes(_DTYPE) * costs.kv_elements_read(step)


def prefill_flops(spec: ModelSpec, tokens: int) -> int:
    """Only what is needed: of the last layer, a prompt takes no more than its keys and values."""
    pairs = tokens * (tokens + 1) // 2
    step = Steps(count=1, tokens=tokens, sampled=0, attention_pairs=pairs, kv_tokens_read=tokens)
    qkv = spec.layers[-1].tensors(spec.hidden_size)["qkv"]
    assert isinstance(qkv, Linear)
    earlier = StepCosts(replace(spec, layers=spec.layers[:-1]), _DTYPE)
    return earlier.flops(step) + 2 * tokens * qkv.elements


def _decode_step(
    rig: Rig, engine: InProcessEngine, contexts: list[int], arriving_tokens: int = 0
) -> tuple[float, float]:
    """The seconds of a step while all streams decode, and the KV tokens that they read.

    With `arriving_tokens`, a new prompt of that length arrives for each timed step.
    """
    steps, streams = rig.sizes.stream_steps, len(contexts)
    # The first stream decodes for as long as the others take to prefill.
    sampling = Sampling(max_tokens=steps + streams + 32)
    counts = [0] * streams
    with ExitStack() as runs:
        prompts = [Prompt(rig.prompt(context), sampling) for context in contexts]
        run = runs.enter_context(closing(engine.run(prompts)))

        def read_until_each_has(count: int, arriving_tokens: int) -> tuple[float, int]:
            while min(counts) < count:
                if arriving_tokens:
                    prompt = Prompt(rig.prompt(arriving_tokens), Sampling(max_tokens=1))
                    runs.enter_context(closing(engine.run([prompt])))
                for delta in run.read():
                    counts[delta.index] += len(delta.tokens)
                    if delta.finish:
                        raise RuntimeError("a stream ended before all had been measured")
            return time.perf_counter(), sum(counts)

        began_s, before = read_until_each_has(4, 0)
        ended_s, after = read_until_each_has(min(counts) + steps, arriving_tokens)
        while run.read():
            pass
    return (ended_s - began_s) * streams / (after - before), sum(contexts) + (before + after) / 2


def _first_token_s(rig: Rig, engine: InProcessEngine, cached: list[int], tokens: int) -> float:
    """The median time of a prompt that adds `tokens` new ones to a prefix in the cache."""
    times_s, prefilled = [], engine.stats.tokens_prefilled
    for _ in range(rig.sizes.runs):
        prompt = Prompt(cached + rig.prompt(tokens), Sampling(max_tokens=1))
        began_s = time.perf_counter()
        generate(engine, [prompt])
        times_s.append(time.perf_counter() - began_s)
    if engine.stats.tokens_prefilled - prefilled > rig.sizes.runs * tokens:
        raise RuntimeError(f"a prompt did not find its {len(cached):,} tokens in the prefix cache")
    return statistics.median(times_s)


def _use_every_feature(rig: Rig, engine: InProcessEngine) -> None:
    """Odd lengths, forks, and each way of sampling, to provoke a late compilation."""
    ways = [
        _RANDOM,
        replace(_RANDOM, top_k=0, min_p=0.05, logprobs=3, prompt_logprobs=2),
        replace(_RANDOM, repetition_penalty=1.2, frequency_penalty=0.3, logit_bias={5: 2.0}),
        replace(_RANDOM, min_tokens=4, stop_token_ids=(7,), max_tokens=5),
    ]
    prompts = [Prompt(rig.prompt(n), way, n=2) for n in (1, 16, 33, 257) for way in ways]
    with closing(engine.run(prompts)) as run:
        while run.read():
            pass
