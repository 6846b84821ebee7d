"""Finds a checkpoint's tokenizer, and converts it if it has no tokenizer.json."""

import hashlib
import importlib.util
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import transformers
from tokenizers import AddedToken

from kvrelay.common.checkpoint import files
from kvrelay.common.checkpoint.blame import blame
from kvrelay.common.checkpoint.files import TOKENIZER_FILE
from kvrelay.common.checkpoint.sources import CONFIG_FILE, Source, find_source
from kvrelay.common.checkpoint.stand_in_tokenizer import write_stand_in
from kvrelay.common.config import ModelSource
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.spec import ModelSpec
from kvrelay.kernels.cache_dir import cache_dir

_STAND_IN = "stand-in-"
_TEKKEN_FILE = "tekken.json"
_SENTENCEPIECE_FILE = "tokenizer.model"
_OLD_VOCABULARY_FILES = (_SENTENCEPIECE_FILE, "vocab.json", "merges.txt")
_TOKENIZER_SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# Llama's tokenizer class supplies these, so a checkpoint may leave them out of its settings.
_SENTENCEPIECE_NAMES = {"bos_token": "<s>", "eos_token": "</s>"}


@dataclass(frozen=True, kw_only=True)
class TokenizerIds:
    limit: int  # the first id past the tokenizer's
    eos: tuple[int, ...] = ()
    added: tuple[int, ...] = ()
    special: tuple[int, ...] = ()


def find_tokenizer(name: str, model: Source, options: ModelSource) -> Path | None:
    """A folder with a tokenizer.json, or None if the checkpoint has no tokenizer in any form."""
    other = name if options.tokenizer is None else options.tokenizer
    if other == name and options.tokenizer_revision is None:
        return _tokenizer_in(model)
    vocabularies = (TOKENIZER_FILE, _TEKKEN_FILE, *_OLD_VOCABULARY_FILES[:2])
    try:
        return _tokenizer_in(
            find_source(other, options.tokenizer_revision, options.download_dir, vocabularies)
        )
    except ConfigError as error:
        raise ConfigError(f"the tokenizer {other}: {error}") from error


def _tokenizer_in(source: Source) -> Path | None:
    modern = TOKENIZER_FILE in source.files
    whole = [name for name in (TOKENIZER_FILE, _TEKKEN_FILE) if name in source.files]
    vocabulary = whole[:1] or _OLD_VOCABULARY_FILES
    if source.files.isdisjoint(vocabulary):
        return None
    names = [name for name in (*vocabulary, *_TOKENIZER_SETTINGS_FILES) if name in source.files]
    source.fetch(names)
    source.fetch(name for name in source.files if name.startswith("additional_chat_templates/"))
    for name in names:
        # transformers' own errors do not say which file is broken. A whole tokenizer is too large
        # to parse twice.
        if name.endswith(".json") and name not in whole:
            files.read_json(source.folder / name)
    if modern:
        return source.folder
    source.fetch([CONFIG_FILE])  # it may name the tokenizer's class
    digest = hashlib.sha256(transformers.__version__.encode())
    with blame("cannot read its tokenizer"):
        for name in (*source.files & {CONFIG_FILE}, *names):
            digest.update(hashlib.sha256((source.folder / name).read_bytes()).digest())
    # With mistral-common, transformers makes up a chat template for a tekken.json that has none.
    digest.update(b"mistral" if whole and _is_installed("mistral_common") else b"")
    convert = _convert_tekken if whole else _convert_tokenizer
    return _cached_tokenizer(
        f"converted-{digest.hexdigest()[:32]}", lambda folder: convert(source.folder, folder)
    )


def stand_in_dir(spec: ModelSpec) -> Path:
    return _cached_tokenizer(
        f"{_STAND_IN}{spec.vocab_size}", lambda folder: write_stand_in(folder, spec.vocab_size)
    )


def is_stand_in(folder: str) -> bool:
    return Path(folder).match(f"tokenizers/{_STAND_IN}*")


def _is_whole(folder: Path) -> bool:
    try:
        for path in {folder / TOKENIZER_FILE, *folder.glob("*.json")}:
            msgspec.json.decode(path.read_bytes(), type=msgspec.Raw)
    except (FileNotFoundError, msgspec.DecodeError):
        return False
    return True


def _cached_tokenizer(key: str, write: Callable[[Path], object]) -> Path:
    """Written aside and renamed, so that processes which start together never see half of it."""
    folder = cache_dir().absolute() / "tokenizers" / key
    try:
        if _is_whole(folder):
            return folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch) / key
            draft.mkdir()
            write(draft)
            if not (draft / TOKENIZER_FILE).exists():
                raise ConfigError(f"its tokenizer cannot be converted to a {TOKENIZER_FILE}.")
            if folder.exists() and not _is_whole(folder):
                shutil.rmtree(folder)
            try:
                draft.rename(folder)
            except OSError:
                if not (folder / TOKENIZER_FILE).exists():  # or another process was first
                    raise
    except OSError as error:
        raise ConfigError(
            f"cannot write a tokenizer to {folder}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that can be written."
        ) from error
    return folder


def _convert_tekken(source: Path, folder: Path) -> None:
    """AutoTokenizer would hand it to mistral-common, which writes no tokenizer.json."""
    settings = source / "tokenizer_config.json"
    template = files.read_json(settings).get("chat_template") if settings.exists() else None
    with blame(f"transformers cannot convert its {_TEKKEN_FILE}"):
        mistral = importlib.import_module("transformers.integrations.mistral")
        tokenizer = mistral.convert_tekken_tokenizer(str(source / _TEKKEN_FILE))
        if (source / "chat_template.jinja").exists():
            template = (source / "chat_template.jinja").read_text(encoding="utf-8")
        tokenizer.chat_template = template or tokenizer.chat_template
        tokenizer.add_bos_token = True  # as Mistral's own tokenizer does
    tokenizer.save_pretrained(folder)


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent is missing
        return False


def _convert_tokenizer(source: Path, folder: Path) -> None:
    model = source / _SENTENCEPIECE_FILE
    # SentencePiece's protobuf starts with this byte. tiktoken's text may have the same name.
    if model.exists() and model.read_bytes().startswith(b"\n"):
        needed = {"sentencepiece": "sentencepiece", "protobuf": "google.protobuf"}
        if missing := [name for name, module in needed.items() if not _is_installed(module)]:
            raise ConfigError(
                f"it has no {TOKENIZER_FILE}, and converting its {_SENTENCEPIECE_FILE} needs "
                f"`pip install {' '.join(missing)}`."
            )
    with blame("transformers cannot load its tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    tokenizer.save_pretrained(folder)


def load_tokenizer(folder: str | Path) -> Any:
    """A transformers tokenizer that gives the ids of the folder's tokenizer.json.

    AutoTokenizer would build the class that the checkpoint names. Such a class keeps only the
    file's vocabulary and merges, and splits text in its own way, which varies between versions.
    """
    with blame("transformers cannot load its tokenizer"):
        tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    special = [token for token in tokenizer.added_tokens_decoder.values() if token.special]
    # Llama 2's normalizer puts a space first, so a normalized </s> is found only after a space.
    tokenizer.backend_tokenizer.add_special_tokens(
        [
            AddedToken(one.content, lstrip=one.lstrip, rstrip=one.rstrip, normalized=False)
            for one in special
            if one.normalized
        ]
    )
    for role, usual in _SENTENCEPIECE_NAMES.items():
        if getattr(tokenizer, role) is None and any(token.content == usual for token in special):
            setattr(tokenizer, role, usual)
    return tokenizer


def inspect_tokenizer(folder: Path, spec: ModelSpec) -> TokenizerIds:
    try:
        tokenizer = load_tokenizer(folder)
    except ConfigError:
        files.read_json(folder / TOKENIZER_FILE)  # names the file, if that is the cause
        raise
    # Some tokenizers have a few added ids that the model lacks, such as one for padding.
    limit = min(max(tokenizer.get_vocab().values(), default=0) + 1, spec.vocab_size)
    if tokenizer.vocab_size > spec.vocab_size:
        raise ConfigError(
            f"its tokenizer has {tokenizer.vocab_size} tokens, "
            f"but {CONFIG_FILE} has a vocab_size of {spec.vocab_size}."
        )
    eos = tokenizer.eos_token_id
    added = {id_: one for id_, one in tokenizer.added_tokens_decoder.items() if id_ < limit}
    return TokenizerIds(
        limit=limit,
        eos=(eos,) if eos is not None and eos < limit else (),
        added=tuple(sorted(added)),
        special=tuple(sorted(id_ for id_, one in added.items() if one.special)),
    )
