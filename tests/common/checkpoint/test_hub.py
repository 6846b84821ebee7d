"""Downloads, through the real client and a small hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants
from msgspec.structs import replace

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import ModelSource
from kvrelay.common.errors import ConfigError
from kvrelay.settings.configs import model_check
from kvrelay.settings.model import ModelOptions, RequestOptions, find_model
from kvrelay.settings.options import EngineOptions, WorkerOptions
from kvrelay.settings.speculation import find_speculation

NAME = "owner/model"
COMMIT = "c" * 40
TAG, TAGGED_COMMIT = "v1.10", "d" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        tagged = TAG in path or TAGGED_COMMIT in path
        folder, self.commit = (hub.tagged, TAGGED_COMMIT) if tagged else (hub.folder, COMMIT)
        if path in (f"/api/models/{NAME}", f"/api/models/{NAME}/revision/{TAG}"):
            files = [{"rfilename": file.name} for file in folder.iterdir()]
            listing = {"id": NAME, "sha": self.commit, "siblings": files}
            self.reply(200, json.dumps(listing).encode())
        elif path.startswith(f"/api/models/{NAME}/revision/"):
            self.reply(404, error="RevisionNotFound")
        elif not path.startswith(f"/{NAME}/resolve/"):
            self.reply(404, error="RepoNotFound")
        elif hub.gated:
            self.reply(401, error="GatedRepo")
        else:
            name = path.rpartition("/")[2]
            if self.command == "GET":
                hub.downloads.append(name)
            self.reply(200, (folder / name).read_bytes())

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status: int, body: bytes = b"", error: str | None = None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", self.commit)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        """Quiet."""


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.gated, server.downloads = checkpoint("llama"), False, []
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_needed_files_are_downloaded_and_only_once(hub):
    needed = sorted(file.name for file in hub.folder.iterdir())
    for extra in ("pytorch_model.bin", "consolidated.safetensors", "vocab.json", "README.md"):
        (hub.folder / extra).write_text("unwanted")
    model = resolve_model(NAME)
    assert resolve_model(NAME) == model
    assert sorted(hub.downloads) == needed
    assert model.fingerprint == resolve_model(str(hub.folder)).fingerprint


def test_a_revision_goes_into_the_download_dir_and_is_found_there_offline(
    hub, checkpoint, tmp_path, monkeypatch
):
    hub.tagged = checkpoint("qwen3")
    options = ModelSource(revision=TAG, download_dir=str(tmp_path / "mine"))
    model = resolve_model(NAME, options=options)
    assert model.fingerprint == resolve_model(str(hub.tagged)).fingerprint
    assert Path(model.weights_dir).is_relative_to(tmp_path / "mine")
    assert not list(tmp_path.glob("hub/models*"))
    with pytest.raises(ConfigError, match=r"at revision v2: .*no such revision"):
        resolve_model(NAME, options=ModelSource(revision="v2"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_model(NAME, options=options) == model


def test_a_tokenizer_has_its_own_revision_and_needs_no_config(hub, checkpoint):
    hub.tagged = checkpoint("llama3")
    (hub.tagged / "config.json").unlink()
    model = resolve_model(NAME, options=ModelSource(tokenizer_revision=TAG))
    names = Path(model.weights_dir).name, Path(model.tokenizer_dir).name
    assert names == (COMMIT, TAGGED_COMMIT)


def test_parsers_that_cannot_work_together_are_refused_before_the_weights(hub):
    parsers = RequestOptions(tool_call_parser="openai", reasoning_parser="qwen3")
    with pytest.raises(ConfigError, match="cannot read Harmony"):
        find_model(NAME, "auto", ModelOptions(), parsers)
    assert not any("safetensors" in name for name in hub.downloads)
    model = find_model(NAME, "auto", ModelOptions(), RequestOptions(tool_call_parser="hermes"))
    assert model == replace(resolve_model(NAME), tool_call_parser="hermes")


def test_a_draft_model_is_checked_before_any_weights_and_follows_the_download_dir(
    hub, checkpoint, tmp_path
):
    hub.tagged = checkpoint("qwen3")

    def find(load_format="auto", **keys):
        keys |= {"model": NAME, "revision": TAG, "num_speculative_tokens": 2}
        engine = EngineOptions(speculative_config=json.dumps(keys))
        options = ModelOptions(download_dir=str(tmp_path / "mine"))
        model = find_model(NAME, load_format, options, check=model_check(engine, WorkerOptions()))
        return find_speculation(engine, model).drafter

    with pytest.raises(ConfigError, match="max_model_len 4096 is past the 2048 positions"):
        find(max_model_len=4096)
    assert find("dummy").weights_dir is None
    assert not any("safetensors" in name for name in hub.downloads)
    drafter = find()
    assert drafter.fingerprint == resolve_model(str(hub.tagged)).fingerprint
    assert Path(drafter.weights_dir).is_relative_to(tmp_path / "mine")


def test_dummy_downloads_no_weights(hub):
    model = resolve_model(NAME, dummy=True)
    assert (Path(model.tokenizer_dir) / "tokenizer.json").exists()
    assert not any("safetensors" in name for name in hub.downloads)


def test_the_architecture_is_checked_before_anything_large(hub, checkpoint):
    hub.folder = checkpoint(model_type="mamba", architectures=["MambaForCausalLM"])
    with pytest.raises(ConfigError, match=r"unsupported architecture.*MambaForCausalLM"):
        resolve_model(NAME)
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ"),
        ("hf_quant_config.json", {}, "must have an object"),
    ],
)
def test_quantization_that_the_config_hides_is_refused_before_the_weights(
    hub, file, content, cause
):
    (hub.folder / file).write_text(json.dumps(content))
    with pytest.raises(ConfigError, match=cause):
        resolve_model(NAME)
    assert not any(name.endswith(".safetensors") for name in hub.downloads)


@pytest.mark.parametrize("how", ["offline mode", "no answer"])
def test_the_cache_serves_without_the_hub(hub, monkeypatch, how):
    model = resolve_model(NAME)
    if how == "offline mode":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        monkeypatch.setattr(Handler, "do_GET", lambda self: None)
    assert resolve_model(NAME) == model
    cause = "HF_HUB_OFFLINE is set" if how == "offline mode" else "cannot be reached"
    with pytest.raises(ConfigError, match=cause):
        resolve_model("owner/other")
    for path in Path(model.weights_dir).glob("model*"):
        path.unlink()
    with pytest.raises(ConfigError, match=f"no weights.*{cause}"):
        resolve_model(NAME)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("owner/typo", "the hub does not have it"),
        ("two words", "nor a hub name"),
        ("", "nor a hub name"),
        ("models/of/mine", "no such folder"),
        (NAME, "gated.*HF_TOKEN"),
    ],
)
def test_a_name_that_leads_nowhere_says_why(hub, name, cause):
    hub.gated = True
    with pytest.raises(ConfigError, match=cause):
        resolve_model(name)
