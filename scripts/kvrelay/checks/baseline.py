"""Measures start-up, memory, and one stream's speed beside transformers, all on the CPU.

Run it as `python -m kvrelay.checks.baseline`.
"""

import asyncio
import random
import statistics
import time
from typing import Annotated, Any

import aiohttp
import psutil
import torch
import typer
from transformers import AutoModelForCausalLM

from kvrelay.bench.client.requests import Address
from kvrelay.bench.report.terminal import Terminal, number
from kvrelay.bench.served import serving
from kvrelay.settings.placement import count_cores

PROMPT_TOKENS, OUTPUT_TOKENS = 32, 96
START_TIMEOUT_S = 600.0
_CLUSTER_TIMEOUT_S = 5.0


def _ids(count: int) -> list[int]:
    return random.choices(range(10, 1000), k=count)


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


def main(
    model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    rows = asyncio.run(_start_and_memory(model)) + asyncio.run(_beside_transformers(model, rounds))
    Terminal().table(["", "measured"], [[what, number(figure)] for what, figure in rows])


if __name__ == "__main__":
    typer.run(main)
