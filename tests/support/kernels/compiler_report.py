"""Compiles the kernels that real models launch, and prints what the compiler made, as JSON.

It needs no GPU, but must run without TRITON_INTERPRET. From the tests folder:

    python -m support.kernels.compiler_report H100 A100

By default it takes one model's kernels for an H100, its attention for an A100, and a sample of the
others. --long takes three models' for both, and every tile of the quantized matmuls. --families
takes each kind of kernel that the other families' shapes launch, and --wide each kind that the
larger models launch at every parallel size. These three take many minutes.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from kvrelay.common.checkpoint.formats.fp8 import Fp8
from kvrelay.common.models import shapes
from kvrelay.common.models.costs import weight_bytes
from kvrelay.common.models.partition import parallel_sizes
from kvrelay.common.models.shape_configs import CONFIGS
from kvrelay.common.models.spec import ModelSpec
from kvrelay.kernels.gpu import ptxas
from support.kernels.launches import GPUS, Launch, meta_decoder, recorded, run_copies, run_step
from support.kernels.matmuls import FORMS, FOUR_BIT_FORMS, MetaMlp, method_of

CUDA_MAJOR = 13  # of the driver that the pinned torch needs
SHAPES = ("qwen3-8b", "qwen3-0.6b", "llama-3.1-8b")
FAMILY_SHAPES = (
    "qwen3-8b-awq",
    "qwen3-8b-nvfp4",
    *(name for name in CONFIGS if "tiny" not in name),
)
MOST_WEIGHT_BYTES = 68e9  # for a GPU of 80 GB
INT8, W8A8 = {"quantization": "int8"}, {"quantization": "w8a8"}
FP8_CACHE, FP8_BLOCKS = {"kv_cache_dtype": "fp8"}, {"spec": {"weight_format": Fp8((128, 128))}}
# A shape, its settings, and by GPU the kernels to take: the first launch with these constants.
SAMPLES = [
    (
        "mixtral-8x7b",
        {"size": 2},
        {
            "H100": {"route": {}, "group": {}, "combine": {}, "embed": {}, "write_kv": {}},
            "A100": {"grouped_matmul": {"ROWS": 128, "GATED": True}},
        },
    ),
    (
        "mistral-7b",
        FP8_CACHE,
        {"H100": {"attention": {"ROWS": 16}}, "A100": {"write_kv": {}}, "L40S": {"write_kv": {}}},
    ),
]
# By GPU: the weights' form, whether they are experts, and the matmul's method and rows.
MATMUL_SAMPLES = {
    "H100": [
        ("int8", False, "direct", 64),
        ("int8", True, "widened", 256),
        ("fp8 blocks", False, "direct", 16),
        ("fp8 rows", True, "fp8", 128),
        ("w8a8", False, "int8", 128),
        ("int4 zeros order", False, "unpacked", 16),
    ],
    "A100": [
        ("fp8 blocks", False, "direct", 16),
        ("int8", False, "widened", 256),
        ("w8a8", False, "int8", 16),
        ("nvfp4", False, "unpacked", 16),
    ],
    "L40S": [("fp8 blocks", True, "fp8", 128), ("w8a8", True, "int8", 128)],
}
WIDE = [
    (shape, {**settings, "size": size})
    for shape in ("qwen3-8b", "qwen3-30b-a3b", "mixtral-8x7b", "mistral-7b")
    for settings in ({}, INT8, W8A8, FP8_BLOCKS | FP8_CACHE)
    for size in (1, 2, 4, 8)
]


def compile_launch(launch: Launch, capability: int) -> Any:
    target = GPUTarget("cuda", capability, 32)
    options, signature, constants, attributes = launch.kernel._pack_args(
        make_backend(target), launch.kwargs, *launch.bind(capability)
    )
    source = ASTSource(launch.kernel, signature, constants, attributes)
    with triton.knobs.nvidia.scope():
        if capability == 90:
            ptxas.use_newest(CUDA_MAJOR)
        return triton.compile(source, target=target, options=options.__dict__)


def describe(compiled: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = {name: int(amount) for name, amount in re.findall(r"(\w+):(\d+)", usage)}
    ptx, ttgir = compiled.asm["ptx"], compiled.asm["ttgir"]
    return {
        "registers": used["REG"],
        "spilled_bytes": used["STACK"] + used["LOCAL"],
        "shared_bytes": compiled.metadata.shared,
        "warps": compiled.metadata.num_warps,
        "tensor_cores": sorted(set(re.findall(r"wgmma\.mma_async|mma\.sync", ptx))),
        "dot_types": sorted(set(re.findall(r"mma\S*\.m\d+n\d+k\d+\S*\.(bf16|e4m3|s8)\b", ptx))),
        "sums_in_place": len(re.findall(r"= ttng\.warp_group_dot \S+ \S+ %(?!cst)", ttgir)),
        "ptx_version": re.search(r"\.version (\S+)", ptx)[1],
        "operands_in_registers": bool(re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", ptx)),
        "partial_waits": len(re.findall(r"wgmma\.wait_group\S* [1-9]", ptx)),
        "stores_to_shared_in_loop": _stores_to_shared_in_loop(ptx),
        "wide_loads": len(re.findall(r"ld\.global\S*\.(?:v4\.b32|v2\.b64)", ptx)),
        "wide_async_loads": len(re.findall(r"cp\.async\.cg\.shared\.global.*, 0x10\b", ptx)),
        "narrow_16_bit_loads": len(re.findall(r"ld\.global\S*\.b16", ptx)),
        "narrow_8_bit_loads": len(re.findall(r"ld\.global\S*\.[bsu]8", ptx)),
        "narrow_async_loads": len(re.findall(r"cp\.async\.ca\.shared\.global.*, 0x8\b", ptx)),
        "fp8_conversions": sorted(set(re.findall(r"cvt\S*e4m3\S*", ptx))),
        "approximate_logs": ptx.count("lg2.approx"),
        "merge_order": _merge_order(ptx),
    }


def _stores_to_shared_in_loop(ptx: str) -> bool:
    """Whether the basic block with the tensor cores' work moves registers into shared memory."""
    blocks = re.split(r"^\$L__BB\w+:|\bbra\b", ptx, flags=re.MULTILINE)
    return any(
        re.search(r"mma\.(sync|mma_async)", block) and re.search(r"st\.shared|stmatrix", block)
        for block in blocks
    )


def _merge_order(ptx: str) -> list[str]:
    """Barriers and global accesses from the last store before an atomic on, without repeats."""
    steps = re.findall(r"bar\.sync|st\.global|ld\.global(?:\.cg)?|atom\.global\.\w+\.\w+", ptx)
    steps = [step for step, _ in groupby(steps)]
    atomics = [i for i, step in enumerate(steps) if step.startswith("atom")]
    stores = [i for i in range(min(atomics, default=0)) if steps[i] == "st.global"]
    return steps[stores[-1] :] if stores else []


def launches_of(
    shape: str, gpu: str, modes: Sequence[bool] = (False, True), **settings: Any
) -> list[Launch]:
    with recorded() as launches:
        for deterministic in modes:
            decoder = meta_decoder(shape, gpu, deterministic=deterministic, **settings)
            run_step(decoder, decodes=2, chunks=[17])
            run_copies(decoder, 2)
    return launches


def usual_set(gpu: str) -> Iterator[tuple[str, Launch]]:
    if gpu == "H100":
        yield from ((SHAPES[0], launch) for launch in launches_of(SHAPES[0], gpu))
    if gpu == "A100":  # an L40S differs from it only where there is FP8
        launches = launches_of(SHAPES[0], gpu, modes=[False])
        yield from ((SHAPES[0], launch) for launch in launches if launch.name == "attention")
    for form, experts, method, rows in MATMUL_SAMPLES[gpu]:
        launches = MetaMlp(gpu, form, experts).first_use
        tiles = [(method_of(launch), launch.kwargs.get("ROWS")) for launch in launches]
        place = tiles.index((method, rows))
        yield form, launches[place]
        if method not in ("direct", "unpacked"):  # the pass that prepares its operand
            yield form, launches[place - 1]
    for shape, settings, wanted in SAMPLES:
        launches = launches_of(shape, gpu, [False], **settings) if gpu in wanted else []
        for name, constants in wanted.get(gpu, {}).items():
            named = [launch for launch in launches if launch.name == name]
            yield shape, next(one for one in named if constants.items() <= one.kwargs.items())


def long_set(gpu: str) -> Iterator[tuple[str, Launch]]:
    yield from usual_set(gpu)
    for shape in SHAPES if gpu != "L40S" else ():
        yield from ((shape, launch) for launch in launches_of(shape, gpu))
    for form in (*FORMS, *FOUR_BIT_FORMS):
        yield from ((form, launch) for launch in MetaMlp(gpu, form).first_use)
        yield form, next(filter(method_of, MetaMlp(gpu, form, experts=True).launches(8192)))
        yield form, MetaMlp(gpu, form, deterministic=True).launches(8192)[-1]


def serving_size(spec: ModelSpec) -> int:
    """The fewest ranks that have room for the weights and for a pool."""
    sizes = parallel_sizes(spec)
    return next(n for n in sizes if weight_bytes(spec, "bfloat16", size=n) <= MOST_WEIGHT_BYTES)


def family_set(gpu: str) -> Iterator[tuple[str, Launch]]:
    for shape in FAMILY_SHAPES:
        size = serving_size(shapes.SHAPES[f"shape:{shape}"])
        launches = launches_of(shape, gpu, size=size)
        launches += launches_of(shape, gpu, [False], size=size, **FP8_CACHE)
        yield from ((shape, launch) for launch in launches)


def wide_set(gpu: str) -> Iterator[tuple[str, Launch]]:
    for shape, settings in WIDE:
        yield from ((shape, launch) for launch in launches_of(shape, gpu, **settings))


def _kind(launch: Launch) -> str:
    """Like its key, but with only as much of the sizes as changes the code."""
    constants = dict(launch.kwargs)
    constants.pop("KV_HEADS", None)
    if launch.name in ("grouped_matmul", "matmul"):
        out, width = constants.pop("OUT"), constants.pop("IN")
        group = constants.pop("GROUP", width)
        constants["masks"] = (
            out % constants.get("COLUMNS", 128) > 0,
            group % constants["STEP"] > 0,
        )
        if "PER_WORD" in constants:
            constants["GROUP"], constants["ragged"] = group, width % constants["STEP"] > 0
        constants["grouped"], constants["SLAB"] = group < width, bool(constants.get("SLAB"))
    return f"{launch.name} {[getattr(arg, 'dtype', None) for arg in launch.args]} {constants}"


def report(gpu: str, chosen_set: Any = usual_set) -> list[dict[str, Any]]:
    distinct = {}
    for shape, launch in chosen_set(gpu):
        distinct.setdefault(_kind(launch), (shape, launch))
    return [
        {
            "gpu": gpu,
            "shape": shape,
            "kernel": launch.name,
            "method": method_of(launch),
            "rows": launch.kwargs.get("ROWS"),
            "types": sorted({str(arg.dtype) for arg in launch.args if hasattr(arg, "dtype")}),
            **describe(compile_launch(launch, GPUS[gpu].capability)),
        }
        for shape, launch in distinct.values()
    ]


if __name__ == "__main__":
    sets = {"--long": long_set, "--families": family_set, "--wide": wide_set}
    chosen = next((sets[word] for word in sys.argv if word in sets), usual_set)
    gpus = [word for word in sys.argv[1:] if word not in sets]
    print(json.dumps([row for gpu in gpus for row in report(gpu, chosen)], indent=1))
