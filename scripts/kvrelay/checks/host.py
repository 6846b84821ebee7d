"""Measures the CPU overhead of serving, which is what keeps a GPU waiting.

Run it as `python -m kvrelay.checks.host`. Every process is real, but the model computes nothing.
"""

import asyncio
import json
import random
import resource
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from kvrelay.bench.report.terminal import Terminal, number
from kvrelay.checks.null_cluster import NullCluster, Pace, null_cluster
from kvrelay.common.config import DEFAULT_BLOCK_SIZE, DEFAULT_MODEL, ModelInfo
from kvrelay.common.errors import ConfigError
from kvrelay.process.lifecycle import print_error
from kvrelay.settings.options import EngineOptions

CONTEXT = 32768
UNPACED_S = 1.0  # short enough for the streams not to run out of tokens
# Slow enough for the proxy and the client to keep up, so that each token is an event of its own.
STEP_S_PER_STREAM = 0.00012


@dataclass
class Steady:
    """A stretch of steady decoding."""

    step_ms: float  # the decode worker's CPU time
    token_us: float  # the proxy's CPU time
    tokens_per_event: float
    proxy_mb: float  # growth since before the streams opened
    worker_mb: float


Row = tuple[str, float, str, bool]  # what, figure, limit, whether it is met


def _at_most(what: str, figure: float, limit: float) -> Row:
    return what, figure, f"at most {limit:g}", figure <= limit


def _at_least(what: str, figure: float, limit: float) -> Row:
    return what, figure, f"at least {limit:,g}", figure >= limit


def _ids(length: int) -> list[int]:
    return random.choices(range(10, 1000), k=length)


async def _steady(cluster: NullCluster, streams: int, context: int, seconds: float) -> Steady:
    idle_mb = {name: cluster.resident_mb(name) for name in cluster.processes}
    bodies = ({"prompt": _ids(context), "max_tokens": 4000} for _ in range(streams))
    opened = [await cluster.open(body) for body in bodies]
    await asyncio.gather(*(stream.ttft_s for stream in opened))
    while (await cluster.decode_worker())["running"] < streams:  # noqa: ASYNC110 - another process
        await asyncio.sleep(0.1)

    async def readings() -> list[float]:
        worker, events = await cluster.decode_worker(), sum(stream.events for stream in opened)
        cpu_s = [worker["cpu_s"], cluster.cpu_s("proxy")]
        return [worker["steps"], worker["tokens_decoded"], events, *cpu_s]

    before = await readings()
    await asyncio.sleep(seconds)
    after = await readings()
    steps, tokens, events, worker_s, proxy_s = (b - a for a, b in zip(before, after, strict=True))
    if tokens != steps * streams or not events:
        raise ConfigError("the streams did not all run for the whole measurement")
    grown_mb = [cluster.resident_mb(name) - idle_mb[name] for name in ("proxy", "decode")]
    for stream in opened:
        stream.transport.close()
    while (await cluster.decode_worker())["blocks_held"]:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    return Steady(1e3 * worker_s / steps, 1e6 * proxy_s / tokens, tokens / events, *grown_mb)


async def _ttft_ms(cluster: NullCluster, prompts: list[Any]) -> tuple[float, float]:
    """The median through the whole cluster, and without the time spent at the workers."""
    whole_ms, proxy_ms = [], []
    for prompt in prompts:
        stream = await cluster.open({"prompt": prompt, "max_tokens": 2, "return_breakdown": True})
        whole_ms.append(1e3 * await stream.ttft_s)
        spent = await stream.breakdown
        proxy_ms.append(whole_ms[-1] - spent["decode_wait_ms"] - spent["prefill_ms"])
        stream.transport.close()
        await asyncio.sleep(0.02)  # until the workers have let go of it
    return statistics.median(whole_ms), statistics.median(proxy_ms)


def _texts(model: ModelInfo, length: int, count: int) -> list[str]:
    """Each is about `length` tokens: one-token words, with the frequencies of Zipf's law."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(model.tokenizer_dir) / "tokenizer.json"))
    pieces = (tokenizer.decode([token]) for token in range(model.token_limit))
    words = [piece for piece in pieces if piece[:1] == " " and piece[1:].isalpha()] or ["a"]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    return ["".join(random.choices(words, weights, k=length)) for _ in range(count)]


def _engine(streams: int, blocks: int) -> EngineOptions:
    return EngineOptions(
        max_num_seqs=streams, max_num_batched_tokens=max(4096, streams), num_blocks=blocks
    )


async def measure(model: ModelInfo, streams: int, seconds: float) -> list[Row]:
    long_context, samples = 16384, max(3, round(5 * seconds))
    blocks = max(CONTEXT, streams * (long_context + 4096)) // DEFAULT_BLOCK_SIZE
    step_s = max(0.005, streams * STEP_S_PER_STREAM)
    async with null_cluster(model, _engine(streams, blocks), Pace(step_s)) as cluster:
        names = ("prefill", "decode")
        idle_s = -sum(map(cluster.cpu_s, names))
        await asyncio.sleep(seconds)
        idle_s += sum(map(cluster.cpu_s, names))
        pool_mb = cluster.resident_mb("decode")
        base = await _steady(cluster, streams, 128, seconds)
        text_ms, text_proxy_ms = await _ttft_ms(cluster, _texts(model, 1024, samples))
        ids_ms, ids_proxy_ms = await _ttft_ms(cluster, [_ids(1024) for _ in range(samples)])
        long_ids_ms, _ = await _ttft_ms(cluster, [_ids(10240) for _ in range(samples)])
    async with null_cluster(model, _engine(streams, blocks), Pace(step_s, streams)) as cluster:
        short = await _steady(cluster, streams, 128, UNPACED_S)
        long = await _steady(cluster, streams, long_context, UNPACED_S)
    async with null_cluster(model, _engine(streams, 10 * blocks), Pace(step_s)) as cluster:
        big_pool_mb = cluster.resident_mb("decode")
        big_pool = await _steady(cluster, streams, 128, seconds)
    async with null_cluster(model, _engine(10 * streams, blocks), Pace(10 * step_s)) as cluster:
        many = await _steady(cluster, 10 * streams, 128, 2 * seconds)

    steps = f"ms a step of {streams}"
    return [
        _at_most(f"worker flat out, {steps}, context 128", short.step_ms, 2),
        _at_most(f"worker flat out, {steps}, context {long_context:,}", long.step_ms, 2),
        _at_most(f"  after {1e3 * step_s:.0f} ms asleep, context 128", base.step_ms, 2),
        _at_most("idle worker, % of a core", 100 * idle_s / len(names) / seconds, 1),
        _at_least(f"proxy, tokens a CPU second, {streams} streams", 1e6 / base.token_us, 25000),
        _at_most("  tokens in an event meanwhile", base.tokens_per_event, 1.05),
        _at_most(f"proxy, ms of TTFT, 1,024 ids (in all {ids_ms:.1f})", ids_proxy_ms, 5),
        _at_most(f"  as text (in all {text_ms:.1f})", text_proxy_ms, 5),
        _at_most(
            f"{10 * streams:,} streams: worker's step, times", many.step_ms / base.step_ms, 10
        ),
        _at_most("  proxy's time a step, times", 10 * many.token_us / base.token_us, 10),
        _at_most("  proxy's memory, times", many.proxy_mb / max(base.proxy_mb, 0.1), 10),
        _at_most("  worker's memory, times", many.worker_mb / max(base.worker_mb, 0.1), 10),
        _at_most("10x the prompt: TTFT, times", long_ids_ms / ids_ms, 10),
        _at_most("10x the pool: worker's step, times", big_pool.step_ms / base.step_ms, 10),
        _at_most("  worker's memory, times", big_pool_mb / pool_mb, 10),
    ]


def _with_long_context(name: str, folder: Path) -> ModelInfo:
    """The model's tokenizer, with a config that allows the longest prompts here."""
    from kvrelay.common.checkpoint.resolve import resolve_model

    model = resolve_model(name, dummy=True)
    for path in Path(model.tokenizer_dir).glob("tokenizer*.json"):
        (folder / path.name).write_bytes(path.read_bytes())
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    sizes = {"vocab_size": model.spec.vocab_size, "max_position_embeddings": CONTEXT}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return resolve_model(str(folder), dummy=True)


def main(
    model: Annotated[str, typer.Argument(help="Only its tokenizer is used.")] = DEFAULT_MODEL,
    streams: Annotated[
        int, typer.Option(min=1, help="Concurrent streams. Ten times as many are tried too.")
    ] = 256,
    seconds: Annotated[
        float, typer.Option(min=0.2, max=15, help="The length of each measurement.")
    ] = 8.0,
) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 10 * streams + 1024), most_files))
    try:
        with tempfile.TemporaryDirectory() as folder:
            rows = asyncio.run(measure(_with_long_context(model, Path(folder)), streams, seconds))
    except ConfigError as error:
        print_error(str(error))
        raise typer.Exit(1) from None
    Terminal().table(
        ["", "measured", "limit", ""],
        [
            [what, number(figure), limit, "" if met else "missed"]
            for what, figure, limit, met in rows
        ],
    )


if __name__ == "__main__":
    typer.run(main)
