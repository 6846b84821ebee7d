"""The default step budgets of decode and colocated workers."""

from kvrelay.common.config import Budget


def decode_budget(on_gpu: bool) -> Budget:
    """The token budget binds only without streams. Beside them, the gap target sizes the chunks."""
    return Budget(max_num_seqs=256, max_num_batched_tokens=2048 if on_gpu else 256)


def colocated_budget(on_gpu: bool) -> Budget:
    return Budget(max_num_seqs=256, max_num_batched_tokens=2048 if on_gpu else 512)
