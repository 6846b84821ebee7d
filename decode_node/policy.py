"""The budgets that suit workers which decode."""

from kvrelay.common.config import Budget


def decode_budget(on_gpu: bool) -> Budget:
    """Where it must prefill, as after a preemption, small chunks keep its streams smooth."""
    return Budget(
        max_num_seqs=256,
        max_num_batched_tokens=2048 if on_gpu else 256,
        prefill_beside_decodes=256 if on_gpu else 16,
    )


def colocated_budget(on_gpu: bool) -> Budget:
    """The baseline: prompts get whatever the streams leave of each step."""
    return Budget(max_num_seqs=256, max_num_batched_tokens=2048 if on_gpu else 512)
