"""What `--gpus all` chooses, from the memory of GPUs that are not there."""

import random

import pytest
from msgspec.structs import replace

from kvrelay.common.config import Speculation
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.costs import weight_bytes
from kvrelay.common.models.partition import parallel_sizes
from kvrelay.common.models.shapes import SHAPES
from kvrelay.launch.gpu_plan import GpuPlanner
from kvrelay.launch.ray.nodes import spread
from kvrelay.settings import configs
from kvrelay.settings.options import EngineOptions, WorkerOptions
from support.models.driving import described_model


def planner_for(shape, gpus_gib, drafter=None, **flags):
    speculation = None
    if drafter:
        model = replace(described_model(32, 32), spec=SHAPES[f"shape:{drafter}"])
        speculation = Speculation(method="draft_model", max_drafts=4, drafter=model)
    counts = {role: flags.pop(role, None) for role in configs.ROLES}
    own = {name: flags.pop(name) for name in WorkerOptions.__struct_fields__ if name in flags}
    options = (EngineOptions(**flags), WorkerOptions(**own))
    memory_bytes = [gib << 30 for gib in gpus_gib]
    return GpuPlanner(SHAPES[f"shape:{shape}"], *options, counts, memory_bytes, speculation)


def brief(plan):
    """Such as "2p1 3d2": two prefill workers of one rank, and three decode workers of two."""
    return " ".join(f"{group.count}{group.role[0]}{group.size}" for group in plan.groups)


@pytest.mark.parametrize(
    ("shape", "gpus_gib", "flags", "expected", "reason"),
    [
        ("llama-3.1-8b", [80] * 2, {}, "1p1 1d1", "smallest size"),
        ("llama-3.1-8b", [80] * 3, {}, "1p1 2d1", "smallest size"),
        ("llama-3.1-8b", [80] * 8, {}, "3p1 5d1", "smallest size"),
        ("llama-3.1-8b", [80], {}, "1p1 1d1", "roles share"),
        ("llama-3.1-8b", [24], {}, "1c1", "not split"),
        ("llama-3.1-8b", [21], {}, "1c1", "That is little"),
        ("llama-3.1-8b", [24] * 4, {"max_model_len": 100_000}, "1p2 1d2", "smallest size"),
        ("llama-3.1-8b", [24] * 4, {"dtype": "float32"}, "1p2 1d2", "smallest size"),
        ("llama-3.1-8b", [24] * 4, {"gpu_memory_utilization": 0.7}, "1p2 1d2", "smallest size"),
        ("qwen3-8b", [24] * 4, {}, "2p1 2d1", "smallest size"),
        ("qwen3-8b", [24] * 4, {"drafter": "qwen3-0.6b"}, "1p2 1d2", "and the draft model 3."),
        ("llama-3.1-8b", [16, 80, 16], {}, "1p1 1d2", "smallest size"),
        ("llama-3.1-8b", [80, 4, 80], {}, "1p1 1d1", "Idle GPUs: 1"),
        ("llama-3.1-70b", [80] * 8, {}, "1p4 1d4", "smallest size"),
        ("llama-3.1-70b", [80] * 8, {"quantization": "int8"}, "2p2 2d2", "smallest size"),
        ("llama-3.1-70b", [80] * 4, {}, "1c4", "not split"),
        ("llama-3.1-70b", [40] * 8, {}, "1c8", "not split"),
        ("qwen3.5-27b", [80] * 2, {}, "1p1 1d1", "recurrent states"),
        ("qwen3.5-27b", [80] * 4, {"max_model_len": 262_144}, "1p2 1d2", "smallest size"),
        ("qwen3.5-27b", [80] * 4, {"num_bounded_blocks": 256}, "1p2 1d2", "256 recurrent states"),
        ("gemma-4-26b-a4b", [80] * 2, {}, "1p1 1d1", "tokens of windows"),
        ("gemma-4-31b", [80] * 4, {}, "1p2 1d2", "smallest size"),
        ("gpt-oss-120b", [80] * 4, {}, "2p1 2d1", "tokens of windows"),
        ("deepseek-v3", [141] * 8, {}, "1c8", "not split"),
        ("mixtral-8x7b", [80] * 5, {}, "1p2 1d2", "Idle GPUs: 1"),
        ("llama-3.1-8b", [80] * 8, {"prefill": 2}, "2p1 6d1", "smallest size"),
        ("llama-3.1-8b", [80] * 6, {"prefill": 1, "decode": 1}, "1p2 1d4", "would leave GPUs idle"),
        ("llama-3.1-8b", [80] * 8, {"colocated": 2}, "2c4", "would leave GPUs idle"),
        ("llama-3.1-8b", [80] * 4, {"prefill": 0}, "4d1", "smallest size"),
        ("llama-3.1-8b", [80] * 8, {"tensor_parallel_size": 2}, "2p2 2d2", "the one given"),
        ("llama-3.1-8b", [80] * 7, {"decode_tensor_parallel_size": 4}, "3p1 1d4", "the one given"),
    ],
)
def test_the_choice_and_its_reason(shape, gpus_gib, flags, expected, reason):
    planner = planner_for(shape, gpus_gib, **flags)
    plan = planner.choose()
    assert brief(plan) == expected and reason in planner.explain(plan)


def test_the_larger_gpus_decodes():
    assert planner_for("llama-3.1-8b", [80, 40]).choose().gpus == [1, 0]


def test_on_many_nodes_no_worker_spans_two():
    planner = planner_for("llama-3.1-8b", [80] * 8, colocated=1)
    assert brief(planner.choose()) == "1c8"
    assert brief(planner.choose(lambda plan: bool(spread(plan.sizes, {"a": 4, "b": 4})))) == "1c4"


@pytest.mark.parametrize(
    ("gpus_gib", "flags", "cause"),
    [
        ([24] * 4, {}, r"does not fit on 4 x 24.0 GiB.*--tensor-parallel-size 4"),
        ([80] * 8, {"tensor_parallel_size": 1}, "does not fit"),
        ([80] * 2, {"drafter": "llama-3.1-8b"}, "65.7 GiB and the draft model 1"),
        ([80] * 2, {"prefill": 2, "decode": 2}, "Ask for fewer"),
        ([80] * 8, {"decode_tensor_parallel_size": 3}, "--decode-tensor-parallel-size 3 does not"),
    ],
)
def test_what_cannot_work_is_refused(gpus_gib, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        planner_for("llama-3.1-70b", gpus_gib, **flags).choose()


def test_every_plan_fits_and_keeps_to_what_was_given():
    dice, planned = random.Random(0), 0
    for _ in range(120):
        shape = dice.choice(["qwen3-0.6b", "llama-3.1-8b", "qwen3-30b-a3b", "llama-3.1-70b"])
        spec = SHAPES[f"shape:{shape}"]
        gpus_gib = dice.choices(dice.sample([16, 24, 48, 80, 141], 2), k=dice.randint(1, 8))
        names = ["prefill", "decode", "tensor_parallel_size", "decode_tensor_parallel_size"]
        given = {name: dice.choice([1, 2]) for name in dice.sample(names, dice.randint(0, 2))}
        try:
            plan = planner_for(shape, gpus_gib, **given).choose()
        except ConfigError:
            whole_gib = weight_bytes(spec, "bfloat16") / 2**30
            assert given or whole_gib > 0.9 * max(gpus_gib) - 4
            continue
        planned += 1
        for group in plan.groups:
            size = given.get(
                f"{group.role}_tensor_parallel_size", given.get("tensor_parallel_size")
            )
            assert size in (None, group.size) and given.get(group.role) in (None, group.count)
            assert group.size in parallel_sizes(spec)
            assert len(set(group.gpus)) == group.count * group.size
        for index in plan.gpus:
            sizes = [group.size for group in plan.groups if index in group.gpus]
            held_bytes = sum(weight_bytes(spec, "bfloat16", None, size) for size in sizes)
            assert held_bytes < 0.9 * (gpus_gib[index] << 30)
        if shape == "qwen3-0.6b" and not given:
            assert len(set(plan.gpus)) == len(gpus_gib) and max(plan.sizes) == 1
    assert planned > 60
