"""Named GPUs: step times and pool sizes from published peak rates and stated efficiencies."""

from dataclasses import dataclass
from types import MappingProxyType

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.costs import (
    StepCosts,
    Steps,
    element_bytes,
    token_kv_elements,
    weight_bytes,
)
from kvrelay.common.models.partition import parallel_sizes
from kvrelay.common.models.spec import ModelSpec
from kvrelay.common.protocol.step_times import StepTimes
from kvrelay.settings import configs
from kvrelay.settings.options import EngineOptions, WorkerOptions
from kvrelay.simulate.machine import LinkSpeed, WorkerModel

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
_STAGING_BYTES = _COMMUNICATOR_BYTES = 128 << 20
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
        self._gpu, self._spec, self._worker = gpu, spec, worker
        self._dtype, cache = configs.element_types(spec, engine)
        if self._dtype == "float32":
            raise ConfigError(f"the rates of {gpu.name} are for 16 bits: add --dtype bfloat16")
        self._quantization = configs.quantization(engine)
        self._costs = StepCosts(spec, self._dtype, self._quantization)
        self._kv_bytes = element_bytes(self._dtype if cache == "auto" else cache)
        self._budget_bytes = int((gpu.memory_mib << 20) * configs.gpu_memory_utilization(engine))

    def parallel_sizes(self) -> list[int]:
        return [size for size in parallel_sizes(self._spec) if size <= GPUS_PER_HOST]

    def worker(self, size: int, workers: int, ranks: int) -> WorkerModel:
        peak = self._gpu.interconnect_bytes_per_s if ranks <= GPUS_PER_HOST else NETWORK_BYTES_PER_S
        rank_bytes_per_s = min(LINK_BYTES_PER_S, INTERCONNECT_EFFICIENCY * peak)
        senders = min(size, self._spec.kv_heads.units)
        return WorkerModel(
            step_times=self._step_times(size),
            pool_tokens=self._pool_tokens(size, workers),
            token_bytes=self._token_bytes(1),
            link=LinkSpeed(latency_s=TRANSFER_S, bytes_per_s=senders * rank_bytes_per_s),
        )

    def is_roomy(self, model: WorkerModel, size: int) -> bool:
        pool_bytes = model.pool_tokens * self._token_bytes(size)
        plenty = model.pool_tokens >= _PLENTY_TOKENS
        return plenty or pool_bytes >= _ROOMY_FRACTION * self._budget_bytes

    def _token_bytes(self, size: int) -> int:
        return self._kv_bytes * token_kv_elements(self._spec, size)

    def _pool_tokens(self, size: int, workers: int) -> int:
        staging_bytes = _STAGING_BYTES * self._token_bytes(size) // self._token_bytes(1)
        link_bytes = staging_bytes + _COMMUNICATOR_BYTES
        room_bytes = (
            self._budget_bytes
            - weight_bytes(self._spec, self._dtype, self._quantization, size)
            - _RANK_BYTES
            - _ALL_REDUCE_BYTES * (size > 1)
            - link_bytes * configs.max_links(self._worker, workers - 1)
        )
        return max(0, min(room_bytes // self._token_bytes(size), _PLENTY_TOKENS))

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
        pair_flops = sum(layer.mixer.flops_per_key for layer in self._spec.layers)
        return StepTimes(
            tokens=_CURVE_TOKENS,
            layers_s=tuple(map(layers_s, _CURVE_TOKENS)),
            head_s=head_bytes / (size * rank_bytes_per_s),
            sample_s=SAMPLE_S + costs.flops(_step(sampled=1)) / matmul_flops,
            context_token_s=self._token_bytes(size) / rank_bytes_per_s,
            attention_pair_s=pair_flops / (size * gpu.flops * ATTENTION_EFFICIENCY),
        )

    def _all_reduce_s(self, tokens: int, size: int) -> float:
        if size == 1:
            return 0.0
        size_bytes = tokens * self._spec.hidden_size * element_bytes(self._dtype)
        bytes_per_s = self._gpu.interconnect_bytes_per_s * INTERCONNECT_EFFICIENCY
        return ALL_REDUCE_S + 2 * (size - 1) / size * size_bytes / bytes_per_s


def _step(tokens: int = 0, sampled: int = 0) -> Steps:
    return Steps(count=1, tokens=tokens, sampled=sampled, attention_pairs=0, kv_tokens_read=0)
