"""The declarations of core.h, for ctypes."""

from ctypes import (
    CDLL,
    POINTER,
    Structure,
    Union,
    c_char_p,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_void_p,
)
from typing import Any

from kvrelay.kernels.cpu import weight_bindings

ELEMENT_TYPES = (
    *("bfloat16", "float16", "float32", "int8", "float8_e4m3fn"),
    *("bfloat16 dot", "int8 dot"),
)
SLICE_TOKENS = 576
PAGED, BOUNDED = range(2)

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


class PoolShape(Structure):
    _fields_ = _fields(c_int32, "caches kv_heads head_dim block_size type latent_rank")


class StateShape(Structure):
    _fields_ = _fields(c_int32, "caches kv_heads group key_dim value_dim taps")


class Rows(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_size_t), ("width", c_int32))


class Rope(Structure):
    _fields_ = (("table", c_void_p), ("width", c_int32))


# Each operation's arguments, in the order of OpKind.
_ARGUMENTS: dict[str, list[tuple[str, type]]] = {
    "embed": [("table", c_void_p), ("out", Rows), ("first_token", c_int32)],
    "norm": [*_fields(Rows, "x out"), ("weight", c_void_p), ("eps", c_float)],
    "scale": [*_fields(Rows, "x out"), ("factor", c_float)],
    "gate": [*_fields(Rows, "x gate out"), ("gelu", c_int32)],
    "add": _fields(Rows, "x out"),
    "linear": [("matrix", c_void_p), *_fields(Rows, "x out"), ("accumulate", c_int32)],
    "head_linear": [("matrices", c_void_p), *_fields(Rows, "x out"), ("heads", c_int32)],
    "mean_squares": [*_fields(Rows, "qkv sums"), *_fields(c_int32, "q_width k_width")],
    "norm_qk": [
        *_fields(Rows, "qkv sums"),
        *_fields(c_int32, "q_width k_width"),
        *_fields(c_void_p, "q_norm k_norm"),
        ("eps", c_float),
    ],
    "write_kv": [
        ("qkv", Rows),
        ("rope", Rope),
        *_fields(c_void_p, "q_norm k_norm"),
        *_fields(c_float, "eps key_scale value_scale"),
        *_fields(c_int32, "pool cache v_norm keys_as_values"),
    ],
    "rotate_queries": [
        ("queries", Rows),
        ("rope", Rope),
        ("q_norm", c_void_p),
        ("eps", c_float),
        ("head_dim", c_int32),
    ],
    "write_latent": [
        *_fields(Rows, "queries latent"),
        ("rope", Rope),
        ("norm", c_void_p),
        *_fields(c_float, "eps key_scale"),
        *_fields(c_int32, "cache interleaved"),
    ],
    "attend": [
        *_fields(Rows, "queries out"),
        ("sinks", c_void_p),
        *_fields(c_float, "scale key_scale value_scale"),
        *_fields(c_int32, "pool cache window"),
    ],
    "delta_rule": [
        *_fields(Rows, "qkvz ba out convolved"),
        *_fields(c_void_p, "convolution log_decay time_bias norm"),
        ("eps", c_float),
        ("cache", c_int32),
    ],
    "route": [
        *_fields(Rows, "scores chosen weights"),
        *_fields(c_int32, "normalise sigmoid groups top_groups"),
        ("scale", c_float),
        *_fields(c_void_p, "selection_bias expert_scales"),
    ],
    "mix_experts": [
        *_fields(c_void_p, "gate_up down"),
        *_fields(Rows, "x chosen weights out"),
        *_fields(c_int32, "experts accumulate"),
    ],
    "all_reduce": [("rows", Rows)],
    "keep_rows": [("rows", Rows)],
    "keep_tokens": [],
    "output": [("rows", Rows)],
}
_STRUCTURES = {
    kind: type(kind, (Structure,), {"_fields_": fields}) for kind, fields in _ARGUMENTS.items()
}


class _Arguments(Union):
    _fields_ = tuple(_STRUCTURES.items())


class Op(Structure):
    _fields_ = (("kind", c_int32), ("arguments", _Arguments))


def make_op(kind: str, arguments: dict[str, Any]) -> Op:
    # ctypes would take an unknown name silently, and leave a missing one at zero.
    assert arguments.keys() == dict(_ARGUMENTS[kind]).keys()
    return Op(list(_ARGUMENTS).index(kind), _Arguments(**{kind: _STRUCTURES[kind](**arguments)}))


class Program(Structure):
    _fields_ = (("ops", POINTER(Op)), *_fields(c_int32, "count vocab_size positions"))


class Places(Structure):
    _fields_ = (*_fields(c_void_p, "slots tables"), *_fields(c_int32, "table_rows table_width"))


class Batch(Structure):
    _fields_ = (
        *_fields(c_void_p, "tokens positions rows offsets keep"),
        *_fields(c_int32, "num_tokens num_entries num_kept"),
        ("places", Places * 2),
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
        "core_instructions": (c_char_p, []),
        "core_has_bfloat16_dot": (count, []),
        "core_create": (address, [*map(POINTER, (PoolShape, PoolShape, StateShape)), count]),
        "core_take_rows": (address, [address, count, POINTER(c_size_t)]),
        "core_load_program": (c_int, [address, POINTER(Program)]),
        "core_allocate_pool": (c_int, [address, count, count]),
        "core_share": (None, [address, address, count]),
        "core_destroy": (None, [address]),
        "core_begin": (c_int, [address, POINTER(Batch), address]),
        "core_advance": (count, [address, POINTER(c_int32)]),
        "core_matmul": (None, [address, address, address, count, address]),
        "core_cap": (None, [address, address, c_int64, c_float]),
        "core_sample": (
            c_int,
            [address, *logits, address, address, POINTER(SamplingRows), address],
        ),
        "core_gather": (c_int, [address, count, address, count, count, count, address]),
        "core_scatter": (c_int, [address, count, address, count, count, count, address]),
    }
    for name, (result, arguments) in (signatures | weight_bindings.SIGNATURES).items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def check_address(address: int | None) -> int:
    if not address:
        raise MemoryError("The CPU core is out of memory.")
    return address


def check_status(status: int) -> None:
    if status == _NO_MEMORY:
        check_address(None)
    if status:
        raise ValueError(f"The CPU core refused a call: {_MISTAKES[status]}.")
