"""As `compiler_report`, for the mixers' kernels of the newer families, in every mode.

It takes one rank and eight, a 16-bit and an FP8 cache, and --deterministic, and prints a line of
JSON for each distinct kernel. From the tests folder, without TRITON_INTERPRET:

    python -m support.kernels.mixer_report H100 deepseek-v3 gpt-oss-20b
"""

import json
import sys
from collections.abc import Iterator
from itertools import product
from typing import Any

from kvrelay.common.models import shapes
from kvrelay.common.models.partition import parallel_sizes
from support.kernels.compiler_report import compile_launch, describe, launches_of
from support.kernels.launches import GPUS

SHAPES = (
    "deepseek-v3",
    "gemma-4-31b",
    "qwen3.5-27b",
    "gpt-oss-20b",
    "qwen3.5-35b-a3b",
    "minimax-m2",
    "gemma-4-26b-a4b",
    "glm-4.5-air",
)
KERNELS = {"attention", "write_kv", "write_latent", "qk_squares", "norm_qk", "copy_blocks"}
KERNELS |= {"plan_delta", "delta_inputs", "delta_rule", "delta_outputs"}
KERNELS |= {"norm", "scale", "gate", "glu", "cap"}


def report(gpu: str, shape: str) -> Iterator[dict[str, Any]]:
    most_ranks = max(size for size in parallel_sizes(shapes.SHAPES[f"shape:{shape}"]) if size <= 8)
    seen = set()
    for size, cache in product((1, most_ranks), ({}, {"kv_cache_dtype": "fp8"})):
        for launch in launches_of(shape, gpu, size=size, **cache):
            if launch.name in KERNELS and launch.key() not in seen:
                seen.add(launch.key())
                which = {"gpu": gpu, "shape": shape, "size": size, **cache, "kernel": launch.name}
                yield which | launch.kwargs | describe(compile_launch(launch, GPUS[gpu].capability))


if __name__ == "__main__":
    for name in sys.argv[2:] or SHAPES:
        for row in report(sys.argv[1], name):
            print(json.dumps(row), flush=True)
