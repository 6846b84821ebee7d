"""The arithmetic and the memory traffic that a worker's counters imply for a model's shape."""

from typing import NamedTuple, Self

from kvrelay.common.config import ModelSpec
from kvrelay.common.protocol.messages import Stats
from kvrelay.proxy.cluster.members import Member


class Work(NamedTuple):
    """What the steps needed at the least: padding and repeated reads earn no credit."""

    flops: int
    memory_bytes: int

    @classmethod
    def since(cls, before: Stats, worker: Member, spec: ModelSpec) -> Self:
        now = worker.stats
        steps, sampled = now.steps - before.steps, now.tokens_sampled - before.tokens_sampled
        tokens = now.tokens_prefilled - before.tokens_prefilled
        tokens += now.tokens_decoded - before.tokens_decoded
        pairs = now.attention_pairs - before.attention_pairs
        kv_tokens = now.kv_tokens_read - before.kv_tokens_read + tokens  # read, and written

        query_width, kv_width = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        columns = 2 * query_width + 2 * kv_width + 3 * spec.intermediate_size
        body_weights = spec.num_layers * spec.hidden_size * columns
        head_weights = spec.hidden_size * spec.vocab_size
        flops = (
            2 * body_weights * tokens
            + 2 * head_weights * sampled
            + 4 * spec.num_layers * query_width * pairs
        )
        weight_bytes = 4 if worker.identity.dtype == "float32" else 2
        token_bytes = worker.hardware.block_bytes // worker.identity.block_size
        # A step that samples nothing skips the head.
        weights_read = body_weights * steps + head_weights * min(steps, sampled)
        return cls(flops, weight_bytes * weights_read + token_bytes * kv_tokens)
