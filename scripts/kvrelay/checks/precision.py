"""Measures what each type narrower than float32 costs in perplexity, and gains in speed.

Run it as `python -m kvrelay.checks.precision`.
"""

import math
import random
import statistics
import time
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from types import MappingProxyType
from typing import Annotated, Any

import typer

from kvrelay.bench.report.terminal import Terminal, number
from kvrelay.common.config import DEFAULT_MODEL
from kvrelay.common.errors import ConfigError
from kvrelay.llm import LLM, SamplingParams
from kvrelay.process.lifecycle import print_error

VARIANTS = MappingProxyType[str, dict[str, Any]](
    {
        "--dtype float32": {"dtype": "float32"},
        "--dtype bfloat16": {"dtype": "bfloat16"},
        "--quantization int8": {"quantization": "int8"},
        "--quantization w8a8": {"quantization": "w8a8"},
        "--kv-cache-dtype fp8": {"kv_cache_dtype": "fp8"},
        "int8 and fp8": {"quantization": "int8", "kv_cache_dtype": "fp8"},
    }
)
WINDOW_TOKENS = 2048
OUTPUT_TOKENS = 96
_PROSE_TOPICS = ("objects", "execmodel", "exceptions", "types")


def sample_text() -> str:
    """Prose that every Python has: chapters of its language reference, with lines rejoined."""
    paragraphs = "\n\n".join(topics[name] for name in _PROSE_TOPICS).split("\n\n")
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def perplexity(llm: LLM, tokens: list[int]) -> float:
    """Attention reads a prompt's keys from the pool, so scoring it shows the cache's rounding."""
    windows = [tokens[at : at + WINDOW_TOKENS] for at in range(0, len(tokens) - 1, WINDOW_TOKENS)]
    outputs = llm.generate(windows, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    logprobs = [
        entry[token].logprob
        for output in outputs
        for token, entry in zip(output.prompt_token_ids, output.prompt_logprobs or [], strict=True)
        if entry is not None
    ]
    return math.exp(-statistics.fmean(logprobs))


def _token_ms(llm: LLM, prompt: list[int]) -> float:
    """One stream's time for a token. The prompt is cached first, so that only decoding counts."""
    for count in (1, OUTPUT_TOKENS):
        params = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
        began_s = time.perf_counter()
        llm.generate(prompt, params, use_tqdm=False)
    return 1e3 * (time.perf_counter() - began_s) / OUTPUT_TOKENS


def measure(model: str, text: str, tokens: int, context: int, rounds: int) -> list[list[str]]:
    """The variants take turns, and a speed-up is the median of the rounds' own."""
    with ExitStack() as stack:
        length = max(WINDOW_TOKENS, context + 1) + OUTPUT_TOKENS
        limits: dict[str, Any] = {"max_model_len": length, "num_blocks": length // 8}
        llms = [stack.enter_context(LLM(model, **limits, **one)) for one in VARIANTS.values()]
        ids = llms[0].get_tokenizer()(text, verbose=False)["input_ids"][:tokens]
        if len(ids) < tokens:
            raise ConfigError(f"the text has {len(ids):,} tokens, and --tokens is {tokens:,}")
        perplexities = [perplexity(llm, ids) for llm in llms]
        prompt = random.Random(0).choices(ids, k=context + 1)
        times_ms = [[_token_ms(llm, prompt) for llm in llms] for _ in range(rounds)]
    return [
        [
            name,
            f"{perplexities[i]:.3f}",
            f"{perplexities[i] / perplexities[0] - 1:+.2%}",
            number(statistics.median(one[i] for one in times_ms)),
            f"{statistics.median(one[0] / one[i] for one in times_ms):.2f}",
        ]
        for i, name in enumerate(VARIANTS)
    ]


def main(
    model: Annotated[str, typer.Argument()] = DEFAULT_MODEL,
    text: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="UTF-8. Default: Python's reference."),
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, help="Tokens of the text to score.")] = 4096,
    context: Annotated[int, typer.Option(min=1, help="Prompt tokens of the timed stream.")] = 32,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    try:
        prose = sample_text() if text is None else text.read_text(encoding="utf-8-sig")
        rows = measure(model, prose, tokens, context, rounds)
    except (ConfigError, OSError, ValueError) as error:
        print_error(str(error))
        raise typer.Exit(1) from None
    Terminal().table(["", "perplexity", "change", "ms a token", "speed-up"], rows)


if __name__ == "__main__":
    typer.run(main)
