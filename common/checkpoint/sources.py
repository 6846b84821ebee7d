"""A checkpoint's files, from a local folder or from the Hugging Face hub and its cache."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from kvrelay.common.errors import ConfigError

CONFIG_FILE = "config.json"

_HUB_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Source:
    """`files` can all be had. They are in `folder` once they have been fetched."""

    folder: Path
    files: frozenset[str]
    repo: str | None = None  # None: nothing can be downloaded
    why_offline: str | None = None  # set where the hub's cache stands in for the hub
    download_dir: str | None = None

    def fetch(self, names: Iterable[str]) -> None:
        """Download, with progress, those of the names that the source has and the folder lacks."""
        for name in names:
            if self.repo and name in self.files and not (self.folder / name).exists():
                # A snapshot's folder is named for its commit, which keeps the files of one piece.
                _download(self.repo, name, self.folder.name, self.download_dir)


def find_source(
    name: str,
    revision: str | None = None,
    download_dir: str | None = None,
    one_of: Sequence[str] = (CONFIG_FILE,),
) -> Source:
    """A folder wins over a hub repository of the same name.

    The source must have a file in `one_of`, and only the first such file is fetched.
    """
    wanted = " or ".join(one_of)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        source = Source(path.resolve(), _list_files(path))
        if source.files.isdisjoint(one_of):
            raise ConfigError(f"the folder has no {wanted}.")
        if revision is not None:
            raise ConfigError(f"it is a folder, and only the hub has revisions such as {revision}.")
        return source
    if os.path.isfile(path):
        raise ConfigError(f"it is a file. Give the folder that has {wanted} and the other files.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ConfigError("there is no such folder.")
    download_dir = download_dir and os.path.abspath(os.path.expanduser(download_dir))
    try:
        listing = hub.HfApi().model_info(name, revision=revision, timeout=_HUB_TIMEOUT_S)
    except errors.HFValidationError as error:
        raise ConfigError("it is neither a folder nor a hub name like owner/model.") from error
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        return _cached_source(name, revision, download_dir, one_of, _explain(error))
    files = frozenset(file.rfilename for file in listing.siblings or ())
    first = next((file for file in one_of if file in files), None)
    if first is None:
        raise ConfigError(f"the repository has no {wanted}. GGUF and adapters are not read.")
    folder = _download(name, first, revision, download_dir).parent
    return Source(folder, files, repo=name, download_dir=download_dir)


def _cached_source(
    name: str, revision: str | None, cache: str | None, one_of: Sequence[str], why_offline: str
) -> Source:
    for file in one_of:
        found = hub.try_to_load_from_cache(name, file, cache_dir=cache, revision=revision)
        if isinstance(found, str):
            folder = Path(found).parent
            return Source(folder, _list_files(folder), why_offline=why_offline)
    raise ConfigError(f"it is neither a folder nor in the hub's local cache, and {why_offline}")


def _list_files(folder: Path) -> frozenset[str]:
    try:
        return frozenset(path.name for path in folder.iterdir() if path.is_file())
    except OSError as error:
        raise ConfigError(f"cannot read {folder}: {error.strerror}.") from error


def _download(repo: str, name: str, revision: str | None, cache: str | None) -> Path:
    try:
        return Path(hub.hf_hub_download(repo, name, revision=revision, cache_dir=cache))
    except Exception as error:
        raise ConfigError(f"cannot download {name}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    log_in = "run `hf auth login` or set HF_TOKEN"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"the repository is gated. Accept its terms on the hub, then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such revision."
    if status in (401, 403, 404):
        return f"the hub does not have it (HTTP {status}). Check the name; if private, {log_in}."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}{f': {error.filename}' if error.filename else ''}."
    detail = " ".join(str(error).split()) or type(error).__name__
    return f"the hub cannot be reached ({detail})."
