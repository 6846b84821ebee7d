"""Compiles the kernels that real models launch, and prints what the compiler made, as JSON.

It needs no GPU, but must run without TRITON_INTERPRET. From the tests folder:

    python -m support.kernels.compiler_report H100 A100

With --wide it takes every kind of kernel that the larger models launch, which takes minutes.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from kvrelay.common.checkpoint.formats.fp8 import Fp8
from support.kernels.launches import GPUS, Launch, meta_decoder, recorded, run_copies, run_step

SHAPES = ("qwen3-0.6b", "qwen3-8b", "llama-3.1-8b")
INT8, FP8_CACHE = {"quantization": "int8"}, {"kv_cache_dtype": "fp8"}
FP8_BLOCKS = {"spec": {"weight_format": Fp8((128, 128))}}
# A shape, its settings, and by GPU the kernels to take: the first launch with these constants.
SAMPLES = [
    ("qwen3-8b", INT8, {"H100": {"grouped_matmul": {"ROWS": 16}}}),
    ("qwen3-8b", INT8, {"H100": {"grouped_matmul": {"ROWS": 64}}}),
    (
        "qwen3-8b-fp8",
        {},
        {"H100": {"grouped_matmul": {"ROWS": 128}}, "A100": {"grouped_matmul": {"ROWS": 16}}},
    ),
    (
        "mixtral-8x7b",
        {"size": 2},
        {
            "H100": {"route": {}, "group": {}, "combine": {}, "embed": {}},
            "A100": {"grouped_matmul": {"ROWS": 128, "GATED": True}},
        },
    ),
    (
        "mistral-7b",
        FP8_CACHE,
        {"H100": {"attention": {"ROWS": 16}}, "A100": {"write_kv": {}}, "L40S": {"write_kv": {}}},
    ),
]
WIDE = [
    (shape, {**settings, "size": size})
    for shape in ("qwen3-8b", "qwen3-30b-a3b", "mixtral-8x7b", "mistral-7b")
    for settings in ({}, INT8, FP8_BLOCKS | FP8_CACHE)
    for size in (1, 2, 4, 8)
]


def compile_launch(launch: Launch, capability: int) -> Any:
    target = GPUTarget("cuda", capability, 32)
    options, signature, constants, attributes = launch.kernel._pack_args(
        make_backend(target), launch.kwargs, *launch.bind(capability)
    )
    source = ASTSource(launch.kernel, signature, constants, attributes)
    return triton.compile(source, target=target, options=options.__dict__)


def describe(compiled: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = {name: int(amount) for name, amount in re.findall(r"(\w+):(\d+)", usage)}
    ptx = compiled.asm["ptx"]
    return {
        "registers": used["REG"],
        "spilled_bytes": used["STACK"] + used["LOCAL"],
        "shared_bytes": compiled.metadata.shared,
        "warps": compiled.metadata.num_warps,
        "tensor_cores": sorted(set(re.findall(r"wgmma\.mma_async|mma\.sync", ptx))),
        "operands_in_registers": bool(re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", ptx)),
        "partial_waits": len(re.findall(r"wgmma\.wait_group\S* [1-9]", ptx)),
        "wide_loads": len(re.findall(r"ld\.global\S*\.(?:v4\.b32|v2\.b64)", ptx)),
        "wide_async_loads": len(re.findall(r"cp\.async\.cg\.shared\.global.*, 0x10\b", ptx)),
        "narrow_16_bit_loads": len(re.findall(r"ld\.global\S*\.b16", ptx)),
        "narrow_8_bit_loads": len(re.findall(r"ld\.global\S*\.[bsu]8", ptx)),
        "narrow_async_loads": len(re.findall(r"cp\.async\.ca\.shared\.global.*, 0x8\b", ptx)),
        "fp8_conversions": sorted(set(re.findall(r"cvt\S*e4m3\S*", ptx))),
        "approximate_logs": ptx.count("lg2.approx"),
    }


def launches_of(shape: str, gpu: str, **settings: Any) -> list[Launch]:
    with recorded() as launches:
        for deterministic in (False, True):
            decoder = meta_decoder(shape, gpu, deterministic=deterministic, **settings)
            run_step(decoder, decodes=2, chunks=[17])
            run_copies(decoder, 2)
    return launches


def usual_set(gpu: str) -> Iterator[tuple[str, Launch]]:
    if gpu != "L40S":  # it differs from an A100 only where there is FP8
        yield from ((shape, launch) for shape in SHAPES for launch in launches_of(shape, gpu))
    for shape, settings, wanted in SAMPLES:
        launches = launches_of(shape, gpu, **settings) if gpu in wanted else []
        for name, constants in wanted.get(gpu, {}).items():
            named = [launch for launch in launches if launch.name == name]
            yield shape, next(one for one in named if constants.items() <= one.kwargs.items())


def wide_set(gpu: str) -> Iterator[tuple[str, Launch]]:
    kinds = {}
    for shape, settings in WIDE:
        for launch in launches_of(shape, gpu, **settings):
            kinds.setdefault(_kind(launch), (shape, launch))
    yield from kinds.values()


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
        constants["grouped"] = group < width
    return f"{launch.name} {[getattr(arg, 'dtype', None) for arg in launch.args]} {constants}"


def report(gpu: str, wide: bool = False) -> list[dict[str, Any]]:
    distinct = {}
    for shape, launch in wide_set(gpu) if wide else usual_set(gpu):
        distinct.setdefault(launch.key(), (shape, launch))
    return [
        {
            "gpu": gpu,
            "shape": shape,
            "kernel": launch.name,
            "rows": launch.kwargs.get("ROWS"),
            "types": sorted({str(arg.dtype) for arg in launch.args if hasattr(arg, "dtype")}),
            **describe(compile_launch(launch, GPUS[gpu].capability)),
        }
        for shape, launch in distinct.values()
    ]


if __name__ == "__main__":
    gpus, wide = [name for name in sys.argv[1:] if name != "--wide"], "--wide" in sys.argv
    print(json.dumps([row for gpu in gpus for row in report(gpu, wide)], indent=1))
