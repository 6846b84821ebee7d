"""What the JSON of --speculative-config comes to, and which draft models suit a model."""

import functools
import json
import shutil

import pytest
from msgspec.structs import replace

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import Speculation
from kvrelay.common.errors import ConfigError
from kvrelay.settings import configs
from kvrelay.settings.options import EngineOptions, WorkerOptions
from kvrelay.settings.speculation import find_speculation
from support.models.checkpoints import tiny_checkpoint

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
SMALL = {"model": "owner/small", "num_speculative_tokens": 3}


def engine(keys):
    return EngineOptions(speculative_config=keys if isinstance(keys, str) else json.dumps(keys))


@functools.cache
def llama():
    return resolve_model(str(tiny_checkpoint("llama")))


def with_drafter(folder, model=None, **keys):
    return find_speculation(engine(SMALL | keys | {"model": str(folder)}), model or llama())


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {}),
        ({"method": None, "model": "[ngram]", "revision": None}, {}),
        ({"method": "[ngram]", "model": "ngram"}, {}),
        ({"prompt_lookup_max": 7}, {"min_ngram": 7, "max_ngram": 7}),
        ({"prompt_lookup_min": 2}, {"min_ngram": 2, "max_ngram": 2}),
        ({"prompt_lookup_min": 2, "prompt_lookup_max": 9}, {"min_ngram": 2, "max_ngram": 9}),
        ({"adaptive": False, "disable_by_batch_size": 8}, {"adaptive": False, "max_streams": 8}),
    ],
)
def test_the_keys_of_ngram(keys, expected):
    found = find_speculation(engine(NGRAM | keys), llama())
    assert found == Speculation(method="ngram", max_drafts=3, **expected)


def test_it_is_off_unless_it_has_a_key():
    for options in (EngineOptions(), engine({}), engine({"method": None})):
        assert find_speculation(options, llama()) is None


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("ngram", "takes a JSON object"),
        ("[1]", "takes a JSON object"),
        ({"num_speculative_tokens": 3}, 'give a draft model as "model"'),
        ({"method": "ngram"}, "give num_speculative_tokens"),
        (NGRAM | {"num_speculative_tokens": 0}, ">= 1 - at `num_speculative_tokens`"),
        (NGRAM | {"num_speculative_tokens": 33}, "<= 32 - at `num_speculative_tokens`"),
        (NGRAM | {"num_speculative_tokens": True}, "got `bool` - at `num_speculative_tokens`"),
        (NGRAM | {"adaptive": "no"}, "at `adaptive`"),
        (NGRAM | {"prompt_lookup_min": 5, "prompt_lookup_max": 4}, "min 5 is above"),
        (NGRAM | {"prompt_lookup_max": 10**9}, "at `prompt_lookup_max`"),
        (NGRAM | {"prompt-lookup-max": 4}, "but there is prompt_lookup_max"),
        (NGRAM | {"model": "owner/small"}, "model is for the method draft_model, not for ngram"),
        (NGRAM | {"quantization": "fp8"}, "quantization is for the method draft_model"),
        (SMALL | {"prompt_lookup_max": 4}, "prompt_lookup_max is for the method ngram"),
        (SMALL | {"method": "eagle3"}, "the method eagle3 is not supported"),
        ({"method": "mtp", "num_speculative_tokens": 1}, "the method mtp is not supported"),
        (SMALL | {"method": ["ngram"]}, "is not supported: use ngram or draft_model"),
        (SMALL | {"model": "yuhuili/EAGLE-LLaMA3-Instruct-8B"}, "is an EAGLE or DFlash head"),
        (SMALL | {"model": ""}, "at `model`"),
        (SMALL | {"parallel_drafting": True}, "the key parallel_drafting is not supported"),
        (SMALL | {"draft_tensor_parallel_size": 2}, "supported only as 1"),
        (SMALL | {"quantization": "awq"}, "quantization awq is not supported"),
    ],
)
def test_what_no_model_could_honour_is_refused_by_name(keys, cause):
    with pytest.raises(ConfigError, match=f"^--speculative-config.*{cause}"):
        configs.check_engine(engine(keys), WorkerOptions(), on_gpu=False)


def test_the_keys_of_a_draft_model_whose_vocabulary_is_padded():
    keys = {"quantization": "w8a8", "max_model_len": 99, "draft_tensor_parallel_size": 1}
    found = with_drafter(tiny_checkpoint("qwen2"), **keys)
    assert found.drafter.spec.vocab_size > llama().spec.vocab_size
    assert found.drafter.weights_dir == str(tiny_checkpoint("qwen2").resolve())
    assert replace(found, drafter=None) == Speculation(
        method="draft_model", max_drafts=3, drafter_quantization="w8a8", drafter_max_model_len=99
    )


def test_a_tokenizer_may_differ_in_all_but_its_ids(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("llama3"), tmp_path / "small")  # it adds a BOS
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace("<|im_start|>", "<|turn|>"))
    (folder / "tokenizer_config.json").unlink()
    assert with_drafter(folder).drafter.tokenizer_digest != llama().tokenizer_digest

    tokenizer = json.loads(path.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match=f"its token {ids['b']} is 'b', and the model's is 'a'"):
        with_drafter(folder)


def test_a_draft_model_that_does_not_suit_is_refused(tmp_path):
    fewer, dummy = replace(llama(), token_limit=380), replace(llama(), weights_dir=None)
    with pytest.raises(ConfigError, match="it has 384 tokens, and the model has 380"):
        with_drafter(tiny_checkpoint("qwen3"), fewer)
    with pytest.raises(ConfigError, match="shape:tiny has no tokenizer"):
        with_drafter("shape:tiny", dummy)
    with pytest.raises(ConfigError, match=r"^--speculative-config: .*no such folder"):
        with_drafter(tmp_path / "nothing")
    with pytest.raises(ConfigError, match=r"fp8 cannot apply to shape:tiny-awq, which is in AWQ"):
        with_drafter("shape:tiny-awq", resolve_model("shape:tiny", dummy=True), quantization="fp8")
