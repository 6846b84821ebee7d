"""What a config's quantization settings mean before any weight is read."""

import copy
import json

import pytest

from kvrelay.common.checkpoint.formats.fp4 import Nvfp4
from kvrelay.common.checkpoint.formats.int4 import Gptq
from kvrelay.common.checkpoint.formats.plain import Plain
from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.errors import ConfigError
from kvrelay.settings.configs import check_quantization
from kvrelay.settings.options import EngineOptions
from support.models.checkpoints import fp8_config
from support.models.editing import refusal
from support.models.four_bit import FOUR_BIT_FORMATS

AWQ, GPTQ, MODELOPT = (FOUR_BIT_FORMATS[form] for form in ("awq", "gptq", "modelopt"))


def compressed(form: str, weights=None, **changes) -> dict:
    settings = copy.deepcopy(FOUR_BIT_FORMATS.get(form) or fp8_config(form))
    settings["config_groups"]["group_0"]["weights"] |= weights or {}
    return settings | changes


def schemes(folder) -> dict:
    """Those of the quantized matrices, by layer and first module, as "0.q_proj"."""
    spec = resolve_model(str(folder), dummy=True).spec
    found = {}
    for fused in spec.held_tensors():
        if scheme := spec.weight_format.scheme_of(fused):
            words = fused.slices[0].name.split(".")
            found[f"{words[2]}.{words[-2]}" if len(words) > 3 else words[-2]] = scheme
    return found


@pytest.mark.parametrize(
    ("settings", "left_out"),
    [
        (AWQ | {"modules_to_not_convert": ["gate", "model.layers.1.self_attn."]}, "1.q 1.o"),
        (fp8_config("block") | {"modules_to_not_convert": ["w2"]}, "0.down 1.down"),
        (fp8_config("tensor") | {"ignored_layers": ["model.layers.0.self_attn.v_proj"]}, "0.q"),
        (GPTQ | {"dynamic": {r"-:.*\.0\.self_attn": {}}}, "0.q 0.o"),
        (compressed("ct", ignore=["lm_head", r"re:.*1\.block_sparse_moe.*w[13]$"]), "1.gate"),
        (MODELOPT | {"ignore": ["lm_head", "model.layers.*.self_attn*"]}, "0.q 0.o 1.q 1.o"),
        (MODELOPT | {"ignore": ["lm_head", "model.language_model.layers.0.self*"]}, "0.q 0.o"),
        (MODELOPT | {"ignore": ["language_model.lm_head", "*.1.*.o_proj"]}, "1.o"),
    ],
)
def test_lists_of_modules_leave_matrices_out(checkpoint, settings, left_out):
    every = {f"{layer}.{name}" for layer in (0, 1) for name in ("q", "o", "gate", "down")}
    expected = {f"{name}_proj" for name in every - set(left_out.split())}
    assert schemes(checkpoint("mixtral", quantization_config=settings)).keys() == expected


def test_the_head_is_quantized_where_the_config_says_so_unless_it_is_tied(checkpoint):
    for settings in (GPTQ | {"lm_head": True}, compressed("ct", ignore=[])):
        assert "lm_head" in schemes(checkpoint("llama", quantization_config=settings))
        assert len(schemes(checkpoint("qwen3", quantization_config=settings))) == 8


def test_modules_may_have_schemes_of_their_own(checkpoint):
    dynamic = {"+:.*down_proj": {"group_size": 16, "sym": False}}
    found = schemes(checkpoint(quantization_config=GPTQ | {"dynamic": dynamic}))
    assert [found[name] for name in ("0.down_proj", "0.q_proj")] == [
        Gptq(group=group, symmetric=False) for group in (16, 32)
    ]
    settings = compressed("ct-channel", format="mixed-precision")
    nvfp4 = FOUR_BIT_FORMATS["ct-nvfp4"]["config_groups"]["group_0"]
    settings["config_groups"]["group_1"] = nvfp4 | {"targets": ["re:.*mlp.*"]}
    found = schemes(checkpoint(quantization_config=settings))
    assert (found["1.q_proj"].label, found["1.gate_proj"]) == ("FP8", Nvfp4())


def test_settings_may_be_in_the_text_config_or_only_for_the_cache(checkpoint):
    folder = checkpoint("kimi_k25")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["quantization_config"] = FOUR_BIT_FORMATS["ct"]
    (folder / "config.json").write_text(json.dumps(config))
    assert {scheme.label for scheme in schemes(folder).values()} == {"int4"}
    cache = {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    for method in ("compressed-tensors", "modelopt"):
        folder = checkpoint(quantization_config=cache | {"quant_method": method})
        assert resolve_model(str(folder)).spec.weight_format == Plain()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"quant_method": "auto-round"}, "'auto-round'"),
        ({"quant_method": ["awq"]}, "['awq']"),
        ({"bits": 4, "group_size": 64}, "quant_method None"),
        ("fp8", "must be an object"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "'fp4'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        (AWQ | {"version": "gemv"}, "'gemv'"),
        (AWQ | {"zero_point": False}, "zero_point"),
        (AWQ | {"backend": "llm-awq"}, "'llm-awq'"),
        (AWQ | {"group_size": 12}, "group_size 12"),
        (AWQ | {"modules_to_not_convert": "gate"}, "must be a list"),
        (GPTQ | {"bits": 8}, "bits 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (GPTQ | {"rotation": "hadamard"}, "'hadamard'"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 3}}}, "bits 3"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "not a regular expression"),
        (compressed("ct", {"num_bits": 8}), "int8"),
        (compressed("ct", {"strategy": "tensor"}), "strategy 'tensor'"),
        (compressed("ct", format="marlin-24"), "'marlin-24'"),
        (compressed("ct-nvfp4", {"group_size": 32}), "group_size 32"),
        (compressed("ct-channel", {"strategy": "group"}), "strategy 'group'"),
        (compressed("ct-channel", {"symmetric": False}), "symmetric"),
        (compressed("ct-channel", format="pack-quantized"), "'pack-quantized'"),
        (compressed("ct", transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed("ct", sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (compressed("ct", kv_cache_scheme={"type": "int"}), "kv_cache_scheme with type 'int'"),
        (compressed("ct", kv_cache_scheme={"strategy": "attn_head"}), "'attn_head'"),
        (MODELOPT | {"quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ'"),
        (MODELOPT | {"quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        (MODELOPT | {"kv_cache_quant_algo": "NVFP4"}, "kv_cache_quant_algo 'NVFP4'"),
    ],
)
def test_other_quantization_is_refused_from_the_config(checkpoint, settings, cause):
    problem = refusal(checkpoint(quantization_config=settings), dummy=True).split(" Use a ")[0]
    assert cause in problem


def test_the_flag_may_name_the_format_that_the_checkpoint_is_in(checkpoint):
    spec = resolve_model(str(checkpoint(quantization_config=AWQ)), dummy=True).spec
    check_quantization(spec, EngineOptions(quantization="awq_marlin"))
    with pytest.raises(ConfigError, match="this one is in AWQ int4"):
        check_quantization(spec, EngineOptions(quantization="gptq"))


def test_a_list_names_modules_as_the_family_publishes_them(checkpoint):
    """Gemma 4's experts are beside its `mlp`, although they are declared inside it."""
    settings = MODELOPT | {"ignore": ["lm_head", "*.mlp*", "*.self_attn*"]}
    spec = resolve_model(str(checkpoint("gemma4", quantization_config=settings)), dummy=True).spec
    quantized = [fused for fused in spec.held_tensors() if spec.weight_format.scheme_of(fused)]
    assert len(quantized) == 2 * len(spec.layers)
    assert all(".experts." in fused.slices[0].name for fused in quantized)
