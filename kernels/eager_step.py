"""The operations of one step of the eager executor, each a call of a kernel or two."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from kvrelay.kernels.executor import BoundedShape, PoolShape, StateShape
from kvrelay.kernels.interface import Batch, Matrix, Ranks
from kvrelay.kernels.operations import DeltaWeights, Glu, Routing
from kvrelay.kernels.tensor_kernels import Plans, TensorKernels


class EagerWeight(NamedTuple):
    values: Matrix
    bias: Tensor | None = None
    glu: Glu | None = None

    @property
    def tensor(self) -> Tensor:
        assert isinstance(self.values, Tensor)
        return self.values


def _optional(weight: EagerWeight | None) -> Tensor | None:
    return None if weight is None else weight.tensor


@dataclass(eq=False, slots=True)
class EagerRows:
    """Their value is tensor + addend. The addition is put off, as a norm can fuse it."""

    tensor: Tensor
    addend: Tensor | None = None
    is_addend: bool = False  # other rows have put off adding `tensor`, so it must not be changed


class Pool(NamedTuple):
    shape: BoundedShape
    tensor: Tensor  # as `TensorKernels` describes it


class NothingKept(Exception):
    """Ends a step that has written all its caches, and whose hidden states nobody wants."""


@dataclass(slots=True)
class _PoolView:
    """A pool as one step sees it. The batch has this pool's slots and tables."""

    shape: BoundedShape
    batch: Batch
    plans: Plans = field(default_factory=dict)
    kept_only: bool = False  # the batch has only the kept tokens


class EagerStep:
    """Implements `Operations` for one batch. pools: the paged one, and then the bounded one."""

    def __init__(
        self,
        kernels: TensorKernels,
        pools: list[Pool],
        dtype: torch.dtype,
        ranks: Ranks | None,
        batch: Batch,
        keep: Tensor | None,
    ) -> None:
        self.parallel = ranks is not None
        self._kernels, self._dtype, self._ranks = kernels, dtype, ranks
        self._batch, self._keep = batch, keep
        self._kept: Tensor | None = None  # `keep`, once the other tokens have been dropped
        self._caches: list[tuple[Tensor, _PoolView]] = []
        for index, pool in enumerate(pools):
            view = _PoolView(pool.shape, _for_bounded_pool(batch) if index else batch)
            self._caches += [(cache, view) for cache in pool.tensor.unbind()]
        self._unwritten = len(self._caches)

    def read(self, x: EagerRows) -> Tensor:
        if x.addend is not None:
            x.tensor, x.addend = self._of_kept(x.tensor) + self._of_kept(x.addend), None
        x.tensor = self._of_kept(x.tensor)
        return x.tensor

    def _use_up(self, x: EagerRows) -> Tensor:
        """A tensor that a kernel may overwrite."""
        return self.read(x).clone() if x.is_addend else self.read(x)

    def _of_kept(self, tensor: Tensor) -> Tensor:
        """The kept tokens' rows. `keep` ascends, so a tensor of its length has just those."""
        if self._kept is None or tensor.shape[0] == self._kept.shape[0]:
            return tensor
        return tensor.index_select(0, self._kept)

    def _result(self, tensor: Tensor, into: EagerRows | None) -> EagerRows:
        if into is None:
            return EagerRows(tensor)
        self.read(into)
        into.addend = tensor
        return into

    def _cache(self, index: int) -> tuple[Tensor, _PoolView]:
        """A cache, and its pool's view of the tokens that are still being computed."""
        cache, view = self._caches[index]
        kept = self._kept
        if kept is not None and not view.kept_only and len(kept) < len(self._batch.tokens):
            view.batch, view.plans, view.kept_only = _as_decodes(view.batch, kept), {}, True
        return cache, view

    def _count_write(self) -> None:
        self._unwritten -= 1
        if not self._unwritten and self._keep is not None and len(self._keep) == 0:
            raise NothingKept

    def _drop_unkept(self) -> None:
        if not self._unwritten:
            self._kept = self._keep

    def embed(self, table: EagerWeight, first_token: int) -> EagerRows:
        tokens = self._of_kept(self._batch.tokens)
        return EagerRows(self._kernels.embed(tokens, table.values, first_token, self._dtype))

    def norm(self, x: EagerRows, weight: EagerWeight | None, eps: float) -> EagerRows:
        addend = None if x.addend is None else self._of_kept(x.addend)
        tensor = self._of_kept(x.tensor)
        normed, total = self._kernels.add_norm(tensor, addend, _optional(weight), eps)
        x.tensor, x.addend = total, None
        return EagerRows(normed)

    def scale(self, x: EagerRows, factor: EagerWeight | float) -> EagerRows:
        by = factor.tensor if isinstance(factor, EagerWeight) else float(factor)
        return EagerRows(self._kernels.scale(self.read(x), by))

    def gate(
        self, x: EagerRows, gate: EagerRows, activation: Literal["sigmoid", "gelu"]
    ) -> EagerRows:
        return EagerRows(self._kernels.gate(self.read(x), self.read(gate), activation))

    def add(self, x: EagerRows, into: EagerRows) -> EagerRows:
        x.is_addend = True
        return self._result(self.read(x), into)

    def all_reduce(self, x: EagerRows) -> EagerRows:
        if self._ranks is not None:
            x.tensor = self._ranks.sum(self._use_up(x))
        return x

    def linear(self, x: EagerRows, matrix: EagerWeight, into: EagerRows | None = None) -> EagerRows:
        return self._result(self._kernels.linear(self.read(x), matrix.values, matrix.bias), into)

    def gated_linear(self, x: EagerRows, matrix: EagerWeight) -> EagerRows:
        assert matrix.glu is not None
        gate_up = self._kernels.linear(self.read(x), matrix.values, matrix.bias)
        return EagerRows(self._kernels.glu(gate_up, matrix.glu))

    def head_linear(self, x: EagerRows, matrices: EagerWeight) -> EagerRows:
        return EagerRows(self._kernels.head_linear(self.read(x), matrices.tensor))

    def norm_qk(
        self, qkv: EagerRows, cache: int, q_norm: EagerWeight, k_norm: EagerWeight, eps: float
    ) -> EagerRows:
        heads = self._use_up(qkv)
        squares = self._kernels.qk_squares(heads, len(q_norm.tensor), len(k_norm.tensor))
        if self._ranks is not None:
            squares = self._ranks.sum(squares)
        return EagerRows(self._kernels.norm_qk(heads, squares, q_norm.tensor, k_norm.tensor, eps))

    def write_kv(
        self,
        qkv: EagerRows,
        cache: int,
        rope: EagerWeight,
        q_norm: EagerWeight | None,
        k_norm: EagerWeight | None,
        eps: float,
        *,
        v_norm: bool = False,
        keys_as_values: bool = False,
        kv_scales: EagerWeight | None = None,
    ) -> EagerRows:
        kv, view = self._cache(cache)
        queries = self._kernels.write_kv(
            self.read(qkv),
            _optional(q_norm),
            _optional(k_norm),
            eps,
            rope.tensor,
            kv,
            view.batch,
            v_norm=v_norm,
            keys_as_values=keys_as_values,
            kv_scales=_scales_of(kv, kv_scales),
        )
        self._count_write()
        return EagerRows(queries.flatten(1))

    def rotate_queries(
        self,
        queries: EagerRows,
        cache: int,
        rope: EagerWeight,
        q_norm: EagerWeight | None,
        eps: float,
    ) -> EagerRows:
        kv, view = self._cache(cache)
        heads = self.read(queries).unflatten(1, (-1, kv.shape[-1]))
        heads = self._kernels.rotate_queries(heads, _optional(q_norm), eps, rope.tensor, view.batch)
        return EagerRows(heads.flatten(1))

    def write_latent(
        self,
        queries: EagerRows,
        latent: EagerRows,
        cache: int,
        rope: EagerWeight,
        norm: EagerWeight,
        eps: float,
        *,
        interleaved: bool,
        kv_scales: EagerWeight | None = None,
    ) -> EagerRows:
        kv, view = self._cache(cache)
        heads = self._kernels.write_latent(
            self._use_up(queries).unflatten(1, (-1, kv.shape[-1])),
            self.read(latent),
            norm.tensor,
            eps,
            rope.tensor,
            kv,
            view.batch,
            interleaved=interleaved,
            kv_scales=_scales_of(kv, kv_scales),
        )
        self._count_write()
        return EagerRows(heads.flatten(1))

    def attend(
        self,
        queries: EagerRows,
        cache: int,
        window: int,
        *,
        scale: float | None = None,
        sinks: EagerWeight | None = None,
        kv_scales: EagerWeight | None = None,
    ) -> EagerRows:
        kv, view = self._cache(cache)
        assert isinstance(view.shape, PoolShape)
        attended = self._kernels.attend(
            self.read(queries).unflatten(1, (-1, kv.shape[-1])),
            kv,
            view.batch,
            window,
            view.plans,
            scale=scale,
            sinks=_optional(sinks),
            kv_scales=_scales_of(kv, kv_scales),
            latent_rank=view.shape.latent_rank,
        )
        self._drop_unkept()
        return EagerRows(attended.flatten(1))

    def delta_rule(
        self,
        qkvz: EagerRows,
        ba: EagerRows,
        cache: int,
        weights: DeltaWeights[EagerWeight],
        eps: float,
    ) -> EagerRows:
        blocks, view = self._cache(cache)
        assert isinstance(view.shape, StateShape)
        vectors = (weights.convolution, weights.log_decay, weights.time_bias, weights.norm)
        mixed = self._kernels.delta_rule(
            self.read(qkvz),
            self.read(ba),
            DeltaWeights(*(vector.tensor for vector in vectors)),
            eps,
            blocks.flatten(1, 3),
            view.shape,
            view.batch,
            view.plans,
        )
        self._count_write()
        self._drop_unkept()
        return EagerRows(mixed)

    def route(
        self,
        x: EagerRows,
        router: EagerWeight,
        routing: Routing,
        selection_bias: EagerWeight | None = None,
        expert_scales: EagerWeight | None = None,
    ) -> tuple[EagerRows, EagerRows]:
        logits = self._kernels.logits(self.read(x), router.values)
        # Padding has a negative slot. No padding is kept, and `keep` has no negative entry.
        padding_mask = self._batch.slots if self._kept is None else self._kept
        vectors = (router.bias, _optional(selection_bias), _optional(expert_scales))
        chosen, weights = self._kernels.route(logits, routing, padding_mask, *vectors)
        return EagerRows(chosen), EagerRows(weights)

    def mix_experts(
        self,
        x: EagerRows,
        routing: tuple[EagerRows, EagerRows],
        gate_up: EagerWeight,
        down: EagerWeight,
        into: EagerRows | None = None,
    ) -> EagerRows:
        assert gate_up.glu is not None
        chosen, weights = map(self.read, routing)
        stacks = (gate_up.values, down.values, gate_up.glu, gate_up.bias, down.bias)
        mixed = self._kernels.mix_experts(self.read(x), chosen, weights, *stacks)
        return self._result(mixed, into)


def _scales_of(cache: Tensor, kv_scales: EagerWeight | None) -> Tensor | None:
    """A checkpoint's scales are for an FP8 cache. A wider one holds keys and values as they are."""
    return _optional(kv_scales) if cache.dtype == torch.float8_e4m3fn else None


def _for_bounded_pool(batch: Batch) -> Batch:
    assert batch.bounded_slots is not None and batch.bounded_tables is not None
    return replace(batch, slots=batch.bounded_slots, block_tables=batch.bounded_tables)


def _as_decodes(batch: Batch, tokens: Tensor) -> Batch:
    """Some tokens of a batch whose caches are all written, each as an entry of its own."""
    entries = torch.searchsorted(batch.offsets[1:], tokens, right=True)
    return Batch(
        tokens=batch.tokens.index_select(0, tokens),
        positions=batch.positions.index_select(0, tokens),
        slots=batch.slots.index_select(0, tokens),
        rows=batch.rows.index_select(0, entries),
        offsets=torch.arange(len(tokens) + 1, dtype=torch.int32, device=tokens.device),
        block_tables=batch.block_tables,
        num_decodes=len(tokens),
        longest_chunk=0,
    )
