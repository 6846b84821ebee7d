"""A decoder held by the C core, behind methods that take and give tensors."""

import threading
import weakref
from collections.abc import Mapping
from ctypes import CDLL

import torch
from torch import Tensor

from kvrelay.kernels.cpu import bindings
from kvrelay.kernels.cpu.bindings import Shape, check_status
from kvrelay.kernels.interface import Batch, SamplingRows


def _address(tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """C sees only the address, so this is the one place where a tensor's form can be checked."""
    if tensor.dtype != dtype or tensor.shape != shape:
        found = f"{tensor.dtype} {tuple(tensor.shape)}"
        raise ValueError(f"The CPU core expected {dtype} {shape}, not {found}.")
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError("The CPU core takes contiguous tensors in host memory.")
    return tensor.data_ptr()


class Core:
    """Owns the packed weights, the KV pool and the threads. Load every weight before a step."""

    def __init__(self, library: CDLL, shape: Shape, rope: Tensor, threads: int) -> None:
        """rope: [positions, head_dim] float32, cosines then sines."""
        self._library = library
        self._shape = shape
        self._rope = rope  # read in place
        self._dtype: torch.dtype = getattr(torch, bindings.WEIGHT_TYPES[shape.weight_type])
        self._stepping = threading.Lock()  # the threads and the activations serve one call
        table = _address(rope, torch.float32, len(rope), shape.head_dim)
        self._core = library.core_create(shape, table, len(rope), max(threads, 1))
        if not self._core:
            raise MemoryError(f"Not enough memory for the model's weights and {threads} threads.")
        # At exit, a daemon thread may still be inside a step.
        weakref.finalize(self, library.core_destroy, self._core).atexit = False

    @property
    def block_bytes(self) -> int:
        shape = self._shape
        return int(shape.num_layers * shape.num_kv_heads * shape.block_size * shape.head_dim * 8)

    def load_embedding(self, embedding: Tensor) -> None:
        self._library.core_load_embedding(self._core, self._by_token(embedding))

    def load_head(self, final_norm: Tensor, head: Tensor | None) -> None:
        """head: [vocab, hidden], or None if the embedding is tied."""
        assert (head is None) == bool(self._shape.tied_embeddings)
        norm = final_norm.float()
        self._library.core_load_head(
            self._core,
            _address(norm, torch.float32, self._shape.hidden_size),
            None if head is None else self._by_token(head),
        )

    def load_layer(self, index: int, weights: Mapping[str, Tensor | None]) -> None:
        """weights: by the field names of `bindings.LayerWeights`. Matrices are [out, in]."""
        assert 0 <= index < self._shape.num_layers
        shapes = self._layer_shapes()
        tensors = {
            name: tensor if name in bindings.MATRICES else tensor.float()
            for name, tensor in weights.items()
            if tensor is not None
        }
        addresses = {
            name: _address(
                tensor, self._dtype if tensor.dim() == 2 else torch.float32, *shapes[name]
            )
            for name, tensor in tensors.items()
        }
        self._library.core_load_layer(self._core, index, bindings.LayerWeights(**addresses))

    def allocate_pool(self, num_blocks: int) -> None:
        if not 0 <= num_blocks * self._shape.block_size < 2**31:
            raise ValueError(f"A pool of {num_blocks} blocks cannot be indexed with 32 bits.")
        with self._stepping:
            check_status(self._library.core_allocate_pool(self._core, num_blocks))

    def forward(self, batch: Batch, keep: Tensor | None) -> Tensor:
        tokens, entries = batch.tokens.numel(), batch.rows.numel()
        kept = tokens if keep is None else keep.numel()
        table_rows, table_width = batch.block_tables.shape
        native = bindings.Batch(
            _address(batch.tokens, torch.int32, tokens),
            _address(batch.positions, torch.int32, tokens),
            _address(batch.slots, torch.int32, tokens),
            _address(batch.rows, torch.int32, entries),
            _address(batch.offsets, torch.int32, entries + 1),
            _address(batch.block_tables, torch.int32, table_rows, table_width),
            None if keep is None else _address(keep, torch.int32, kept),
            *(tokens, entries, table_rows, table_width, kept),
        )
        hidden = torch.empty(kept, self._shape.hidden_size, dtype=torch.float32, device="cpu")
        with self._stepping:
            check_status(self._library.core_forward(self._core, native, hidden.data_ptr()))
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = hidden.contiguous()
        count = hidden.shape[0]
        states = _address(hidden, torch.float32, count, self._shape.hidden_size)
        logits = hidden.new_empty(count, self._shape.vocab_size)
        with self._stepping:
            self._library.core_logits(self._core, states, count, logits.data_ptr())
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
            _address(params.temperature, torch.float32, size),
            _address(params.top_k, torch.int32, size),
            _address(params.top_p, torch.float32, size),
            _address(params.min_p, torch.float32, size),
            _address(params.noise_key, torch.int64, size),
            size,
        )
        chosen = rows.new_empty(count)
        with self._stepping:
            status = self._library.core_sample(
                self._core,
                *(logits.data_ptr(), logits.stride(0), count, vocab),
                _address(rows, torch.int32, count),
                _address(positions, torch.int32, count),
                native,
                chosen.data_ptr(),
            )
        check_status(status)
        return chosen

    def gather_blocks(self, blocks: Tensor, out: Tensor) -> None:
        check_status(self._library.core_gather(self._core, *self._transfer(blocks, out)))

    def scatter_blocks(self, blocks: Tensor, data: Tensor) -> None:
        check_status(self._library.core_scatter(self._core, *self._transfer(blocks, data)))

    def _transfer(self, blocks: Tensor, packed: Tensor) -> tuple[int, int, int]:
        count = blocks.numel()
        data = _address(packed, torch.uint8, count, self.block_bytes)
        return _address(blocks, torch.int32, count), count, data

    def _by_token(self, matrix: Tensor) -> int:
        return _address(matrix, self._dtype, self._shape.vocab_size, self._shape.hidden_size)

    def _layer_shapes(self) -> dict[str, tuple[int, ...]]:
        shape = self._shape
        hidden, queries = shape.hidden_size, shape.num_heads * shape.head_dim
        matrices = {
            "qkv": (queries + 2 * shape.num_kv_heads * shape.head_dim, hidden),
            "out": (hidden, queries),
            "gate_up": (2 * shape.intermediate_size, hidden),
            "down": (hidden, shape.intermediate_size),
        }
        return {
            **matrices,
            **{f"{name}_bias": size[:1] for name, size in matrices.items()},
            **dict.fromkeys(("attention_norm", "mlp_norm"), (hidden,)),
            **dict.fromkeys(("q_norm", "k_norm"), (shape.head_dim,)),
        }
