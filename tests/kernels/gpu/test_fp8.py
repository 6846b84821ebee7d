"""The e4m3 conversions against torch's, and decoders with an 8-bit cache."""

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from kvrelay.kernels.interface import FP8_MAX
from kvrelay.kernels.reference.kernels import ReferenceKernels
from support.kernels.batches import DEVICE, DTYPES, Entry, make_batch
from support.kernels.gpus import operations
from support.models.checkpoints import tiny_checkpoint
from support.models.decoders import TEXTS, check_against_transformers, load, step

E4M3 = torch.float8_e4m3fn
CODES = torch.arange(256, dtype=torch.uint8).view(E4M3)
# A GPU that has the instructions tests the arithmetic as well.
GPUS = [{}] if DEVICE == "cpu" else [{}, {"has_fp8": False}]


def one_token_each(count):
    tables = torch.arange(count, dtype=torch.int32)[:, None]
    return make_batch([Entry(row, 0, 1) for row in range(count)], count, tables, 1)


def written(ops, keys, values, cosine=1.0):
    """The cache's [2, 128 * N] for keys and values of [128 * N], at an angle with no sine."""
    keys, values = keys.view(-1, 128), values.view(-1, 128)
    cache = torch.empty((len(keys), 2, 1, 1, 128), dtype=E4M3, device=DEVICE)
    rope = torch.tensor([[cosine] * 64 + [0.0] * 64], device=DEVICE)
    qkv = torch.cat((keys, keys, values), 1).to(DEVICE)
    ops.write_kv(qkv, None, None, 0.0, rope, cache, one_token_each(len(keys)))
    return cache.cpu().transpose(0, 1).flatten(1)


@pytest.mark.parametrize("gpu", GPUS, ids=str)
def test_every_code_tie_and_neighbour_of_a_tie_is_encoded_as_torch_does(gpu):
    exact = CODES[:127].float()
    ties = (exact[:-1] + exact[1:]) / 2
    extremes = torch.tensor([1e-45, 1e-20, 449, 464, 465, 480, 3e38, torch.inf, torch.nan])
    sizes = torch.cat(
        (exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), extremes)
    )
    values = torch.cat((sizes, -sizes, torch.zeros(-2 * len(sizes) % 128)))
    expected = values.clamp(-FP8_MAX, FP8_MAX).to(E4M3)
    number = ~values.isnan()  # the sign of a NaN is not kept
    assert len(expected.view(torch.uint8)[number].unique()) == 254
    for ops in (operations(**gpu), ReferenceKernels()):
        actual = written(ops, torch.zeros_like(values), values)[1]
        assert torch.equal(actual.view(torch.uint8)[number], expected.view(torch.uint8)[number])
        assert torch.equal(actual.float().isnan(), ~number)


def test_a_key_is_rounded_once():
    """In 16 bits this one would become the tie between 1 and 1.125, and then 1."""
    ones = torch.ones(128, dtype=DTYPES[-1])
    for ops in (operations(), ReferenceKernels()):
        assert (written(ops, ones, ones, cosine=1.0626)[0].float() == 1.125).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gpu", GPUS, ids=str)
def test_every_code_is_decoded_as_torch_does(gpu, dtype):
    """Attention over one key returns its value."""
    values = CODES.view(2, 1, 1, 128)
    cache = torch.stack((torch.zeros_like(values), values), 1).to(DEVICE)
    queries = torch.zeros((2, 1, 128), dtype=dtype, device=DEVICE)
    actual = operations(**gpu).attend(queries, cache, one_token_each(2)).flatten().cpu()
    torch.testing.assert_close(actual, CODES.to(dtype), atol=0, rtol=0, equal_nan=True)


class RoundingCache(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys.to(E4M3).float(), values.to(E4M3).float(), *args, **kwargs)


@pytest.mark.parametrize(
    ("kernels", "every_kind_of_step"),
    [("reference", True), ("triton", False), pytest.param("triton", True, marks=pytest.mark.long)],
)
@torch.no_grad()
def test_logits_match_transformers_with_its_cache_rounded(kernels, every_kind_of_step):
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint("qwen3"))
    expected = model(TEXTS, cache=RoundingCache()).logits
    assert (expected - model(TEXTS).logits).abs().max() > 0.5
    decoder = load(kernels, kv_cache_dtype="fp8")
    atol = 0.1  # a key that is next to a tie may fall on the other side of it
    if every_kind_of_step:
        check_against_transformers(decoder, expected, atol)
    else:
        actual = torch.cat([step(decoder, [Entry(0, 0, 9)]), step(decoder, [Entry(0, 9, 1)], 1)])
        assert (expected - model(TEXTS).logits)[0, :10].abs().max() > 2 * atol
        torch.testing.assert_close(actual, expected[0, :10], atol=atol, rtol=0)


def test_the_pool_is_half_the_size_and_has_another_layout():
    wide = load("reference", dtype="float16")
    narrow = load("reference", dtype="float16", kv_cache_dtype="fp8")
    assert 2 * narrow.block_bytes == wide.block_bytes
    assert narrow.kv_layout != wide.kv_layout
