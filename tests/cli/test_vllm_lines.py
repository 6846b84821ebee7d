"""What a command line written for vLLM, or a --config file, comes to."""

import functools
import json
import re
import shlex
from importlib.metadata import version

import pytest
import typer
from typer.testing import CliRunner

from kvrelay import cli
from kvrelay.common.config import DEFAULT_MODEL
from kvrelay.settings import vllm_flags

FILE = """\
# A comment
model: from/file
port: 9000
max_model_len: 32K
revision: 1.10
api-key: [0123, second]
served-model-name:
  - a
  - b
enforce-eager: yes
enable-prefix-caching: false
enable-lora: false
download-dir:
allowed-origins: ["https://a.example"]
hf-overrides:
  rope_scaling: {rope_type: yarn, factor: 4.0}
"""


@functools.cache
def root():
    return typer.main.get_command(cli.build_app())


def parse(line, name="serve"):
    """The values that are not the defaults."""
    command = root().commands[name]
    context = command.make_context(name, shlex.split(line), typer.Context(root()))
    defaults = {option.name: option.default for option in command.params}
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in context.params.items()
        if value not in (defaults[name], (), [])
    }


@pytest.fixture
def refusal(capsys):
    def refusal(line, name="serve"):
        with pytest.raises(typer.Exit) as ended:
            parse(line, name)
        assert ended.value.exit_code == 2
        return capsys.readouterr().err

    return refusal


@pytest.fixture
def config(tmp_path):
    def config(text, encoding="utf-8"):
        (tmp_path / "c.yaml").write_text(text, encoding)
        return f"--config {tmp_path / 'c.yaml'}"

    return config


@pytest.mark.parametrize(
    ("line", "ours"),
    [
        ("--model m -tp 2 -q fp8", "m --tensor-parallel-size 2 --quantization fp8"),
        ("--model=m m -tp=2 --max_num_seqs=8", "m --tensor-parallel-size 2 --max-num-seqs 8"),
        ("--tensor-parallel 2", "--tensor-parallel-size 2"),
        ("--num-gpu-blocks-override 9", "--num-blocks 9"),
        ("--max-model-len 32k", "--max-model-len 32000"),
        ("--max-model-len 32K", "--max-model-len 32768"),
        ("--decode-max-num-batched-tokens 32.3k", "--decode-max-num-batched-tokens 32300"),
        ("--max-model-len 9 --max-model-len auto --quantization None", ""),
        ("--max-model-len -1 --enforce-eager --no-enforce-eager", ""),
        ("--no_enable_prefix_caching m", "m --enable-prefix-caching=False"),
        ("--trust-remote-code m --enable-chunked-prefill true --async-scheduling", "m"),
        ("-pp 1 m -dp 1 --swap-space 0 --no-enable-lora --task generate", "m"),
        ("""--limit-mm-per-prompt '{"image": 0}' --limit-mm-per-prompt.video 0""", ""),
        ("--enable-log-requests --disable-uvicorn-access-log", ""),
        ("--no-enable-log-requests", "--disable-log-requests"),
        (
            "-sc.method ngram --speculative_config.num_speculative_tokens 3",
            """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'""",
        ),
        ("-sc {} --speculative-config None", ""),
    ],
)
def test_a_spelling_of_vllms_means_one_of_ours(line, ours):
    assert parse(line) == parse(ours)
    assert bool(parse(ours)) == bool(ours)


@pytest.mark.parametrize(
    ("line", "model", "names"),
    [
        ("m --served-model-name a b_c --port 1", "m", ["a", "b_c"]),
        ("--served-model-name a b --model m", "m", ["a", "b"]),
        ("--served-model-name a b -- m", "m", ["a", "b"]),
        ("--served-model-name a m", "m", ["a"]),
        ("--served-model-name=a m", "m", ["a"]),
        ("--served-model-name a m --served-model-name b", "m", ["a", "b"]),
        ("--api-key k m --served-model-name a", "m", ["a"]),
        ("--served-model-name --a_b", DEFAULT_MODEL, ["--a_b"]),
    ],
)
def test_the_model_is_told_from_the_names(line, model, names):
    found = parse(line)
    assert (found.get("model", DEFAULT_MODEL), found["served_model_name"]) == (model, names)


def test_dotted_flags_build_json():
    line = """--hf-overrides '{"a": {"b": 1}}' --hf_overrides.a.c_d=2.5 --hf-overrides.e yarn
        --hf-overrides.f+ x,y --hf-overrides.f+ z --hf-overrides.g false --hf-overrides.h -1"""
    expected = {"a": {"b": 1, "c_d": 2.5}, "e": "yarn", "f": ["x", "y", "z"], "g": False, "h": -1}
    assert json.loads(parse(line)["hf_overrides"]) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--enable-lora --lora-modules a=b c=d", "--enable-lora .*LoRA.*\n.*--lora-modules .*LoRA"),
        ("-pp 2", "--pipeline-parallel-size is supported only as 1.*--tensor-parallel-size"),
        ("-dp 4", "--data-parallel-size .*--colocated N"),
        ("--num-speculative-tokens 5", "--num-speculative-tokens .*keys of --speculative-config"),
        ("--swap-space 4", "--swap-space .*never swapped"),
        ("--limit-mm-per-prompt image=2", "no multimodal"),
        ("-O3", "--optimization-level .*--enforce-eager"),
        ("--max-loras 0", "--max-loras is not supported"),
        ("--no-enable-chunked-prefill", "cannot be turned off"),
        ("--enable-prefix-sharing", "^[^\n]*--enable-prefix-sharing is not supported[^?]*$"),
        ("--max-model-lenn 2", "but there is --max-model-len"),
        ("--max-num 2", "--max-num is not supported"),
        ("--role decode", "a flag of `kvrelay worker`, not of `kvrelay serve`"),
        ("--max-model-len 1.5K", "takes a length"),
        ("--port", "--port needs a value"),
        ("--port.a 1", "no JSON object"),
        ("--enforce-eager=maybe", "true or false"),
        ("a --model b", "one model, not for a and b"),
        ("--served-model-name a b c", "give the model first"),
        ("'--api-key secret'", "^[^\n]*--api-key and its value must be two arguments"),
        ("--config /no/such.yaml", "cannot read /no/such.yaml"),
    ],
)
def test_refusals(refusal, line, cause):
    assert re.search(cause, refusal(line))


def test_each_part_takes_the_models_flags_and_names_the_other_parts(refusal):
    shared = "--model m --revision r --tokenizer t --hf-overrides.a 1 --trust-remote-code"
    assert parse(shared, "proxy") | {"role": "decode"} == parse(f"{shared} --role decode", "worker")
    assert "`kvrelay serve` and `kvrelay worker`, not" in refusal("-tp 2", "proxy")
    assert "`kvrelay serve` and `kvrelay worker`, not" in refusal("-sc.method ngram", "proxy")
    assert "`kvrelay serve` and `kvrelay proxy`, not" in refusal("--seed 1", "worker")


def test_no_flag_of_ours_is_also_listed_as_lacking():
    names = {
        option.name for command in ("serve", "worker") for option in root().commands[command].params
    }
    assert not [name for name in names if vllm_flags.is_known(name)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_flags_with_their_values_as_written(config, encoding):
    assert parse(config(FILE.replace("\n", "\r\n"), encoding)) == {
        "model": "from/file",
        "port": 9000,
        "max_model_len": 32768,
        "revision": "1.10",
        "api_key": "0123",
        "more_api_keys": ["second"],
        "served_model_name": ["a", "b"],
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "allowed_origins": '["https://a.example"]',
        "hf_overrides": '{"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}',
    }


def test_the_command_line_wins_over_the_file(config):
    line = "--port 1 --no-enforce-eager --max-model-len auto --api-key k --served-model-name c d"
    found = parse(f"{line} {config(FILE)} --hf-overrides.rope_scaling.factor 2")
    assert found.keys().isdisjoint({"enforce_eager", "max_model_len", "more_api_keys"})
    assert (found["port"], found["api_key"], found["served_model_name"]) == (1, "k", ["c", "d"])
    assert json.loads(found["hf_overrides"]) == {"rope_scaling": {"rope_type": "yarn", "factor": 2}}
    assert (found["model"], parse(f"m {config(FILE)}")["model"]) == ("from/file", "m")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: 1\nenable-lora: true", "line 2: --enable-lora is not supported"),
        ("max-num-seqs: 1\nmax_num_seqs: 2", "line 2: max_num_seqs is given twice"),
        ("port: 1\n\tapi-key: secret", "line 2: this is not valid YAML"),
        ("--port 1", "a line such as"),
        ("# nothing", "a line such as"),
        ("port: 1\napi-key:", "line 2: api-key is empty"),
        ("config: other.yaml", "belongs on the command line"),
        ("hf-overrides: {a: !!python/name:os.system }", "not valid YAML"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(refusal, config, text, cause):
    said = refusal(config(text))
    assert cause in said and "secret" not in said


def test_a_dotted_flag_changes_one_key_of_a_files_speculation(config):
    file = config("speculative_config:\n  model: small\n  num_speculative_tokens: 3")
    found = json.loads(parse(f"{file} -sc.adaptive False")["speculative_config"])
    assert found == {"model": "small", "num_speculative_tokens": 3, "adaptive": False}


def test_version():
    result = CliRunner().invoke(cli.build_app(), ["--version"])
    assert (result.exit_code, result.output) == (0, f"kvrelay {version('kvrelay')}\n")
