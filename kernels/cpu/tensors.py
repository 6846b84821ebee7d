"""How tensors are handed to the C core."""

import torch
from torch import Tensor


def address_of(tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """C sees only the address, so this is the one place where a tensor's form can be checked."""
    if tensor.dtype != dtype or tensor.shape != shape:
        found = f"{tensor.dtype} {tuple(tensor.shape)}"
        raise ValueError(f"The CPU core expected {dtype} {shape}, not {found}.")
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError("The CPU core takes contiguous tensors in host memory.")
    return tensor.data_ptr()


def type_name(dtype: torch.dtype, dot: bool) -> str:
    return str(dtype).removeprefix("torch.") + " dot" * dot
