"""Turns the flags into loads: named, synthetic, or from a trace or a dataset."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from tokenizers import Tokenizer

from kvrelay.bench.flags import (
    DEFAULT_INPUT_LEN,
    DEFAULT_NUM_PREFIXES,
    DEFAULT_NUM_PROMPTS,
    DEFAULT_OUTPUT_LEN,
    DEFAULT_SEED,
    DEFAULT_TEMPERATURE,
    DEFAULT_TURNS,
    LoadOptions,
    RunOptions,
    Workload,
    flag_name,
)
from kvrelay.bench.loads.dataset_load import dataset_load
from kvrelay.bench.loads.load import (
    MAX_TOKENS,
    Background,
    Conversation,
    Lengths,
    Load,
    PromptSegment,
    Turn,
    synthetic_conversations,
)
from kvrelay.bench.loads.traces import HASH_BLOCK_TOKENS, TraceRow, read_trace
from kvrelay.common.errors import ConfigError

_TRACE_ONLY = ("trace", "time_scale", "input_scale", "output_scale", "date_order", "time_unit")
_WITH_TRACE = (*_TRACE_ONLY, "num_prompts", "max_concurrency", "temperature")
_DATASET_ONLY = ("dataset", "shuffle", "ignore_eos")
_WITH_DATASET = (
    *(*_DATASET_ONLY, "input_len", "output_len", "num_prompts"),
    *("request_rate", "max_concurrency", "temperature", "seed"),
)
_WITH_NAME = ("workload", "input_len", "output_len", "num_prompts", "temperature", "seed")


@dataclass(frozen=True)
class _NamedWorkload:
    count: int
    input_len: str
    output_len: str
    max_concurrency: int | None = None
    temperature: float = DEFAULT_TEMPERATURE
    background: Background | None = None


def _definition(workload: Workload) -> _NamedWorkload:
    return {
        Workload.SOLO: _NamedWorkload(1, "32", "96", max_concurrency=1),
        Workload.PREFILL: _NamedWorkload(1, "1024", "1", max_concurrency=1),
        Workload.BATCH: _NamedWorkload(16, "64", "128"),
        # Two tokens out, so that a disaggregated server must hand each long prompt over.
        Workload.INTERFERENCE: _NamedWorkload(
            3, "1024", "2", 1, background=Background(4, 32, 1024)
        ),
        Workload.NANO_VLLM: _NamedWorkload(256, "100-1024", "100-1024", temperature=0.6),
    }[workload]


def build_loads(
    options: LoadOptions, run: RunOptions, tokenizer: Tokenizer | None = None
) -> list[Load]:
    _check_numbers(options, run)
    rate = options.request_rate or (1.0 if run.sweep else math.inf)
    if options.dataset is not None:
        _refuse_all_but(options, _WITH_DATASET, "does not apply to --dataset")
        if run.prompt_format == "ids":
            raise ConfigError("--dataset sends text, which --prompt-format ids contradicts")
        chat, seed, temperature = run.endpoint == "chat", _seed(options), _temperature(options)
        loads = [
            dataset_load(
                options, tokenizer, chat=chat, rate=rate, seed=seed, temperature=temperature
            )
        ]
    elif options.shuffle or options.ignore_eos:
        flag = "--shuffle" if options.shuffle else "--ignore-eos"
        raise ConfigError(f"{flag} needs --dataset: other loads are random, and always ignore EOS")
    elif options.trace is not None:
        _refuse_all_but(options, _WITH_TRACE, "does not apply to --trace")
        loads = [_replay(options)]
    elif options.workload:
        _refuse_all_but(options, _WITH_NAME, "does not apply to --workload")
        loads = [_named(workload, options) for workload in dict.fromkeys(options.workload)]
    else:
        _refuse_all_but(options, set(options.__struct_fields__) - {*_TRACE_ONLY}, "needs --trace")
        loads = [_synthetic(options, rate)]
    if run.sweep_steps is not None and not run.sweep:
        raise ConfigError("--sweep-steps needs --sweep")
    if run.sweep and options.max_concurrency is not None:
        raise ConfigError("--sweep needs an open loop, which --max-concurrency would close")
    if run.sweep and (loads[0].rate is None or len(loads[0].conversations) < 2):
        raise ConfigError("--sweep varies the arrival rate, and this load arrives all at once")
    return loads


def _check_numbers(options: LoadOptions, run: RunOptions) -> None:
    for group in (options, run):
        for field in group.__struct_fields__:
            value = getattr(group, field)
            if not isinstance(value, float) or (field, value) == ("request_rate", math.inf):
                continue
            may_be_zero = field in ("think_time", "temperature", "time_scale")
            if not math.isfinite(value) or value < 0 or (value == 0 and not may_be_zero):
                raise ConfigError(f"{flag_name(field)} must be positive and finite, not {value:g}")


def _refuse_all_but(options: LoadOptions, allowed: Collection[str], why: str) -> None:
    for field in options.__struct_fields__:
        value = getattr(options, field)
        if field not in allowed and value is not False and value not in (None, []):
            raise ConfigError(f"{flag_name(field)} {why}")


def _lengths(options: LoadOptions, input_len: str, output_len: str) -> tuple[Lengths, Lengths]:
    given_in, given_out = options.input_len, options.output_len
    return (
        Lengths.parse("--input-len", input_len if given_in is None else given_in),
        Lengths.parse("--output-len", output_len if given_out is None else given_out),
    )


def _seed(options: LoadOptions) -> int:
    return DEFAULT_SEED if options.seed is None else options.seed


def _temperature(options: LoadOptions, default: float = DEFAULT_TEMPERATURE) -> float:
    return default if options.temperature is None else options.temperature


def _named(workload: Workload, options: LoadOptions) -> Load:
    named = _definition(workload)
    inputs, outputs = _lengths(options, named.input_len, named.output_len)
    count = options.num_prompts or named.count
    return Load(
        name=f"{workload}: {count} × ({inputs} in, {outputs} out)",
        conversations=synthetic_conversations(count, inputs, outputs, seed=_seed(options)),
        max_concurrency=named.max_concurrency,
        temperature=_temperature(options, named.temperature),
        background=named.background,
    )


def _synthetic(options: LoadOptions, rate: float) -> Load:
    turns, count = options.turns or DEFAULT_TURNS, options.num_prompts or DEFAULT_NUM_PROMPTS
    if options.num_prefixes is not None and options.prefix_len is None:
        raise ConfigError("--num-prefixes needs --prefix-len")
    if options.think_time is not None and turns == 1:
        raise ConfigError("--think-time needs --turns of 2 or more")
    if (options.prefix_len or 0) > MAX_TOKENS:
        raise ConfigError(f"--prefix-len may be at most {MAX_TOKENS}")
    inputs, outputs = _lengths(options, DEFAULT_INPUT_LEN, DEFAULT_OUTPUT_LEN)
    name = f"{count} × ({inputs} in, {outputs} out)"
    name += f" × {turns} turns" if turns > 1 else ""
    name += f" after a shared {options.prefix_len:,}" if options.prefix_len else ""
    name += f", {options.max_concurrency} at a time" if options.max_concurrency else ""
    return Load(
        name=name,
        conversations=synthetic_conversations(
            count,
            inputs,
            outputs,
            seed=_seed(options),
            rate=rate,
            turns=turns,
            prefix_tokens=options.prefix_len or 0,
            prefixes=options.num_prefixes or DEFAULT_NUM_PREFIXES,
        ),
        rate=rate if math.isfinite(rate) else None,
        max_concurrency=options.max_concurrency,
        think_s=options.think_time or 0.0,
        temperature=_temperature(options),
    )


def _replay(options: LoadOptions) -> Load:
    assert options.trace is not None
    rows = read_trace(options.trace, options.num_prompts, options.date_order, options.time_unit)
    time_scale = 1.0 if options.time_scale is None else options.time_scale
    conversations = tuple(
        Conversation(row.at_s * time_scale, (_scaled_turn(row, number, options),))
        for number, row in enumerate(rows)
    )
    span_s = conversations[-1].start_s
    return Load(
        name=f"{len(rows)} requests of {options.trace.name}",
        conversations=conversations,
        rate=(len(rows) - 1) / span_s if span_s else None,
        max_concurrency=options.max_concurrency,
        temperature=_temperature(options),
    )


def _scaled_turn(row: TraceRow, number: int, options: LoadOptions) -> Turn:
    """Hashed blocks shrink with the prompt, so the shared fraction of it stays the same."""
    scale = options.input_scale or 1.0
    scaled = (row.input_tokens * scale, row.output_tokens * (options.output_scale or 1.0))
    if max(scaled) > MAX_TOKENS:
        raise ConfigError(f"{options.trace}, line {row.line}: more than {MAX_TOKENS} tokens")
    total, output_tokens = (max(1, round(tokens)) for tokens in scaled)
    segments, placed = [], 0
    for blocks, hash_id in enumerate(row.hash_ids, 1):
        end = min(total, round(blocks * HASH_BLOCK_TOKENS * scale))
        if end > placed:
            segments.append(PromptSegment(f"block {hash_id}", end - placed))
            placed = end
    if placed < total:
        segments.append(PromptSegment(f"request {number}", total - placed))
    return Turn(tuple(segments), output_tokens)
