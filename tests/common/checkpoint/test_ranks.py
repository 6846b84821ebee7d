"""A rank's weights are its part of the whole model's, from files or dummy, in any precision."""

import functools
import os

import pytest
import torch
from msgspec.structs import replace

from kvrelay.common.checkpoint import fingerprint, readers
from kvrelay.common.checkpoint.files import StoredTensor
from kvrelay.common.checkpoint.formats.fp8 import Fp8
from kvrelay.common.checkpoint.formats.plain import Plain
from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.checkpoint.weights import Weights
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.costs import weight_bytes
from kvrelay.common.models.cuts import Shard
from kvrelay.common.models.tensors import TensorSlice
from kvrelay.kernels.interface import Quantized
from support.models.checkpoints import fp8_checkpoint, tiny_checkpoint
from support.models.editing import assert_same, everything, widened
from support.models.specs import reshaped

CASES = [
    ("llama", None),
    ("llama", "int8"),
    ("qwen3", "int8"),
    ("qwen3_moe", None),
    ("mixtral", "int8"),
    ("fp8", None),
    ("dummy", None),
    ("dummy", "int8"),
    ("dummy fp8", None),
]


@functools.cache
def model_for(name: str):
    if name.startswith("dummy"):
        model = resolve_model("shape:tiny-moe", dummy=True)
        form = Fp8((24, 48)) if "fp8" in name else Plain()
        return replace(
            model, spec=reshaped(model.spec, vocab_size=509, qkv_bias=True, weight_format=form)
        )
    if name == "fp8":
        return resolve_model(str(fp8_checkpoint("qwen3_moe", block=(24, 48))[0]))
    return resolve_model(
        str(tiny_checkpoint(name, **{"vocab_size": 385} if name == "llama" else {}))
    )


def cut(name: str, whole: torch.Tensor, spec, rank: int, size: int) -> torch.Tensor | None:
    field = name.rpartition(".")[2]
    if field in ("embedding", "head"):
        return torch.nn.functional.pad(whole, (0, 0, 0, -len(whole) % size)).chunk(size)[rank]
    if field.startswith("qkv"):
        mixer = spec.layers[0].mixer
        heads = [mixer.heads, mixer.kv_heads, mixer.kv_heads]
        parts = whole.split([count * mixer.head_dim for count in heads])
        ways = [min(size, count) for count in heads]
        return torch.cat([p.chunk(n)[rank * n // size] for p, n in zip(parts, ways, strict=True)])
    if field.startswith("gate_up"):
        rows = 1 if whole.dim() == 3 else 0
        return torch.cat(whole.chunk(2 * size, rows)[rank::size], rows)
    if field in ("out", "down"):
        return whole.chunk(size, -1)[rank]
    return None if rank and field in ("out_bias", "down_bias") else whole


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "quantization"), CASES)
def test_a_rank_holds_its_part(name, quantization, device, monkeypatch):
    model = model_for(name)
    spec = model.spec
    whole = widened(everything(Weights(model, torch.float32, quantization=quantization), spec))
    monkeypatch.setattr(readers, "CHUNK_ELEMENTS", 3000)
    for rank, size in [(1, 2), (0, 4), (3, 4)]:
        weights = Weights(model, torch.float32, device, Shard(rank, size), quantization)
        actual = {key: part.cpu() for key, part in widened(everything(weights, spec)).items()}
        expected = {key: cut(key, tensor, spec, rank, size) for key, tensor in whole.items()}
        assert_same(actual, {key: part for key, part in expected.items() if part is not None})


@pytest.mark.parametrize(("name", "quantization"), CASES)
def test_weight_bytes_is_what_a_rank_holds(name, quantization):
    model = model_for(name)
    weights = Weights(model, torch.bfloat16, "cpu", Shard(0, 4), quantization)
    tensors = [
        tensor
        for matrix in everything(weights, model.spec).values()
        for tensor in (
            (matrix.values, matrix.scales) if isinstance(matrix, Quantized) else (matrix,)
        )
    ]
    expected = weight_bytes(model.spec, "bfloat16", quantization, 4)
    assert sum(tensor.nbytes for tensor in tensors) == expected


@pytest.fixture
def read_sizes(monkeypatch):
    """The bytes that each read of a file gave."""
    sizes, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *call: sizes.append(preadv(*call)) or sizes[-1])
    return sizes


def test_a_rank_reads_only_its_rows(monkeypatch, read_sizes):
    monkeypatch.setattr(fingerprint, "_REMEMBERED_BYTES", 0)  # as for a checkpoint of real size
    model = resolve_model(str(tiny_checkpoint("mixtral")))
    read_sizes.clear()
    everything(Weights(model, torch.float32, shard=Shard(0, 4)), model.spec)
    parts = [part for fused in model.spec.held_tensors(Shard(0, 4)) for part in fused.slices]
    assert sum(read_sizes) == 4 * sum(len(part.rows) * part.row_length for part in parts)


@pytest.mark.parametrize(("ranks", "reads", "chunks_in_a_read"), [(4, 4, 4), (16, 2, 8)])
def test_a_matrix_cut_by_columns_is_read_in_large_bounded_runs(
    monkeypatch, tmp_path, read_sizes, ranks, reads, chunks_in_a_read
):
    rows, length = 32, 28_672  # the rows of a 70B's down projection
    whole, path = torch.randn(rows, length).bfloat16(), tmp_path / "weights"
    path.write_bytes(whole.view(torch.uint8).numpy().tobytes())
    reader = readers.Files(model_for("llama"))
    reader._tensors["w"] = StoredTensor("w", path, "BF16", (rows, length), 0, whole.nbytes)
    monkeypatch.setattr(readers, "CHUNK_ELEMENTS", 2 * length)
    read_sizes.clear()
    out = torch.empty(rows, length // ranks, dtype=torch.bfloat16)
    columns = range(length // ranks, 2 * length // ranks)
    reader.fill(TensorSlice("w", (rows, length), range(rows), columns), out)
    assert torch.equal(out, whole.chunk(ranks, 1)[1])
    assert read_sizes == [chunks_in_a_read * 2 * readers.CHUNK_ELEMENTS] * reads


def test_a_size_that_does_not_divide_is_refused():
    with pytest.raises(ConfigError, match="Sizes that do: 1, 2, 4"):
        Weights(model_for("dummy"), torch.float32, shard=Shard(0, 3))


def test_dummy_experts_differ_and_fp8_keeps_their_size():
    plain, narrow = (
        widened(everything(Weights(model, torch.float32), model.spec))["1.down"]
        for model in map(model_for, ("dummy", "dummy fp8"))
    )
    assert not torch.equal(plain[0], plain[1])
    assert 0.01 < (narrow - plain).norm() / plain.norm() < 0.2
