"""A profile: the step times, pool and link of real workers, saved for simulations."""

import re
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from kvrelay.common.config import ModelInfo
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.costs import token_kv_elements
from kvrelay.common.models.cuts import WHOLE
from kvrelay.common.protocol.request import Count
from kvrelay.common.protocol.step_times import StepTimes
from kvrelay.common.runner.pool_split import PoolSplit
from kvrelay.settings import configs
from kvrelay.settings.options import EngineOptions, WorkerOptions
from kvrelay.simulate.machine import LinkSpeed, WorkerModel

PROFILE_VERSION = 1


class Profile(Struct, frozen=True, kw_only=True):
    """Files of version 1 must open in every later release, so a new field needs a default."""

    profile_version: int = PROFILE_VERSION
    model: str
    processor: str
    on_gpu: bool
    tensor_parallel_size: Count
    threads: Count  # of each rank, when `step_times` was measured
    cores: Count  # that the host's workers had between them
    pool_tokens: Count
    token_bytes: Count
    step_times: StepTimes
    link: LinkSpeed | None = None  # None: no KV was moved while it was taken
    bounded_pool_bytes: Annotated[int, Meta(ge=0)] = 0  # the smallest pool of windows or states


class _Header(Struct):
    profile_version: int


def load_profile(path: Path) -> Profile:
    try:
        data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        version = msgspec.json.decode(data, type=_Header).profile_version
        if version != PROFILE_VERSION:
            raise ConfigError(
                f"{path} has profile version {version}, and this release reads version "
                f"{PROFILE_VERSION}: open it with a later one"
            )
        profile = msgspec.json.decode(data, type=Profile)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ConfigError(
            f"{path} is not a profile from `kvrelay bench --save-profile`: {error}"
        ) from None
    times = profile.step_times
    if min([*times.layers_s, *times.slowdowns.values()]) <= 0:
        raise ConfigError(f"{path} is damaged: its `layers_s` and `slowdowns` must be above 0")
    return profile


class Profiled:
    """Implements `Machine`. Every worker is like the one that was measured."""

    def __init__(
        self, profile: Profile, info: ModelInfo, engine: EngineOptions, worker: WorkerOptions
    ) -> None:
        spec, pools = info.spec, info.spec.pools
        paged_elements = elements = token_kv_elements(spec)
        # A profile from before windows had a pool of their own counts them in every token.
        one_pool = pools.retention and pools.retention.window and not profile.bounded_pool_bytes
        if one_pool:
            elements += pools.bounded_block_bytes(WHOLE, block_size=1, element_bytes=1)
        if _short_name(profile.model) != _short_name(info.name):
            raise ConfigError(f"the profile is of {profile.model}, not of {info.name}")
        if profile.token_bytes not in (elements, 2 * elements, 4 * elements):
            raise ConfigError(f"the profile is of another model named {profile.model}: KV differs")
        self.on_gpu = profile.on_gpu
        self.name = profile.processor
        self.cores = 0 if profile.on_gpu else profile.cores
        self._profile, self._threads = profile, engine.threads

        kv_bytes, roles = (
            profile.token_bytes // elements,
            configs.budgets(engine, worker, self.on_gpu),
        )
        split = configs.pool_split(spec, engine, roles.values(), 1, kv_bytes)
        self._token_bytes = paged_elements * kv_bytes
        self._bounded_block_bytes = split.bounded_block_bytes
        self._bounded_blocks = engine.num_bounded_blocks or _bounded_blocks(profile, split, engine)
        self._pool_tokens = profile.pool_tokens
        if one_pool:
            paged_bytes = profile.pool_tokens * profile.token_bytes
            paged_bytes -= split.size_bytes(0, self._bounded_blocks)
            self._pool_tokens = max(0, paged_bytes) // self._token_bytes

    def parallel_sizes(self) -> list[int]:
        return [self._profile.tensor_parallel_size]

    def worker(self, size: int, workers: int, ranks: int) -> WorkerModel:
        profile = self._profile
        lends = not self.on_gpu and self._threads is None and size == 1 and workers > 1
        threads = self._threads or (profile.cores if lends else max(1, profile.cores // ranks))
        if self.on_gpu:
            threads = profile.threads
        elif self._threads and threads * ranks > profile.cores:
            raise ConfigError(
                f"{ranks} ranks with --threads {threads} need more than the profile's "
                f"{profile.cores} cores, and threads that take turns are not simulated"
            )
        elif threads > profile.threads:
            raise ConfigError(
                f"the profile's workers had --threads {profile.threads}, so it cannot tell their "
                f"speed on {threads}: give --threads {profile.threads}, or take another profile"
            )
        return WorkerModel(
            step_times=_on_fewer_threads(profile.step_times, threads, profile.threads),
            pool_tokens=self._pool_tokens,
            token_bytes=self._token_bytes,
            bounded_blocks=self._bounded_blocks,
            bounded_block_bytes=self._bounded_block_bytes,
            link=profile.link,
            threads=threads,
            lends_cores=lends,
        )

    def is_roomy(self, model: WorkerModel, size: int) -> bool:
        return True


def _bounded_blocks(profile: Profile, split: PoolSplit, engine: EngineOptions) -> int:
    """Those that were measured, though in blocks of this simulation's size."""
    if engine.num_blocks:
        return split.suited_bounded(engine.num_blocks)
    if not (profile.bounded_pool_bytes and split.retention):
        return split.planned_bounded(profile.pool_tokens * profile.token_bytes, None, None)
    least = split.least_bounded(profile.pool_tokens // engine.block_size)
    return max(profile.bounded_pool_bytes // split.bounded_block_bytes, least)


def _short_name(model: str) -> str:
    """Equal for a name on the hub and for a folder that is named after it."""
    return re.split(r"/|--", model.rstrip("/"))[-1].lower()


def _on_fewer_threads(times: StepTimes, threads: int, of: int) -> StepTimes:
    if threads == of:
        return times
    factor = times.slowdown(threads, of)
    terms = ("head_s", "sample_s", "context_token_s", "attention_pair_s")
    return replace(
        times,
        layers_s=tuple(factor * seconds for seconds in times.layers_s),
        slowdowns={},
        **{term: factor * getattr(times, term) for term in terms},
    )
