"""A decoder held by the C core, behind methods that take and give tensors."""

import math
import threading
import weakref
from collections.abc import Mapping
from ctypes import CDLL

import torch
from torch import Tensor

from kvrelay.kernels.cpu import bindings
from kvrelay.kernels.cpu.bindings import Shape, check_status
from kvrelay.kernels.interface import Batch, Matrix, Quantized, Ranks, SamplingRows


def _address(tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """C sees only the address, so this is the one place where a tensor's form can be checked."""
    if tensor.dtype != dtype or tensor.shape != shape:
        found = f"{tensor.dtype} {tuple(tensor.shape)}"
        raise ValueError(f"The CPU core expected {dtype} {shape}, not {found}.")
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError("The CPU core takes contiguous tensors in host memory.")
    return tensor.data_ptr()


def _weights(matrix: Matrix, *shape: int) -> bindings.Weights:
    values = matrix if isinstance(matrix, Tensor) else matrix.values
    kind = str(values.dtype).removeprefix("torch.")
    if kind not in bindings.WEIGHT_TYPES or (values.itemsize == 1) == (values is matrix):
        raise ValueError(f"The CPU core cannot take a {type(matrix).__name__} of {kind}.")
    native = bindings.Weights(
        values=_address(values, values.dtype, *shape), type=bindings.WEIGHT_TYPES.index(kind)
    )
    if isinstance(matrix, Quantized):
        groups = matrix.scales.shape[-1]
        if not groups or shape[-1] % groups:
            raise ValueError(f"{groups} scales do not divide a row of {shape[-1]} weights.")
        native.scales = _address(matrix.scales, torch.float32, *shape[:-1], groups)
        native.group = matrix.group
    return native


class Core:
    """Owns one rank's packed weights, its KV pool and its threads.

    Load the embedding, the head and every layer before a step. Loading uses up the matrices that
    it is given, so that no weight is in memory twice: afterwards they hold nothing of use.
    """

    def __init__(
        self, library: CDLL, shape: Shape, rope: Tensor, threads: int, ranks: Ranks | None = None
    ) -> None:
        """rope: [positions, head_dim] float32, cosines then sines."""
        self._library = library
        self._shape = shape
        self._rope = rope  # read in place
        self._ranks = ranks
        self._partial = rope.new_empty(bindings.SLICE_TOKENS, shape.hidden_size)
        self._stepping = threading.Lock()  # the threads and the activations serve one call
        table = _address(rope, torch.float32, len(rope), shape.head_dim)
        partial = None if ranks is None else self._partial.data_ptr()
        self._core = library.core_create(shape, table, len(rope), partial, max(threads, 1))
        if not self._core:
            raise MemoryError(f"Not enough memory for the model and {threads} threads.")
        # At exit, a daemon thread may still be inside a step.
        weakref.finalize(self, library.core_destroy, self._core).atexit = False

    @property
    def block_bytes(self) -> int:
        shape = self._shape
        heads = shape.num_layers * shape.num_kv_heads * shape.block_size
        return int(heads * 2 * shape.head_dim * (1 if shape.fp8_pool else 4))

    def load_embedding(self, embedding: Matrix) -> None:
        check_status(self._library.core_load_embedding(self._core, self._by_token(embedding)))

    def load_head(self, final_norm: Tensor, head: Matrix | None) -> None:
        """head: [held tokens, hidden], or None if the embedding is tied."""
        norm = final_norm.float()
        status = self._library.core_load_head(
            self._core,
            _address(norm, torch.float32, self._shape.hidden_size),
            None if head is None else self._by_token(head),
        )
        check_status(status)

    def load_layer(self, index: int, weights: Mapping[str, Matrix | None]) -> None:
        """weights: by the names in `bindings.LayerWeights`, with `<matrix>_bias` for a bias."""
        shape = self._shape
        assert 0 <= index < shape.num_layers
        vectors = {
            name: tensor.float()
            for name, tensor in weights.items()
            if isinstance(tensor, Tensor) and tensor.dim() == 1
        }

        def vector(name: str, size: int) -> int | None:
            return _address(vectors[name], torch.float32, size) if name in vectors else None

        def matrix(name: str, *size: int) -> bindings.Weights:
            given = weights[name]
            assert given is not None
            native = _weights(given, *size)
            native.bias = vector(f"{name}_bias", math.prod(size[:-1]))
            return native

        hidden, queries = shape.hidden_size, shape.num_heads * shape.head_dim
        routed = weights.get("router") is not None
        stack = (shape.num_experts,) if routed else ()
        width = shape.expert_width if routed else shape.intermediate_size
        layer = bindings.LayerWeights(
            qkv=matrix("qkv", queries + 2 * shape.num_kv_heads * shape.head_dim, hidden),
            out=matrix("out", hidden, queries),
            router=matrix("router", shape.num_experts, hidden) if routed else bindings.Weights(),
            gate_up=matrix("gate_up", *stack, 2 * width, hidden),
            down=matrix("down", *stack, hidden, width),
            **{name: vector(name, hidden) for name in ("attention_norm", "mlp_norm")},
            **{name: vector(name, shape.head_dim) for name in ("q_norm", "k_norm")},
        )
        check_status(self._library.core_load_layer(self._core, index, layer))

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
            check_status(self._library.core_begin(self._core, native, hidden.data_ptr()))
            while count := self._library.core_advance(self._core):
                assert self._ranks is not None
                partial = self._partial[:count]
                if (total := self._ranks.sum(partial)) is not partial:
                    partial.copy_(total)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = hidden.contiguous()
        count = hidden.shape[0]
        states = _address(hidden, torch.float32, count, self._shape.hidden_size)
        logits = hidden.new_empty(count, self._shape.held_tokens)
        with self._stepping:
            self._library.core_logits(self._core, states, count, logits.data_ptr())
        if self._ranks is None:
            return logits
        if not count:
            return logits.new_empty(0, self._shape.vocab_size)
        whole = torch.cat(self._ranks.gather(logits).unbind(), dim=1)
        return whole[:, : self._shape.vocab_size].contiguous()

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
        self.gather_heads(blocks, range(self._shape.num_kv_heads), out)

    def scatter_blocks(self, blocks: Tensor, data: Tensor) -> None:
        self.scatter_heads(blocks, range(self._shape.num_kv_heads), data)

    def gather_heads(self, blocks: Tensor, heads: range, out: Tensor) -> None:
        check_status(self._library.core_gather(self._core, *self._transfer(blocks, heads, out)))

    def scatter_heads(self, blocks: Tensor, heads: range, data: Tensor) -> None:
        check_status(self._library.core_scatter(self._core, *self._transfer(blocks, heads, data)))

    def _transfer(self, blocks: Tensor, heads: range, packed: Tensor) -> tuple[int, ...]:
        assert heads.step == 1
        count, head_bytes = blocks.numel(), self.block_bytes // self._shape.num_kv_heads
        data = _address(packed, torch.uint8, count, head_bytes * len(heads))
        return _address(blocks, torch.int32, count), count, heads.start, len(heads), data

    def _by_token(self, matrix: Matrix) -> bindings.Weights:
        return _weights(matrix, self._shape.held_tokens, self._shape.hidden_size)
