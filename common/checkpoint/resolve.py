"""Finds and checks a checkpoint. Only this module needs transformers, and workers skip it."""

import hashlib
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import transformers
from msgspec.structs import replace

from kvrelay.common.checkpoint import files, fp8_config, layout
from kvrelay.common.checkpoint.sources import CONFIG_FILE, Source, find_source
from kvrelay.common.checkpoint.stand_in_tokenizer import write_stand_in
from kvrelay.common.config import ConfigError, ModelInfo, ModelSpec, cache_dir
from kvrelay.common.models import families
from kvrelay.common.models.rope_config import refuse_repeated_rope
from kvrelay.common.models.shapes import SHAPE_PREFIX, SHAPES

_GENERATION_FILE = "generation_config.json"
_MODELOPT_FILE = "hf_quant_config.json"
_TOKENIZER_FILE = "tokenizer.json"
_OLD_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt")
_TOKENIZER_SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")


def resolve_model(name: str, *, dummy: bool = False) -> ModelInfo:
    """Check a hub model or a folder, downloading what is needed. `dummy` needs only a config."""
    try:
        if name.startswith(SHAPE_PREFIX):
            return _resolve_shape(name, dummy)
        return _resolve_checkpoint(name, dummy)
    except ConfigError as error:
        raise ConfigError(f"Cannot load {name or 'a model with no name'}: {error}") from error


def _resolve_shape(name: str, dummy: bool) -> ModelInfo:
    if name not in SHAPES:
        raise ConfigError(f"there is no such built-in shape. There are: {', '.join(SHAPES)}.")
    if not dummy:
        raise ConfigError("a built-in shape has no weights. Add `--load-format dummy`.")
    spec = SHAPES[name]
    return ModelInfo(
        name=name,
        spec=spec,
        weights_dir=None,
        tokenizer_dir=str(_stand_in_dir(spec)),
        token_limit=spec.vocab_size,
        eos_token_ids=(spec.vocab_size - 1,),
        sampling_defaults={},
        fingerprint=_fingerprint(spec, []),
    )


def _resolve_checkpoint(name: str, dummy: bool) -> ModelInfo:
    # Everything small is checked first, so that no refusal follows a long download.
    source = find_source(name)
    config = files.read_json(source.folder / CONFIG_FILE, refuse_repeated_rope)
    family = families.find_family(config)
    families.refuse_unimplemented(config)
    if _MODELOPT_FILE in source.files:
        raise ConfigError(
            f"ModelOpt's quantization ({_MODELOPT_FILE}) is not implemented. {fp8_config.ADVICE}"
        )
    with _blame(f"transformers cannot read {CONFIG_FILE}"):
        filled = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    spec = families.build_spec(family, {**config, **filled.to_dict()})

    source.fetch([_GENERATION_FILE])
    generation = {}
    if _GENERATION_FILE in source.files:
        generation = files.read_json(source.folder / _GENERATION_FILE)
    sampling_defaults = _sampling_defaults(generation)

    tokenizer_dir = _find_tokenizer(source)
    if tokenizer_dir is not None:
        token_limit, tokenizer_eos = _inspect_tokenizer(tokenizer_dir, spec)
        eos_token_ids = _eos_ids(generation, _GENERATION_FILE, spec) or (
            _eos_ids(config, CONFIG_FILE, spec) + tokenizer_eos
        )
    elif dummy:
        # The config's EOS ids belong to a tokenizer that is not there.
        tokenizer_dir = _stand_in_dir(spec)
        token_limit, eos_token_ids = spec.vocab_size, (spec.vocab_size - 1,)
    else:
        raise _lacking(source, f"it has no tokenizer ({_TOKENIZER_FILE}).")

    tensors: list[files.StoredTensor] = []
    if not dummy:
        spec, tensors = _match_weights(spec, _find_weights(source, spec))
    return ModelInfo(
        name=name,
        spec=spec,
        weights_dir=None if dummy else str(source.folder),
        tokenizer_dir=str(tokenizer_dir),
        token_limit=token_limit,
        eos_token_ids=tuple(dict.fromkeys(eos_token_ids)),
        sampling_defaults=sampling_defaults,
        fingerprint=_fingerprint(spec, tensors),
    )


def _find_weights(source: Source, spec: ModelSpec) -> dict[str, files.StoredTensor]:
    if files.SINGLE_FILE in source.files:
        source.fetch([files.SINGLE_FILE])
    elif files.INDEX_FILE in source.files:
        source.fetch([files.INDEX_FILE])
        source.fetch(files.shard_names(source.folder))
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
    return files.locate_tensors(source.folder, spec)


def _match_weights(
    spec: ModelSpec, tensors: dict[str, files.StoredTensor]
) -> tuple[ModelSpec, list[files.StoredTensor]]:
    """Check the tensors, and believe them over the config about their type and the tied head."""
    if (
        spec.tied_embeddings
        and layout.HEAD in tensors
        and files.sample_digest([tensors[layout.HEAD]])
        != files.sample_digest([tensors[layout.EMBEDDING]])
    ):
        spec = replace(spec, tied_embeddings=False)  # as transformers does
    used = files.check_tensors(spec, tensors)
    names = (layout.layer_parts(spec, 0)["qkv"].pieces[0].name, layout.EMBEDDING, layout.FINAL_NORM)
    dtype = next(tensors[name].dtype for name in names if tensors[name].dtype in files.DTYPES)
    return replace(spec, checkpoint_dtype=files.DTYPES[dtype]), used


def _fingerprint(spec: ModelSpec, tensors: list[files.StoredTensor]) -> str:
    digest = hashlib.sha256(msgspec.json.encode(spec) + files.sample_digest(tensors))
    return digest.hexdigest()[:32]


def _find_tokenizer(source: Source) -> Path | None:
    """A folder with a tokenizer.json, or None if the checkpoint has no tokenizer in any form."""
    modern = _TOKENIZER_FILE in source.files
    vocabulary = (_TOKENIZER_FILE,) if modern else _OLD_VOCABULARY_FILES
    if source.files.isdisjoint(vocabulary):
        return None
    names = [name for name in (*vocabulary, *_TOKENIZER_SETTINGS_FILES) if name in source.files]
    source.fetch(names)
    source.fetch(name for name in source.files if name.startswith("additional_chat_templates/"))
    for name in names:
        # transformers' own errors do not say which file is broken. The large one is spared.
        if name.endswith(".json") and name != _TOKENIZER_FILE:
            files.read_json(source.folder / name)
    if modern:
        return source.folder
    digest = hashlib.sha256(transformers.__version__.encode())
    with _blame("cannot read its tokenizer"):
        for name in (CONFIG_FILE, *names):
            digest.update(hashlib.sha256((source.folder / name).read_bytes()).digest())
    return _cached_tokenizer(
        f"converted-{digest.hexdigest()[:32]}",
        lambda folder: _load_tokenizer(source.folder).save_pretrained(folder),
    )


def _stand_in_dir(spec: ModelSpec) -> Path:
    return _cached_tokenizer(
        f"stand-in-{spec.vocab_size}", lambda folder: write_stand_in(folder, spec.vocab_size)
    )


def _cached_tokenizer(key: str, write: Callable[[Path], object]) -> Path:
    """Written aside and renamed, so that processes which start together never see half of it."""
    folder = cache_dir().absolute() / "tokenizers" / key
    try:
        if (folder / _TOKENIZER_FILE).exists():
            return folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch) / key
            draft.mkdir()
            write(draft)
            if not (draft / _TOKENIZER_FILE).exists():
                raise ConfigError(f"its tokenizer cannot be converted to a {_TOKENIZER_FILE}.")
            if folder.exists() and not (folder / _TOKENIZER_FILE).exists():
                shutil.rmtree(folder)
            try:
                draft.rename(folder)
            except OSError:
                if not (folder / _TOKENIZER_FILE).exists():  # or another process was first
                    raise
    except OSError as error:
        raise ConfigError(
            f"cannot write a tokenizer to {folder}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that can be written."
        ) from error
    return folder


def _load_tokenizer(folder: Path) -> Any:
    with _blame("transformers cannot load its tokenizer"):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _inspect_tokenizer(folder: Path, spec: ModelSpec) -> tuple[int, tuple[int, ...]]:
    """The first id past the tokenizer's, and its EOS id if it has one."""
    try:
        tokenizer = _load_tokenizer(folder)
    except ConfigError:
        files.read_json(folder / _TOKENIZER_FILE)  # names the file, if that is the cause
        raise
    # Some tokenizers have a few added ids that the model lacks, such as one for padding.
    token_limit = min(max(tokenizer.get_vocab().values(), default=0) + 1, spec.vocab_size)
    if tokenizer.vocab_size > spec.vocab_size:
        raise ConfigError(
            f"its tokenizer has {tokenizer.vocab_size} tokens, "
            f"but {CONFIG_FILE} has a vocab_size of {spec.vocab_size}."
        )
    eos = tokenizer.eos_token_id
    return token_limit, (eos,) if eos is not None and eos < token_limit else ()


def _eos_ids(settings: dict[str, Any], file: str, spec: ModelSpec) -> tuple[int, ...]:
    value = settings.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int and 0 <= token < spec.vocab_size for token in ids):
        raise ConfigError(
            f"{file}: eos_token_id must be token ids below {spec.vocab_size}, not {value!r}."
        )
    return tuple(ids)


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, float]:
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    for key, value in defaults.items():
        if type(value) not in (int, float) or not math.isfinite(value):
            raise ConfigError(f"{_GENERATION_FILE}: {key} must be a number, not {value!r}.")
    return defaults


def _lacking(source: Source, what: str) -> ConfigError:
    if source.why_offline:
        return ConfigError(f"{what} Only the hub's local cache was read: {source.why_offline}")
    return ConfigError(f"{what} `--load-format dummy` runs without.")


@contextmanager
def _blame(what: str) -> Iterator[None]:
    """transformers and tokenizers report a bad file with any kind of exception."""
    try:
        yield
    except Exception as error:
        detail = " ".join(str(error).split())
        raise ConfigError(f"{what} ({type(error).__name__}: {detail})") from error
