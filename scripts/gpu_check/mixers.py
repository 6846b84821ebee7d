"""The stage that times the delta rule, and attention over windows and latent caches."""

from functools import partial

import torch
from msgspec.structs import replace

from gpu_check.batches import BLOCK_SIZE, for_states, make_batch, make_tables
from gpu_check.report import Figure
from gpu_check.rig import Rig
from kvrelay.common.models.layers.attention import Attention
from kvrelay.common.models.layers.delta_net import DeltaNet
from kvrelay.common.models.layers.latent_attention import LatentAttention
from kvrelay.common.models.layers.layer import Mixer
from kvrelay.common.models.shapes import SHAPES
from kvrelay.kernels.executor import StateShape
from kvrelay.kernels.gpu.kernels import TritonKernels
from kvrelay.kernels.interface import Batch
from kvrelay.kernels.operations import DeltaWeights


@torch.inference_mode()
def measure_mixers(rig: Rig) -> None:
    """Each kind of mixer of a shape, alone. The `family-shapes` stage checks their results."""
    sequences, tokens = rig.sizes.attention_sequences, rig.sizes.attention_tokens
    ops, tables = TritonKernels(rig.device), make_tables(rig, sequences, tokens)
    decodes = make_batch(rig, tables, [(tokens - 1, 1)] * sequences, sequences)
    prefill = make_batch(rig, tables, [(0, tokens)], 0)
    for shape, size in rig.sizes.mixer_shapes:
        model = shape if size == 1 else f"{shape}, one of {size} ranks"
        for whole in dict.fromkeys(layer.mixer for layer in SHAPES[shape].layers):
            mixer = _one_ranks(whole, size)
            if isinstance(mixer, DeltaNet):
                _measure_delta_rule(rig, ops, model, mixer, decodes, prefill)
            else:
                _measure_attention(rig, ops, model, mixer, decodes, prefill)


def _one_ranks(mixer: Mixer, size: int) -> Mixer:
    names = {"heads", "kv_heads", "key_heads", "value_heads"} & {*mixer.__struct_fields__}
    return replace(mixer, **{name: max(1, getattr(mixer, name) // size) for name in names})


def _measure_delta_rule(
    rig: Rig, ops: TritonKernels, model: str, mixer: DeltaNet, decodes: Batch, prefill: Batch
) -> None:
    shape = StateShape(
        caches=1,
        kv_heads=mixer.key_heads,
        group=mixer.cache.group,
        key_dim=mixer.key_dim,
        value_dim=mixer.value_dim,
        taps=mixer.taps,
    )
    floats = partial(torch.randn, device=rig.device)
    values = mixer.value_heads * mixer.value_dim
    channels = 2 * mixer.key_heads * mixer.key_dim + values
    log_decay, time_bias = floats(mixer.value_heads), floats(mixer.value_heads)
    convolution, norm = floats(channels, mixer.taps), floats(mixer.value_dim)
    weights = DeltaWeights(convolution, log_decay, time_bias, norm)
    states = floats(len(decodes.rows), mixer.key_heads, shape.head_floats)

    def time_s(batch: Batch) -> float:
        count = len(batch.tokens)
        qkvz, ba = rig.randn(count, channels + values), rig.randn(count, 2 * mixer.value_heads)
        run = partial(
            ops.delta_rule, qkvz, ba, weights, mixer.eps, states, shape, for_states(batch), {}
        )
        run()
        return rig.replay_time_s(run)

    what = f"{model}, delta rule"
    share = 2 * states.nbytes / time_s(decodes) / rig.copy_bytes_per_s
    rig.tell(Figure(f"{what}, {len(decodes.rows)} decodes", 100 * share, "% of copy bandwidth"))
    alone = make_batch(rig, decodes.block_tables, [(1, 1)], decodes=1)
    rig.tell(Figure(f"{what}, one decode", 1e6 * time_s(alone), "us"))
    tokens = len(prefill.tokens)
    rig.tell(Figure(f"{what}, prefill of {tokens:,}", 1e6 * time_s(prefill) / tokens, "us a token"))


def _measure_attention(
    rig: Rig,
    ops: TritonKernels,
    model: str,
    mixer: Attention | LatentAttention,
    decodes: Batch,
    prefill: Batch,
) -> None:
    """Each is set against the time of the memory or of the tensor cores, whichever is longer."""
    if isinstance(mixer, LatentAttention):
        kind, window, rank, heads = "latent", 0, mixer.latent_rank, mixer.cache.heads
    else:
        kind = f"a window of {mixer.window:,}" if mixer.window else "full"
        window, rank, heads = mixer.window, 0, mixer.cache_read.heads
    has_sinks = isinstance(mixer, Attention) and mixer.sinks
    sinks = rig.randn(mixer.heads).float() if has_sinks else None
    blocks, parts = decodes.block_tables.numel(), 1 if rank else 2
    cache = rig.randn(blocks, parts, heads.units, BLOCK_SIZE, heads.unit_length)
    token_bytes = cache.nbytes // (blocks * BLOCK_SIZE)
    for name, batch in (("decodes", decodes), ("prefill", prefill)):
        queries = rig.randn(len(batch.tokens), mixer.heads, heads.unit_length)
        attend = partial(
            ops.attend, queries, cache, batch, window, {}, sinks=sinks, latent_rank=rank
        )
        attend()
        pairs = int((batch.positions + 1).clamp(max=window or 1 << 30).sum())
        keys_read = pairs if batch is decodes else len(batch.tokens)
        least_s, unit = max(
            (keys_read * token_bytes / rig.copy_bytes_per_s, "% of copy bandwidth"),
            (pairs * mixer.flops_per_key / rig.matrix_flops, "% of the matrix rate"),
        )
        what = f"{model}, attention ({kind}), {name}"
        rig.tell(Figure(what, 100 * least_s / rig.replay_time_s(attend), unit))
