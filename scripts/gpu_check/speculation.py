"""The stages of speculative decoding: that drafts change no bit, and the speed that they give."""

import json
import os
import statistics
import time
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace
from transformers import AutoTokenizer

from gpu_check.engine import Output, generate, start_engine
from gpu_check.report import Check, Figure
from gpu_check.rig import Rig
from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import ModelInfo
from kvrelay.common.errors import ConfigError
from kvrelay.common.protocol.messages import Stats
from kvrelay.common.protocol.request import Sampling
from kvrelay.llm.in_process import InProcessEngine
from kvrelay.proxy.backend import Prompt
from kvrelay.settings.options import EngineOptions

_MAX_DRAFTS = 5
_CONTEXT = 2048
_EDIT = "Repeat this Python file exactly, but rename `rig` to `bench` throughout.\n\n"
_FRESH = "Write a long story about a lighthouse keeper who finds a letter."


def check_speculation(rig: Rig) -> None:
    """The drafter is the model itself in 8 bits, so it agrees often even with random weights."""
    model = resolve_model(rig.sizes.small_model, dummy=True)
    plain = Sampling(max_tokens=24, seed=1, temperature=0.9, top_k=50, top_p=0.9)
    scored = replace(plain, logprobs=2)
    # An output of only three tokens repeats itself, so n-grams are found, and some are right.
    narrow = replace(scored, logit_bias=dict.fromkeys((5, 6, 7), 50.0))
    penalised = replace(narrow, repetition_penalty=1.1, frequency_penalty=0.3)
    ways = (plain, scored, replace(scored, temperature=0.0), narrow, penalised)
    prompts = [Prompt(rig.prompt(9 + 20 * i), way) for i, way in enumerate(ways)]

    def run(method: dict[str, object] | None) -> tuple[list[Output], Stats]:
        """The last prompt runs alone too, so that the smallest steps are among those checked."""
        options = replace(_options(16, method), deterministic=True)
        with closing(start_engine(rig, model, options)) as engine:
            return generate(engine, prompts) + generate(engine, prompts[-1:]), engine.stats

    expected, _ = run(None)
    for name, method in _methods(model.name, quantization="int8").items():
        outputs, stats = run(method | {"adaptive": False})
        accepted = sum(stats.accepted_tokens)
        detail = f"{accepted} of {stats.draft_tokens} drafts accepted"
        rig.tell(Check(f"{name} changes no bit", accepted > 0 and outputs == expected, detail))


def measure_drafting(rig: Rig) -> None:
    """Random weights make no real text, so their figures show only what trying drafts costs."""
    given = [os.environ.get(name, "") for name in ("GPU_CHECK_MODEL", "GPU_CHECK_DRAFTER")]
    if any(given) and not all(given):
        raise ConfigError("set both GPU_CHECK_MODEL and GPU_CHECK_DRAFTER, or neither")
    name, drafter = given if all(given) else rig.sizes.drafting_shapes
    model = resolve_model(name, dummy=not all(given))
    label = name if model.weights_dir else f"{name} with random weights"
    loads = _loads(rig, model)

    def run(method: dict[str, object] | None) -> list[tuple[float, float]]:
        options = _options(max(map(len, loads.values())), method)
        with closing(start_engine(rig, model, options)) as engine:
            return [_decode(rig, engine, prompts) for prompts in loads.values()]

    baseline = [rate for rate, _ in run(None)]
    for load, rate in zip(loads, baseline, strict=True):
        rig.tell(Figure(f"{label}, no drafts, {load}", rate, "tokens/s"))
    for method_name, method in _methods(drafter).items():
        for load, plain_rate, (rate, per_step) in zip(loads, baseline, run(method), strict=True):
            what = f"{label}, {method_name}, {load}"
            rig.tell(Figure(what, rate / plain_rate, "x the speed with no drafts"))
            rig.tell(Figure(what, per_step, "tokens a step"))


def _methods(drafter: str, **drafter_keys: object) -> dict[str, dict[str, object]]:
    return {"ngram": {"method": "ngram"}, "draft_model": {"model": drafter, **drafter_keys}}


def _options(streams: int, method: dict[str, object] | None) -> EngineOptions:
    config = method and json.dumps(method | {"num_speculative_tokens": _MAX_DRAFTS})
    return EngineOptions(
        max_num_seqs=streams,
        max_num_batched_tokens=256,
        max_model_len=_CONTEXT,
        num_blocks=_CONTEXT,
        speculative_config=config or None,
    )


def _loads(rig: Rig, model: ModelInfo) -> dict[str, list[Prompt]]:
    tokenizer = AutoTokenizer.from_pretrained(model.tokenizer_dir)

    def chat(text: str) -> list[int]:
        rendered = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}],
            add_generation_prompt=True, enable_thinking=False, tokenize=False,
        )  # fmt: skip
        return list(tokenizer.encode(rendered, add_special_tokens=False))

    source = Path(__file__).with_name("stage.py").read_text(encoding="utf-8")
    edit, fresh = chat(_EDIT + source[-rig.sizes.small_prompt_tokens :]), chat(_FRESH)
    # Text past the end of an answer tends to repeat, which would flatter the drafts.
    stops = model.eos_token_ids if model.weights_dir else ()
    greedy = Sampling(max_tokens=rig.sizes.drafting_tokens, stop_token_ids=stops)
    streams = rig.sizes.streams // 2
    seeded = [Prompt(fresh, replace(greedy, temperature=0.7, seed=i)) for i in range(streams)]
    return {
        "an edit of code": [Prompt(edit, greedy)],
        "fresh text": [Prompt(fresh, greedy)],
        "fresh text at temperature 0.7": seeded[:1],
        f"{streams} such streams": seeded,
    }


def _decode(rig: Rig, engine: InProcessEngine, prompts: list[Prompt]) -> tuple[float, float]:
    """The median tokens a second after the first token, and a stream's mean tokens a step."""
    before, rates = engine.stats, []
    for _ in range(rig.sizes.runs):
        with closing(engine.run(prompts)) as run:
            run.read()
            began_s, tokens = time.perf_counter(), 0
            while deltas := run.read():
                tokens += sum(len(delta.tokens) for delta in deltas)
            rates.append(tokens / (time.perf_counter() - began_s))
    after = engine.stats
    decoded = after.tokens_decoded - before.tokens_decoded
    accepted = sum(after.accepted_tokens) - sum(before.accepted_tokens)
    return statistics.median(rates), decoded / (decoded - accepted)
