"""Named GPUs: step times and pool sizes from published peak rates and stated efficiencies."""

from dataclasses import dataclass
from types import MappingProxyType

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.caches import LatentCache, PagedCache
from kvrelay.common.models.costs import (
    StepCosts,
    Steps,
    element_bytes,
    token_kv_elements,
    weight_bytes,
)
from kvrelay.common.models.cuts import WHOLE, Shard
from kvrelay.common.models.partition import parallel_sizes
from kvrelay.common.models.spec import ModelSpec
from kvrelay.common.protocol.step_times import StepTimes
from kvrelay.common.runner.pool_split import PoolSplit
from kvrelay.common.transfer.sizes import worker_link_reserve_bytes
from kvrelay.settings import configs
from kvrelay.settings.options import EngineOptions, WorkerOptions
from kvrelay.simulate.machine import LinkSpeed, WindowTimes, WorkerModel

# The fractions of the peak rates that steps are taken to reach.
MATMUL_EFFICIENCY = 0.6
ATTENTION_EFFICIENCY = 0.4
MEMORY_EFFICIENCY = 0.8
INTERCONNECT_EFFICIENCY = 0.7

STEP_S = 200e-6
LAYER_S = 25e-6  # between a layer's kernels
SAMPLE_S = 2e-6
ALL_REDUCE_S = 12e-6  # whatever its size. A layer has two
TRANSFER_S = 500e-6
LINK_BYTES_PER_S = 100e9  # the most that a rank link's few SMs move
GPUS_PER_HOST = 8
NETWORK_BYTES_PER_S = 50e9  # each GPU's own 400 Gb/s

# What a rank sets aside beside its weights. The modules that decide this import torch, so a test
# holds these to `GpuPlanner`.
_RANK_BYTES = (768 + 384 + 1024) << 20
_ALL_REDUCE_BYTES = 1 << 30
_PLENTY_TOKENS = 1 << 22
_ROOMY_FRACTION = 0.1

_CURVE_TOKENS = tuple(sorted({n << shift for n in (1, 3) for shift in range(14)}))


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_mib: int
    flops: float  # a second, dense and in 16 bits
    memory_bytes_per_s: float
    interconnect_bytes_per_s: float  # one way, to another GPU of its host


GPUS = MappingProxyType(
    {
        "h100": Gpu("H100", 81_559, 989e12, 3.35e12, 450e9),
        "h200": Gpu("H200", 143_771, 989e12, 4.8e12, 450e9),
        "a100": Gpu("A100", 81_920, 312e12, 2.039e12, 300e9),
        "l40s": Gpu("L40S", 46_068, 362e12, 864e9, 32e9),
    }
)


class NamedGpu:
    """Implements `Machine`."""

    on_gpu = True
    cores = 0

    def __init__(
        self, gpu: Gpu, spec: ModelSpec, engine: EngineOptions, worker: WorkerOptions
    ) -> None:
        self.name = gpu.name
        self._gpu, self._spec, self._engine, self._worker = gpu, spec, engine, worker
        self._dtype, _ = configs.element_types(spec, engine)
        if self._dtype == "float32":
            raise ConfigError(f"the rates of {gpu.name} are for 16 bits: add --dtype bfloat16")
        self._quantization = configs.quantization(engine)
        self._costs = StepCosts(spec, self._dtype, self._quantization)
        self._kv_bytes = configs.gpu_kv_element_bytes(spec, engine)
        self._budget_bytes = int((gpu.memory_mib << 20) * configs.gpu_memory_utilization(engine))

    def parallel_sizes(self) -> list[int]:
        return [size for size in parallel_sizes(self._spec) if size <= GPUS_PER_HOST]

    def worker(self, size: int, workers: int, ranks: int) -> WorkerModel:
        peak = self._gpu.interconnect_bytes_per_s if ranks <= GPUS_PER_HOST else NETWORK_BYTES_PER_S
        rank_bytes_per_s = min(LINK_BYTES_PER_S, INTERCONNECT_EFFICIENCY * peak)
        senders = min(size, self._spec.kv_heads.units)
        engine, split, room_bytes = self._engine, self._split(size), self._room_bytes(size, workers)
        bounded = split.planned_bounded(room_bytes, engine.num_blocks, engine.num_bounded_blocks)
        paged_tokens = (room_bytes - split.size_bytes(0, bounded)) // self._token_bytes(size)
        if paged_tokens > _PLENTY_TOKENS and not engine.num_blocks:
            plenty = _PLENTY_TOKENS // engine.block_size
            bounded = split.planned_bounded(room_bytes, plenty, engine.num_bounded_blocks)
        return WorkerModel(
            step_times=self._step_times(size),
            window_times=self._window_times(size),
            pool_tokens=max(0, min(paged_tokens, _PLENTY_TOKENS)),
            token_bytes=self._token_bytes(1),
            bounded_blocks=bounded,
            bounded_block_bytes=self._split(1).bounded_block_bytes,
            link=LinkSpeed(latency_s=TRANSFER_S, bytes_per_s=senders * rank_bytes_per_s),
        )

    def is_roomy(self, model: WorkerModel, size: int) -> bool:
        pool_bytes = model.pool_tokens * self._token_bytes(size)
        pool_bytes += self._split(size).size_bytes(0, model.bounded_blocks)
        plenty = model.pool_tokens >= _PLENTY_TOKENS
        return plenty or pool_bytes >= _ROOMY_FRACTION * self._budget_bytes

    def _token_bytes(self, size: int) -> int:
        return self._kv_bytes * token_kv_elements(self._spec, size)

    def _split(self, size: int) -> PoolSplit:
        roles = configs.budgets(self._engine, self._worker, on_gpu=True).values()
        return configs.pool_split(self._spec, self._engine, roles, size, self._kv_bytes)

    def _room_bytes(self, size: int, workers: int) -> int:
        """For a rank's pools."""
        link_bytes = worker_link_reserve_bytes(
            self._spec, size, {1, size}, self._engine.block_size, self._kv_bytes
        )
        return (
            self._budget_bytes
            - weight_bytes(self._spec, self._dtype, self._quantization, size)
            - _RANK_BYTES
            - _ALL_REDUCE_BYTES * (size > 1)
            - link_bytes * configs.max_links(self._worker, workers - 1)
        )

    def _step_times(self, size: int) -> StepTimes:
        """Matrices cost the longer of reading and multiplying. Attention adds to that."""
        gpu, costs = self._gpu, self._costs
        matmul_flops = size * gpu.flops * MATMUL_EFFICIENCY
        rank_bytes_per_s = gpu.memory_bytes_per_s * MEMORY_EFFICIENCY

        def layers_s(tokens: int) -> float:
            step = _step(tokens=tokens)
            read_s = costs.weight_bytes_read(step) / (size * rank_bytes_per_s)
            between_s = len(self._spec.layers) * (LAYER_S + 2 * self._all_reduce_s(tokens, size))
            return STEP_S + between_s + max(read_s, costs.flops(step) / matmul_flops)

        head_bytes = costs.weight_bytes_read(_step(sampled=1)) - costs.weight_bytes_read(_step())
        state_s = costs.state_bytes_moved(_step(sampled=1)) / (size * rank_bytes_per_s)
        # With no tokens in it, a step's windows hold no keys, so only full attention is counted.
        context_token_s, pair_s = self._attention_s(0, self._spec.pools.paged, size)
        return StepTimes(
            tokens=_CURVE_TOKENS,
            layers_s=tuple(map(layers_s, _CURVE_TOKENS)),
            head_s=head_bytes / (size * rank_bytes_per_s),
            sample_s=SAMPLE_S + state_s + costs.flops(_step(sampled=1)) / matmul_flops,
            context_token_s=context_token_s,
            attention_pair_s=pair_s,
        )

    def _window_times(self, size: int) -> WindowTimes | None:
        if not isinstance(cache := self._spec.pools.bounded, PagedCache):
            return None
        (all_token_s, all_pair_s), (token_s, pair_s) = (
            self._attention_s(tokens, cache, size) for tokens in (1, 0)
        )
        return WindowTimes(
            window=cache.window,
            context_token_s=all_token_s - token_s,
            attention_pair_s=all_pair_s - pair_s,
        )

    def _attention_s(
        self, tokens: int, cache: PagedCache | LatentCache, size: int
    ) -> tuple[float, float]:
        """What one key adds to a step of so many tokens: to read it, and to multiply by it."""
        gpu, costs, keyed = self._gpu, self._costs, _step(tokens=tokens, keys=1)
        rank_share = cache.token_elements(Shard(0, size)) / cache.token_elements(WHOLE)
        read_bytes = costs.kv_elements_read(keyed) * self._kv_bytes * rank_share
        flops = costs.flops(keyed) - costs.flops(_step(tokens=tokens))
        return (
            read_bytes / (gpu.memory_bytes_per_s * MEMORY_EFFICIENCY),
            flops / (size * gpu.flops * ATTENTION_EFFICIENCY),
        )

    def _all_reduce_s(self, tokens: int, size: int) -> float:
        if size == 1:
            return 0.0
        size_bytes = tokens * self._spec.hidden_size * element_bytes(self._dtype)
        bytes_per_s = self._gpu.interconnect_bytes_per_s * INTERCONNECT_EFFICIENCY
        return ALL_REDUCE_S + 2 * (size - 1) / size * size_bytes / bytes_per_s


def _step(tokens: int = 0, sampled: int = 0, keys: int = 0) -> Steps:
    return Steps(count=1, tokens=tokens, sampled=sampled, attention_pairs=keys, kv_tokens_read=keys)
