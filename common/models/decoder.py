"""One decoder for every family, on the reference operations or the Triton ones."""

import math
from typing import Literal

import torch
from torch import Tensor

from kvrelay.common.checkpoint.weights import LayerWeights, Weights
from kvrelay.common.config import ConfigError, RunnerConfig
from kvrelay.common.models import partition
from kvrelay.common.models.rope import rope_table
from kvrelay.kernels.interface import Batch, Ranks, SamplingRows
from kvrelay.kernels.operations import Operations
from kvrelay.kernels.reference.operations import ReferenceOperations


class Decoder:
    """Implements `Model`. The constructor loads the weights, and `allocate_pool` adds the pool."""

    def __init__(
        self,
        config: RunnerConfig,
        kernels: Literal["reference", "triton"],
        ranks: Ranks | None = None,
    ) -> None:
        assert (ranks is None) == (config.shard.size == 1)
        partition.check_parallel_size(config.model.spec, config.shard.size)
        spec = partition.rank_spec(config.model.spec, config.shard.size)
        self._spec = spec
        self._ranks = ranks
        self._first_token = partition.vocabulary(spec, config.shard).start
        self._device = torch.device(config.device)
        default_dtype = "float32" if self._device.type == "cpu" else spec.checkpoint_dtype
        self.dtype: torch.dtype = getattr(torch, config.dtype or default_dtype)
        self._ops = _triton(config, self.dtype) if kernels == "triton" else _reference(config)
        self.capturable = self._ops.capturable

        weights = Weights(
            config.model, self.dtype, config.device, config.shard, config.quantization
        )
        self._embedding = weights.embedding()
        self._layers = [weights.layer(i) for i in range(spec.num_layers)]
        self._final_norm = weights.final_norm()
        head = weights.head()
        self._head = self._embedding if head is None else head
        self._rope = rope_table(spec, config.max_model_len or spec.max_positions).to(self._device)

        self._kv_dtype = torch.float8_e4m3fn if config.kv_cache_dtype == "fp8" else self.dtype
        self._block_shape = (2, spec.num_kv_heads, config.block_size, spec.head_dim)
        self._pool = self._new_pool(0)

    @property
    def block_bytes(self) -> int:
        return self._spec.num_layers * math.prod(self._block_shape) * self._kv_dtype.itemsize

    @property
    def kv_layout(self) -> str:
        return f"{str(self._kv_dtype).removeprefix('torch.')}[layer,kv,head,token,dim]"

    def allocate_pool(self, num_blocks: int) -> None:
        # The device may not have room for the old pool beside the new one.
        self._pool = self._new_pool(0)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        self._pool = self._new_pool(num_blocks)

    def _new_pool(self, num_blocks: int) -> Tensor:
        # Layers are outermost so that one layer's attention touches few pages of device memory.
        # Each starts on a 16-byte boundary, or Triton would compile anew for those that do not.
        while num_blocks * math.prod(self._block_shape) * self._kv_dtype.itemsize % 16:
            num_blocks += 1
        shape = (self._spec.num_layers, num_blocks, *self._block_shape)
        # An inference tensor could not be written by a link's thread.
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=self._kv_dtype, device=self._device)

    def forward(self, batch: Batch, keep: Tensor | None) -> Tensor:
        ops, eps, layers = self._ops, self._spec.rms_eps, self._layers
        with torch.cuda.device_of(self._pool):
            x, residual = self._embed(batch.tokens)
            marks = batch.slots  # negative for the rows of x that are padding
            for i, (layer, cache) in enumerate(zip(layers, self._pool, strict=True)):
                last = i == len(layers) - 1
                qkv = ops.linear(x, layer.qkv, layer.qkv_bias)
                x = ops.rope_write(qkv, layer.q_norm, layer.k_norm, eps, self._rope, cache, batch)
                if last and keep is not None and len(keep) == 0:
                    return residual.new_empty((0, self._spec.hidden_size))
                x = ops.attend(x, cache, batch, self._spec.sliding_window).flatten(1)
                if last and keep is not None:
                    # With the last KV written, nothing more is needed of the other tokens.
                    x, residual = x.index_select(0, keep), residual.index_select(0, keep)
                    marks = keep
                x = self._sum(ops.linear(x, layer.out, layer.out_bias))
                x, residual = ops.add_norm(x, residual, layer.mlp_norm, eps)
                x = self._sum(self._mlp(x, layer, marks))
                next_norm = self._final_norm if last else layers[i + 1].attention_norm
                x, residual = ops.add_norm(x, residual, next_norm, eps)
        return x

    def _embed(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's normalised input, and the embeddings."""
        ops, norm, eps = self._ops, self._layers[0].attention_norm, self._spec.rms_eps
        if self._ranks is None and isinstance(self._embedding, Tensor):
            return ops.embed_norm(tokens, self._embedding, norm, eps)
        x = self._sum(ops.embed(tokens, self._embedding, self._first_token, self.dtype))
        return ops.add_norm(x, None, norm, eps)

    def _mlp(self, x: Tensor, layer: LayerWeights, marks: Tensor) -> Tensor:
        ops, experts = self._ops, self._spec.experts
        if experts is None or layer.router is None:
            x = ops.silu_mul(ops.linear(x, layer.gate_up, layer.gate_up_bias))
            return ops.linear(x, layer.down, layer.down_bias)
        chosen, shares = ops.route(
            ops.logits(x, layer.router), experts.per_token, experts.normalise, marks
        )
        return ops.mix_experts(x, chosen, shares, layer.gate_up, layer.down)

    def _sum(self, x: Tensor) -> Tensor:
        return x if self._ranks is None else self._ranks.sum(x)

    def logits(self, hidden: Tensor) -> Tensor:
        with torch.cuda.device_of(hidden):
            if len(hidden) == 0:
                return hidden.new_empty((0, self._spec.vocab_size), dtype=torch.float32)
            logits = self._ops.logits(hidden, self._head)
            if self._ranks is None:
                return logits
            parts = self._ranks.gather(logits)
            return parts.transpose(0, 1).flatten(1)[:, : self._spec.vocab_size].contiguous()

    def sample(
        self, logits: Tensor, rows: Tensor, positions: Tensor, params: SamplingRows
    ) -> Tensor:
        with torch.cuda.device_of(logits):
            return self._ops.sample(logits, rows, positions, params)

    def gather_blocks(self, blocks: Tensor, out: Tensor) -> None:
        with torch.cuda.device_of(self._pool):
            self._ops.gather_blocks(self._pool, blocks, out)

    def scatter_blocks(self, blocks: Tensor, data: Tensor) -> None:
        with torch.cuda.device_of(self._pool):
            self._ops.scatter_blocks(self._pool, blocks, data)

    def gather_heads(self, blocks: Tensor, heads: range, out: Tensor) -> None:
        with torch.cuda.device_of(self._pool):
            self._ops.gather_blocks(self._pool, blocks, out, heads)

    def scatter_heads(self, blocks: Tensor, heads: range, data: Tensor) -> None:
        with torch.cuda.device_of(self._pool):
            self._ops.scatter_blocks(self._pool, blocks, data, heads)


def _reference(config: RunnerConfig) -> Operations:
    if config.deterministic:
        raise ConfigError(
            "--deterministic needs the Triton kernels or the CPU core: the reference kernels use "
            "torch's matrix products, whose rounding depends on the batch."
        )
    return ReferenceOperations(compiled=config.compile)


def _triton(config: RunnerConfig, dtype: torch.dtype) -> Operations:
    try:
        from kvrelay.kernels.gpu.launch import INTERPRETED
        from kvrelay.kernels.gpu.operations import TritonOperations
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise ConfigError(
            "--kernels triton needs the triton package, which is not installed."
        ) from error
    device = torch.device(config.device)
    if device.type == "cpu" and not INTERPRETED:
        raise ConfigError(
            "--kernels triton needs a GPU. Set TRITON_INTERPRET=1 to run the kernels, slowly, "
            "on a CPU."
        )
    if INTERPRETED and dtype == torch.bfloat16:
        raise ConfigError(
            "Triton's interpreter cannot compute in bfloat16. Use --dtype float16 or float32."
        )
    return TritonOperations(device, deterministic=config.deterministic)
