"""What the GPU check runs: its stages, their deadlines, and their sizes on a GPU and on a CPU."""

from types import MappingProxyType
from typing import NamedTuple

from msgspec import Struct

from kvrelay.common.checkpoint.formats import Quantization


class Stage(NamedTuple):
    subject: str
    deadline_s: float
    timed: bool = False  # it has the GPU to itself; the others run together, before it
    on_request: bool = False  # on a GPU it runs only if it is named


# The longest deadline of the untimed stages and all those of the timed ones come to under
# nine minutes, without the stages that run on request.
STAGES = MappingProxyType(
    {
        "attention-tests": Stage("attention and its work items against references", 190),
        "kernel-tests": Stage("the other kernels against their references", 190),
        "product-tests": Stage("8-bit matmuls, routing and the FP8 cache", 190),
        "expert-tests": Stage("experts, and matmuls at full size", 190),
        "mixer-tests": Stage("the delta rule, and steps on each kind of cache", 190),
        "four-bit-tests": Stage("4-bit matmuls and experts, and every router", 190),
        "decoder-tests": Stage("the decoder against transformers", 190),
        "graph-tests": Stage("capture, replay, pool size, and steps with no host wait", 190),
        "link-tests": Stage("links whose sender freezes or dies in mid-transfer", 190),
        "shapes": Stage("the Triton kernels against the reference at real shapes", 190),
        "family-shapes": Stage("the same for states, windows, latent caches and 4 bits", 190),
        "exact": Stage("--deterministic across batches, chunks and the cache", 190),
        "speculation": Stage("--deterministic with each method of drafting, and with none", 190),
        "nccl": Stage("a cluster over NCCL, with killed peers", 190),
        "gloo": Stage("a cluster over gloo, with killed peers", 190),
        "parallel": Stage("two ranks a worker, experts and 8 bits, with killed ranks", 190),
        "all-reduce": Stage("two ranks a worker without --deterministic, against one rank", 190),
        "families": Stage("exact clusters of a recurrent, windowed, latent and 4-bit model", 190),
        "attention": Stage("the GPU's peak rates, and attention against them", 40, timed=True),
        "mixers": Stage("the delta rule, and windowed and latent attention", 34, timed=True),
        "products": Stage("8-bit matmuls against 16-bit ones, and experts", 60, timed=True),
        "serving": Stage("streams and prefill, and nothing compiled after warm-up", 80, timed=True),
        "baseline": Stage("the Triton kernels against the compiled reference", 65, timed=True),
        "transfer": Stage("the transfer that a long prefill does not hide", 70, timed=True),
        "pacing": Stage("gaps and estimates (only if named)", 180, timed=True, on_request=True),
        "drafting": Stage("speed with drafts (only if named)", 420, timed=True, on_request=True),
        "tiles": Stage("the best tile sizes (only if named)", 540, timed=True, on_request=True),
    }
)


class Sizes(Struct, frozen=True, kw_only=True):
    model: str  # of the timed stages
    small_model: str  # of the clusters that are checked and not timed
    expert_model: str = "shape:tiny-moe"
    shapes: tuple[str, ...]
    quantized: tuple[tuple[str, Quantization], ...]  # further shapes, with --quantization
    family_shapes: tuple[str, ...] = ()  # two layers of each are compared with the reference
    mixer_shapes: tuple[tuple[str, int], ...] = ()  # their mixers are timed, at a parallel size
    served_families: tuple[str, ...] = ()  # recurrent, windowed, latent and 4-bit
    drafting_shapes: tuple[str, str]  # a model and its drafter, where no real ones are given
    drafting_tokens: int  # of each answer
    copy_bytes: int
    matrix_side: int
    calls: int  # in one timed run of an operation
    runs: int  # of which the median counts
    attention_sequences: int
    attention_tokens: int
    matmul_tokens: tuple[int, ...]  # batches of a dense matmul, the longest last
    expert_tokens: tuple[int, ...]
    most_variants: int | None  # of weight forms, and of a sweep's tiles; None: all
    streams: int
    stream_context: int
    stream_steps: int
    long_context: int
    short_chunks: tuple[int, ...]  # tokens
    prefill_tokens: int
    chunk_tokens: int
    small_prompt_tokens: int
    small_chunk_tokens: int
    kills: tuple[str, ...]  # roles, in turn


_TINY_FAMILIES = tuple(f"shape:tiny-{kind}" for kind in ("recurrent", "windowed", "latent", "awq"))

GPU_SIZES = Sizes(
    model="shape:llama-3.1-8b",
    small_model="shape:qwen3-0.6b",
    expert_model="shape:qwen3-30b-a3b",
    shapes=("shape:qwen3-0.6b", "shape:qwen3-8b", "shape:qwen3-8b-fp8", "shape:llama-3.1-8b"),
    quantized=(("shape:llama-3.1-8b", "w8a8"), ("shape:llama-3.1-8b", "int8")),
    # None has experts in those layers, where rounding could change a token's choice.
    family_shapes=(
        *("shape:qwen3.5-27b", "shape:gemma-4-31b", "shape:deepseek-v3"),
        *("shape:qwen3-8b-awq", "shape:qwen3-8b-nvfp4"),
    ),
    mixer_shapes=(
        *((f"shape:{name}", 1) for name in ("qwen3.5-27b", "gemma-4-31b", "deepseek-v3")),
        *(("shape:deepseek-v3", 8), ("shape:qwen3.5-27b", 8), ("shape:gpt-oss-20b", 1)),
    ),
    # Eight workers start beside the other stages, so these are small.
    served_families=("shape:qwen3.5-0.8b", *_TINY_FAMILIES[1:]),
    drafting_shapes=("shape:qwen3-8b", "shape:qwen3-0.6b"),
    drafting_tokens=300,
    copy_bytes=1 << 30,
    matrix_side=8192,
    calls=50,
    runs=5,
    attention_sequences=32,
    attention_tokens=4096,
    matmul_tokens=(16, 64, 512, 4096),
    expert_tokens=(64, 4096),
    most_variants=None,
    streams=64,
    stream_context=1024,
    stream_steps=100,
    long_context=32_768,
    short_chunks=(16, 256),
    prefill_tokens=8192,
    chunk_tokens=4096,
    small_prompt_tokens=1500,
    small_chunk_tokens=600,  # a full chunk runs eagerly, and a prompt's last one in a graph
    kills=("prefill", "decode"),
)
CPU_SIZES = Sizes(
    model="shape:tiny",
    small_model="shape:tiny",
    shapes=(),
    quantized=(("shape:tiny", "int8"),),
    family_shapes=_TINY_FAMILIES,
    mixer_shapes=tuple(zip(_TINY_FAMILIES[:3], (2, 1, 2), strict=True)),
    served_families=_TINY_FAMILIES,
    drafting_shapes=("shape:tiny", "shape:tiny"),
    drafting_tokens=16,
    copy_bytes=1 << 20,
    matrix_side=64,
    calls=1,
    runs=1,
    attention_sequences=2,
    attention_tokens=16,
    matmul_tokens=(70,),
    expert_tokens=(33,),
    most_variants=1,
    streams=4,
    stream_context=32,
    stream_steps=16,
    long_context=64,
    short_chunks=(9,),
    prefill_tokens=400,
    chunk_tokens=96,
    small_prompt_tokens=400,
    small_chunk_tokens=96,
    kills=("prefill",),
)


def choose_stages(named: list[str], on_gpu: bool) -> list[str]:
    usual = [name for name, stage in STAGES.items() if not (on_gpu and stage.on_request)]
    return [name for name in STAGES if name in (named or usual)]


def plan_waves(names: list[str], on_gpu: bool, serial: bool) -> list[list[list[str]]]:
    """Waves run in turn. Each is a list of processes, and a process is a list of stages."""
    if on_gpu:
        together = [[name] for name in names if not STAGES[name].timed]
        waves = [together, *([[name]] for name in names if STAGES[name].timed)]
    else:
        # Starting a process or a cluster is most of the cost here, so stages share them.
        with_clusters = ("nccl", "gloo", "parallel", "all-reduce", "families", "transfer", "pacing")
        clustered = [name for name in names if name in with_clusters]
        waves = [[[name for name in names if name not in clustered], clustered]]
    waves = [[stages for stages in wave if stages] for wave in waves]
    return [[stages] for wave in waves for stages in wave] if serial else [w for w in waves if w]
