"""Measures start-up, memory, and one stream's speed beside transformers, all on the CPU.

Run it as `python -m kvrelay.checks.baseline`. Given a shape such as `shape:qwen3.5-0.8b`, it
compares prefill and decode apart, on dummy weights.
"""

import asyncio
import copy
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

import aiohttp
import psutil
import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM

from kvrelay.bench.client.requests import Address
from kvrelay.bench.report.terminal import Terminal, number
from kvrelay.bench.served import serving
from kvrelay.common.models.shape_configs import CONFIGS
from kvrelay.common.models.shapes import SHAPE_PREFIX
from kvrelay.settings.placement import count_cores

PROMPT_TOKENS, OUTPUT_TOKENS = 32, 96
SHAPE_PROMPT_TOKENS, SHAPE_DECODE_TOKENS = 256, 16
START_TIMEOUT_S = 600.0
_CLUSTER_TIMEOUT_S = 5.0


def _ids(count: int) -> list[int]:
    return random.choices(range(10, 500), k=count)  # in the smallest shape's vocabulary


async def _request(address: Address, method: str, path: str, body: object = None) -> Any:
    """There is no time limit: a request that fills both KV pools can take minutes."""
    async with aiohttp.request(
        method,
        address.url + path,
        json=body,
        headers={"Authorization": f"Bearer {address.api_key}"},
        timeout=aiohttp.ClientTimeout(),
        raise_for_status=True,
    ) as response:
        return await response.json()


async def _complete(address: Address, prompt: list[int] | list[list[int]], tokens: int) -> None:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    await _request(address, "POST", "/v1/completions", body)


async def _start_and_memory(model: str) -> list[tuple[str, float]]:
    began_s = time.perf_counter()
    async with serving([model, "--device=cpu"], START_TIMEOUT_S) as address:
        ready_s = time.perf_counter() - began_s
        ready_gb = _resident_gb()
        async with asyncio.timeout(_CLUSTER_TIMEOUT_S):
            worker = (await _request(address, "GET", "/cluster"))["workers"][0]
        prompts = 1 + worker["blocks_total"] * worker["block_size"] // 256
        await _complete(address, [_ids(256) for _ in range(prompts)], 2)
        return [
            ("1 prefill + 1 decode: seconds until ready", ready_s),
            ("  GB resident in all, when ready", ready_gb),
            ("  with both pools full", _resident_gb()),
        ]


def _resident_gb() -> float:
    """Pages that the processes share are counted in each."""
    return sum(p.memory_info().rss for p in psutil.Process().children(recursive=True)) / 1e9


async def _beside_transformers(name: str, rounds: int) -> list[tuple[str, float]]:
    torch.set_num_threads(count_cores())
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    length = {"min_new_tokens": OUTPUT_TOKENS, "max_new_tokens": OUTPUT_TOKENS}
    ours, theirs = [], []
    async with serving([name, "--device=cpu", "--colocated=1"], START_TIMEOUT_S) as address:
        for _ in range(1 + rounds):  # the first warms both
            prompt = _ids(PROMPT_TOKENS)
            began_s = time.perf_counter()
            await _complete(address, prompt, OUTPUT_TOKENS)
            middle_s = time.perf_counter()
            model.generate(torch.tensor([prompt]), do_sample=False, **length)
            ours.append(OUTPUT_TOKENS / (middle_s - began_s))
            theirs.append(OUTPUT_TOKENS / (time.perf_counter() - middle_s))
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return [
        ("--colocated 1: tokens a second, one stream", statistics.median(ours[1:])),
        ("  transformers' generate, float32", statistics.median(theirs[1:])),
        ("  ratio", statistics.median(ratios[1:])),
    ]


async def _rates(complete: Callable[[list[int], int], Awaitable[None]]) -> tuple[float, float]:
    """Tokens a second in prefill, and in decode with its short prompt's time taken off."""

    async def seconds(prompt_tokens: int, output_tokens: int) -> float:
        began_s = time.perf_counter()
        await complete(_ids(prompt_tokens), output_tokens)
        return time.perf_counter() - began_s

    await seconds(2, 2)  # warms the weights, which the other side has pushed out of the caches
    prefill_s = await seconds(SHAPE_PROMPT_TOKENS, 1)
    decode_s = await seconds(2, 1 + SHAPE_DECODE_TOKENS) - await seconds(2, 1)
    return SHAPE_PROMPT_TOKENS / prefill_s, SHAPE_DECODE_TOKENS / decode_s


async def _generate(model: Any, prompt: list[int], tokens: int) -> None:
    length = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    model.generate(torch.tensor([prompt]), do_sample=False, **length)


async def _shape_beside_transformers(name: str, rounds: int) -> list[tuple[str, float]]:
    """transformers loads a checkpoint in bfloat16, but on many processors float32 is faster."""
    if (written := CONFIGS.get(name.removeprefix(SHAPE_PREFIX))) is None:
        known = ", ".join(SHAPE_PREFIX + shape for shape in CONFIGS)
        raise typer.BadParameter(f"transformers has a config only for these shapes: {known}.")
    torch.set_num_threads(count_cores())
    config = AutoConfig.for_model(**copy.deepcopy(written))
    wide: Any = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    theirs = {"float32": wide, "bfloat16": copy.deepcopy(wide).to(torch.bfloat16)}
    flags = ["--load-format=dummy", "--device=cpu", "--colocated=1", "--max-model-len=4096"]
    async with serving([name, *flags], START_TIMEOUT_S) as address:
        sides = [partial(_complete, address), *(partial(_generate, m) for m in theirs.values())]
        measured = [[await _rates(side) for side in sides] for _ in range(rounds)]
    rows = []
    for phase, what in enumerate([f"prefill of {SHAPE_PROMPT_TOKENS}", "decode"]):
        ours, *others = ([rates[phase] for rates in side] for side in zip(*measured, strict=True))
        rows.append((f"--colocated 1: tokens a second in {what}", statistics.median(ours)))
        for dtype, rates in zip(theirs, others, strict=True):
            ratio = statistics.median(a / b for a, b in zip(ours, rates, strict=True))
            rows += [(f"  transformers in {dtype}", statistics.median(rates)), ("    ratio", ratio)]
    return rows


def main(
    model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    if model.startswith(SHAPE_PREFIX):
        rows = asyncio.run(_shape_beside_transformers(model, rounds))
    else:
        rows = asyncio.run(_start_and_memory(model))
        rows += asyncio.run(_beside_transformers(model, rounds))
    Terminal().table(["", "measured"], [[what, number(figure)] for what, figure in rows])


if __name__ == "__main__":
    typer.run(main)
