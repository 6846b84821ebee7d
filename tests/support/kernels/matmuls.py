"""Records the launches of full-sized matmuls with quantized weights, on meta tensors."""

from functools import partial
from unittest import mock

import torch

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.kernels import TritonKernels
from kvrelay.kernels.gpu.tiling import Gpu
from kvrelay.kernels.interface import FourBit, Matrix, Quantized
from support.kernels.launches import GPUS, Launch, recorded

FORMS = ("int8", "w8a8", "fp8 rows", "fp8 blocks")
# Each with its group, and the type of its scales.
FOUR_BIT_FORMS = {
    "int4": (32, torch.bfloat16),
    "int4 zeros order": (128, torch.float16),
    "nvfp4": (16, torch.float8_e4m3fn),
    "mxfp4": (32, torch.uint8),
}
_PER_TOKEN = 2


def _empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _weight(form: str, *shape: int) -> Matrix:
    if form in FOUR_BIT_FORMS:
        (*rows, width), (group, dtype) = shape, FOUR_BIT_FORMS[form]
        return FourBit(
            _empty(*rows, width // 2, dtype=torch.uint8),
            _empty(*rows, width // group, dtype=dtype),
            floats="fp4" in form,
            zeros=_empty(*rows, width // group, dtype=torch.uint8) if "zeros" in form else None,
            order=_empty(*rows[:-1], width, dtype=torch.int32) if "order" in form else None,
        )
    values = _empty(*shape, dtype=torch.float8_e4m3fn if "fp8" in form else torch.int8)
    groups = shape[-1] // 128 if form == "fp8 blocks" else 1
    return Quantized(values, _empty(*shape[:-1], groups, dtype=torch.float32), form == "w8a8")


class MetaMlp:
    """The gate and up matmul of Llama-3.1-8B, or with `experts` both of Mixtral-8x7B's."""

    def __init__(self, gpu: str, form: str, experts: bool = False, deterministic: bool = False):
        with mock.patch.object(Gpu, "of", return_value=GPUS[gpu]):
            self._ops = TritonKernels(torch.device("meta"), deterministic=deterministic)
        pack = partial(self._ops.pack, dtype=torch.bfloat16)
        self._gate_up = pack(_weight(form, *[8] * experts, 2 * 14336, 4096), gated=True)
        self._down = pack(_weight(form, 8, 4096, 14336), gated=False) if experts else None
        self.first_use = self.launches(1)

    def launches(self, tokens: int) -> list[Launch]:
        x = _empty(tokens, 4096)
        with recorded() as launches, mock.patch.object(launch, "INTERPRETED", False):
            if self._down is None:
                self._ops.linear(x, self._gate_up, None)
            else:
                chosen = _empty(tokens, _PER_TOKEN, dtype=torch.int32)
                weights = _empty(tokens, _PER_TOKEN, dtype=torch.float32)
                self._ops.mix_experts(x, chosen, weights, self._gate_up, self._down)
        return [one for one in launches if one.name not in ("group", "combine")]


def method_of(one: Launch) -> str | None:
    """Read from what the matmul kernel is given. None for any other kernel.

    The direct method is called "unpacked" where its weights are in 4 bits.
    """
    if one.name != "grouped_matmul":
        return None
    if "PER_WORD" in one.kwargs:
        return "unpacked"
    by_inputs = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}
    return "widened" if one.kwargs["SLAB"] else by_inputs.get(one.args[0].dtype, "direct")
