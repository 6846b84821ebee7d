"""The arithmetic and the memory traffic that a worker's counters imply for a model's shape."""

from typing import NamedTuple, Self

from kvrelay.common.config import ModelSpec
from kvrelay.common.protocol.messages import Stats
from kvrelay.proxy.cluster.workers import WorkerHandle


class Work(NamedTuple):
    """What the steps needed at the least: padding and repeated reads earn no credit."""

    flops: int
    memory_bytes: int

    @classmethod
    def since(cls, before: Stats, worker: WorkerHandle, spec: ModelSpec) -> Self:
        now = worker.stats
        steps, sampled = now.steps - before.steps, now.tokens_sampled - before.tokens_sampled
        tokens = now.tokens_prefilled - before.tokens_prefilled
        tokens += now.tokens_decoded - before.tokens_decoded
        pairs = now.attention_pairs - before.attention_pairs
        kv_reads = now.kv_tokens_read - before.kv_tokens_read
        if spec.sliding_window:  # the counters know no window, so this is a bound
            pairs = min(pairs, spec.sliding_window * tokens)
            kv_reads = min(kv_reads, pairs)

        head_weights = spec.hidden_size * spec.vocab_size
        flops = (
            2 * _body_weights(spec, 1) * tokens
            + 2 * head_weights * sampled
            + 4 * spec.num_layers * spec.num_heads * spec.head_dim * pairs
        )
        wide_bytes = 4 if worker.identity.dtype == "float32" else 2
        head_bytes = 1 if worker.identity.quantization == "int8" else wide_bytes
        body_bytes = 1 if spec.fp8 else head_bytes
        token_bytes = worker.hardware.block_bytes // worker.identity.block_size
        memory_bytes = (
            body_bytes * _body_weights(spec, tokens / max(1, steps)) * steps
            + head_bytes * head_weights * min(steps, sampled)  # a step may sample nothing
            + token_bytes * (kv_reads + tokens)
        )
        return cls(flops, memory_bytes)


def _body_weights(spec: ModelSpec, tokens: float) -> int:
    """The layers' weights that a step of so many tokens uses, were they routed evenly."""
    attention = 2 * (spec.num_heads + spec.num_kv_heads) * spec.head_dim
    dense_layers = spec.num_layers - spec.expert_layers
    rows: float = spec.num_layers * attention + dense_layers * 3 * spec.intermediate_size
    if experts := spec.experts:
        used = experts.count * (1 - (1 - experts.per_token / experts.count) ** tokens)
        rows += spec.expert_layers * (experts.count + 3 * experts.width * used)
    return round(rows * spec.hidden_size)
