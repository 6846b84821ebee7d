"""8 bits cost a real model little, by the measure that `checks.precision` takes."""

import pytest

from kvrelay.checks.precision import perplexity, sample_text
from kvrelay.llm import LLM
from support.models.checkpoints import SMOLLM


def test_int8_weights_over_an_fp8_cache_change_perplexity_a_little():
    def score(**options):
        with LLM(SMOLLM, max_model_len=1024, num_blocks=64, device="cpu", **options) as llm:
            return perplexity(llm, llm.get_tokenizer()(sample_text()[:3000])["input_ids"])

    plain, narrow = score(), score(quantization="int8", kv_cache_dtype="fp8")
    assert 5 < plain < 50 and narrow != plain
    assert narrow == pytest.approx(plain, rel=0.03)
