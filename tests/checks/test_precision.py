"""8 bits cost a real model little, by the measure that `checks.precision` takes."""

import pytest

from kvrelay.checks.precision import perplexity, sample_text
from kvrelay.llm import LLM
from support.models.checkpoints import SMOLLM


@pytest.mark.long
def test_8_bits_change_perplexity_a_little():
    def score(**options):
        with LLM(SMOLLM, max_model_len=1024, num_blocks=64, device="cpu", **options) as llm:
            return perplexity(llm, llm.get_tokenizer()(sample_text()[:3000])["input_ids"])

    plain = score(dtype="float32")
    assert 5 < plain < 50
    for narrow in score(quantization="int8", kv_cache_dtype="fp8"), score(quantization="w8a8"):
        assert narrow != plain and narrow == pytest.approx(plain, rel=0.03)
