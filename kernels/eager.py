"""The executor that runs each operation as it is called, on the Triton or reference kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay.kernels.eager_step import EagerRows, EagerStep, EagerWeight, NothingKept, Pool
from kvrelay.kernels.executor import BoundedShape, Executor, PoolShape, StateShape
from kvrelay.kernels.interface import Batch, Matrix, Ranks, SamplingRows
from kvrelay.kernels.operations import Glu, Operations
from kvrelay.kernels.tensor_kernels import TensorKernels


class EagerExecutor(Executor[EagerWeight]):
    def __init__(
        self,
        kernels: TensorKernels,
        device: torch.device,
        pool: PoolShape,
        vocab_size: int,
        dtype: torch.dtype,
        ranks: Ranks | None,
        bounded: BoundedShape | None = None,
    ) -> None:
        super().__init__(pool, vocab_size, dtype, ranks, bounded)
        self.capturable = kernels.capturable
        self._kernels = kernels
        self._device = device
        self._pools = self._new_pools(0, 0)

    def take_tensor(self, tensor: Tensor) -> EagerWeight:
        return EagerWeight(tensor.to(self._device).contiguous())

    def take_matrix(self, matrix: Matrix, bias: Tensor | None, glu: Glu | None) -> EagerWeight:
        return EagerWeight(self._kernels.pack(matrix, self.dtype, glu is not None), bias, glu)

    def set_forward(
        self,
        forward: Callable[[Operations[EagerRows, EagerWeight]], EagerRows],
        head: EagerWeight,
        logit_cap: float = 0,
    ) -> None:
        self._forward, self._head, self._logit_cap = forward, head.values, logit_cap

    @property
    def kv_layout(self) -> str:
        return "+".join(_layout(pool.shape) for pool in self._pools)

    def allocate_pool(self, num_blocks: int, bounded_blocks: int = 0) -> None:
        # The device may not have room for the old pools beside the new ones.
        self._pools = self._new_pools(0, 0)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        self._pools = self._new_pools(num_blocks, bounded_blocks)

    def _new_pools(self, num_blocks: int, bounded_blocks: int) -> list[Pool]:
        sizes = ((self._pool_shape, num_blocks), (self._bounded_shape, bounded_blocks))
        return [_new_pool(shape, count, self._device) for shape, count in sizes if shape]

    def forward(self, batch: Batch, keep: Tensor | None) -> Tensor:
        step = EagerStep(self._kernels, self._pools, self.dtype, self._ranks, batch, keep)
        paged = self._pools[0].tensor
        with torch.cuda.device_of(paged):
            try:
                return step.read(self._forward(step))
            except NothingKept:
                return paged.new_empty((0, self._head.shape[-1]), dtype=self.dtype)

    def _rank_logits(self, hidden: Tensor) -> Tensor:
        logits = self._kernels.logits(hidden, self._head)
        return self._kernels.cap(logits, self._logit_cap) if self._logit_cap else logits

    def sample(
        self, logits: Tensor, rows: Tensor, positions: Tensor, params: SamplingRows
    ) -> Tensor:
        with torch.cuda.device_of(logits):
            return self._kernels.sample(logits, rows, positions, params)

    def gather_heads(
        self, blocks: Tensor, heads: range, out: Tensor, bounded: bool = False
    ) -> None:
        pool = self._pools[bounded].tensor
        with torch.cuda.device_of(pool):
            self._kernels.gather_blocks(pool, blocks, out, heads)

    def scatter_heads(
        self, blocks: Tensor, heads: range, data: Tensor, bounded: bool = False
    ) -> None:
        pool = self._pools[bounded].tensor
        with torch.cuda.device_of(pool):
            self._kernels.scatter_blocks(pool, blocks, data, heads)


def _new_pool(shape: BoundedShape, num_blocks: int, device: torch.device) -> Pool:
    # Caches are outermost so that one layer's attention touches few pages of device memory.
    # Each starts on a 16-byte boundary, or Triton would compile anew for those that do not.
    while num_blocks * shape.block_bytes // shape.caches % 16:
        num_blocks += 1
    if isinstance(shape, StateShape):
        block, dtype = (1, shape.kv_heads, 1, shape.head_floats), torch.float32
    else:
        parts = 1 if shape.latent_rank else 2
        block, dtype = (parts, shape.kv_heads, shape.block_size, shape.head_dim), shape.dtype
    # An inference tensor could not be written by a link's thread.
    with torch.inference_mode(False):
        tensor = torch.empty((shape.caches, num_blocks, *block), dtype=dtype, device=device)
    return Pool(shape, tensor)


def _layout(shape: BoundedShape) -> str:
    if isinstance(shape, StateShape):
        return "float32[layer,head,(value_head,key,value|tap,channel)]"
    order = "layer,token,dim" if shape.latent_rank else "layer,kv,head,token,dim"
    return f"{str(shape.dtype).removeprefix('torch.')}[{order}]"
