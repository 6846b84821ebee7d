"""Finds and checks a checkpoint. This needs transformers, so workers skip it."""

from pathlib import Path

import msgspec
import xxhash
from msgspec.structs import replace

from kvrelay.common.checkpoint import files
from kvrelay.common.checkpoint.fingerprint import tokenizer_digest, weights_digest
from kvrelay.common.checkpoint.formats.config import MODELOPT_FILE, read_recipe, with_modelopt_file
from kvrelay.common.checkpoint.formats.recipe import Recipe
from kvrelay.common.checkpoint.generation import (
    eos_ids,
    read_generation_config,
    sampling_defaults,
)
from kvrelay.common.checkpoint.kv_scales import check_kv_scale, is_kv_scale
from kvrelay.common.checkpoint.matching import EMBEDDING, HEAD, check_tensors, locate_tensors
from kvrelay.common.checkpoint.placing import format_by_config, format_by_files
from kvrelay.common.checkpoint.sources import CONFIG_FILE, Source, find_source
from kvrelay.common.checkpoint.tokenizer import (
    TokenizerIds,
    find_tokenizer,
    inspect_tokenizer,
    stand_in_dir,
)
from kvrelay.common.config import OWN_GENERATION_CONFIG, ModelInfo, ModelSource
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.hf_config.overrides import with_overrides
from kvrelay.common.models.hf_config.read import read_config
from kvrelay.common.models.hf_config.rope import refuse_repeated_rope
from kvrelay.common.models.shapes import SHAPE_PREFIX, SHAPES
from kvrelay.common.models.spec import HEAD_MODULE, ModelSpec

_AS_PUBLISHED = ModelSource()


def resolve_model(
    name: str, *, dummy: bool = False, options: ModelSource = _AS_PUBLISHED
) -> ModelInfo:
    """Check a hub model or a folder, downloading what is needed. `dummy` needs only a config."""
    try:
        if name.startswith(SHAPE_PREFIX):
            return _resolve_shape(name, dummy, options)
        return _resolve_checkpoint(name, dummy, options)
    except ConfigError as error:
        what = name or "a model with no name"
        what += f" at revision {options.revision}" if options.revision else ""
        what += " with --hf-overrides" if options.hf_overrides else ""
        raise ConfigError(f"Cannot load {what}: {error}") from error


def _resolve_shape(name: str, dummy: bool, options: ModelSource) -> ModelInfo:
    if name not in SHAPES:
        raise ConfigError(f"there is no such built-in shape. There are: {', '.join(SHAPES)}.")
    if not dummy:
        raise ConfigError("a built-in shape has no weights. Add `--load-format dummy`.")
    chosen = (options.revision, options.tokenizer, options.tokenizer_revision, options.hf_overrides)
    if any(chosen) or options.generation_config not in OWN_GENERATION_CONFIG:
        raise ConfigError(
            "a built-in shape has no files for --revision, --tokenizer, --hf-overrides or "
            "--generation-config to replace. Use a folder with a config.json."
        )
    spec = SHAPES[name]
    tokenizer_dir = stand_in_dir(spec)
    return ModelInfo(
        name=name,
        spec=spec,
        weights_dir=None,
        tokenizer_dir=str(tokenizer_dir),
        tokenizer_digest=tokenizer_digest(tokenizer_dir),
        token_limit=spec.vocab_size,
        eos_token_ids=(spec.vocab_size - 1,),
        sampling_defaults={},
        fingerprint=_fingerprint(spec, ""),
        source=options,
    )


def _resolve_checkpoint(name: str, dummy: bool, options: ModelSource) -> ModelInfo:
    # Everything small is checked first, so that no refusal follows a long download.
    source = find_source(name, options.revision, options.download_dir)
    written = files.read_json(source.folder / CONFIG_FILE, refuse_repeated_rope)
    if MODELOPT_FILE in source.files:
        source.fetch([MODELOPT_FILE])
        written = with_modelopt_file(written, files.read_json(source.folder / MODELOPT_FILE))
    spec, config = read_config(written, options.hf_overrides)
    recipe = read_recipe(with_overrides(written, options.hf_overrides))

    generation = read_generation_config(source, options.generation_config)
    defaults = {} if options.generation_config == "vllm" else sampling_defaults(generation)

    tokenizer_dir = find_tokenizer(name, source, options)
    if tokenizer_dir is not None:
        tokenizer = inspect_tokenizer(tokenizer_dir, spec)
        eos_token_ids = eos_ids(generation, config, tokenizer, spec)
    elif dummy:
        # The config's EOS ids belong to a tokenizer that is not there.
        tokenizer_dir = stand_in_dir(spec)
        tokenizer, eos_token_ids = TokenizerIds(limit=spec.vocab_size), (spec.vocab_size - 1,)
    else:
        raise _lacking(source, f"it has no tokenizer ({files.TOKENIZER_FILE}).")

    digest = ""
    if dummy:
        spec = replace(spec, weight_format=format_by_config(spec, recipe))
    else:
        _fetch_weights(source)
        spec, tensors = _match_weights(spec, recipe, source.folder)
        digest = weights_digest(tensors)
    return ModelInfo(
        name=name,
        spec=spec,
        weights_dir=None if dummy else str(source.folder),
        tokenizer_dir=str(tokenizer_dir),
        tokenizer_digest=tokenizer_digest(tokenizer_dir),
        token_limit=tokenizer.limit,
        eos_token_ids=eos_token_ids,
        special_token_ids=tokenizer.special,
        sampling_defaults=defaults,
        fingerprint=_fingerprint(spec, digest),
        weights_digest=digest,
        source=options,
    )


def _fetch_weights(source: Source) -> None:
    if files.SINGLE_FILE in source.files:
        source.fetch([files.SINGLE_FILE])
    elif files.INDEX_FILE in source.files:
        source.fetch([files.INDEX_FILE])
        source.fetch(files.weight_files(source.folder))
    elif any(file.startswith("pytorch_model") and file.endswith(".bin") for file in source.files):
        raise ConfigError(
            "its weights are only in .bin files, which are pickles and are not read. "
            "Save them as safetensors, with transformers' `save_pretrained`."
        )
    elif any(file.startswith("consolidated") for file in source.files) and not source.why_offline:
        raise ConfigError(
            "its weights are only in Mistral's own format (consolidated), which is not read. "
            "Use the release for transformers."
        )
    else:
        raise _lacking(source, f"it has no weights ({files.SINGLE_FILE} or {files.INDEX_FILE}).")


def _match_weights(
    spec: ModelSpec, recipe: Recipe, folder: Path
) -> tuple[ModelSpec, list[files.StoredTensor]]:
    """Check the tensors, and believe them over the config about types, scales and the tied head."""
    stored = locate_tensors(folder, spec)
    spec = replace(
        spec,
        tied_embeddings=spec.tied_embeddings and _is_tied(stored, bool(recipe.schemes)),
        kv_scales=any(map(is_kv_scale, stored.by_name)),
    )
    used = check_tensors(spec, stored)
    for name in filter(is_kv_scale, used):
        check_kv_scale(used[name])
    projection = next(fused for fused in spec.held_tensors() if fused.kind == "projection")
    tensors = (used[name] for name in (projection.slices[0].name, EMBEDDING, *used) if name in used)
    dtype = next(tensor.dtype for tensor in tensors if tensor.dtype in files.FLOAT_DTYPES)
    spec = replace(
        spec,
        checkpoint_dtype=files.ELEMENT_TYPES[dtype].torch_name,
        weight_format=format_by_files(spec, recipe, stored),
    )
    return spec, [*used.values()]


def _is_tied(stored: files.StoredTensors, quantized: bool) -> bool:
    """For a config that ties the head. As in transformers, a stored head that differs is used."""
    head, embedding = stored.by_name.get(HEAD), stored.by_name.get(EMBEDDING)
    if head and embedding and head is not embedding:
        return weights_digest([head]) == weights_digest([embedding])
    packed = (f"{HEAD_MODULE}.qweight", f"{HEAD}_packed")
    return not (quantized and any(name in stored.by_name for name in packed))


def _fingerprint(spec: ModelSpec, digest: str) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode([spec, digest]))


def _lacking(source: Source, what: str) -> ConfigError:
    if source.why_offline:
        return ConfigError(f"{what} Only the hub's local cache was read: {source.why_offline}")
    return ConfigError(f"{what} `--load-format dummy` runs without.")
