"""What quantized checkpoints have in common. A scheme is one way of storing one matrix."""

from typing import TYPE_CHECKING, Self

from kvrelay.common.checkpoint.files import Headers, StoredTensor, StoredTensors
from kvrelay.common.checkpoint.formats.plain import Dummy, Plain
from kvrelay.common.models.tensors import Fused, TensorSlice

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.common.checkpoint.loader import Loader
    from kvrelay.kernels.interface import Matrix

QUANTIZED_KINDS = ("projection", "head")  # any other kind of matrix is widened while it loads

# Where activations are quantized at all, their scales come from each token.
_ACTIVATION_SCALES = ("input_scale", "input_scale_ub", "input_global_scale", "activation_scale")


class QuantizedFormat(Plain, frozen=True):
    """Any stored matrix may be plain, or in any of the format's schemes."""

    @property
    def schemes(self) -> tuple["Scheme", ...]:
        raise NotImplementedError

    def scheme_of(self, fused: Fused) -> "Scheme | None":
        """The one in which the fused matrix is held. None: it is held as floats."""
        raise NotImplementedError

    def stored_scheme(self, part: TensorSlice, headers: Headers) -> "Scheme | None":
        """None: the tensor is plain. If no scheme agrees, `find_packed` of this one says why."""
        named = [one for one in self.schemes if len(part.shape) == 2 and one.names(part, headers)]
        agreeing = [one for one in named if one.agrees(part, headers)]
        return next(iter(agreeing or named), None)

    def find(self, part: TensorSlice, stored: StoredTensors) -> dict[str, StoredTensor]:
        scheme = self.stored_scheme(part, stored)
        return scheme.find_packed(part, stored) if scheme else super().find(part, stored)

    def ignores(self, name: str) -> bool:
        return name.endswith(_ACTIVATION_SCALES)

    def dummies(self, fused: Fused) -> dict[str, Dummy]:
        scheme = self._packing(fused)
        if scheme is None:
            return super().dummies(fused)
        return {k: v for part in fused.slices for k, v in scheme.packed_dummies(part).items()}

    def size_bytes(self, fused: Fused, element_bytes: int) -> int:
        scheme = self._packing(fused)
        return scheme.packed_bytes(fused) if scheme else super().size_bytes(fused, element_bytes)

    def load(self, fused: Fused, loader: "Loader") -> "Matrix":
        scheme = self._packing(fused)
        if scheme and all(scheme.names(part, loader.reader) for part in fused.slices):
            return scheme.load_packed(fused, loader)
        tensor = loader.empty(fused)
        for part, out in zip(fused.slices, loader.places(fused, tensor), strict=True):
            if scheme := self.stored_scheme(part, loader.reader):
                scheme.fill_widened(part, out, loader)
            else:
                loader.reader.fill(part, out)
        return tensor

    def _packing(self, fused: Fused) -> "Scheme | None":
        scheme = self.scheme_of(fused) if fused.kind in QUANTIZED_KINDS else None
        return scheme if scheme and scheme.keeps(fused) else None


class Scheme(QuantizedFormat, frozen=True):
    """As a whole checkpoint's format, it means that every projection is stored so."""

    @property
    def schemes(self) -> tuple["Scheme", ...]:
        return (self,)

    def scheme_of(self, fused: Fused) -> "Scheme | None":
        return self if fused.kind == "projection" else None

    def names(self, part: TensorSlice, headers: Headers) -> bool:
        """Whether the matrix's tensors have this scheme's names and types."""
        raise NotImplementedError

    def agrees(self, part: TensorSlice, headers: Headers) -> bool:
        """Whether they also have this scheme's parameters, such as its group size."""
        return True

    def find_packed(self, part: TensorSlice, stored: StoredTensors) -> dict[str, StoredTensor]:
        raise NotImplementedError

    def as_stored(self, fused: Fused, stored: StoredTensors) -> Self | None:
        """With the parameters that only the files tell. None: the parts cannot be fused."""
        raise NotImplementedError

    def keeps(self, fused: Fused) -> bool:
        """Whether a rank's part of a matrix can stay quantized."""
        return True

    def packed_dummies(self, part: TensorSlice) -> dict[str, Dummy]:
        raise NotImplementedError

    def packed_bytes(self, fused: Fused) -> int:
        raise NotImplementedError

    def load_packed(self, fused: Fused, loader: "Loader") -> "Matrix":
        raise NotImplementedError

    def fill_widened(self, part: TensorSlice, out: "Tensor", loader: "Loader") -> None:
        """Dequantize a slice into the [rows, columns] `out`."""
        raise NotImplementedError
