"""The executor that runs each operation as it is called, on the Triton or reference kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.kernels.executor import Executor, PoolShape
from kvrelay.kernels.interface import Batch, Matrix, Ranks, SamplingRows
from kvrelay.kernels.operations import Operations, Routing
from kvrelay.kernels.tensor_kernels import AttentionPlans, TensorKernels


class _Weight(NamedTuple):
    values: Matrix
    bias: Tensor | None = None

    @property
    def tensor(self) -> Tensor:
        assert isinstance(self.values, Tensor)
        return self.values


@dataclass(eq=False, slots=True)
class _Rows:
    """Their value is tensor + addend. The addition is put off, as a norm can fuse it."""

    tensor: Tensor
    addend: Tensor | None = None
    is_addend: bool = False  # other rows have put off adding `tensor`, so it must not be changed


class _NothingKept(Exception):
    """Ends a step that has written all its KV, and whose hidden states nobody wants."""


class EagerExecutor(Executor[_Weight]):
    def __init__(
        self,
        kernels: TensorKernels,
        device: torch.device,
        pool: PoolShape,
        vocab_size: int,
        dtype: torch.dtype,
        ranks: Ranks | None,
    ) -> None:
        super().__init__(pool, vocab_size, dtype, ranks)
        self.capturable = kernels.capturable
        self._kernels = kernels
        self._device = device
        self._pool = self._new_pool(0)

    def take_tensor(self, tensor: Tensor) -> _Weight:
        return _Weight(tensor.to(self._device))

    def take_matrix(self, matrix: Matrix, bias: Tensor | None, gated: bool) -> _Weight:
        return _Weight(matrix, bias)

    def set_forward(
        self, forward: Callable[[Operations[_Rows, _Weight]], _Rows], head: _Weight
    ) -> None:
        self._forward, self._head = forward, head.values

    @property
    def kv_layout(self) -> str:
        return f"{str(self._pool.dtype).removeprefix('torch.')}[layer,kv,head,token,dim]"

    def allocate_pool(self, num_blocks: int) -> None:
        # The device may not have room for the old pool beside the new one.
        self._pool = self._new_pool(0)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        self._pool = self._new_pool(num_blocks)

    def _new_pool(self, num_blocks: int) -> Tensor:
        # Caches are outermost so that one layer's attention touches few pages of device memory.
        # Each starts on a 16-byte boundary, or Triton would compile anew for those that do not.
        pool = self._pool_shape
        while num_blocks * pool.block_bytes // pool.caches % 16:
            num_blocks += 1
        shape = (pool.caches, num_blocks, 2, pool.kv_heads, pool.block_size, pool.head_dim)
        # An inference tensor could not be written by a link's thread.
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=pool.dtype, device=self._device)

    def forward(self, batch: Batch, keep: Tensor | None) -> Tensor:
        step = _Step(self._kernels, self._pool, self.dtype, self._ranks, batch, keep)
        with torch.cuda.device_of(self._pool):
            try:
                return step.read(self._forward(step))
            except _NothingKept:
                return self._pool.new_empty((0, self._head.shape[-1]), dtype=self.dtype)

    def _rank_logits(self, hidden: Tensor) -> Tensor:
        return self._kernels.logits(hidden, self._head)

    def sample(
        self, logits: Tensor, rows: Tensor, positions: Tensor, params: SamplingRows
    ) -> Tensor:
        with torch.cuda.device_of(logits):
            return self._kernels.sample(logits, rows, positions, params)

    def gather_heads(self, blocks: Tensor, heads: range, out: Tensor) -> None:
        with torch.cuda.device_of(self._pool):
            self._kernels.gather_blocks(self._pool, blocks, out, heads)

    def scatter_heads(self, blocks: Tensor, heads: range, data: Tensor) -> None:
        with torch.cuda.device_of(self._pool):
            self._kernels.scatter_blocks(self._pool, blocks, data, heads)


class _Step:
    """Implements `Operations` for one batch."""

    def __init__(
        self,
        kernels: TensorKernels,
        pool: Tensor,
        dtype: torch.dtype,
        ranks: Ranks | None,
        batch: Batch,
        keep: Tensor | None,
    ) -> None:
        self.parallel = ranks is not None
        self._kernels, self._dtype, self._ranks = kernels, dtype, ranks
        self._caches = pool.unbind()
        self._batch, self._keep = batch, keep
        self._kept: Tensor | None = None  # `keep`, once the other tokens have been dropped
        self._plans: AttentionPlans = {}

    def read(self, x: _Rows) -> Tensor:
        if x.addend is not None:
            x.tensor, x.addend = self._of_kept(x.tensor) + self._of_kept(x.addend), None
        x.tensor = self._of_kept(x.tensor)
        return x.tensor

    def _of_kept(self, tensor: Tensor) -> Tensor:
        """The kept tokens' rows. `keep` ascends, so a tensor of its length has just those."""
        if self._kept is None or tensor.shape[0] == self._kept.shape[0]:
            return tensor
        return tensor.index_select(0, self._kept)

    def _result(self, tensor: Tensor, into: _Rows | None) -> _Rows:
        if into is None:
            return _Rows(tensor)
        self.read(into)
        into.addend = tensor
        return into

    def embed(self, table: _Weight, first_token: int) -> _Rows:
        return _Rows(
            self._kernels.embed(self._batch.tokens, table.values, first_token, self._dtype)
        )

    def norm(self, x: _Rows, weight: _Weight, eps: float) -> _Rows:
        addend = None if x.addend is None else self._of_kept(x.addend)
        normed, total = self._kernels.add_norm(self._of_kept(x.tensor), addend, weight.tensor, eps)
        x.tensor, x.addend = total, None
        return _Rows(normed)

    def add(self, x: _Rows, into: _Rows) -> _Rows:
        x.is_addend = True
        return self._result(self.read(x), into)

    def all_reduce(self, x: _Rows) -> _Rows:
        if self._ranks is not None:
            x.tensor = self._ranks.sum(self.read(x).clone() if x.is_addend else self.read(x))
        return x

    def linear(self, x: _Rows, matrix: _Weight, into: _Rows | None = None) -> _Rows:
        return self._result(self._kernels.linear(self.read(x), *matrix), into)

    def gated_linear(self, x: _Rows, matrix: _Weight) -> _Rows:
        return _Rows(self._kernels.silu_mul(self._kernels.linear(self.read(x), *matrix)))

    def write_kv(
        self,
        qkv: _Rows,
        cache: int,
        rope: _Weight,
        q_norm: _Weight | None,
        k_norm: _Weight | None,
        eps: float,
    ) -> _Rows:
        q_weight, k_weight = (None if norm is None else norm.tensor for norm in (q_norm, k_norm))
        queries = self._kernels.write_kv(
            self.read(qkv), q_weight, k_weight, eps, rope.tensor, self._caches[cache], self._batch
        )
        if cache == len(self._caches) - 1 and self._keep is not None and len(self._keep) == 0:
            raise _NothingKept
        return _Rows(queries.flatten(1))

    def attend(self, queries: _Rows, cache: int, window: int) -> _Rows:
        kv = self._caches[cache]
        heads = self.read(queries).unflatten(1, (-1, kv.shape[-1]))
        if self._kept is not None:  # the kernels take every token of the batch
            whole = heads.new_zeros((len(self._batch.tokens), *heads.shape[1:]))
            heads = whole.index_copy_(0, self._kept.long(), heads)
        attended = self._kernels.attend(heads, kv, self._batch, window, self._plans)
        if cache == len(self._caches) - 1:
            self._kept = self._keep
        return _Rows(attended.flatten(1))

    def route(self, x: _Rows, router: _Weight, routing: Routing) -> tuple[_Rows, _Rows]:
        per_token, normalise = routing[:2]
        logits = self._kernels.logits(self.read(x), router.values)
        # Padding has a negative slot. No padding is kept, and `keep` has no negative entry.
        padding_mask = self._batch.slots if self._kept is None else self._kept
        chosen, weights = self._kernels.route(logits, per_token, normalise, padding_mask)
        return _Rows(chosen), _Rows(weights)

    def mix_experts(
        self,
        x: _Rows,
        routing: tuple[_Rows, _Rows],
        gate_up: _Weight,
        down: _Weight,
        into: _Rows | None = None,
    ) -> _Rows:
        chosen, weights = map(self.read, routing)
        mixed = self._kernels.mix_experts(
            self.read(x), chosen, weights, gate_up.values, down.values
        )
        return self._result(mixed, into)
