"""What a step launches: how many kernels, which specialisations, and what the host reads."""

import random
from collections import Counter

import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode

from kvrelay.common.models.shapes import SHAPES
from support.kernels.batches import Filters, make_rows
from support.kernels.launches import LAYERS, meta_decoder, recorded, run_copies, run_step

both_modes = pytest.mark.parametrize("deterministic", [False, True])
MAX_ROWS, MAX_STEP_TOKENS = 256, 2048
ODD = {
    "hidden_size": 42,
    "width": 75,
    "heads": 3,
    "kv_heads": 1,
    "head_dim": 12,
    "vocab_size": 387,
}


class DeviceWork(TorchDispatchMode):
    """Names the torch operations that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        on_device = any(isinstance(arg, torch.Tensor) and arg.is_meta for arg in args)
        if on_device and not func.is_view and "empty" not in name:
            self.names.append(name)
        return func(*args, **(kwargs or {}))


@both_modes
def test_a_decode_step_takes_nine_launches_a_layer_and_six_more(deterministic):
    # Meta tensors hold no data, so any read by the host would raise.
    decoder = meta_decoder("qwen3-8b", deterministic=deterministic)
    with recorded() as launches, DeviceWork() as work:
        run_step(decoder, decodes=8)
    assert Counter([launch.name for launch in launches] + work.names) == {
        "embed": 1,
        "norm": 2 * LAYERS + 1,
        "matmul" if deterministic else "mm": 4 * LAYERS + 1,
        "write_kv": LAYERS,
        "plan_attention": 1,
        "attention": LAYERS,
        "glu": LAYERS,
        "reduce_chunks": 1,
        "choose": 1,
    }


def test_a_layer_of_experts_takes_twelve_launches():
    decoder = meta_decoder("tiny-moe")
    with recorded() as launches, DeviceWork() as work:
        run_step(decoder, decodes=8)
    names = Counter([launch.name for launch in launches if launch.grid[0]] + work.names)
    per_layer = {"mm": 3, "norm": 2, "grouped_matmul": 2}
    per_layer |= dict.fromkeys(["write_kv", "attention", "route", "group", "combine"], 1)
    outside = Counter(["embed", "plan_attention", "norm", "mm", "reduce_chunks", "choose"])
    assert names == Counter({name: LAYERS * n for name, n in per_layer.items()}) + outside


def test_a_narrow_8_bit_matmul_fills_an_h100():
    spec = {"layers": SHAPES["shape:qwen3-8b"].layers[:1], "vocab_size": 16_384}  # quick to load
    decoder = meta_decoder("qwen3-8b", spec=spec, size=4, quantization="int8")
    with recorded() as launches:
        for tokens in (1, 16, 32, 64):
            run_step(decoder, decodes=tokens)
    grids = [
        launch.grid for launch in launches if launch.name == "grouped_matmul" and launch.grid[0]
    ]
    assert min(programs * splits for programs, splits in grids) >= 128  # of 132: splits are equal


@both_modes
def test_one_mixed_step_compiles_every_tile_of_8_bit_matmuls_and_experts(deterministic):
    dense, sparse = (SHAPES[name].layers[0] for name in ("shape:tiny", "shape:tiny-moe"))
    spec = {"layers": (dense, replace(sparse, mixer=replace(sparse.mixer, window=24)))}
    spec["tied_embeddings"] = True
    settings = {"quantization": "int8", "kv_cache_dtype": "fp8", "deterministic": deterministic}
    decoder = meta_decoder("tiny-moe", spec=spec, size=2, **settings)
    with recorded() as warm_up:
        run_step(decoder, decodes=1, chunks=[17])
    with recorded() as serving:
        for decodes in (1, 16, 17, 40, MAX_ROWS):
            run_step(decoder, decodes)
        for kept in (0, 1, 20, 128):
            run_step(decoder, 3, [MAX_STEP_TOKENS - 3], kept)
        run_step(decoder, 0, [17_000])  # enough for so narrow a model to take the largest tile
    assert {launch.key() for launch in serving} <= {launch.key() for launch in warm_up}
    tiles = {launch.kwargs["ROWS"] for launch in serving if launch.name == "grouped_matmul"}
    assert tiles == ({64} if deterministic else {16, 32, 64, 128, 256})


@both_modes
@pytest.mark.parametrize(
    ("shape", "spec", "block_size"), [("qwen3-8b", None, 16), ("tiny", ODD, 1)], ids=["real", "odd"]
)
def test_one_mixed_step_compiles_all_that_serving_needs(shape, spec, block_size, deterministic):
    """A runner's warm-up has such a step, so nothing compiles after it."""
    decoder = meta_decoder(shape, spec=spec, block_size=block_size, deterministic=deterministic)
    with recorded() as warm_up:
        run_step(decoder, decodes=1, chunks=[17])
        run_copies(decoder, 1)

    rng = random.Random(0)
    with recorded() as serving:
        for decodes in (1, 2, 4, *range(8, MAX_ROWS + 1, 8)):
            run_step(decoder, decodes)
        run_step(decoder, 0, [MAX_STEP_TOKENS])
        for num_blocks in (1, 17, 32, 100_003):
            decoder.allocate_pool(num_blocks)
            for decodes in (0, 1, 15, 16, rng.randrange(MAX_ROWS)):
                chunks = [rng.choice((1, 3, 16, 33, 300)) for _ in range(rng.randint(1, 4))]
                run_step(decoder, decodes, chunks, kept=rng.randint(0, decodes + len(chunks)))
            run_copies(decoder, rng.randint(1, 40), skip=rng.randrange(4))
        sample_slices(decoder, vocab=spec["vocab_size"] if spec else 151_936)

    warmed = {launch.key() for launch in warm_up}
    assert {launch.key() for launch in serving} == warmed
    assert len(warmed) <= (16 if deterministic else 12)


@pytest.mark.parametrize("shape", ["tiny-recurrent", "tiny-windowed", "tiny-latent"])
def test_one_mixed_step_compiles_all_that_any_kind_of_cache_needs(shape):
    decoder = meta_decoder(shape)
    with recorded() as warm_up:
        run_step(decoder, decodes=1, chunks=[17])
        run_copies(decoder, 1)
    with recorded() as serving:
        decoder.allocate_pool(33, 7)
        run_step(decoder, decodes=1)
        run_step(decoder, decodes=16)
        run_step(decoder, 0, [300], kept=1)
        run_step(decoder, 3, [1, 33], kept=4)
        run_copies(decoder, 3, skip=1)
    assert {launch.key() for launch in serving} <= {launch.key() for launch in warm_up}


@pytest.mark.parametrize(
    ("shape", "spec", "block_size"),
    [("qwen3-8b", {"kv_heads": 32}, 16), ("tiny", ODD | {"kv_heads": 3}, 1)],
    ids=["real", "odd"],
)
def test_any_heads_travel_in_one_launch_of_the_kernel_for_whole_blocks(shape, spec, block_size):
    decoder, heads = meta_decoder(shape, spec=spec, block_size=block_size), spec["kv_heads"]
    with recorded() as warm_up:
        run_copies(decoder, 1)
    blocks = torch.empty(2, dtype=torch.int32, device="meta")
    for part in (range(1), range(1, 2), range(1, 3), range(heads // 2, heads), range(heads)):
        row_bytes = decoder.block_bytes // heads * len(part)
        data = torch.empty((3, row_bytes), dtype=torch.uint8, device="meta")[1:]
        with recorded() as moves, DeviceWork() as work:
            decoder.gather_heads(blocks, part, data)
            decoder.scatter_heads(blocks, part, data)
        assert [launch.key() for launch in moves] == [launch.key() for launch in warm_up]
        assert work.names == []


def sample_slices(decoder, vocab):
    """Logits of some hidden states only, cut to the tokenizer's ids or copied without the rest."""
    hidden = torch.empty((4, 4096 if vocab > 1000 else 42), dtype=decoder.dtype, device="meta")
    index = torch.empty(4, dtype=torch.int32, device="meta")
    logits = decoder.logits(hidden[1:])
    for part in (logits[1:, : vocab - 3], logits[:, : vocab - 3].clone()):
        rows = index[1 : 1 + len(part)]
        decoder.sample(part, rows, rows, make_rows([Filters()], "meta"))


def test_keys_do_tell_specialisations_apart():
    """The test above would be empty if they ignored alignment."""
    with recorded() as launches:
        run_step(meta_decoder("tiny"), decodes=1)
    launch = next(launch for launch in launches if launch.name == "norm")
    shifted = launch._replace(args=(launch.args[0].flatten()[1:], *launch.args[1:]))
    assert shifted.key() != launch.key()
