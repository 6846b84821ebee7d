"""The EOS ids and sampling defaults that a checkpoint's files give."""

import json

import pytest

from kvrelay.common.checkpoint.resolve import resolve_model
from support.api.fixtures import serve_fake  # noqa: F401
from support.api.served import CHAT, COMPLETIONS
from support.models.editing import refusal

END_OF_TEXT, IM_END, BEGIN, ORDINARY = 0, 2, 3, 70  # the tokenizer's EOS is IM_END


def with_generation_config(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("in_config", "expected"),
    [
        (BEGIN, {END_OF_TEXT, BEGIN, IM_END}),
        (ORDINARY, {END_OF_TEXT, IM_END}),
        (9999, {END_OF_TEXT, IM_END}),
        (None, {END_OF_TEXT, IM_END}),
    ],
)
def test_the_eos_ids_of_every_file_count(checkpoint, in_config, expected):
    folder = with_generation_config(checkpoint(eos_token_id=in_config), eos_token_id=END_OF_TEXT)
    assert set(resolve_model(str(folder)).eos_token_ids) == expected


def test_requests_end_at_either_eos_and_are_greedy_without_do_sample(checkpoint, serve_fake):  # noqa: F811
    settings = {"eos_token_id": END_OF_TEXT, "do_sample": False, "temperature": 0.6, "top_k": 20}
    api = serve_fake(resolve_model(str(with_generation_config(checkpoint(), **settings))))
    for eos in ("<|im_end|>", "<|endoftext|>"):
        api.say(f"Yes.{eos}user")
        assert api.both(CHAT)[0]["message"]["content"] == "Yes."
    for path in (CHAT, COMPLETIONS):
        api.whole(path)
        assert api.backend.prompt.sampling.temperature == 0
        api.whole(path, temperature=0.9)
        sampling = api.backend.prompt.sampling
        assert (sampling.temperature, sampling.top_k) == (0.9, 20)


def test_do_sample_must_be_true_or_false(checkpoint):
    folder = with_generation_config(checkpoint(), do_sample=True, temperature=0.6)
    assert resolve_model(str(folder)).sampling_defaults == {"temperature": 0.6}
    with_generation_config(folder, do_sample="no")
    assert "do_sample must be true or false" in refusal(folder)
