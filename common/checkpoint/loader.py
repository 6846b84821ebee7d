"""The memory and the reads with which a weight format builds a rank's tensors."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvrelay.common.checkpoint.readers import Reader, torch_dtype
from kvrelay.common.models.tensors import Fused, TensorSlice
from kvrelay.kernels.interface import Quantized


class Loader:
    def __init__(self, reader: Reader, dtype: torch.dtype | None, device: str) -> None:
        """dtype: of the tensors that are not quantized. None: whatever keeps their values."""
        self.reader = reader
        self._dtype = dtype
        self._device = device
        self._work = torch.empty(0, dtype=torch.float32, device=device)

    def empty(self, fused: Fused) -> Tensor:
        dtype = self._dtype or self._exact_dtype(fused)
        return torch.empty(fused.shape, dtype=dtype, device=self._device)

    def _exact_dtype(self, fused: Fused) -> torch.dtype:
        stored = {self.reader.dtype(part.name) for part in fused.slices}
        return torch_dtype(stored.pop()) if stored in ({"BF16"}, {"F16"}) else torch.float32

    def empty_quantized(self, fused: Fused, dtype: str, group: int) -> Quantized:
        """dtype: as safetensors spells it. group: how many inputs share a scale."""
        *rows, columns = fused.shape
        return Quantized(
            torch.empty(fused.shape, dtype=torch_dtype(dtype), device=self._device),
            torch.empty(*rows, columns // group, dtype=torch.float32, device=self._device),
        )

    @staticmethod
    def places(fused: Fused, tensor: Tensor) -> list[Tensor]:
        """The [rows, columns] view that each slice goes to. The rows left over are zeroed."""
        matrix = tensor.view(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)
        counts = [len(part.rows) for part in fused.slices]
        matrix[sum(counts) :].zero_()
        return list(matrix[: sum(counts)].split(counts))

    def widened(self, part: TensorSlice) -> Iterator[tuple[slice, Tensor]]:
        """Runs of a slice's rows, in float32 on the device. Each is valid until the next."""
        for rows, chunk in self.reader.chunks(part):
            if len(self._work) < chunk.numel():
                self._work = self._work.new_empty(chunk.numel())
            yield rows, self._work[: chunk.numel()].view(chunk.shape).copy_(chunk.to(self._device))

    def whole(self, name: str, shape: tuple[int, int]) -> Tensor:
        """A small tensor, in float32 on the host."""
        tensor = torch.empty(shape, dtype=torch.float32, device="cpu")
        self.reader.fill(TensorSlice(name, shape, range(shape[0]), range(shape[1])), tensor)
        return tensor
