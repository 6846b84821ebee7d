"""The default step budgets of decode and colocated workers."""

from kvrelay.common.config import Budget


def decode_budget(on_gpu: bool) -> Budget:
    """Small chunks keep decoding smooth when this worker must prefill, as after a preemption."""
    return Budget(
        max_num_seqs=256,
        max_num_batched_tokens=2048 if on_gpu else 256,
        prefill_beside_decodes=256 if on_gpu else 16,
    )


def colocated_budget(on_gpu: bool) -> Budget:
    """Plain chunked prefill: prompts get the part of the token budget that decodes leave."""
    return Budget(max_num_seqs=256, max_num_batched_tokens=2048 if on_gpu else 512)
