"""The declarations of weights.h, for ctypes."""

from ctypes import POINTER, Structure, c_float, c_int32, c_size_t, c_void_p

GLU_KINDS = (None, "silu", "gelu", "clamped")
NO_CODES, INT4, E2M1 = range(3)
SCALE_TYPES = ("bfloat16", "float16", "float32", "float8_e4m3fn", "uint8")


class FourBitForm(Structure):
    _fields_ = tuple(
        (name, c_int32)
        for name in ("codes", "scale_type", "has_zeros", "has_order", "has_row_scales")
    )


class Weights(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("values", "bias", "scales")),
        *((name, c_int32) for name in ("type", "group", "count", "outputs", "inputs", "biased")),
        ("glu", c_int32),
        ("limit", c_float),
        ("four_bit", FourBitForm),
        *((name, c_void_p) for name in ("group_scales", "zeros", "order", "packed")),
    )

    def without_addresses(self) -> "Weights":
        return Weights(**{n: getattr(self, n) for n, kind, *_ in self._fields_ if kind != c_void_p})


SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "core_pack": (c_void_p, [c_void_p, POINTER(Weights)]),
    "core_packed_bytes": (c_size_t, [POINTER(Weights)]),
    "core_map_file": (c_void_p, [c_void_p, c_size_t, c_int32, c_int32]),
    "core_unmap_file": (None, [c_void_p, c_size_t]),
    "core_collapse_pages": (c_int32, [c_void_p, c_size_t]),
}
