"""The families whose layers differ much from Llama's, against transformers."""

import math
import re

import pytest
import torch
from safetensors.torch import load_file

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.checkpoint.weights import Weights
from kvrelay.common.models.costs import weight_bytes
from kvrelay.common.models.shapes import SHAPES
from kvrelay.common.models.spec import layer_prefix
from support.kernels.batches import Entry
from support.models.checkpoints import NEWER_FAMILIES, oracle_model, tiny_checkpoint
from support.models.decoders import TEXTS, check_against_transformers, load, oracle, step
from support.models.editing import edit_tensors, refusal
from support.models.ranks import on_ranks

KERNELS = ("cpu", "reference", "triton")
PROMPT = [Entry(0, 0, 30)]
_UNQUANTIZED = re.compile(r"bias|conv1d|in_proj_[ab]|kv_b_proj|router|(mlp\.|expert_)gate\.")


def cases(kinds, families, default):
    """Every pair. Those that are not in `default` run only with --long."""
    return [
        pytest.param(kind, family, marks=() if (kind, family) in default else pytest.mark.long)
        for kind in kinds
        for family in families
    ]


def relative_error(actual, expected):
    """The median token's, since rounding can send a few tokens to other experts."""
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median()


@pytest.mark.parametrize(
    ("kernels", "family"), cases(KERNELS, NEWER_FAMILIES, {("cpu", f) for f in NEWER_FAMILIES})
)
def test_logits_match_transformers(kernels, family):
    check_against_transformers(load(kernels, family), oracle(family), atol=2e-4)


_ON_RANKS = ("qwen3_next", "gemma4_shared", "gpt_oss", "minimax_m2", "deepseek_v3")


@pytest.mark.parametrize(
    ("kernels", "family"), cases(KERNELS, NEWER_FAMILIES, {("reference", f) for f in _ON_RANKS})
)
def test_every_rank_matches_transformers_with_the_same_bits(kernels, family):
    expected = oracle(family)

    def work(shard, ranks):
        decoder = load(kernels, family, None, ranks, shard=shard)
        return check_against_transformers(decoder, expected, atol=2e-4)

    first, *others = on_ranks(4 if kernels == "reference" else 2, work)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("kernels", "family"), cases(KERNELS, NEWER_FAMILIES, {("cpu", "deepseek_v3")})
)
@pytest.mark.parametrize("form", ["int8", "fp8"])
@torch.no_grad()
def test_8_bit_weights_match_transformers_with_the_same_weights(kernels, family, form):
    model = oracle_model(tiny_checkpoint(family))
    head = model.get_output_embeddings().weight
    for name, weight in model.named_parameters():
        in_layers = ".layers." in name and weight.dim() > 1 and not _UNQUANTIZED.search(name)
        if in_layers or (weight is head and form == "int8"):
            inputs = 1 if family == "gpt_oss" and weight.dim() == 3 else -1
            scale = weight.abs().amax(inputs, keepdim=True) * (1 / (127 if form == "int8" else 448))
            scaled = weight / scale
            rounded = scaled.round() if form == "int8" else scaled.to(torch.float8_e4m3fn).float()
            weight.copy_(rounded * scale)
    logits = step(load(kernels, family, quantization=form), PROMPT)
    torch.testing.assert_close(logits, model(TEXTS[:1, :30]).logits[0], atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("kernels", "family"), cases(KERNELS, NEWER_FAMILIES, {("cpu", "gpt_oss")})
)
@pytest.mark.parametrize(
    ("settings", "most_error"),
    [({"kv_cache_dtype": "fp8"}, 0.2), ({"dtype": "float16"}, 0.01)],
    ids=["fp8-cache", "float16"],
)
def test_fewer_bits_stay_close(kernels, family, settings, most_error):
    logits = step(load(kernels, family, **settings), PROMPT)
    assert 1e-5 < relative_error(logits, oracle(family)[0, :30]) < most_error


@pytest.mark.long
@pytest.mark.parametrize("family", NEWER_FAMILIES)
@torch.no_grad()
def test_a_tiny_checkpoint_shows_the_loss_of_any_vector(family):
    model = oracle_model(tiny_checkpoint(family))
    expected = oracle(family).log_softmax(-1)
    layers = model.config.get_text_config().num_hidden_layers
    for name, tensor in model.state_dict().items():
        if not (tensor.dim() == 1 or name.endswith("_bias")) or "vis" in name or "mm_" in name:
            continue
        if name.endswith(f"layers.{layers - 1}.layer_scalar"):
            continue  # the final norm undoes it
        stored = tensor.clone()
        tensor.fill_(float(stored.mean() > 0.5 and "sinks" not in name))
        change = (model(TEXTS).logits.log_softmax(-1) - expected).abs().max()
        tensor.copy_(stored)
        assert change > 0.02, name


@pytest.mark.parametrize("shape", ["tiny-recurrent", "tiny-windowed", "tiny-latent"])
def test_dummy_weights_are_the_same_model_on_two_ranks(shape):
    def work(shard, ranks):
        options = {"folder": f"shape:{shape}", "dtype": "float32"}
        return step(load("reference", ranks=ranks, shard=shard, **options), PROMPT)

    whole = step(load("cpu", folder=f"shape:{shape}", dtype="float32"), PROMPT)
    assert 0.1 < whole.std() < 10
    torch.testing.assert_close(on_ranks(2, work)[1], whole, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_next", "gemma4_shared", "deepseek_v3"])
def test_the_size_is_that_of_the_stored_tensors(family):
    stored = load_file(tiny_checkpoint(family) / "model.safetensors")
    spec = resolve_model(str(tiny_checkpoint(family))).spec
    assert weight_bytes(spec, "float32") == sum(tensor.nbytes for tensor in stored.values())


@pytest.mark.parametrize(
    ("shape", "billions"),
    [
        ("qwen3.5-27b", 26.90),
        ("qwen3.5-35b-a3b", 34.66),
        ("gemma-4-26b-a4b", 25.23),
        ("gemma-4-31b", 30.70),
        ("gpt-oss-20b", 20.91),
        pytest.param("gpt-oss-120b", 116.83, marks=pytest.mark.long),
        pytest.param("minimax-m2", 228.69, marks=pytest.mark.long),
        pytest.param("deepseek-v3", 671.03, marks=pytest.mark.long),
    ],
)
def test_a_shape_has_the_parameters_of_its_published_text_model(shape, billions):
    held = SHAPES[f"shape:{shape}"].held_tensors()
    assert round(sum(math.prod(fused.shape) for fused in held) / 1e9, 2) == billions


def test_a_small_zero_centred_norm_survives_16_bits(checkpoint):
    """In bfloat16, 1 + 0.003 is 1."""
    folder, name = checkpoint("qwen3_next"), "model.norm.weight"
    edit_tensors(folder, lambda tensors: tensors[name].fill_(0.003))
    model = resolve_model(str(folder))
    declared = model.spec.outer_tensors()["model.norm"]
    assert Weights(model, torch.bfloat16).vector(declared, "")[0] == pytest.approx(1.003)


@pytest.mark.parametrize(
    ("family", "skipped", "refused"),
    [
        ("deepseek_v3", "model.layers.2.eh_proj.weight", "model.layers.3.eh_proj.weight"),
        ("qwen3_5", "mtp.fc.weight", "model.language_model.layers.3.mlp.up_proj.weight"),
        (
            "gemma4_shared",
            "model.layers.3.self_attn.k_proj.weight",
            "model.layers.3.self_attn.k_proj_2.weight",
        ),
    ],
)
def test_only_tensors_that_are_known_to_be_unused_are_skipped(checkpoint, family, skipped, refused):
    folder = checkpoint(family)
    edit_tensors(folder, lambda tensors: tensors.update({skipped: torch.ones(2, 2)}))
    assert resolve_model(str(folder)).spec.skips(skipped)
    edit_tensors(folder, lambda tensors: tensors.update({refused: torch.ones(2, 2)}))
    assert refused in refusal(folder)


@pytest.mark.parametrize(
    ("kernels", "family"),
    cases(KERNELS, ["gemma4_shared", "deepseek_v3"], {("cpu", "gemma4_shared")}),
)
def test_kv_scales_serve_an_fp8_cache_and_the_layers_that_share_it(checkpoint, kernels, family):
    """Scales that are powers of two change no rounding within FP8's range. Tiny ones clamp."""
    spec = resolve_model(str(tiny_checkpoint(family))).spec
    names = [
        f"{layer_prefix(index)}self_attn.{part}_scale"
        for index, layer in enumerate(spec.layers)
        for part in ("kv" if layer.mixer.cache else "")
    ]

    def logits(scale, **settings):
        folder = checkpoint(family)
        edit_tensors(folder, lambda stored: stored.update({n: torch.tensor(scale) for n in names}))
        return step(load(kernels, folder=folder, **settings), PROMPT)

    expected = oracle(family)[0, :30]
    assert relative_error(logits(2.0**-4, kv_cache_dtype="fp8"), expected) < 0.2
    assert relative_error(logits(2.0**-12, kv_cache_dtype="fp8"), expected) > 0.4
    assert relative_error(logits(2.0**-12), expected) < 1e-4


def test_qwen3_vls_experts_load_transposed_as_they_are_published(checkpoint):
    def transpose(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name] = tensors[name].mT.contiguous()

    folder = checkpoint("qwen3_vl_moe")
    edit_tensors(folder, transpose)
    check_against_transformers(load("cpu", folder=folder), oracle("qwen3_vl_moe"), atol=2e-4)
