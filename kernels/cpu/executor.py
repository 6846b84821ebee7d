"""The executor that records a model's operations once, and has the C core run the recording."""

import threading
import weakref
from collections.abc import Callable
from ctypes import CDLL, c_int32, c_size_t
from dataclasses import asdict

import torch
from torch import Tensor

from kvrelay.kernels.cpu import bindings
from kvrelay.kernels.cpu.bindings import BOUNDED, PAGED, check_address, check_status
from kvrelay.kernels.cpu.ledger import Ledger
from kvrelay.kernels.cpu.matrices import PackedMatrix, Packer
from kvrelay.kernels.cpu.recorder import CoreWeight, Recorder
from kvrelay.kernels.cpu.recording import SymbolicRows
from kvrelay.kernels.cpu.shared_weights import SharedWeights
from kvrelay.kernels.cpu.tensors import address_of, type_name
from kvrelay.kernels.executor import BoundedShape, Executor, PoolShape, StateShape
from kvrelay.kernels.interface import Batch, Matrix, Ranks, SamplingRows
from kvrelay.kernels.operations import Glu, Operations


class CpuExecutor(Executor[CoreWeight]):
    """A token's logits are the same bits in any batch, and on any number of threads.

    Packing gives a matrix's pages back to the system, so that no weight is in memory twice.
    """

    def __init__(
        self,
        library: CDLL,
        threads: int,
        pool: PoolShape,
        vocab_size: int,
        dtype: torch.dtype,
        ranks: Ranks | None,
        bfloat16_dot: bool = False,
        shared: SharedWeights | None = None,
        *,
        bounded: BoundedShape | None = None,
        int8_inputs: bool = False,
    ) -> None:
        """bfloat16_dot: weights and KV in bfloat16 meet activations that are rounded to it.

        shared: where the packed matrices lie, if not in the core's own memory.
        int8_inputs: 4-bit matrices meet activations that are rounded to int8.
        """
        super().__init__(pool, vocab_size, dtype, ranks, bounded)
        assert not bfloat16_dot or library.core_has_bfloat16_dot()
        self._bfloat16_dot = bfloat16_dot
        self._library = library
        self._tensors: list[Tensor] = []  # the program points into them
        self._stepping = threading.Lock()  # the threads and the activations serve one call
        windows = self._native_shape(bounded) if isinstance(bounded, PoolShape) else None
        states = bindings.StateShape(**asdict(bounded)) if isinstance(bounded, StateShape) else None
        self._core = library.core_create(self._native_shape(pool), windows, states, max(threads, 1))
        if not self._core:
            raise MemoryError(f"Not enough memory for {threads} threads.")
        # At exit, a daemon thread may still be inside a step.
        weakref.finalize(self, library.core_destroy, self._core).atexit = False
        self._packer = Packer(library, self._core, int8_inputs, bfloat16_dot, shared)

    def _kv_type(self, pool: PoolShape) -> str:
        return type_name(pool.dtype, self._bfloat16_dot and pool.dtype == torch.bfloat16)

    def _native_shape(self, pool: PoolShape) -> bindings.PoolShape:
        assert pool.block_size.bit_count() == 1 and pool.head_dim % 2 == 0
        kind = bindings.ELEMENT_TYPES.index(self._kv_type(pool))
        sizes = pool.caches, pool.kv_heads, pool.head_dim, pool.block_size
        return bindings.PoolShape(*sizes, kind, pool.latent_rank)

    def share_cores(self, ledger: Ledger) -> None:
        """From now on, run only as many threads as the ledger gives this worker."""
        with self._stepping:
            self._ledger = ledger  # the core points into it
            self._library.core_share(self._core, ledger.address, ledger.entry)

    def take_tensor(self, tensor: Tensor) -> CoreWeight:
        self._tensors.append(tensor.to("cpu", torch.float32).contiguous())
        return self._tensors[-1]

    def take_matrix(self, matrix: Matrix, bias: Tensor | None, glu: Glu | None) -> CoreWeight:
        return self._packer.pack(matrix, bias, glu)

    def take_shared_matrix(self) -> CoreWeight:
        """In place of `take_matrix`: the next of the matrices that another worker has packed."""
        return self._packer.take_shared()

    def set_forward(
        self,
        forward: Callable[[Operations[SymbolicRows, CoreWeight]], SymbolicRows],
        head: CoreWeight,
        logit_cap: float = 0,
    ) -> None:
        recorder = Recorder(self._pool_shape, self._bounded_shape, parallel=self._ranks is not None)
        self._recording = recording = recorder.finish(forward(recorder), self._take_rows)
        assert isinstance(head, PackedMatrix) and head.inputs == recording.output_width
        self._head, self._logit_cap = head, logit_cap
        program = bindings.Program(
            recording.ops, len(recording.ops), self._vocab_size, recording.positions
        )
        check_status(self._library.core_load_program(self._core, program))

    def _take_rows(self, width: int) -> bindings.Rows:
        stride = c_size_t()
        address = check_address(self._library.core_take_rows(self._core, width, stride))
        return bindings.Rows(address, stride, width)

    @property
    def kv_layout(self) -> str:
        layout = self._layout(self._pool_shape)
        return (
            f"{layout} and {self._layout(self._bounded_shape)}" if self._bounded_shape else layout
        )

    def _layout(self, pool: BoundedShape) -> str:
        if isinstance(pool, StateShape):
            return "float32 [layer, key head, matrices in bands of 32 columns then inputs by token]"
        if pool.latent_rank:
            return f"{self._kv_type(pool)} [layer, token, dimension]"
        order = "[layer, head, group of 16, keys by dimension then values by token]"
        return f"{self._kv_type(pool)} {order}"

    def _shape_of(self, pool: int) -> BoundedShape:
        shape = self._bounded_shape if pool == BOUNDED else self._pool_shape
        if shape is None:
            raise ValueError("This model has no bounded pool.")
        return shape

    def allocate_pool(self, num_blocks: int, bounded_blocks: int = 0) -> None:
        counts = {PAGED: num_blocks}
        if self._bounded_shape or bounded_blocks:
            counts[BOUNDED] = bounded_blocks
        for pool, count in counts.items():
            shape = self._shape_of(pool)
            if not 0 <= count * (shape.block_size if isinstance(shape, PoolShape) else 1) < 2**31:
                raise ValueError(f"A pool of {count} blocks cannot be indexed with 32 bits.")
        with self._stepping:
            for pool, count in counts.items():
                check_status(self._library.core_allocate_pool(self._core, pool, count))

    def forward(self, batch: Batch, keep: Tensor | None) -> Tensor:
        tokens, entries = batch.tokens.numel(), batch.rows.numel()
        kept = tokens if keep is None else keep.numel()
        native = bindings.Batch(
            address_of(batch.tokens, torch.int32, tokens),
            address_of(batch.positions, torch.int32, tokens),
            address_of(batch.rows, torch.int32, entries),
            address_of(batch.offsets, torch.int32, entries + 1),
            None if keep is None else address_of(keep, torch.int32, kept),
            *(tokens, entries, kept),
        )
        native.places[PAGED] = _places(batch.slots, batch.block_tables, tokens)
        if self._bounded_shape:
            if batch.bounded_slots is None or batch.bounded_tables is None:
                raise ValueError("The batch lacks the slots or the tables of the bounded pool.")
            native.places[BOUNDED] = _places(batch.bounded_slots, batch.bounded_tables, tokens)
        hidden = torch.empty(kept, self._recording.output_width, dtype=torch.float32, device="cpu")
        paused_at = c_int32()
        with self._stepping:
            check_status(self._library.core_begin(self._core, native, hidden.data_ptr()))
            while count := self._library.core_advance(self._core, paused_at):
                assert self._ranks is not None
                partial = self._recording.all_reduces[paused_at.value][:count]
                if (total := self._ranks.sum(partial)) is not partial:
                    partial.copy_(total)
        return hidden

    def _rank_logits(self, hidden: Tensor) -> Tensor:
        hidden, head, count = hidden.contiguous(), self._head, hidden.shape[0]
        states = address_of(hidden, torch.float32, count, head.inputs)
        logits = hidden.new_empty(count, head.outputs)
        with self._stepping:
            self._library.core_matmul(self._core, head.address, states, count, logits.data_ptr())
            if cap := self._logit_cap:
                self._library.core_cap(self._core, logits.data_ptr(), logits.numel(), cap)
        return logits

    def sample(
        self, logits: Tensor, rows: Tensor, positions: Tensor, params: SamplingRows
    ) -> Tensor:
        count, vocab = logits.shape
        if logits.dtype != torch.float32 or not logits.is_cpu or not vocab:
            raise ValueError("The CPU core samples from float32 logits in host memory.")
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        size = params.temperature.numel()
        native = bindings.SamplingRows(
            address_of(params.temperature, torch.float32, size),
            address_of(params.top_k, torch.int32, size),
            address_of(params.top_p, torch.float32, size),
            address_of(params.min_p, torch.float32, size),
            address_of(params.noise_key, torch.int64, size),
            size,
        )
        chosen = rows.new_empty(count)
        with self._stepping:
            status = self._library.core_sample(
                self._core,
                *(logits.data_ptr(), logits.stride(0), count, vocab),
                address_of(rows, torch.int32, count),
                address_of(positions, torch.int32, count),
                native,
                chosen.data_ptr(),
            )
        check_status(status)
        return chosen

    def gather_heads(
        self, blocks: Tensor, heads: range, out: Tensor, bounded: bool = False
    ) -> None:
        check_status(self._library.core_gather(*self._transfer(bounded, blocks, heads, out)))

    def scatter_heads(
        self, blocks: Tensor, heads: range, data: Tensor, bounded: bool = False
    ) -> None:
        check_status(self._library.core_scatter(*self._transfer(bounded, blocks, heads, data)))

    def _transfer(
        self, bounded: bool, blocks: Tensor, heads: range, packed: Tensor
    ) -> tuple[int, ...]:
        assert heads.step == 1
        pool, count = BOUNDED if bounded else PAGED, blocks.numel()
        shape = self._shape_of(pool)
        data = address_of(
            packed, torch.uint8, count, shape.block_bytes // shape.kv_heads * len(heads)
        )
        ids = address_of(blocks, torch.int32, count)
        return self._core, pool, ids, count, heads.start, len(heads), data


def _places(slots: Tensor, tables: Tensor, tokens: int) -> bindings.Places:
    rows, width = tables.shape
    table_address = address_of(tables, torch.int32, rows, width)
    return bindings.Places(address_of(slots, torch.int32, tokens), table_address, rows, width)
