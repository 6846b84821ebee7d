"""The flags that change which files make a model, and what its requests default to."""

import json
import shutil
import socket

import msgspec
import pytest

from kvrelay.common.errors import ConfigError
from kvrelay.launch.remote_worker import RemoteWorkerSpec, resolve_on_node
from kvrelay.proxy.api.parsing import convert
from kvrelay.proxy.api.planner import Capacity, Planner
from kvrelay.proxy.api.requests import ChatRequest
from kvrelay.settings import configs
from kvrelay.settings.model import ModelOptions, RequestOptions, find_model
from kvrelay.settings.options import EngineOptions, WorkerOptions
from kvrelay.settings.placement import Place
from kvrelay.worker.leader import WorkerSpec
from support.api.models import TAGGED_TEMPLATE
from support.models.checkpoints import fp8_checkpoint, tiny_checkpoint

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def find(folder=None, template=None, **flags):
    flags = {name: json.dumps(v) if isinstance(v, dict) else v for name, v in flags.items()}
    groups = (msgspec.convert(flags, group) for group in (ModelOptions, RequestOptions))
    return find_model(str(folder or tiny_checkpoint("qwen3")), "auto", *groups, template)


def plan(model, template=None, **fields):
    request = convert({"messages": [{"role": "user", "content": "Hi"}], **fields}, ChatRequest)
    planner = Planner(model, template)
    try:
        return planner.chat(request, Capacity(256, False))
    finally:
        planner.close()


@pytest.mark.parametrize(
    "written",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rope_parameters": None, "rope_theta": 5e5},
        {
            "rope_parameters": None,
            "rope_theta": 5e5,
            "rope_scaling": {"type": "linear", "factor": 2},
        },
    ],
)
def test_an_override_of_rope_equals_an_edited_file_in_any_spelling(checkpoint, written):
    folder = checkpoint(**written)
    expected = find(checkpoint(rope_parameters=YARN | {"rope_theta": 5e5}))
    assert expected.fingerprint != find(folder).fingerprint
    for flags in (
        {"hf_overrides": {"rope_parameters": YARN}},
        {"hf_overrides": {"rope_scaling": YARN}},
        {"rope_scaling": YARN},
    ):
        assert find(folder, **flags).fingerprint == expected.fingerprint
    before, after = (find(folder, **f).spec.layers[0].mixer.rope for f in ({}, {"rope_theta": 9.0}))
    assert (after.theta, after.scaling) == (9, before.scaling)


def test_an_override_may_add_a_key_that_is_read(checkpoint):
    assert find(hf_overrides={"max_model_len": 77}).spec.max_positions == 77
    folder = checkpoint("qwen2", head_dim=None, use_cache=None)
    assert find(folder, hf_overrides={"use_cache": True}).spec == find(folder).spec


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"hf_overrides": "{'a': 1}"}, "--hf-overrides takes a JSON object"),
        ({"hf_overrides": "[1]"}, "--hf-overrides takes a JSON object"),
        ({"hf_overrides": {"rope_scalling": YARN}}, "rope_scalling is not a setting of a qwen3"),
        ({"hf_overrides": {"hidden_act": "gelu"}}, "with --hf-overrides: .*hidden_act"),
        ({"hf_overrides": {"vocab_size": 4000}}, "with --hf-overrides: .*has shape"),
        ({"revision": "main"}, "only the hub has revisions"),
        ({"tokenizer": "/no/such"}, "the tokenizer /no/such: there is no such folder"),
        ({"generation_config": "vlm"}, "takes auto, vllm or a folder"),
        ({"override_generation_config": {"max_tokens": 1}}, "cannot set max_tokens"),
        ({"override_generation_config": {"top_p": 2}}, "config: top_p"),
        ({"override_generation_config": {"max_new_tokens": 0}}, "positive integer"),
        ({"default_chat_template_kwargs": {"chat_template": "x"}}, "not a template's to set"),
        ({"tool_call_parser": "jamba"}, "does not parse that format. It has deepseek_v3, "),
        ({"reasoning_parser": "granite"}, "does not parse that format"),
        ({"tool_call_parser": "openai", "reasoning_parser": "qwen3"}, "Harmony's channels"),
    ],
)
def test_refusals(flags, cause):
    with pytest.raises(ConfigError, match=cause):
        find(**flags)


def test_the_parser_flags_reach_the_proxy():
    model = find(tool_call_parser="mistral", reasoning_parser="none")
    formats = Planner(model, TAGGED_TEMPLATE).template.formats
    assert formats == {"tool_calls": "mistral", "reasoning": "none"}


def test_where_sampling_defaults_come_from(checkpoint, tmp_path):
    folder, file = checkpoint(), "generation_config.json"
    (folder / file).write_text('{"top_k": 9, "max_new_tokens": 20, "eos_token_id": 7}')
    (tmp_path / file).write_text('{"top_p": 0.5, "max_new_tokens": 30}')
    override = {"override_generation_config": {"presence_penalty": 1.5, "max_new_tokens": 40}}
    for flags, expected in [
        ({}, (9, 1, 0, 99, True)),
        (override, (9, 1, 1.5, 40, True)),
        ({"generation_config": "vllm"}, (0, 1, 0, 99, True)),
        ({"generation_config": "vllm", **override}, (0, 1, 1.5, 40, True)),
        ({"generation_config": str(tmp_path)}, (0, 0.5, 0, 30, False)),
    ]:
        s = plan(find(folder, **flags), max_tokens=99).prompts[0].sampling
        found = s.top_k, s.top_p, s.presence_penalty, s.max_tokens, 7 in s.stop_token_ids
        assert found == expected


def test_a_request_wins_over_the_default_template_variables_and_the_seed():
    model = find(default_chat_template_kwargs={"enable_thinking": False}, seed=1)
    asked = ({}, {"chat_template_kwargs": {"enable_thinking": True}}, {"reasoning_effort": "low"})
    plans = [plan(model, TAGGED_TEMPLATE, **fields) for fields in asked]
    assert [one.rules.reasoning is not None for one in plans] == [False, True, True]
    assert len({one.prompts[0].sampling.seed for one in plans}) == 1
    assert plan(model, seed=5).prompts[0].sampling.seed == 5
    assert plan(find(seed=-1)).prompts[0].sampling.seed != plans[0].prompts[0].sampling.seed


def test_workers_of_an_fp8_checkpoint_are_alike_with_or_without_the_flag():
    def configured(model, name):
        engine = EngineOptions(quantization=name)
        budgets = list(configs.budgets(engine, WorkerOptions(), False).values())
        return configs.runner_config(model, engine, Place("cpu"), budgets, 0)

    narrow = find(fp8_checkpoint("llama")[0])
    for name in ("fp8", "compressed-tensors"):
        assert configured(narrow, name) == configured(narrow, None)
    assert configured(find(), "fp8").quantization == "fp8"
    with pytest.raises(ConfigError, match="this one is not quantized"):
        configured(find(), "compressed-tensors")


def test_a_node_finds_the_model_with_the_launchers_options(tmp_path, monkeypatch):
    shutil.copytree(tiny_checkpoint("llama3"), tmp_path / "words")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            model = find(tokenizer="words", generation_config="words", rope_scaling=YARN)
            worker = WorkerSpec(
                model=model,
                role="decode",
                place=Place("cpu"),
                engine=EngineOptions(),
                worker=WorkerOptions(),
                join=f"127.0.0.1:{proxy.getsockname()[1]}",
                secret=None,
            )
            sent = msgspec.json.encode(RemoteWorkerSpec.of(worker))
        there = resolve_on_node(msgspec.json.decode(sent, type=RemoteWorkerSpec)).model
    assert there.fingerprint == model.fingerprint != find().fingerprint
    assert there.tokenizer_digest == model.tokenizer_digest != find().tokenizer_digest
