"""What release 0.1.0 offered its users still works. Additions pass; a removal or a change fails.

The values here and in released_flags.json are that release's, so never edit them to match the code.
"""

import dataclasses
import importlib
import inspect
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import typer

from kvrelay import llm
from kvrelay.bench.flags import LoadOptions, RunOptions
from kvrelay.bench.loads.workloads import build_loads
from kvrelay.bench.results import load_result
from kvrelay.bench.shapes import choose_shapes
from kvrelay.cli import build_app
from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import ConfigError
from kvrelay.settings import configs
from kvrelay.settings.options import EngineOptions, ProxyOptions, WorkerOptions

ROOT = Path(__file__).parent.parent
# For each command, its arguments in order and its flags. One with no "default" is required, and
# "accepts" holds its choices, or the ends of its range and a value of its type.
COMMANDS = json.loads((ROOT / "tests/released_flags.json").read_text())
STAGES = (
    "attention-tests kernel-tests product-tests decoder-tests graph-tests link-tests shapes exact "
    "nccl gloo parallel attention products serving baseline transfer"
)
# On a CPU and on a GPU: --max-num-seqs, --max-num-batched-tokens, --long-prefill-token-threshold.
BUDGETS = {
    False: {"prefill": (64, 256, 0), "decode": (256, 256, 0), "colocated": (256, 512, 0)},
    True: {"prefill": (64, 4096, 0), "decode": (256, 2048, 0), "colocated": (256, 2048, 0)},
}
REQUIRED = inspect.Parameter.empty
# The parameters that can be given by position, in order, and those that are given by name.
SIGNATURES = {
    "__init__": (
        {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"},
        {"chat_template": None, "load_format": "auto"},
    ),
    "generate": (
        {"prompts": REQUIRED, "sampling_params": None},
        {"use_tqdm": True, "priority": None},
    ),
    "chat": (
        {"messages": REQUIRED, "sampling_params": None},
        {
            "use_tqdm": True,
            "tools": None,
            "tool_choice": None,
            "add_generation_prompt": None,
            "continue_final_message": False,
            "chat_template_kwargs": None,
        },
    ),
    "get_tokenizer": ({}, {}),
    "close": ({}, {}),
    "__enter__": ({}, {}),
}
ENGINE_OPTIONS = (
    "device kernels threads enforce_eager deterministic compile dtype max_model_len "
    "tensor_parallel_size quantization block_size num_blocks gpu_memory_utilization "
    "enable_prefix_caching kv_cache_dtype scheduling_policy max_num_seqs max_num_batched_tokens "
    "long_prefill_token_threshold"
)
PARAMS = {
    "SamplingParams": (
        "n max_tokens min_tokens temperature top_p top_k min_p seed presence_penalty "
        "frequency_penalty repetition_penalty logit_bias stop stop_token_ids ignore_eos "
        "include_stop_str_in_output skip_special_tokens prompt_logprobs structured_outputs logprobs"
    ),
    "StructuredOutputsParams": (
        "json json_object regex choice grammar whitespace_pattern disable_any_whitespace "
        "disable_additional_properties structural_tag"
    ),
}
OUTPUTS = {
    "RequestOutput": (
        "request_id prompt prompt_token_ids prompt_logprobs outputs num_cached_tokens finished"
    ),
    "CompletionOutput": (
        "index text token_ids cumulative_logprob logprobs finish_reason stop_reason "
        "reasoning_content tool_calls"
    ),
    "Logprob": "logprob rank decoded_token",
    "ToolCall": "name arguments",
}


@pytest.mark.parametrize("name", ["proxy", "prefill_node", "decode_node", "common", "kernels"])
def test_each_top_level_folder_is_a_package_of_kvrelay(name):
    (folder,) = importlib.import_module(f"kvrelay.{name}").__path__
    assert Path(folder).resolve() == (ROOT / name).resolve()


def test_load_result_and_llm_raise_the_documented_error(tmp_path):
    assert load_result(path=ROOT / "tests/bench/data/run_v1.json").format_version == 1
    with pytest.raises(ConfigError):
        load_result(tmp_path / "absent.json")
    with pytest.raises(ConfigError):
        llm.LLM("shape:tiny", load_format="dummy", block_size=3)


@pytest.mark.parametrize("method", SIGNATURES)
def test_the_methods_of_llm(method):
    positional, named = SIGNATURES[method]
    signature = inspect.signature(getattr(llm.LLM, method))
    signature.bind("self", *(name for name in positional if positional[name] is REQUIRED))
    by_position = signature.bind("self", *positional, **named).arguments
    assert all(by_position[name] == name for name in positional)
    released = positional | named
    signature.bind("self", **released)
    assert {name: signature.parameters[name].default for name in released} == released


def test_llm_takes_the_engine_flags_with_the_defaults_of_serve():
    flags = COMMANDS["serve"]
    released = {n: flags[f"--{n.replace('_', '-')}"]["default"] for n in ENGINE_OPTIONS.split()}
    assert llm._engine_options(released) == llm._engine_options({})


@pytest.mark.parametrize("name", PARAMS)
def test_the_fields_of_sampling_parameters(name):
    released = {field: 16 if field == "max_tokens" else None for field in PARAMS[name].split()}
    assert name in llm.__all__ and getattr(llm, name)(**released) == getattr(llm, name)()


@pytest.mark.parametrize("name", OUTPUTS)
def test_the_fields_of_results(name):
    fields = {field.name for field in dataclasses.fields(getattr(llm, name))}
    assert name in llm.__all__ and fields >= set(OUTPUTS[name].split())


def find_command(name):
    if "." not in name:
        return typer.main.get_command(build_app()).commands[name]
    app = typer.Typer()
    app.command()(importlib.import_module({"gpu_check.sh": "gpu_check.main"}.get(name, name)).main)
    return typer.main.get_command(app)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_parses_and_has_its_default(name, monkeypatch):
    monkeypatch.chdir(ROOT)  # one flag needs a file that exists
    command, released = find_command(name), COMMANDS[name]
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    now = dict(zip((key for key in released if key[0] != "-"), arguments, strict=False))
    now |= {flag: p for p in command.params for flag in (*p.opts, *p.secondary_opts) if "-" in flag}
    assert not released.keys() - now.keys()

    def words(key, value):
        return [key, value] if key[0] == "-" else [value]

    required = {k: words(k, v["accepts"][0]) for k, v in released.items() if "default" not in v}
    for key, flag in released.items():
        others = [word for other, given in required.items() if other != key for word in given]
        for given in [words(key, value) for value in flag.get("accepts", [])] or [[key]]:
            command.make_context(name, [*others, *given])  # raises if it is refused
        default = now[key].default
        if "default" in flag:
            assert not now[key].required, key
            assert (str(default) if isinstance(default, Path) else default) == flag["default"], key
        assert flag.get("variable") in (None, now[key].envvar), key
        assert now[key].multiple or now[key].nargs == -1 or not flag.get("repeats"), key


def test_what_a_server_takes_for_flags_that_are_left_out():
    engine, worker = EngineOptions(), WorkerOptions()
    cluster = configs.cluster_config(resolve_model("shape:tiny", dummy=True), ProxyOptions(), {})
    assert (cluster.local_prefill_tokens, cluster.rebalance_window_s) == (128, 10)
    assert configs.worker_roles(dict.fromkeys(configs.ROLES)) == ["prefill", "decode"]
    assert configs.parallel_size(engine, worker, "decode") == 1
    assert configs.gpu_memory_utilization(engine) == 0.9
    assert [configs.max_links(worker, peers) for peers in (1, 7)] == [4, 7]
    for on_gpu, released in BUDGETS.items():
        budgets = configs.budgets(engine, worker, on_gpu)
        assert {role: msgspec.structs.astuple(budgets[role])[:3] for role in released} == released


def test_what_a_benchmark_takes_for_flags_that_are_left_out():
    def loads(**flags):
        return build_loads(LoadOptions(**flags), RunOptions())

    released = {"input_len": "256", "output_len": "64", "num_prompts": 32, "turns": 1}
    assert loads() == loads(**released, temperature=0.0)
    varied = {"input_len": "1-100", "prefix_len": 8}
    assert loads(**varied) == loads(**varied, seed=0, num_prefixes=1)
    for gpus, chunk_sizes in ((0, "32,128,512"), (2, "512,2048,8192")):
        assert choose_shapes([], None, None, gpus) == choose_shapes([], chunk_sizes, 2, gpus)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("module", ["kvrelay", *(n for n in COMMANDS if n.startswith("kvrelay."))])
def test_python_m_runs_it(module, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [module, "--help"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_module(module, run_name="__main__")
    assert ended.value.code == 0 and "Usage" in capsys.readouterr().out


def test_the_shell_scripts_and_the_stages_of_the_gpu_check():
    assert all(os.access(ROOT / f"scripts/{n}.sh", os.X_OK) for n in ("launch", "setup", "test"))
    shown = subprocess.run(
        [ROOT / "scripts/gpu_check.sh", "--help"],
        env=os.environ | {"PYTHON": sys.executable, "COLUMNS": "2000"},
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert not [stage for stage in STAGES.split() if f" {stage}: " not in shown]


def test_the_commands_for_developers():
    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": "tests"}
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)

    program = (
        "from api.measure_speed import main; from operations.compiler_report import report;"
        "from support.checkpoints import tiny_checkpoint"
    )
    python("-c", program)
    assert "test_attention.py::" in python("-m", "pytest", "tests/operations", "-q", "--co")
    assert list((ROOT / "tests/api/multiple_choice").glob("*.yaml"))
