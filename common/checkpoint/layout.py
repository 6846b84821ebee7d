"""The tensors of a checkpoint, the rectangle of each that a rank holds, and their size."""

import math
from dataclasses import dataclass

from kvrelay.common.config import ConfigError, DType, ModelInfo, ModelSpec, Quantization, Shard
from kvrelay.common.models import partition

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"

WHOLE = Shard()


@dataclass(frozen=True, slots=True)
class Piece:
    """A rank's rectangle of one tensor. A vector counts as one column."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    rows: range
    columns: range = range(1)

    @property
    def row_length(self) -> int:
        return math.prod(self.shape[1:])


@dataclass(frozen=True, slots=True)
class Fused:
    """Pieces that are stacked by rows. Rows of `shape` that they leave over are zeros."""

    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    quantizable: bool = False


def outer_parts(spec: ModelSpec, shard: Shard = WHOLE) -> dict[str, Fused]:
    """The tensors outside the layers, by their names in a checkpoint."""
    hidden, tokens = spec.hidden_size, partition.vocabulary(spec, shard)

    def table(name: str, quantizable: bool) -> Fused:
        rows = range(spec.vocab_size)[tokens.start : tokens.stop]
        piece = Piece(name, (spec.vocab_size, hidden), rows, range(hidden))
        return Fused((len(tokens), hidden), (piece,), quantizable)

    parts = {
        EMBEDDING: table(EMBEDDING, quantizable=spec.tied_embeddings),
        FINAL_NORM: _whole(FINAL_NORM, hidden),
    }
    if not spec.tied_embeddings:
        parts[HEAD] = table(HEAD, quantizable=True)
    return parts


def layer_parts(spec: ModelSpec, index: int, shard: Shard = WHOLE) -> dict[str, Fused]:
    """The tensors of a layer, by their fields in `LayerWeights`."""
    hidden, prefix = spec.hidden_size, f"model.layers.{index}"
    parts: dict[str, Fused] = {}

    def cut_rows(module: str, count: int, rows: range) -> Piece:
        return Piece(f"{prefix}.{module}.weight", (count, hidden), rows, range(hidden))

    def cut_columns(module: str, count: int, columns: range) -> Piece:
        return Piece(f"{prefix}.{module}.weight", (hidden, count), range(hidden), columns)

    def linear(field: str, pieces: list[Piece], bias: bool, stack: tuple[int, ...] = ()) -> None:
        rows = sum(len(piece.rows) for piece in pieces) // math.prod(stack)
        parts[field] = Fused((*stack, rows, len(pieces[0].columns)), tuple(pieces), True)
        if bias:
            parts[f"{field}_bias"] = Fused((rows,), tuple(map(_bias_of, pieces)))

    def dimensions(heads: range) -> range:
        return range(heads.start * spec.head_dim, heads.stop * spec.head_dim)

    q = spec.num_heads * spec.head_dim, dimensions(partition.part(spec.num_heads, shard))
    kv = spec.num_kv_heads * spec.head_dim, dimensions(partition.kv_heads(spec.num_kv_heads, shard))
    parts["attention_norm"] = _whole(f"{prefix}.input_layernorm.weight", hidden)
    projections = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
    linear("qkv", [cut_rows(name, *cut) for name, cut in projections.items()], spec.qkv_bias)
    for norm in ("q_norm", "k_norm") if spec.qk_norm else ():
        parts[norm] = _whole(f"{prefix}.self_attn.{norm}.weight", spec.head_dim)
    linear("out", [cut_columns("self_attn.o_proj", *q)], spec.out_bias and shard.rank == 0)

    parts["mlp_norm"] = _whole(f"{prefix}.post_attention_layernorm.weight", hidden)
    mlps, width, bias = ["mlp"], spec.intermediate_size, spec.mlp_bias
    stack: tuple[int, ...] = ()
    if spec.experts and spec.has_experts(index):
        mlps = [f"mlp.experts.{expert}" for expert in range(spec.experts.count)]
        width, bias, stack = spec.experts.width, False, (len(mlps),)
        parts["router"] = _whole(f"{prefix}.mlp.gate.weight", len(mlps), hidden)
    inner = width, partition.part(width, shard)
    gate_up = [cut_rows(f"{mlp}.{half}_proj", *inner) for mlp in mlps for half in ("gate", "up")]
    linear("gate_up", gate_up, bias, stack)
    down = [cut_columns(f"{mlp}.down_proj", *inner) for mlp in mlps]
    linear("down", down, bias and shard.rank == 0, stack)
    return parts


def tensor_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Every tensor that a checkpoint of this shape holds, but for FP8 scales."""
    groups = [outer_parts(spec), *(layer_parts(spec, index) for index in range(spec.num_layers))]
    return {
        piece.name: piece.shape
        for parts in groups
        for fused in parts.values()
        for piece in fused.pieces
    }


def scale_group(piece: Piece, block_columns: int) -> int:
    """The longest run of a rank's columns that never crosses from one block into the next."""
    width = len(piece.columns)
    return width if block_columns >= piece.row_length else math.gcd(block_columns, width)


def check_quantization(model: ModelInfo, quantization: Quantization | None) -> None:
    if quantization and model.spec.fp8:
        raise ConfigError(
            f"--quantization {quantization} needs a 16-bit or 32-bit checkpoint, and the weights "
            f"of {model.name} are already in FP8. Leave the flag out: they stay in 8 bits."
        )


def weight_bytes(
    spec: ModelSpec, dtype: DType, quantization: Quantization | None = None, size: int = 1
) -> int:
    """The first rank's weights. Every layer matrix of an FP8 checkpoint is taken to be in FP8."""
    shard = Shard(0, size)
    block = spec.fp8.block if spec.fp8 else None

    def total(parts: dict[str, Fused], in_8_bits: bool) -> int:
        size_bytes = 0
        for fused in parts.values():
            count = math.prod(fused.shape)
            if in_8_bits and fused.quantizable:
                group = scale_group(fused.pieces[0], block[1]) if block else fused.shape[-1]
                size_bytes += count + 4 * count // group
            else:
                size_bytes += count * (4 if dtype == "float32" else 2)
        return size_bytes

    size_bytes = total(outer_parts(spec, shard), quantization is not None)
    for sparse in (False, True):
        if alike := [i for i in range(spec.num_layers) if spec.has_experts(i) == sparse]:
            parts = layer_parts(spec, alike[0], shard)
            size_bytes += len(alike) * total(parts, bool(quantization or spec.fp8))
    return size_bytes


def _whole(name: str, *shape: int) -> Fused:
    return Fused(shape, (Piece(name, shape, range(shape[0]), range(math.prod(shape[1:]))),))


def _bias_of(matrix: Piece) -> Piece:
    return Piece(matrix.name.removesuffix("weight") + "bias", matrix.shape[:1], matrix.rows)
