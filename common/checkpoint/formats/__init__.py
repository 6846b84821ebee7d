"""Weight formats. Each is one object that owns its tensors' names, cuts, size and unpacking.

`Plain` gives the interface, and the others override it. They import no torch, so that the launcher
and the proxy can size a model.
"""

from typing import Literal

from kvrelay.common.checkpoint.formats.at_load import W8A8, Int8, Int8Head, RowFp8
from kvrelay.common.checkpoint.formats.mixed import AnyScheme, Mixed
from kvrelay.common.checkpoint.formats.plain import Plain
from kvrelay.common.errors import ConfigError

StoredFormat = Plain | AnyScheme | Mixed  # those that a checkpoint can be in
Quantization = Literal["int8", "w8a8", "fp8"]  # names those that are made at load

_MADE_AT_LOAD = {"int8": Int8(), "w8a8": W8A8(), "fp8": RowFp8()}


def format_in_memory(stored: StoredFormat, quantization: Quantization | None) -> Plain:
    if quantization is None or (quantization == "fp8" and stored.label == "FP8"):
        return stored
    if quantization == "int8" and stored.four_bit:
        return Int8Head(stored)
    if stored.label:
        raise ConfigError(
            f"--quantization {quantization} needs a 16-bit or 32-bit checkpoint, and these weights "
            f"are already in {stored.label}. Leave the flag out, and they stay so."
        )
    return _MADE_AT_LOAD[quantization]
