"""Sizes a draft model's runner before the model's is built, and builds it after that."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from kvrelay.common.config import RunnerConfig, Speculation
from kvrelay.common.models.costs import element_bytes, weight_bytes
from kvrelay.common.models.cuts import WHOLE
from kvrelay.common.runner.build import build_runner, choose_kernels, select_device
from kvrelay.common.runner.drafter_size import MAX_STEP_TOKENS, DrafterSize, size_drafter
from kvrelay.common.runner.pool_size import (
    HOST_POOL_BYTES,
    PoolSize,
    check_drafter_fits,
    check_weights_fit,
    gpu_budget_bytes,
    host_budget_bytes,
    wanted_context,
)
from kvrelay.common.runner.precision import choose_precision
from kvrelay.common.runner.runner import GraphsFactory, ModelRunner


class DraftRunner(NamedTuple):
    runner: ModelRunner
    config: RunnerConfig


@dataclass(frozen=True, slots=True)
class DrafterPlan:
    config: RunnerConfig  # its context is the one that is wanted, which the pool may not hold
    size: DrafterSize
    reserved_bytes: int  # of the GPU's memory, which the model's pool must leave


def plan_drafter(config: RunnerConfig, settings: Speculation) -> DrafterPlan:
    """`config` is that of the model's first rank. Refuses two models that do not fit together."""
    drafter, quantization = settings.drafter, settings.drafter_quantization
    assert drafter is not None
    on_gpu = select_device(config.device)
    kernels, _ = choose_kernels(config, on_gpu)
    budget_bytes = gpu_budget_bytes(config) if on_gpu else host_budget_bytes(config)
    dtype = choose_precision(config, kernels).weights
    check_weights_fit(config, dtype, budget_bytes)
    model_bytes = weight_bytes(config.model.spec, dtype, config.quantization, config.shard.size)
    own = replace(
        config,
        model=drafter,
        shard=WHOLE,
        quantization=quantization,
        kv_cache_dtype="auto",
        num_blocks=None,
        num_bounded_blocks=None,
        max_step_tokens=min(config.max_step_tokens, MAX_STEP_TOKENS),
        max_drafts=0,
        reserved_bytes=0,
        deterministic=False,  # no token depends on its bits
    )
    precision = choose_precision(own, kernels)
    size = size_drafter(
        settings,
        precision.weights,
        element_bytes(precision.kv),
        block_size=config.block_size,
        max_rows=config.max_rows,
        context=wanted_context(config),
        most_blocks=config.num_blocks,
        left_bytes=budget_bytes - model_bytes,
        least_room_bytes=0 if on_gpu else HOST_POOL_BYTES,
    )
    needed_bytes = size.gpu_bytes if on_gpu else size.weight_bytes
    check_drafter_fits(config, model_bytes, needed_bytes, budget_bytes)
    own = replace(own, max_rows=size.max_rows, max_model_len=size.context)
    return DrafterPlan(own, size, size.gpu_bytes if on_gpu else 0)


def build_drafter(
    plan: DrafterPlan, model: ModelRunner, graphs: GraphsFactory | None = None
) -> DraftRunner:
    """Its pool is given, so it makes no trial start, whose graphs would have to be destroyed.

    That could free the cuBLAS workspace which the graphs of `model` use.
    """
    size = plan.size.with_at_most(model.num_blocks)
    wanted = min(size.context, model.max_model_len)
    context = min(wanted, size.num_blocks * plan.config.block_size)
    notice = (
        f"The draft model's pool holds {context} tokens, so a longer sequence gets no drafts. "
        "For more, give max_model_len in --speculative-config."
    )
    pool = PoolSize(size.num_blocks, context, (notice,) * (context < wanted), size.bounded_blocks)
    config = replace(plan.config, max_model_len=context)
    return DraftRunner(build_runner(config, graphs, pool=pool), config)
