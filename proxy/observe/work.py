"""The arithmetic and the memory traffic that a worker's counters imply for a model's shape."""

import functools
from dataclasses import replace
from typing import NamedTuple, Self

from kvrelay.common.models.costs import StepCosts, Steps, token_kv_elements
from kvrelay.common.models.spec import ModelSpec
from kvrelay.common.protocol.messages import Stats
from kvrelay.proxy.cluster.drafts import DraftCounts
from kvrelay.proxy.cluster.workers import WorkerHandle

_costs = functools.cache(StepCosts)


class Work(NamedTuple):
    """The least that the steps needed: padding and repeated reads count for nothing.

    Drafts count whether or not they were accepted. A draft model's own steps do not.
    """

    flops: int
    memory_bytes: int

    @classmethod
    def since(cls, before: Stats, worker: WorkerHandle, spec: ModelSpec) -> Self:
        now, identity = worker.stats, worker.identity
        prefilled = now.tokens_prefilled - before.tokens_prefilled
        decoded = DraftCounts.between(before, now)
        steps = Steps(
            count=now.steps - before.steps,
            tokens=prefilled + decoded.stream_steps + decoded.draft_tokens,
            sampled=now.tokens_sampled - before.tokens_sampled,
            attention_pairs=now.attention_pairs - before.attention_pairs,
            kv_tokens_read=now.kv_tokens_read - before.kv_tokens_read,
        )
        quantization = None if identity.quantization == "none" else identity.quantization
        costs = _costs(spec, identity.weights_dtype, quantization)
        token_bytes = worker.hardware.block_bytes // identity.block_size
        kv_tokens = steps.tokens + costs.kv_elements_read(steps) / token_kv_elements(spec)
        memory_bytes = costs.weight_bytes_read(steps) + round(token_bytes * kv_tokens)
        # A stream's recurrent state moves once in a step, however many drafts it has.
        sequences = replace(steps, sampled=steps.sampled - decoded.draft_tokens)
        return cls(costs.flops(steps), memory_bytes + costs.state_bytes_moved(sequences))
