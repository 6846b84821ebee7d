"""Turns flags into the settings of each part, and refuses those that cannot be honoured."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from kvrelay.common.checkpoint.formats import Quantization, format_in_memory
from kvrelay.common.config import (
    DEFAULT_GPU_MEMORY_UTILIZATION,
    DEFAULT_LOCAL_PREFILL_TOKENS,
    DEFAULT_REBALANCE_WINDOW_S,
    ApiConfig,
    Budget,
    ClusterConfig,
    KvCacheDType,
    ModelInfo,
    Role,
    RunnerConfig,
)
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.costs import element_bytes
from kvrelay.common.models.cuts import Shard
from kvrelay.common.models.partition import check_parallel_size
from kvrelay.common.models.spec import DType, ModelSpec
from kvrelay.common.runner.pool_split import (
    PoolSplit,
    all_windowed,
    check_bounded_blocks,
    known_context,
)
from kvrelay.decode_node.policy import colocated_budget, decode_budget
from kvrelay.prefill_node.policy import prefill_budget
from kvrelay.settings.options import (
    DEFAULT_LINKS,
    DEFAULT_PARALLEL_SIZE,
    EngineOptions,
    ProxyOptions,
    WorkerOptions,
)
from kvrelay.settings.placement import Place
from kvrelay.settings.speculation import check_drafter, read_speculative_config

ROLES: tuple[Role, ...] = ("prefill", "decode", "colocated")
_BUDGET_FLAGS = ("max_num_seqs", "max_num_batched_tokens", "long_prefill_token_threshold")
_DTYPES: dict[str, DType | None] = {
    "auto": None,
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}
# With these, vLLM names a checkpoint's format. Each has the labels of the formats that it may mean.
_STORED_METHODS = {
    "compressed-tensors": ("FP8", "int4", "NVFP4", "MXFP4"),
    "fbgemm_fp8": ("FP8",),
    "modelopt": ("FP8", "NVFP4"),
    "modelopt_fp4": ("NVFP4",),
    "modelopt_mixed": ("FP8", "NVFP4"),
    "mxfp4": ("MXFP4",),
    **dict.fromkeys(("awq", "awq_marlin"), ("AWQ int4",)),
    **dict.fromkeys(("gptq", "gptq_marlin"), ("GPTQ int4",)),
}
_QUANTIZATIONS: dict[str | None, Quantization | None] = {
    None: None,
    "int8": "int8",
    "w8a8": "w8a8",
    "fp8": "fp8",
    **dict.fromkeys(_STORED_METHODS),
}
_KV_CACHE_DTYPES: dict[str, KvCacheDType] = {"auto": "auto", "fp8": "fp8", "fp8_e4m3": "fp8"}


def check_engine(engine: EngineOptions, worker: WorkerOptions, on_gpu: bool) -> None:
    """Refuses the engine flags that are wrong for any model, before one is downloaded."""
    if engine.quantization not in _QUANTIZATIONS:
        raise ConfigError(
            f"--quantization {engine.quantization} is not supported: use int8, w8a8 or fp8 with "
            "a 16-bit checkpoint. A quantized checkpoint needs no flag"
        )
    if engine.kv_cache_dtype not in _KV_CACHE_DTYPES:
        raise ConfigError(
            f"--kv-cache-dtype {engine.kv_cache_dtype} is not supported: use auto or fp8"
        )
    if engine.block_size not in [1 << i for i in range(9)]:
        raise ConfigError(f"--block-size must be a power of two up to 256, not {engine.block_size}")
    if not on_gpu and engine.gpu_memory_utilization is not None:
        raise ConfigError("--gpu-memory-utilization needs a GPU: on a CPU, use --num-blocks")
    if not 0 < gpu_memory_utilization(engine) <= 1:
        raise ConfigError("--gpu-memory-utilization must be above 0 and at most 1.")
    if not on_gpu and worker.max_links is not None:
        raise ConfigError("--max-links sets aside GPU memory, and these workers are on the CPU")
    if on_gpu and engine.threads is not None:
        raise ConfigError("--threads is for workers on the CPU: add --device cpu")
    _check_finite(step_timeout=worker.step_timeout, target_gap_ms=worker.target_gap_ms or 0.0)
    read_speculative_config(engine)


def budgets(engine: EngineOptions, worker: WorkerOptions, on_gpu: bool) -> dict[Role, Budget]:
    """A role's own flag wins over the general one, and that over the role's default."""
    defaults: dict[Role, Budget] = {
        "prefill": prefill_budget(on_gpu),
        "decode": decode_budget(on_gpu),
        "colocated": colocated_budget(on_gpu),
    }
    for role in defaults:
        for name in _BUDGET_FLAGS:
            for value in (getattr(engine, name), getattr(worker, f"{role}_{name}", None)):
                if value is not None:
                    defaults[role] = replace(defaults[role], **{name: value})
    if worker.target_gap_ms is not None:
        target_s = worker.target_gap_ms / 1000
        return {role: replace(budget, target_gap_s=target_s) for role, budget in defaults.items()}
    if engine.max_num_batched_tokens is not None:  # a chunk size that is given is the one used
        defaults["colocated"] = replace(defaults["colocated"], target_gap_s=0.0)
    return defaults


def for_auto(engine: EngineOptions, worker: WorkerOptions, on_gpu: bool) -> WorkerOptions:
    """Prefill workers that keep requests get a decode worker's slots, unless a flag says."""
    if engine.max_num_seqs or worker.prefill_max_num_seqs:
        return worker
    return replace(worker, prefill_max_num_seqs=decode_budget(on_gpu).max_num_seqs)


def worker_roles(counts: Mapping[Role, int | None]) -> list[Role]:
    """A count that is not given is one, unless only colocated workers are asked for."""
    prefill, decode, colocated = (counts[role] for role in ROLES)
    default = 0 if colocated and prefill is None and decode is None else 1
    filled = (default if prefill is None else prefill, default if decode is None else decode)
    roles = [r for r, n in zip(ROLES, (*filled, colocated or 0), strict=True) for _ in range(n)]
    if not roles:
        raise ConfigError("there would be no workers; to start a proxy alone, use `kvrelay proxy`")
    return roles


def given_parallel_size(engine: EngineOptions, worker: WorkerOptions, role: Role) -> int | None:
    """The size that a flag gives, if any. A role's own flag wins over the general one."""
    return getattr(worker, f"{role}_tensor_parallel_size", None) or engine.tensor_parallel_size


def parallel_size(engine: EngineOptions, worker: WorkerOptions, role: Role) -> int:
    return given_parallel_size(engine, worker, role) or DEFAULT_PARALLEL_SIZE


def gpu_memory_utilization(engine: EngineOptions) -> float:
    given = engine.gpu_memory_utilization
    return DEFAULT_GPU_MEMORY_UTILIZATION if given is None else given


def max_links(worker: WorkerOptions, peers: int) -> int:
    """The KV links that a worker with this many known peers leaves GPU memory for."""
    return worker.max_links or max(DEFAULT_LINKS, peers)


def check_sized_roles(worker: WorkerOptions, roles: Collection[Role]) -> None:
    """Refuses a parallel size for a role with no workers, where no other worker can join.

    Such a flag would have no effect, since a worker that changes role keeps its size.
    """
    for role in ROLES:
        if role not in roles and getattr(worker, f"{role}_tensor_parallel_size", None):
            raise ConfigError(
                f"--{role}-tensor-parallel-size is for {role} workers, and there are none. "
                "--tensor-parallel-size is for all"
            )


def check_parallel_sizes(
    spec: ModelSpec, engine: EngineOptions, worker: WorkerOptions, roles: Iterable[Role]
) -> None:
    for role in roles:
        prefix = f"{role}-" if getattr(worker, f"{role}_tensor_parallel_size", None) else ""
        size = parallel_size(engine, worker, role)
        check_parallel_size(spec, size, f"--{prefix}tensor-parallel-size")


def model_check(
    engine: EngineOptions, worker: WorkerOptions, all_gpus: int = 1
) -> Callable[[ModelInfo], None] | None:
    """Refuses a model that these flags do not fit. None: they fit any.

    It checks every role's parallel size, since a worker reserves memory for its peers' ranks.
    """
    asked = read_speculative_config(engine)

    def check(model: ModelInfo) -> None:
        spec = model.spec
        check_parallel_size(spec, all_gpus, "--gpus all: a parallel size of")
        check_parallel_sizes(spec, engine, worker, ROLES)
        check_quantization(spec, engine)
        check_bounded_flag(spec, engine)
        if asked:
            check_drafter(asked, model)

    sizes = (parallel_size(engine, worker, role) for role in ROLES)
    depends = engine.quantization or engine.num_bounded_blocks or max(all_gpus, *sizes) > 1
    return check if depends or (asked and asked.model) else None


def check_bounded_flag(spec: ModelSpec, engine: EngineOptions) -> None:
    context = known_context(spec, engine.max_model_len, engine.num_blocks, engine.block_size)
    check_bounded_blocks(spec, engine.num_bounded_blocks, context, engine.block_size)


def quantization(engine: EngineOptions) -> Quantization | None:
    return _QUANTIZATIONS[engine.quantization]


def check_quantization(spec: ModelSpec, engine: EngineOptions) -> None:
    format_in_memory(spec.weight_format, quantization(engine))
    meant, label = _STORED_METHODS.get(engine.quantization or ""), spec.weight_format.label
    if meant and set(meant).isdisjoint((label or "").split(" and ")):
        advice = "Leave the flag out" if label else "--quantization fp8 quantizes it while it loads"
        raise ConfigError(
            f"--quantization {engine.quantization} names a checkpoint's format, and this one is "
            f"{f'in {label}' if label else 'not quantized'}. {advice}"
        )


def _made_at_load(spec: ModelSpec, engine: EngineOptions) -> Quantization | None:
    """None also where the flag asks for what the checkpoint is in already."""
    stored, asked = spec.weight_format, quantization(engine)
    return None if format_in_memory(stored, asked) is stored else asked


def gpu_kv_element_bytes(spec: ModelSpec, engine: EngineOptions) -> int:
    dtype, cache = element_types(spec, engine)
    return element_bytes(dtype if cache == "auto" else cache)


def pool_split(
    spec: ModelSpec,
    engine: EngineOptions,
    roles: Collection[Budget],
    size: int,
    kv_element_bytes: int,
) -> PoolSplit:
    """How a rank of a worker that is only planned would split its memory."""
    pools, block = spec.pools, (Shard(0, size), engine.block_size, kv_element_bytes)
    return PoolSplit(
        block_bytes=pools.paged_block_bytes(*block),
        bounded_block_bytes=pools.bounded_block_bytes(*block),
        retention=pools.retention,
        block_size=engine.block_size,
        context=engine.max_model_len or spec.max_positions,
        context_is_given=engine.max_model_len is not None,
        max_rows=max(budget.max_running for budget in roles),
        max_step_tokens=max(budget.max_num_batched_tokens for budget in roles),
        equal_pools=engine.num_blocks is not None and all_windowed(spec),
    )


def element_types(spec: ModelSpec, engine: EngineOptions) -> tuple[DType, KvCacheDType]:
    return _DTYPES[engine.dtype] or spec.checkpoint_dtype, _KV_CACHE_DTYPES[engine.kv_cache_dtype]


def runner_config(
    model: ModelInfo, engine: EngineOptions, place: Place, roles: list[Budget], reserved_bytes: int
) -> RunnerConfig:
    """Rank 0's config. It has room for every role's budget, so a role change rebuilds nothing."""
    check_quantization(model.spec, engine)
    asked = read_speculative_config(engine)
    return RunnerConfig(
        model=model,
        device=place.device,
        dtype=_DTYPES[engine.dtype],
        kernels=engine.kernels,
        block_size=engine.block_size,
        num_blocks=engine.num_blocks,
        num_bounded_blocks=engine.num_bounded_blocks,
        max_model_len=engine.max_model_len,
        max_rows=max(budget.max_running for budget in roles),
        max_step_tokens=max(budget.max_num_batched_tokens for budget in roles),
        threads=place.threads if engine.threads is None else engine.threads,
        gpu_memory_utilization=gpu_memory_utilization(engine),
        workers_on_device=place.workers_on_device,
        reserved_bytes=reserved_bytes,
        enforce_eager=engine.enforce_eager,
        deterministic=engine.deterministic,
        compile=engine.compile,
        shard=Shard(0, len(place.devices)),
        # An FP8 checkpoint's workers are alike, whether or not they were given the flag.
        quantization=_made_at_load(model.spec, engine),
        kv_cache_dtype=_KV_CACHE_DTYPES[engine.kv_cache_dtype],
        max_drafts=asked.num_speculative_tokens if asked else 0,
    )


def check_proxy(proxy: ProxyOptions) -> None:
    if proxy.local_prefill_tokens is not None and proxy.disaggregate != "auto":
        raise ConfigError("--local-prefill-tokens needs --disaggregate auto")
    if proxy.rebalance_window is not None and not proxy.rebalance:
        raise ConfigError("--rebalance-window needs --rebalance")
    if proxy.more_api_keys and proxy.api_key is None:
        raise ConfigError("give every key after --api-key")
    if not all(key.strip() for key in api_keys(proxy)):
        raise ConfigError("--api-key is empty")
    _check_finite(
        rebalance_window=proxy.rebalance_window or 0.0,
        worker_timeout=proxy.worker_timeout,
        no_worker_timeout=proxy.no_worker_timeout,
    )
    read_template(proxy.chat_template)


def api_keys(proxy: ProxyOptions) -> list[str]:
    return [] if proxy.api_key is None else [proxy.api_key, *(proxy.more_api_keys or ())]


def cluster_config(
    model: ModelInfo, proxy: ProxyOptions, expected: dict[Role, int]
) -> ClusterConfig:
    return ClusterConfig(
        model=model,
        expected=expected,
        kv_transport=None if proxy.kv_transport == "auto" else proxy.kv_transport,
        disaggregate=proxy.disaggregate,
        routing=proxy.routing,
        rebalance=proxy.rebalance,
        max_requests=proxy.max_requests,
        max_tries=proxy.max_tries,
        worker_timeout_s=proxy.worker_timeout,
        no_worker_timeout_s=proxy.no_worker_timeout,
        local_prefill_tokens=proxy.local_prefill_tokens or DEFAULT_LOCAL_PREFILL_TOKENS,
        keep_short_prompts=proxy.local_prefill_tokens is None,
        rebalance_window_s=proxy.rebalance_window or DEFAULT_REBALANCE_WINDOW_S,
    )


def api_config(model: ModelInfo, proxy: ProxyOptions) -> ApiConfig:
    return ApiConfig(
        model=model,
        served_model_names=tuple(proxy.served_model_name or [model.name]),
        api_key=proxy.api_key,
        more_api_keys=tuple(proxy.more_api_keys or ()),
        chat_template=read_template(proxy.chat_template),
    )


def read_template(given: str | None) -> str | None:
    if given is None or (not os.path.exists(given) and ("{{" in given or "{%" in given)):
        return given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise ConfigError(f"--chat-template: cannot read {given!r}: {reason}") from None


def _check_finite(**numbers: float) -> None:
    for name, value in numbers.items():
        if not math.isfinite(value):
            raise ConfigError(f"--{name.replace('_', '-')} must be a finite number")
