"""The declarations of core.h, for ctypes."""

from ctypes import CDLL, POINTER, Structure, c_float, c_int, c_int32, c_int64, c_void_p

WEIGHT_TYPES = ("bfloat16", "float16", "float32", "int8", "float8_e4m3fn")
SLICE_TOKENS = 576

_NO_MEMORY = 1
_MISTAKES = {
    2: "a token id is outside the vocabulary",
    3: "a position is outside the context or the block table",
    4: "a block is outside the pool",
    5: "a row is outside its table",
    6: "the offsets or the kept tokens do not fit the batch",
    7: "a KV head is outside the pool",
}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Shape(Structure):
    _fields_ = (
        *_fields(c_int32, "vocab_size first_token held_tokens hidden_size intermediate_size"),
        *_fields(c_int32, "num_layers num_heads num_kv_heads head_dim"),
        *_fields(c_int32, "block_size qk_norm fp8_pool sliding_window"),
        *_fields(c_int32, "num_experts experts_per_token expert_width normalise_shares"),
        ("rms_eps", c_float),
    )


class Weights(Structure):
    _fields_ = (*_fields(c_void_p, "values bias scales"), *_fields(c_int32, "type group"))


class LayerWeights(Structure):
    _fields_ = (
        *_fields(Weights, "qkv out router gate_up down"),
        *_fields(c_void_p, "attention_norm q_norm k_norm mlp_norm"),
    )


class Batch(Structure):
    _fields_ = (
        *_fields(c_void_p, "tokens positions slots rows offsets block_tables keep"),
        *_fields(c_int32, "num_tokens num_entries table_rows table_width num_kept"),
    )


class SamplingRows(Structure):
    _fields_ = (
        *_fields(c_void_p, "temperature top_k top_p min_p noise_key"),
        ("num_rows", c_int32),
    )


def declare_functions(library: CDLL) -> CDLL:
    """Give the library's functions their types. A call through a CDLL releases the GIL."""
    address, count = c_void_p, c_int32
    logits = [address, c_int64, count, count]
    signatures: dict[str, tuple[type | None, list[type]]] = {
        "core_create": (address, [POINTER(Shape), address, count, address, count]),
        "core_destroy": (None, [address]),
        "core_load_embedding": (c_int, [address, POINTER(Weights)]),
        "core_load_layer": (c_int, [address, count, POINTER(LayerWeights)]),
        "core_load_head": (c_int, [address, address, POINTER(Weights)]),
        "core_allocate_pool": (c_int, [address, count]),
        "core_begin": (c_int, [address, POINTER(Batch), address]),
        "core_advance": (count, [address]),
        "core_logits": (None, [address, address, count, address]),
        "core_sample": (
            c_int,
            [address, *logits, address, address, POINTER(SamplingRows), address],
        ),
        "core_gather": (c_int, [address, address, count, count, count, address]),
        "core_scatter": (c_int, [address, address, count, count, count, address]),
    }
    for name, (result, arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def check_status(status: int) -> None:
    if status == _NO_MEMORY:
        raise MemoryError("The CPU core is out of memory.")
    if status:
        raise ValueError(f"The CPU core refused a call: {_MISTAKES[status]}.")
