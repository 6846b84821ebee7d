"""The stages that run `kvrelay serve` with one prefill and one decode worker."""

import asyncio
import json
import os
import secrets
import signal
import statistics
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Any, NamedTuple

from gpu_check.report import Check, Figure
from gpu_check.rig import Rig, Skipped
from kvrelay.bench.client.requests import Client
from kvrelay.bench.client.stream import AnswerReader
from kvrelay.bench.results import Breakdown, Record
from kvrelay.common.config import Transport
from kvrelay.common.transfer.nccl import SHARE_GPU_VARIABLE
from kvrelay.doctor.link import measure_link
from kvrelay.llm import LLM, SamplingParams

_TIMEOUT_S = 3600.0  # the stage's deadline comes first
_POLL_S = 0.02
_OUTPUT_TOKENS = 32
_CONCURRENT_REQUESTS = 6
_SMALL = ("--max-num-seqs=8", "--max-model-len=2048", "--num-blocks=1024")  # several fit on a GPU
_EXACT = (*_SMALL, "--deterministic")
_EXPERT_MODEL = "shape:tiny-moe"
_EIGHT_BITS = ("--quantization=int8", "--kv-cache-dtype=fp8")
# Rounding moves a log-probability by hundredths. A wrong sum moves a greedy token's by units.
_MEAN_LOGPROB_ERROR = 0.25


class _Completion(NamedTuple):
    steps: list[tuple[int, float]]  # each token and its log-probability
    ttft_ms: float
    breakdown: Breakdown


class _RecordingReader(AnswerReader):
    """Keeps the stream's bytes, for the log-probabilities in them."""

    def __init__(self, started: asyncio.Event) -> None:
        super().__init__()
        self._started = started
        self._kept = bytearray()

    def feed(self, data: bytes, now_s: float) -> None:
        super().feed(data, now_s)
        self._kept += data
        if self.tokens:
            self._started.set()

    def logprobs(self) -> list[float]:
        events = [
            json.loads(line[6:]) for line in self._kept.splitlines() if line[:7] == b"data: {"
        ]
        parts = [choice.get("logprobs") for event in events for choice in event["choices"]]
        return [value for part in parts if part for value in part["token_logprobs"]]


async def _complete(
    client: Client,
    prompt: list[int],
    max_tokens: int,
    started: asyncio.Event | None = None,
    salt: str | None = None,
) -> _Completion:
    """A greedy request. With a salt of its own, as by default, all its KV is computed and sent."""
    body = {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 0,
        "stream": True,
        "return_token_ids": True,
        "return_breakdown": True,
        "cache_salt": salt or secrets.token_hex(8),
    }
    answer, record = (
        _RecordingReader(started or asyncio.Event()),
        Record(sent_s=time.perf_counter()),
    )
    await client.stream("/v1/completions", json.dumps(body).encode(), answer, time.perf_counter)
    answer.fill(record)
    assert record.ttft_ms is not None and record.breakdown is not None
    steps = list(zip(answer.token_ids, answer.logprobs(), strict=True))
    return _Completion(steps, record.ttft_ms, record.breakdown)


async def _connect(
    rig: Rig, model: str, transport: Transport, chunk_tokens: int, *more: str
) -> Client:
    flags = [model, "--load-format=dummy", "--prefill=1", "--decode=1"]
    flags += [f"--max-num-batched-tokens={chunk_tokens}", f"--kv-transport={transport}"]
    if rig.gpus:
        flags += ["--device=cuda", "--kernels=triton", *more]
    else:  # a CPU is always exact, and stages that ask for the same flags share a cluster
        flags += ["--device=cpu", *sorted({*_EXACT, *more})]
    return Client(await rig.cluster(*flags), _TIMEOUT_S)


async def _until(client: Client, holds: Callable[[Any], bool]) -> dict[str, Any]:
    """The ready workers by role, once `holds` is true of the cluster."""
    while not holds(cluster := await client.get("/cluster")):  # noqa: ASYNC110 - another process
        await asyncio.sleep(_POLL_S)
    return {worker["role"]: worker for worker in cluster["workers"] if worker["state"] == "ready"}


def _is_idle_and_linked(cluster: Any) -> bool:
    """Both workers are ready and hold no block, and their link is up."""
    ready = [worker for worker in cluster["workers"] if worker["state"] == "ready"]
    held = [worker["blocks_held"] + worker["bounded_blocks_held"] for worker in ready]
    return held == [0, 0] and [link["state"] for link in cluster["links"]] == ["up"]


async def _prefilled_by_decode_worker(client: Client) -> int:
    return int((await _until(client, _is_idle_and_linked))["decode"]["tokens_prefilled"])


def check_nccl(rig: Rig) -> None:
    if not rig.gpus:
        raise Skipped("NCCL needs a GPU")
    if rig.gpus == 1:
        os.environ[SHARE_GPU_VARIABLE] = "1"
    rig.loop.run(_check_cluster(rig, "nccl", rig.sizes.small_model, rig.sizes.kills))


def check_gloo(rig: Rig) -> None:
    rig.loop.run(_check_cluster(rig, "gloo", rig.sizes.small_model, rig.sizes.kills))


def check_parallel(rig: Rig) -> None:
    """Both workers have two ranks, since bits are equal only within one layout."""
    transport, flags = _two_ranks_each(rig)
    kills = ("decode",) if rig.gpus else ()
    rig.loop.run(_check_cluster(rig, transport, _EXPERT_MODEL, kills, *flags, *_EIGHT_BITS))


def check_families(rig: Rig) -> None:
    """On a GPU the clusters start together, as most of their time goes into compiling kernels."""

    async def check_all() -> None:
        if not rig.gpus:
            for model in rig.sizes.served_families:
                await _check_family(rig, model)
            return
        async with asyncio.TaskGroup() as group:
            for model in rig.sizes.served_families:
                group.create_task(_check_family(rig, model))

    rig.loop.run(check_all())


async def _check_family(rig: Rig, model: str) -> None:
    """A full chunk runs eagerly, a prompt's last one in a graph, and decodes in padded graphs."""
    sizes, salt = rig.sizes, secrets.token_hex(8)
    client = await _connect(rig, model, "gloo", sizes.small_chunk_tokens, *_EXACT)

    def tell(what: str, passed: bool, detail: str = "") -> None:
        rig.tell(Check(f"{model}: {what}", passed, detail))

    async def prefilled() -> dict[str, int]:
        workers = await _until(client, _is_idle_and_linked)
        return {role: worker["tokens_prefilled"] for role, worker in workers.items()}

    async with aclosing(client):
        prompt = rig.prompt(sizes.small_prompt_tokens)
        reply = await _complete(client, prompt, _OUTPUT_TOKENS, salt=salt)
        first, sent_bytes = await prefilled(), reply.breakdown.kv_bytes
        shipped = sent_bytes > 0 and first["decode"] == 0 and reply.breakdown.attempts == 1
        tell("the decode worker prefills nothing", shipped, f"{sent_bytes:,} bytes")

        cached = await _complete(client, prompt, _OUTPUT_TOKENS, salt=salt)
        again = (await prefilled())["prefill"] - first["prefill"]
        same = cached.steps == reply.steps and again < len(prompt) // 2
        tell("a cache hit changes no bit", same, f"{again} tokens were computed again")

        # A request for one token is answered by the prefill worker alone.
        recomputed = await _complete(client, prompt + [t for t, _ in reply.steps[:-1]], 1)
        tell("decoding equals prefilling, bit for bit", recomputed.steps == reply.steps[-1:])

        # The batch shrinks as its members end, which leaves padding beside this sequence.
        crowd = [_complete(client, rig.prompt(1 + 37 * i), 9 * i) for i in range(1, 6)]
        *_, among = await asyncio.gather(*crowd, _complete(client, prompt, _OUTPUT_TOKENS))
        tell("other chunks and neighbours change no bit", among.steps == reply.steps)
        await prefilled()  # no block of either pool stays held


def check_all_reduce(rig: Rig) -> None:
    """The default mode sums with NCCL's all-reduce, whose bits depend on the batch.

    So the answers to a batch of unequal prompts are scored by one rank with other kernels.
    """
    sizes, (transport, flags) = rig.sizes, _two_ranks_each(rig)
    options: dict[str, Any] = {"device": "cuda", "kernels": "reference", "enforce_eager": True}
    # Ranks that share a GPU wait for a time slice at every all-reduce, so they get few layers.
    model = sizes.small_model if rig.gpus >= 4 else "shape:tiny"
    if not rig.gpus:  # a CPU has one mode, so a rehearsal uses the cluster of the `parallel` stage
        model, flags = _EXPERT_MODEL, [*flags, *_EIGHT_BITS]
        options = {"device": "cpu", "threads": 1, "quantization": "int8", "kv_cache_dtype": "fp8"}
    lengths = [sizes.small_prompt_tokens // part for part in (1, 2, 5, 20, 100)]
    prompts = [rig.prompt(length) for length in lengths]

    async def batch() -> list[_Completion]:
        client = await _connect(rig, model, transport, sizes.small_chunk_tokens, *_SMALL, *flags)
        async with aclosing(client):
            return await asyncio.gather(*(_complete(client, p, _OUTPUT_TOKENS) for p in prompts))

    replies = rig.loop.run(batch())
    breakdowns = [reply.breakdown for reply in replies]
    shipped = all(one.kv_bytes > 0 and one.attempts == 1 for one in breakdowns)
    rig.tell(Check("every prompt's KV is shipped, at the first attempt", shipped))
    with LLM(model, load_format="dummy", max_model_len=2048, num_blocks=256, **options) as one_rank:
        for prompt, reply in zip(prompts, replies, strict=True):
            error = _mean_logprob_error(one_rank, prompt, reply)
            what = f"one rank agrees with the answer to {len(prompt):,} tokens"
            detail = f"mean error of a log-probability {error:.1e}, at most {_MEAN_LOGPROB_ERROR:g}"
            rig.tell(Check(what, error <= _MEAN_LOGPROB_ERROR, detail))


def _two_ranks_each(rig: Rig) -> tuple[Transport, list[str]]:
    """The transport and the flags of two workers with two ranks each, on any number of GPUs."""
    flags = ["--tensor-parallel-size=2"]
    if not rig.gpus:
        return "gloo", flags
    if rig.gpus < 4:
        os.environ[SHARE_GPU_VARIABLE] = "1"
    return "nccl", [*flags, "--gpus=" + ",".join(str(rank % rig.gpus) for rank in range(4))]


def _mean_logprob_error(llm: LLM, prompt: list[int], reply: _Completion) -> float:
    tokens = prompt + [token for token, _ in reply.steps]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    (scored,) = llm.generate(tokens, params, use_tqdm=False)
    assert scored.prompt_logprobs is not None
    tables = [table for table in scored.prompt_logprobs[len(prompt) :] if table]
    return statistics.fmean(
        abs(table[token].logprob - logprob)
        for table, (token, logprob) in zip(tables, reply.steps, strict=True)
    )


async def _check_cluster(
    rig: Rig, transport: Transport, model: str, kills: tuple[str, ...], *flags: str
) -> None:
    sizes = rig.sizes
    client = await _connect(rig, model, transport, sizes.small_chunk_tokens, *_EXACT, *flags)
    async with aclosing(client):
        prompt = rig.prompt(sizes.small_prompt_tokens)
        prefilled = await _prefilled_by_decode_worker(client)
        reply = await _complete(client, prompt, _OUTPUT_TOKENS)
        prefilled = await _prefilled_by_decode_worker(client) - prefilled
        shipped = reply.breakdown.kv_bytes > 0 and prefilled == 0
        detail = f"{reply.breakdown.kv_bytes:,} bytes"
        rig.tell(Check("the decode worker gets its KV and prefills nothing", shipped, detail))

        # A request for one token is answered by the prefill worker alone.
        output = [token for token, _ in reply.steps]
        recomputed = await _complete(client, prompt + output[:-1], 1)
        same = recomputed.steps == reply.steps[-1:] and not recomputed.breakdown.kv_bytes
        rig.tell(Check("decoding on shipped KV equals prefilling, bit for bit", same))

        for role in kills:
            await _kill_under_load(rig, client, role, prompt, reply)


async def _kill_under_load(
    rig: Rig, client: Client, role: str, prompt: list[int], expected: _Completion
) -> None:
    """Kills a worker at a batch's first token, while the other prompts' KV is being shipped."""
    before = await _until(client, _is_idle_and_linked)
    victim, started = before.pop(role), asyncio.Event()
    async with asyncio.TaskGroup() as group:
        requests = [
            group.create_task(_complete(client, prompt, _OUTPUT_TOKENS, started))
            for _ in range(_CONCURRENT_REQUESTS)
        ]
        await started.wait()
        os.kill([victim, *victim["followers"]][-1]["pid"], signal.SIGKILL)
    replies = [request.result() for request in requests]
    retried = sum(reply.breakdown.attempts > 1 for reply in replies)
    same = all(reply.steps == expected.steps for reply in replies)
    detail = f"{retried} of {_CONCURRENT_REQUESTS} requests were tried again"
    rig.tell(Check(f"killing the {role} worker changes no bit of any answer", same, detail))

    def is_restored(cluster: Any) -> bool:
        return _is_idle_and_linked(cluster) and victim["id"] not in cluster["links"][0].values()

    after = await _until(client, is_restored)
    lived = all(after[other]["id"] == worker["id"] for other, worker in before.items())
    rig.tell(Check("its peer lives on, and no block stays held", lived))
    reply = await _complete(client, prompt, _OUTPUT_TOKENS)
    linked = reply.steps == expected.steps and reply.breakdown.kv_bytes > 0
    rig.tell(Check("its successor's link gives the same answer", linked))


def measure_transfer(rig: Rig) -> None:
    if rig.gpus == 1:
        raise Skipped("it needs two GPUs")
    sizes = rig.sizes
    transport: Transport = "nccl" if rig.gpus else "gloo"
    ends = ("cuda:0", "cuda:1") if rig.gpus else ("cpu", "cpu")
    bandwidth = measure_link(*ends, transport, _TIMEOUT_S)
    rig.tell(Figure(f"link bandwidth over {transport}, pool to pool", bandwidth / 1e9, "GB/s"))

    async def long_prefills() -> list[_Completion]:
        client = await _connect(rig, sizes.model, transport, sizes.chunk_tokens)
        async with aclosing(client):
            prompts = [rig.prompt(sizes.prefill_tokens) for _ in range(1 + sizes.runs)]
            return [await _complete(client, prompt, 2) for prompt in prompts][1:]

    replies = rig.loop.run(long_prefills())
    exposed_ms = statistics.median(reply.breakdown.transfer_exposed_ms for reply in replies)
    ttft_ms = statistics.median(reply.ttft_ms for reply in replies)
    last_chunk = (sizes.prefill_tokens - 1) % sizes.chunk_tokens + 1
    last_chunk_bytes = replies[0].breakdown.kv_bytes * last_chunk / sizes.prefill_tokens
    ratio = exposed_ms / 1e3 * bandwidth / last_chunk_bytes
    what = f"transfer not hidden behind a prefill of {sizes.prefill_tokens:,}"
    rig.tell(Figure(what, ratio, "x the last chunk's time on the link", needed=1.5, better="lower"))
    rig.tell(Figure(what, 100 * exposed_ms / ttft_ms, "% of TTFT", aim=1, better="lower"))
    rig.tell(Figure(what, exposed_ms, "ms"))
