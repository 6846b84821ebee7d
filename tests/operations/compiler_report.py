"""Compiles the kernels that real models launch, and prints what the compiler made, as JSON.

It needs no GPU, but must run without TRITON_INTERPRET. From the tests folder:

    python -m operations.compiler_report H100 A100
"""

import json
import re
import subprocess
import sys
import tempfile
from typing import Any

import triton
from operations.recording import CARDS, Launch, meta_decoder, recorded, run_copies, run_step
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

SHAPES = ("qwen3-0.6b", "qwen3-8b", "llama-3.1-8b")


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
        "wide_loads": len(re.findall(r"ld\.global\S*\.(?:v4\.b32|v2\.b64)", ptx)),
        "wide_async_loads": len(re.findall(r"cp\.async\.cg\.shared\.global.*, 0x10\b", ptx)),
        "narrow_16_bit_loads": len(re.findall(r"ld\.global\S*\.b16", ptx)),
        "approximate_logs": ptx.count("lg2.approx"),
    }


def launches_of(shape: str, card: str, **settings: Any) -> list[Launch]:
    with recorded() as launches:
        for deterministic in (False, True):
            decoder = meta_decoder(shape, card, deterministic=deterministic, **settings)
            run_step(decoder, decodes=2, chunks=[5])
            run_copies(decoder, 2)
    return launches


def report(card: str) -> list[dict[str, Any]]:
    distinct = {}
    for shape in SHAPES:
        for launch in launches_of(shape, card):
            distinct.setdefault(launch.key(), (shape, launch))
    return [
        {
            "card": card,
            "shape": shape,
            "kernel": launch.name,
            **describe(compile_launch(launch, CARDS[card].capability)),
        }
        for shape, launch in distinct.values()
    ]


if __name__ == "__main__":
    print(json.dumps([row for card in sys.argv[1:] for row in report(card)], indent=1))
