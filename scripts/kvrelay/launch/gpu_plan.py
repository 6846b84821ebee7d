"""`--gpus all`: chooses the workers and their parallel sizes from the GPUs' memory."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kvrelay.common.config import Role, Speculation
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.costs import element_bytes, token_kv_elements, weight_bytes
from kvrelay.common.models.partition import parallel_sizes
from kvrelay.common.models.spec import ModelSpec
from kvrelay.common.parallel.ranks import group_reserve_bytes
from kvrelay.common.runner.drafter_size import size_drafter
from kvrelay.common.runner.pool_size import CONTEXT_BYTES, HEADROOM_BYTES
from kvrelay.common.runner.pool_split import describe_bounded
from kvrelay.common.transfer.sizes import worker_link_reserve_bytes
from kvrelay.settings import configs
from kvrelay.settings.options import EngineOptions, WorkerOptions

STEP_BYTES = 1 << 30  # for activations and graphs, which a worker measures only once it runs
# A useful pool holds this many tokens, and is this fraction of its rank's memory.
USEFUL_TOKENS = 16_384
USEFUL_FRACTION = 0.1
USEFUL_SEQUENCES = 16  # among which those tokens lie, in a pool of windows or states
LEAST_TOKENS = 1024
PREFILL_FRACTION = 0.4  # of the GPUs. The load decides what is best, and it is not known here.


@dataclass(frozen=True)
class RoleGroup:
    """The workers of one role."""

    role: Role
    count: int
    size: int
    gpus: tuple[int, ...]  # one for each rank


@dataclass(frozen=True)
class GpuPlan:
    groups: tuple[RoleGroup, ...]  # in the order of `configs.ROLES`

    @property
    def roles(self) -> list[Role]:
        return [group.role for group in self.groups for _ in range(group.count)]

    @property
    def sizes(self) -> list[int]:
        return [group.size for group in self.groups for _ in range(group.count)]

    @property
    def gpus(self) -> list[int]:
        return [index for group in self.groups for index in group.gpus]

    @property
    def shared(self) -> bool:
        return len(set(self.gpus)) < len(self.gpus)

    def flags(self, name_gpus: bool = True) -> list[str]:
        counts = {group.role: group.count for group in self.groups}
        if set(counts) != {"colocated"}:
            counts = {"prefill": 0, "decode": 0, **counts}
        flags = [f"--{role} {count}" for role, count in counts.items()]
        for group in self.groups:
            prefix = "" if group.role == "colocated" else f"{group.role}-"
            flags.append(f"--{prefix}tensor-parallel-size {group.size}")
        return flags + [f"--gpus {','.join(map(str, self.gpus))}"] * name_gpus


class GpuPlanner:
    def __init__(
        self,
        spec: ModelSpec,
        engine: EngineOptions,
        worker: WorkerOptions,
        counts: Mapping[Role, int | None],
        memory_bytes: Sequence[int],
        speculation: Speculation | None = None,
    ) -> None:
        """`counts` are those that the user gave, and `memory_bytes` is each GPU's."""
        self._engine, self._worker, self._counts = engine, worker, counts
        self._speculation = speculation
        self._roles = list(dict.fromkeys(configs.worker_roles(counts)))
        configs.check_parallel_sizes(spec, engine, worker, self._roles)
        self._utilization = configs.gpu_memory_utilization(engine)
        self._memory_bytes = memory_bytes
        dtype, _ = configs.element_types(spec, engine)
        kv_bytes = configs.gpu_kv_element_bytes(spec, engine)
        self._sizes = parallel_sizes(spec)
        quantization = configs.quantization(engine)
        self._weight_bytes = {n: weight_bytes(spec, dtype, quantization, n) for n in self._sizes}
        self._token_bytes = {n: kv_bytes * token_kv_elements(spec, n) for n in self._sizes}
        roles = configs.budgets(engine, worker, on_gpu=True).values()
        self._splits = {
            n: configs.pool_split(spec, engine, roles, n, kv_bytes) for n in self._sizes
        }
        self._link_bytes = functools.cache(
            functools.partial(
                worker_link_reserve_bytes,
                spec,
                block_size=engine.block_size,
                element_bytes=kv_bytes,
            )
        )
        self._drafter_bytes = functools.cache(self._size_drafter)
        self._least_tokens = max(
            engine.max_model_len or 0, (engine.num_blocks or 0) * engine.block_size or LEAST_TOKENS
        )

    def choose(self, placeable: Callable[[GpuPlan], bool] = lambda _: True) -> GpuPlan:
        plans = sorted(self._candidates(), key=self._preference)
        roomiest_first = sorted(plans, key=lambda plan: (-min(plan.sizes), plan.shared))
        for ranked, is_enough in ((plans, self._is_useful), (roomiest_first, self._fits)):
            for plan in ranked:
                if all(is_enough(plan, group) for group in plan.groups) and placeable(plan):
                    return plan
        if plans := list(filter(placeable, plans)):
            raise self._too_large(plans)
        raise ConfigError(
            "--gpus all: the workers and sizes that were asked for do not go onto "
            f"{self._describe_gpus()} with a GPU for each rank. Ask for fewer"
        )

    def explain(self, plan: GpuPlan, name_gpus: bool = True) -> str:
        lines = [
            f"--gpus all, on {self._describe_gpus()}, chose: {' '.join(plan.flags(name_gpus))}"
        ]
        for group in plan.groups:
            tokens = round(self._pool_tokens(plan, group), -2)
            lines.append(
                f"  {group.role}: a rank's weights take {self._describe_weights(plan, group)}, "
                f"which leaves room for about {tokens:,} tokens of KV"
                + f"{self._describe_bounded(plan, group)}. "
                + self._why_this_size(plan, group)
            )
        if plan.shared:
            lines.append("  The two roles share, as there are too few GPUs to part them.")
        elif self._is_fallback(plan):
            lines.append("  The roles are not split, as there is no room for a worker of each.")
        if idle := len(self._memory_bytes) - len(set(plan.gpus)):
            lines.append(f"  Idle GPUs: {idle}, as no workers that fit add up to them all.")
        return "\n".join(lines)

    def _candidates(self) -> Iterator[GpuPlan]:
        found = len(self._memory_bytes)
        ascending = sorted(range(found), key=lambda index: self._memory_bytes[index])
        descending = sorted(range(found), key=lambda index: -self._memory_bytes[index])
        colocated: list[Role] = ["colocated"]
        for roles in [self._roles, colocated] if self._may_colocate() else [self._roles]:
            for sizes in itertools.product(*map(self._sizes_for, roles)):
                for counts in itertools.product(*map(self._counts_for, roles, sizes)):
                    shape = list(zip(roles, counts, sizes, strict=True))
                    ranks = sum(count * size for _, count, size in shape)
                    if ranks <= found:
                        best = set(descending[:ranks])
                        yield from _deal(shape, [index for index in ascending if index in best])
                    elif roles == ["prefill", "decode"] and counts == (1, 1):
                        yield GpuPlan(
                            tuple(RoleGroup(r, 1, n, tuple(descending[:n])) for r, _, n in shape)
                        )

    def _sizes_for(self, role: Role) -> list[int]:
        given = self._given_size(role)
        return [n for n in self._sizes if n <= len(self._memory_bytes) and given in (None, n)]

    def _counts_for(self, role: Role, size: int) -> Sequence[int]:
        given = self._counts[role]
        return [given] if given else range(1, len(self._memory_bytes) // size + 1)

    def _may_colocate(self) -> bool:
        own_sizes = (
            self._worker.prefill_tensor_parallel_size,
            self._worker.decode_tensor_parallel_size,
        )
        return all(given is None for given in (*self._counts.values(), *own_sizes))

    def _is_fallback(self, plan: GpuPlan) -> bool:
        return [group.role for group in plan.groups] != self._roles

    def _given_size(self, role: Role) -> int | None:
        return configs.given_parallel_size(self._engine, self._worker, role)

    def _rank_bytes(self, plan: GpuPlan, group: RoleGroup) -> int:
        smallest = min(self._memory_bytes[index] for index in group.gpus)
        return int(smallest * self._utilization) // (2 if plan.shared else 1)

    def _room_bytes(self, plan: GpuPlan, group: RoleGroup) -> int:
        """For a rank's pools. Below 0 if not even the rest fits."""
        links = configs.max_links(self._worker, len(plan.sizes) - 1)
        reserved_bytes = links * self._link_bytes(group.size, frozenset([1, *plan.sizes]))
        reserved_bytes += group_reserve_bytes(tuple(f"cuda:{i}" for i in range(group.size)))
        other_bytes = CONTEXT_BYTES + HEADROOM_BYTES + STEP_BYTES + reserved_bytes
        rank_bytes = self._rank_bytes(plan, group)
        other_bytes += self._drafter_bytes(rank_bytes, group.size)
        return rank_bytes - self._weight_bytes[group.size] - other_bytes

    def _size_drafter(self, rank_bytes: int, size: int) -> int:
        """Only the first rank has it, but every rank's pool is as small as that one's."""
        if self._speculation is None or self._speculation.drafter is None:
            return 0
        dtype, _ = configs.element_types(self._speculation.drafter.spec, self._engine)
        split = self._splits[size]
        return size_drafter(
            self._speculation,
            dtype,
            element_bytes(dtype),
            block_size=split.block_size,
            max_rows=split.max_rows,
            context=split.context,
            most_blocks=self._engine.num_blocks,
            left_bytes=rank_bytes - self._weight_bytes[size],
        ).gpu_bytes

    def _describe_weights(self, plan: GpuPlan, group: RoleGroup) -> str:
        weights = _gib(self._weight_bytes[group.size])
        drafter_bytes = self._drafter_bytes(self._rank_bytes(plan, group), group.size)
        return f"{weights} and the draft model {_gib(drafter_bytes)}" if drafter_bytes else weights

    def _bounded_blocks(self, plan: GpuPlan, group: RoleGroup) -> int:
        given = self._engine.num_blocks, self._engine.num_bounded_blocks
        return self._splits[group.size].planned_bounded(self._room_bytes(plan, group), *given)

    def _pool_tokens(self, plan: GpuPlan, group: RoleGroup) -> int:
        """What the paged pool can hold beside the bounded one."""
        bounded_bytes = self._splits[group.size].size_bytes(0, self._bounded_blocks(plan, group))
        return (self._room_bytes(plan, group) - bounded_bytes) // self._token_bytes[group.size]

    def _describe_bounded(self, plan: GpuPlan, group: RoleGroup) -> str:
        split, blocks = self._splits[group.size], self._bounded_blocks(plan, group)
        if split.retention is None:
            return ""
        return f", and {describe_bounded(split.retention, blocks, split.block_size)}"

    def _fits(self, plan: GpuPlan, group: RoleGroup) -> bool:
        return self._pool_tokens(plan, group) >= self._least_tokens

    def _is_useful(self, plan: GpuPlan, group: RoleGroup) -> bool:
        """A pool or a size that the user set has only to fit."""
        if self._engine.num_blocks or (self._given_size(group.role) and not plan.shared):
            return self._fits(plan, group)
        roomy = self._room_bytes(plan, group) >= USEFUL_FRACTION * self._rank_bytes(plan, group)
        split = self._splits[group.size]
        if split.retention and not self._engine.num_bounded_blocks:
            length = min(USEFUL_TOKENS // USEFUL_SEQUENCES, split.context)
            each = split.retention.sequence_blocks(length, split.block_size)
            roomy &= (
                self._bounded_blocks(plan, group) >= min(USEFUL_SEQUENCES, split.max_rows) * each
            )
        return roomy and self._pool_tokens(plan, group) >= max(self._least_tokens, USEFUL_TOKENS)

    def _preference(self, plan: GpuPlan) -> tuple[float, ...]:
        """Lower is better. Among equals the first wins, which gives decode the larger GPUs."""
        sizes = [group.size for group in plan.groups]
        prefill_gpus = sum(len(group.gpus) for group in plan.groups if group.role == "prefill")
        return (
            self._is_fallback(plan),
            plan.shared,
            -len(set(plan.gpus)),
            max(sizes),
            sum(sizes),
            abs(prefill_gpus / len(plan.gpus) - PREFILL_FRACTION),
        )

    def _why_this_size(self, plan: GpuPlan, group: RoleGroup) -> str:
        if self._given_size(group.role):
            return "The size is the one given."
        if not self._is_useful(plan, group):
            return "That is little, and no other size leaves more."
        smaller = [RoleGroup(group.role, 1, n, group.gpus) for n in self._sizes if n < group.size]
        if any(self._is_useful(plan, one) for one in smaller):
            return "A smaller size would fit, but would leave GPUs idle."
        return "This is the smallest size with a useful pool."

    def _too_large(self, plans: list[GpuPlan]) -> ConfigError:
        def worst(plan: GpuPlan) -> RoleGroup:
            return min(plan.groups, key=lambda group: self._pool_tokens(plan, group))

        nearest = max(plans, key=lambda plan: self._pool_tokens(plan, worst(plan)))
        group = worst(nearest)
        return ConfigError(
            f"--gpus all: the model does not fit on {self._describe_gpus()}. At best, with "
            f"{' '.join(nearest.flags(name_gpus=False))}, a rank has "
            f"{_gib(self._rank_bytes(nearest, group))} and its weights take "
            f"{self._describe_weights(nearest, group)}, which leaves no room for its steps and "
            f"{self._least_tokens:,} tokens of KV. Try 8-bit or 4-bit weights, a higher "
            "--gpu-memory-utilization, fewer workers or more GPUs"
        )

    def _describe_gpus(self) -> str:
        sizes = list(map(_gib, sorted(self._memory_bytes, reverse=True)))
        return " and ".join(f"{sizes.count(size)} x {size}" for size in dict.fromkeys(sizes))


def _deal(shape: list[tuple[Role, int, int]], gpus: list[int]) -> Iterator[GpuPlan]:
    """Each way to give every role one run of `gpus`."""
    for order in itertools.permutations(shape):
        rest = iter(gpus)
        runs = {role: tuple(itertools.islice(rest, count * size)) for role, count, size in order}
        yield GpuPlan(
            tuple(RoleGroup(role, count, size, runs[role]) for role, count, size in shape)
        )


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"
