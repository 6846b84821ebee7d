"""The default step budget of a prefill worker."""

from kvrelay.common.config import Budget


def prefill_budget(on_gpu: bool) -> Budget:
    """Chunks large enough to keep the device busy, and small enough to hide their transfer."""
    return Budget(max_num_seqs=64, max_num_batched_tokens=4096 if on_gpu else 256)
