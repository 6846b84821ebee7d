"""Each newer family, stored in 4 bits, gives what transformers gives from the same values."""

import pytest
import torch

from kvrelay.common.checkpoint.resolve import resolve_model
from support.kernels.core_steps import Chunk, Stepper, random_tokens
from support.models.checkpoints import NEWER_FAMILIES, oracle_model
from support.models.four_bit import four_bit_checkpoint, gpt_oss_checkpoint


@pytest.mark.parametrize(
    "family",
    [f if f == "gpt_oss" else pytest.param(f, marks=pytest.mark.long) for f in NEWER_FAMILIES],
)
def test_logits_are_those_of_transformers_on_the_twin(family):
    form = ("awq", "modelopt", "ct-zeros")[NEWER_FAMILIES.index(family) % 3]
    folder, twin = (
        gpt_oss_checkpoint() if family == "gpt_oss" else four_bit_checkpoint(family, form)
    )
    assert resolve_model(str(folder)).spec.weight_format.four_bit
    tokens = random_tokens(40)
    with torch.no_grad():
        expected = oracle_model(twin)(torch.tensor([tokens])).logits[0]
    logits = Stepper(folder, threads=1, dtype="float32").logits(Chunk(0, 0, tokens))
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
