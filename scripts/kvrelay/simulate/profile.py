"""A profile: the step times, pool and link of real workers, saved for simulations."""

import re
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.common.config import ModelInfo
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.costs import token_kv_elements
from kvrelay.common.protocol.request import Count
from kvrelay.common.protocol.step_times import StepTimes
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

    def __init__(self, profile: Profile, info: ModelInfo, threads: int | None) -> None:
        elements = token_kv_elements(info.spec)
        if _short_name(profile.model) != _short_name(info.name):
            raise ConfigError(f"the profile is of {profile.model}, not of {info.name}")
        if profile.token_bytes not in (elements, 2 * elements, 4 * elements):
            raise ConfigError(f"the profile is of another model named {profile.model}: KV differs")
        self.on_gpu = profile.on_gpu
        self.name = profile.processor
        self.cores = 0 if profile.on_gpu else profile.cores
        self._profile, self._threads = profile, threads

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
            pool_tokens=profile.pool_tokens,
            token_bytes=profile.token_bytes,
            link=profile.link,
            threads=threads,
            lends_cores=lends,
        )

    def is_roomy(self, model: WorkerModel, size: int) -> bool:
        return True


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
