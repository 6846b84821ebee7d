"""Makes a profile from what a kvrelay server says of itself after a load."""

import itertools
from pathlib import Path
from statistics import linear_regression
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.bench.client.requests import Client, RequestFailed
from kvrelay.bench.output import ResultFile
from kvrelay.bench.results import Run
from kvrelay.common.errors import ConfigError
from kvrelay.common.protocol.step_times import StepTimes
from kvrelay.simulate.machine import LinkSpeed
from kvrelay.simulate.profile import Profile


class _Worker(Struct, kw_only=True):
    """What a profile takes from a worker in `GET /cluster`."""

    state: str
    host: str
    device: str
    processor: str
    tensor_parallel_size: int
    threads: int
    lends_cores: bool
    blocks_total: int
    block_size: int
    block_bytes: int
    tokens_prefilled: int
    tokens_decoded: int
    step_times: StepTimes | None
    bounded_blocks_total: int = 0
    bounded_block_bytes: int = 0
    speculative_method: str = ""


class _Cluster(Struct):
    model: str
    workers: list[_Worker]


async def check_server(client: Client) -> None:
    """Raises ConfigError for a server that no load could get a profile of."""
    _read(await _describe(client))


async def save(client: Client, runs: list[Run], path: Path) -> str:
    """Returns a notice of where the profile went."""
    file = ResultFile(path)
    file.save(make_profile(await _describe(client), runs))
    return " ".join([*file.notes, f"Saved the profile in {file.path}"])


async def _describe(client: Client) -> Any:
    try:
        return await client.get("/cluster")
    except RequestFailed as error:
        raise ConfigError(f"--save-profile needs a kvrelay server's /cluster: {error}") from None


def make_profile(description: Any, runs: list[Run]) -> Profile:
    """`description` is the body of `GET /cluster`, and `runs` are those that the server served."""
    model, workers = _read(description)
    prefiller = max(workers, key=lambda worker: worker.tokens_prefilled)
    decoder = max(workers, key=lambda worker: worker.tokens_decoded)
    if not (prefiller.step_times and decoder.step_times and decoder.tokens_decoded):
        raise ConfigError("--save-profile: the workers have not both prefilled and decoded yet")
    ranks = sum(w.tensor_parallel_size for w in workers if w.host == decoder.host)
    return Profile(
        model=model,
        processor=decoder.processor,
        on_gpu=decoder.device != "cpu",
        tensor_parallel_size=decoder.tensor_parallel_size,
        threads=decoder.threads,
        cores=decoder.threads * (1 if decoder.lends_cores else ranks),
        pool_tokens=min(worker.blocks_total * worker.block_size for worker in workers),
        token_bytes=decoder.block_bytes // decoder.block_size,
        step_times=merge_step_times(decoder.step_times, prefiller.step_times),
        link=_link_speed(runs),
        bounded_pool_bytes=min(w.bounded_blocks_total * w.bounded_block_bytes for w in workers),
    )


def _read(description: Any) -> tuple[str, list[_Worker]]:
    try:
        cluster = msgspec.convert(description, _Cluster, str_keys=True)
    except msgspec.ValidationError:
        raise ConfigError(
            "--save-profile needs a kvrelay server whose /cluster gives its workers' step times"
        ) from None
    workers = [worker for worker in cluster.workers if worker.state == "ready"]
    if len({(w.processor, w.tensor_parallel_size, w.threads) for w in workers}) != 1:
        raise ConfigError(
            "--save-profile needs workers with one processor, tensor-parallel size and --threads"
        )
    if any(worker.speculative_method for worker in workers):
        raise ConfigError(
            "--save-profile needs workers without --speculative-config, which is not simulated"
        )
    return cluster.model, workers


def merge_step_times(decoder: StepTimes, prefiller: StepTimes) -> StepTimes:
    """Each worker knows the steps that it ran: the decoder small ones, the prefiller large ones."""
    curve = dict(zip(decoder.tokens, decoder.layers_s, strict=True))
    for tokens, seconds in zip(prefiller.tokens, prefiller.layers_s, strict=True):
        if tokens > decoder.tokens[-1]:
            curve[tokens] = seconds
    # A prefill worker runs few short chunks, so its fit can understate them. A token costs no
    # less in a smaller step.
    token_s = curve[max(curve)] / max(curve)
    layers_s = (max(seconds, tokens * token_s) for tokens, seconds in curve.items())
    return replace(
        decoder,
        tokens=tuple(curve),
        layers_s=tuple(itertools.accumulate(layers_s, max)),
        attention_pair_s=prefiller.attention_pair_s,
        slowdowns=prefiller.slowdowns | decoder.slowdowns,
    )


def _link_speed(runs: list[Run]) -> LinkSpeed | None:
    """A line through the hand-overs' sizes and times, or else through zero."""
    breakdowns = (record.breakdown for run in runs for record in run.requests)
    moved = [b for b in breakdowns if b and b.kv_bytes and b.transfer_ms > 0]
    if not moved:
        return None
    sizes, seconds = [b.kv_bytes for b in moved], [b.transfer_ms / 1000 for b in moved]
    if max(sizes) >= 2 * min(sizes):
        byte_s, latency_s = linear_regression(sizes, seconds)
        if byte_s > 0 and latency_s >= 0:
            return LinkSpeed(latency_s=latency_s, bytes_per_s=1 / byte_s)
    return LinkSpeed(latency_s=0.0, bytes_per_s=sum(sizes) / sum(seconds))
