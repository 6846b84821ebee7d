"""Decides how many blocks each of a worker's pools has, and how long a context they allow."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from kvrelay.common.config import RunnerConfig
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.costs import weight_bytes
from kvrelay.common.models.partition import check_parallel_size, parallel_sizes
from kvrelay.common.models.spec import DType
from kvrelay.common.runner.pool_split import PoolSplit, all_windowed, check_bounded_blocks

HOST_POOL_BYTES = 768 << 20

# A process's CUDA context, libraries and graph executables lie outside torch's allocator. The
# GPU's free memory cannot measure them while other workers start, so they get an allowance.
CONTEXT_BYTES = 768 << 20
GRAPH_BYTES = 8 << 20  # for each padded batch size, and each bucket of tokens
# For fragmentation by shapes that were not profiled, and for penalties over long contexts.
HEADROOM_BYTES = 384 << 20

# The worker and the proxy keep a record of each block, so a small model does not fill a large
# GPU. Without --num-blocks, its pool stops at the lower of these, or at a few contexts if more.
PLENTY_TOKENS = 1 << 22
PLENTY_BLOCKS = 1 << 19
_LEAST_CONTEXTS = 4

_MAX_SLOTS = 2**31 - 1  # slots are int32
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True, slots=True)
class PoolSize:
    num_blocks: int
    max_model_len: int
    notices: tuple[str, ...] = ()
    bounded_blocks: int = 0


def wanted_context(config: RunnerConfig) -> int:
    """The longest sequence, if the pool allows it."""
    return config.max_model_len or config.model.spec.max_positions


def host_memory_bytes() -> int:
    """The machine's memory, or its container's limit if that is less."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        try:
            limits.append(int(Path(path).read_text()))
        except (OSError, ValueError):  # no such file, or "max"
            continue
    return min(limits)


def host_budget_bytes(config: RunnerConfig) -> int:
    return host_memory_bytes() // config.workers_on_device


def gpu_budget_bytes(config: RunnerConfig) -> int:
    total_bytes = torch.cuda.mem_get_info(config.device)[1]
    return int(total_bytes * config.gpu_memory_utilization / config.workers_on_device)


def check_weights_fit(config: RunnerConfig, dtype: DType, budget_bytes: int) -> None:
    """Refuse before loading what could only end in an out-of-memory failure."""
    spec, quantization, size = config.model.spec, config.quantization, config.shard.size
    check_parallel_size(spec, size)
    size_bytes = weight_bytes(spec, dtype, quantization, size)
    if size_bytes <= budget_bytes:
        return
    remedies = []
    # Ranks on a CPU would share the same memory.
    for more in parallel_sizes(spec) if config.device != "cpu" else ():
        if (part_bytes := weight_bytes(spec, dtype, quantization, more)) < budget_bytes:
            remedies.append(f"--tensor-parallel-size {more} ({_size(part_bytes)} a GPU)")
            break
    if not quantization and not spec.weight_format.label:
        remedies.append(f"--quantization int8 ({_size(weight_bytes(spec, dtype, 'int8', size))})")
    remedies += ["fewer workers on the device", "or a smaller model"]
    form = quantization or spec.weight_format.label or dtype
    each, whose = (f" on each of {size} ranks", "rank") if size > 1 else ("", "worker")
    raise ConfigError(
        f"The weights of {config.model.name} take {_size(size_bytes)} in {form}{each}, but this "
        f"{whose}'s share of the memory of {config.device} is {_size(budget_bytes)}. "
        f"Try {', '.join(remedies)}."
    )


def check_drafter_fits(
    config: RunnerConfig, model_bytes: int, drafter_bytes: int, budget_bytes: int
) -> None:
    if model_bytes + drafter_bytes > budget_bytes:
        raise ConfigError(
            f"The weights of {config.model.name} take {_size(model_bytes)} and its draft model "
            f"needs {_size(drafter_bytes)}, but this worker's share of the memory of "
            f"{config.device} is {_size(budget_bytes)}. In --speculative-config, try a smaller or "
            "quantized draft model, or the method ngram."
        )


def size_host_pool(
    config: RunnerConfig, block_bytes: int, bounded_block_bytes: int = 0
) -> PoolSize:
    split = _split(config, max(1, block_bytes), bounded_block_bytes)
    num_blocks, bounded_blocks = config.num_blocks, config.num_bounded_blocks
    room_bytes = host_budget_bytes(config)
    if num_blocks is None:
        given_bytes = split.size_bytes(0, bounded_blocks or 0)
        context_bytes = split.size_bytes(split.context_blocks, 0)
        if bounded_blocks is None:
            context_bytes = split.full_context_bytes()
        room_bytes = given_bytes + max(HOST_POOL_BYTES, min(context_bytes, room_bytes // 4))
        num_blocks = max(1, split.paged_blocks(room_bytes, bounded_blocks))
        num_blocks = min(num_blocks, config.max_rows * split.context_blocks)
    bounded_blocks = bounded_blocks or split.bounded_blocks(room_bytes, num_blocks)
    size_bytes, memory_bytes = split.size_bytes(num_blocks, bounded_blocks), host_memory_bytes()
    if (flags := _given_flags(config)) and size_bytes > memory_bytes:
        raise ConfigError(
            f"{flags} takes {_size(size_bytes)}, but this host has {_size(memory_bytes)} of memory."
        )
    return _fit_context(config, num_blocks, bounded_blocks, "--num-blocks")


def size_gpu_pool(
    config: RunnerConfig,
    block_bytes: int,
    bounded_block_bytes: int,
    working_bytes: int,
    num_graphs: int,
) -> PoolSize:
    """`working_bytes` is the most that torch held in this process without the pools.

    The size follows from the GPU's total and this process's own use. Free memory, which moves
    while other workers start, only decides whether to refuse.
    """
    split, budget_bytes = _split(config, block_bytes, bounded_block_bytes), gpu_budget_bytes(config)
    later_bytes = num_graphs * GRAPH_BYTES + HEADROOM_BYTES + config.reserved_bytes
    later_bytes += bounded_block_bytes  # the links load their kernels by copying one block
    other_bytes = working_bytes + CONTEXT_BYTES + later_bytes
    room_bytes = budget_bytes - other_bytes
    num_blocks = config.num_blocks or min(
        split.paged_blocks(room_bytes, config.num_bounded_blocks),
        _plenty_blocks(config),
        _MAX_SLOTS // config.block_size,
    )
    bounded_blocks = config.num_bounded_blocks or split.bounded_blocks(room_bytes, num_blocks)
    size_bytes = split.size_bytes(num_blocks, bounded_blocks)
    if not num_blocks or size_bytes > room_bytes:
        raise ConfigError(
            f"This worker's share of {config.device} is {_size(budget_bytes)}. Weights, "
            f"steps, links and any draft model need {_size(other_bytes)} of it, which "
            f"leaves no room for {_given_flags(config) or 'a KV pool'}. Raise "
            "--gpu-memory-utilization, or lower --max-num-batched-tokens or --max-num-seqs."
        )
    free_bytes = torch.cuda.mem_get_info(config.device)[0]
    held_bytes = torch.cuda.memory_reserved(config.device)
    needed_bytes = size_bytes + working_bytes - held_bytes + later_bytes
    if needed_bytes > free_bytes:
        raise ConfigError(
            f"This worker needs {_size(needed_bytes)} more of {config.device}, but other programs "
            f"leave {_size(free_bytes)} free. Stop them, or lower --gpu-memory-utilization."
        )
    flag = "--gpu-memory-utilization" if config.num_blocks is None else "--num-blocks"
    return _fit_context(config, num_blocks, bounded_blocks, flag)


def _split(config: RunnerConfig, block_bytes: int, bounded_block_bytes: int) -> PoolSplit:
    return PoolSplit(
        block_bytes=block_bytes,
        bounded_block_bytes=bounded_block_bytes,
        retention=config.model.spec.pools.retention if bounded_block_bytes else None,
        block_size=config.block_size,
        context=wanted_context(config),
        context_is_given=config.max_model_len is not None,
        max_rows=config.max_rows,
        max_step_tokens=config.max_step_tokens,
        equal_pools=config.num_blocks is not None and all_windowed(config.model.spec),
    )


def _given_flags(config: RunnerConfig) -> str:
    counts = {"--num-blocks": config.num_blocks, "--num-bounded-blocks": config.num_bounded_blocks}
    return " with ".join(f"{flag} {count}" for flag, count in counts.items() if count is not None)


def _plenty_blocks(config: RunnerConfig) -> int:
    context_blocks = -(-wanted_context(config) // config.block_size)
    return max(
        min(PLENTY_TOKENS // config.block_size, PLENTY_BLOCKS), _LEAST_CONTEXTS * context_blocks
    )


def _fit_context(config: RunnerConfig, num_blocks: int, bounded_blocks: int, flag: str) -> PoolSize:
    """`flag` is the setting that would make the paged pool larger."""
    capacity, wanted = num_blocks * config.block_size, wanted_context(config)
    if capacity > _MAX_SLOTS:
        raise ConfigError(f"A KV pool holds at most {_MAX_SLOTS} tokens. Lower --num-blocks.")
    if bounded_blocks * config.block_size > _MAX_SLOTS:
        most = _MAX_SLOTS // config.block_size
        raise ConfigError(f"--num-bounded-blocks must be at most {most}.")
    spec, context = config.model.spec, min(wanted, capacity)
    check_bounded_blocks(spec, config.num_bounded_blocks, context, config.block_size)
    if wanted <= capacity:
        return PoolSize(num_blocks, wanted, (), bounded_blocks)
    if config.max_model_len is not None:
        raise ConfigError(
            f"The KV pool holds {capacity} tokens, which is too few for --max-model-len {wanted}. "
            f"Lower that, or raise {flag}."
        )
    notice = (
        f"The context is {capacity} tokens, which is what the KV pool holds, and not the model's "
        f"{wanted}. Raise {flag} for more."
    )
    return PoolSize(num_blocks, capacity, (notice,), bounded_blocks)


def _size(size_bytes: int) -> str:
    if size_bytes < 1 << 30:
        return f"{size_bytes / (1 << 20):.1f} MiB"
    return f"{size_bytes / (1 << 30):.1f} GiB"
