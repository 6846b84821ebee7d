"""Reads a config's quantization settings: the schemes that it names, or a refusal."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from kvrelay.common.checkpoint.formats import StoredFormat
from kvrelay.common.checkpoint.formats.four_bit import WORD_CODES
from kvrelay.common.checkpoint.formats.fp4 import MXFP4_GROUP, NVFP4_GROUP, Mxfp4, Nvfp4
from kvrelay.common.checkpoint.formats.fp8 import Fp8
from kvrelay.common.checkpoint.formats.int4 import Awq, Gptq, PackedInt4
from kvrelay.common.checkpoint.formats.mixed import AnyScheme
from kvrelay.common.checkpoint.formats.recipe import (
    EVERY_MODULE,
    HEAD,
    Recipe,
    Rule,
    by_name,
    by_regex,
)
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.hf_config.keys import Config, section, unimplemented

MODELOPT_FILE = "hf_quant_config.json"

_ADVICE = (
    "Use a 16-bit checkpoint, with --quantization int8 if need be, or one in FP8 e4m3, NVFP4, "
    "MXFP4 or int4 (AWQ, GPTQ or compressed-tensors)."
)
# The second name is what compressed-tensors wrote at first, and the third is MLX's.
_KEYS = ("quantization_config", "compression_config", "quantization")
_FP8_FORMATS = (None, "float-quantized", "naive-quantized", "mixed-precision")
_MODELOPT_SCHEMES: dict[str, AnyScheme] = {
    "FP8": Fp8(),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8(),
    "NVFP4": Nvfp4(),
    "W4A16_NVFP4": Nvfp4(),
}


def read_format(config: Config) -> StoredFormat:
    """Enough to match a checkpoint's tensors. `placing` then finds each matrix's scheme."""
    return read_recipe(config).weight_format


def read_recipe(config: Config) -> Recipe:
    key, settings = _settings(config)
    if not settings:
        return Recipe()
    method = _method(settings)
    read = _READERS.get(method) if isinstance(method, str) else None
    if read is None:
        raise unimplemented(f"{key} with quant_method {method!r}", _ADVICE)
    _check_kv_scheme(settings)
    return Recipe(tuple(read(settings)))


def with_modelopt_file(config: Config, file: Config) -> dict[str, Any]:
    """ModelOpt's own file wins over its copy in config.json, which early releases left out."""
    settings = _settings(config)[1]
    if settings and _method(settings) != "modelopt":
        return dict(config)
    stated = file.get("quantization")
    if not isinstance(stated, dict):
        raise ConfigError(f"{MODELOPT_FILE} must have an object under the key quantization.")
    return {**config, _KEYS[0]: {**stated, "quant_method": "modelopt"}}


def _settings(config: Config) -> tuple[str, Config]:
    for place in (config, section(config, "text_config")):
        for key in _KEYS:
            if place.get(key):
                return key, section(place, key)
    return _KEYS[0], {}


def _method(settings: Config) -> Any:
    method = settings.get("quant_method")
    if method is None and section(settings, "producer").get("name") == "modelopt":
        return "modelopt"
    return method


def _check_kv_scheme(settings: Config) -> None:
    """A cache's scales are one number for K and one for V, and are those of float8."""
    _require(settings, "kv_cache_quant_algo", None, "FP8")
    scheme = settings.get("kv_cache_scheme")
    if not isinstance(scheme, dict):
        _require(settings, "kv_cache_scheme", None, "FP8", "static")
        return
    known = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True}
    for key, value in known.items():
        if scheme.get(key) not in (None, value):
            raise unimplemented(f"a kv_cache_scheme with {key} {scheme[key]!r}", _ADVICE)


def _fp8(settings: Config) -> list[Rule]:
    _require(settings, "fmt", None, "e4m3", "float8_e4m3fn")
    _require(settings, "scale_fmt", None, "float", "ue8m0")
    _require(settings, "expert_dtype", None, "fp8")
    return _all_but_the_listed(settings, Fp8(_block(settings, "weight_block_size")))


def _mxfp4(settings: Config) -> list[Rule]:
    left_out = by_name(_names(settings, "modules_to_not_convert"))
    return [Rule(left_out, None), Rule(by_name(["experts"]), Mxfp4(experts_only=True))]


def _awq(settings: Config) -> list[Rule]:
    _require(settings, "bits", 4)
    _require(settings, "zero_point", None, True)
    _require(settings, "rotation", None)
    _require(settings, "backend", None, "autoawq", "auto")
    for key in ("version", "format", "checkpoint_format"):
        _require(settings, key, None, "gemm", "GEMM")
    return _all_but_the_listed(settings, Awq(group=_group(settings)))


def _gptq(settings: Config) -> list[Rule]:
    rules = [] if settings.get("lm_head") else [Rule(HEAD, None)]
    overrides = section(settings, "dynamic")
    for pattern in overrides:
        modules = by_regex(pattern.removeprefix("+:").removeprefix("-:"))
        changed = {**settings, **section(overrides, pattern)}
        rules.append(Rule(modules, None if pattern.startswith("-:") else _gptq_scheme(changed)))
    rules.append(Rule(by_name(_names(settings, "modules_to_not_convert")), None))
    rules.append(Rule(EVERY_MODULE, _gptq_scheme(settings)))
    schemes = {rule.scheme for rule in rules if isinstance(rule.scheme, Gptq)}
    if len({scheme.symmetric for scheme in schemes}) == 1:
        return rules
    # The shapes do not tell which matrices are symmetric, so all keep their zero points.
    return [Rule(modules, scheme and replace(scheme, symmetric=False)) for modules, scheme in rules]


def _gptq_scheme(settings: Config) -> Gptq:
    _require(settings, "bits", 4)
    _require(settings, "pack_dtype", None, "int32")
    _require(settings, "is_marlin_format", None, False)
    _require(settings, "rotation", None)
    _require(settings, "adapter", None)
    for key in ("checkpoint_format", "format"):
        _require(settings, key, None, "gptq", "gptq_v2")
    group = _group(settings)
    return Gptq(
        group=group,
        symmetric=bool(settings.get("sym", True)),
        ordered=bool(group and settings.get("desc_act") and not settings.get("static_groups")),
        zeros_less_one=(settings.get("checkpoint_format") or settings.get("format")) != "gptq_v2",
    )


def _compressed_tensors(settings: Config) -> list[Rule]:
    _require(settings, "transform_config", None, {})
    if section(settings, "sparsity_config").get("format", "dense") != "dense":
        raise unimplemented("sparse storage (sparsity_config)", _ADVICE)
    groups = section(settings, "config_groups")
    named, general = [Rule(_targets(_names(settings, "ignore")), None)], []
    for name in groups:
        group = section(groups, name)
        _require(group, "output_activations", None)
        if not group.get("weights"):  # it quantizes only activations
            continue
        scheme = _compressed_scheme(
            {**section(group, "weights"), "format": group.get("format") or settings.get("format")}
        )
        targets = _names(group, "targets")
        named.append(Rule(_targets(targets), scheme))
        if "Linear" in targets or not targets:
            general.append(Rule(EVERY_MODULE, scheme))
    if len({one.block for _, one in named if isinstance(one, Fp8) and one.block}) > 1:
        raise unimplemented("more than one block_structure", _ADVICE)
    return named + general


def _compressed_scheme(weights: Config) -> AnyScheme:
    _require(weights, "type", "float", "int")
    element = f"{weights['type']}{weights.get('num_bits')}"
    if element not in ("float8", "float4", "int4"):
        raise unimplemented(f"compressed-tensors weights in {element}", _ADVICE)
    if weights["type"] == "int":
        _require(weights, "format", "pack-quantized", "mixed-precision")
        _require(weights, "strategy", "group", "channel")
        return PackedInt4(
            group=_group(weights) if weights["strategy"] == "group" else None,
            symmetric=weights.get("symmetric") is not False,
            ordered=weights.get("actorder") in ("group", "dynamic", True),
        )
    _require(weights, "symmetric", None, True)
    if weights["num_bits"] == 8:
        _require(weights, "format", *_FP8_FORMATS)
        _require(weights, "strategy", "tensor", "channel", "block")
        return Fp8(_block(weights, "block_structure") if weights["strategy"] == "block" else None)
    _require(weights, "strategy", "tensor_group", "group")
    nvfp4 = weights["strategy"] == "tensor_group"
    _require(weights, "format", f"{'nv' if nvfp4 else 'mx'}fp4-pack-quantized", "mixed-precision")
    _require(weights, "group_size", NVFP4_GROUP if nvfp4 else MXFP4_GROUP)
    return Nvfp4() if nvfp4 else Mxfp4()


def _targets(targets: list[str]) -> str:
    """compressed-tensors names a module in full, or gives a regular expression after `re:`."""
    regexes = [by_regex(target[3:]) for target in targets if target.startswith("re:")]
    return "|".join([by_name([one for one in targets if not one.startswith("re:")]), *regexes])


def _modelopt(settings: Config) -> list[Rule]:
    rules = [Rule(by_name(_names(settings, "exclude_modules") + _names(settings, "ignore")), None)]
    if settings.get("quant_algo") is None and not settings.get("config_groups"):
        return rules  # only the KV cache is quantized
    if settings.get("quant_algo") != "MIXED_PRECISION":
        return [*rules, Rule(EVERY_MODULE, _modelopt_scheme(settings))]
    layers = section(settings, "quantized_layers")
    if not layers:
        raise ConfigError("config.json: quant_algo MIXED_PRECISION needs quantized_layers.")
    modules: dict[AnyScheme, list[str]] = {}
    for name in layers:
        modules.setdefault(_modelopt_scheme(section(layers, name)), []).append(name)
    return rules + [Rule(by_name(names), scheme) for scheme, names in modules.items()]


def _modelopt_scheme(settings: Config) -> AnyScheme:
    _require(settings, "quant_algo", *_MODELOPT_SCHEMES)
    _require(settings, "pre_quant_scale", None, False)
    scheme = _MODELOPT_SCHEMES[settings["quant_algo"]]
    if scheme.four_bit:
        _require(settings, "group_size", None, NVFP4_GROUP)
    return scheme


def _all_but_the_listed(settings: Config, scheme: AnyScheme) -> list[Rule]:
    left_out = _names(settings, "modules_to_not_convert") + _names(settings, "ignored_layers")
    return [Rule(HEAD, None), Rule(by_name(left_out), None), Rule(EVERY_MODULE, scheme)]


def _require(settings: Config, key: str, *known: Any) -> None:
    if settings.get(key) not in known:
        raise unimplemented(f"quantization with {key} {settings.get(key)!r}", _ADVICE)


def _names(settings: Config, key: str) -> list[str]:
    names = settings.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"config.json: {key} must be a list of names, not {names!r}.")
    return names


def _group(settings: Config) -> int | None:
    """None: a whole row."""
    size = settings.get("group_size")
    if type(size) is not int or not (size == -1 or (size > 0 and size % WORD_CODES == 0)):
        raise unimplemented(
            f"quantization with group_size {size!r}",
            f"It must be -1 or a multiple of {WORD_CODES}.",
        )
    return None if size == -1 else size


def _block(settings: Config, key: str) -> tuple[int, int] | None:
    match settings.get(key):
        case None:
            return None
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
        case other:
            raise ConfigError(f"config.json: {key} must be two positive integers, not {other!r}.")


_READERS: dict[str, Callable[[Config], list[Rule]]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}
