"""Other spellings and arrangements of the same tensors: wrappers, stacks and KV scales."""

import pytest
import torch

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.checkpoint.weights import Weights
from kvrelay.common.models.cuts import WHOLE, Shard
from support.models.checkpoints import fp8_checkpoint, tiny_checkpoint
from support.models.editing import assert_same, edit_tensors, everything, loaded, refusal, widened
from support.models.four_bit import read_tensors, save_like

ATTENTION = "model.layers.{}.self_attn"


def load(folder, shard=WHOLE) -> dict:
    model = resolve_model(str(folder))
    return widened(everything(Weights(model, torch.float32, shard=shard), model.spec))


@pytest.mark.parametrize(
    ("model", "head"),
    [("model.language_model.", "lm_head."), ("language_model.model.", "language_model.lm_head.")],
)
def test_a_wrapped_text_model_is_found(model, head):
    source = tiny_checkpoint("mixtral")
    tensors = {
        name.replace("model.", model).replace("lm_head.", head): tensor
        for name, tensor in read_tensors(source).items()
    }
    assert_same(load(save_like(source, tensors)), load(source))
    unknown = save_like(source, tensors | {f"{model}layers.0.extra": torch.ones(1)})
    assert f"{model}layers.0.extra, which config.json has no place for" in refusal(unknown)
    assert "are both" in refusal(save_like(source, tensors | {"model.norm.weight": torch.ones(64)}))


@pytest.mark.parametrize("in_fp8", [False, True])
def test_stacks_of_experts_may_be_transposed(checkpoint, in_fp8):
    """With 64 inputs and 64 outputs, only gate_up's shape tells which way round down is."""
    source, twin = fp8_checkpoint("qwen3_moe")

    def stack(tensors):
        experts = "model.layers.0.mlp.experts"
        for halves in (("gate", "up"), ("down",)):
            for end in ("", "_scale_inv")[: 1 + in_fp8]:
                old = f"{experts}.%d.%s_proj.weight{end}"
                each = [torch.cat([tensors.pop(old % (i, h)) for h in halves]) for i in range(8)]
                tensors[f"{experts}.{'_'.join(halves)}_proj{end}"] = torch.stack(
                    each
                ).mT.contiguous()

    edit_tensors(folder := checkpoint(source if in_fp8 else twin), stack)
    for shard in (WHOLE, Shard(3, 4)):
        assert_same(load(folder, shard), load(twin, shard))


def test_gate_and_up_may_be_interleaved():
    folder = tiny_checkpoint("gpt_oss")
    stored, held = read_tensors(folder), load(folder, Shard(1, 2))
    for key, suffix in (("0.gate_up", ""), ("0.gate_up_bias", "_bias")):
        stack = stored[f"model.layers.0.mlp.experts.gate_up_proj{suffix}"].transpose(1, -1)
        halves = [stack[:, first::2].chunk(2, dim=1)[1] for first in (0, 1)]
        assert_same(held[key], torch.cat(halves, dim=1))


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_scale": [2.0], "v_scale": [3.0], "q_scale": [5.0], "k_zero_point": [0.0]}, [2, 3]),
        ({"k_proj.k_scale": 2.0, "v_proj.v_scale": 3.0}, [2, 3]),
        ({"k_proj.output_scale": 2.0, "v_proj.output_scale": 3.0}, [2, 3]),
        ({"kv_scale": 2.0}, [2, 2]),
    ],
)
def test_kv_scales_have_many_names(checkpoint, scales, expected):
    stored = {
        f"{ATTENTION.format(layer)}.{name}": torch.tensor(scale) * (layer + 1)
        for layer in (0, 1)
        for name, scale in scales.items()
    }
    edit_tensors(folder := checkpoint(), lambda tensors: tensors.update(stored))
    model = resolve_model(str(folder))
    held = loaded(Weights(model, torch.bfloat16), model.spec.layer_tensors(1), "model.layers.1.")
    assert_same(held["kv_scales"], 2 * torch.tensor(expected, dtype=torch.float32))
    assert model.weights_digest != resolve_model(str(checkpoint())).weights_digest


@pytest.mark.parametrize(
    ("scales", "cause"),
    [
        ({"k_scale": [1.0]}, "lack the tensor model.layers.0.self_attn.v_scale"),
        ({"v_scale": [1.0]}, "lack the tensor model.layers.0.self_attn.k_scale"),
        ({"kv_scale": [1.0, 2.0]}, "kv_scale has shape [2]"),
        ({"kv_scale": 0.0}, "not a positive number"),
        ({"kv_scale": float("nan")}, "not a positive number"),
        ({"kv_scale": 1.0, "k_proj.k_bias": [1.0]}, "has no place for"),
    ],
)
def test_kv_scales_that_do_not_fit_are_refused(checkpoint, scales, cause):
    stored = {
        f"{ATTENTION.format(layer)}.{name}": torch.tensor(scale)
        for layer in (0, 1)
        for name, scale in scales.items()
    }
    edit_tensors(folder := checkpoint(), lambda tensors: tensors.update(stored))
    assert cause in refusal(folder)
