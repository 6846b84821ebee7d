"""The Triton kernels, on a GPU that a test describes."""

from unittest import mock

import torch

from kvrelay.kernels.gpu.kernels import TritonKernels
from kvrelay.kernels.gpu.tiling import Gpu
from support.kernels.batches import DEVICE


def operations(deterministic=False, **gpu):
    """`gpu` overrides what the device says of itself."""
    device = torch.device(DEVICE)
    real = Gpu.of(device)
    fields = {name: getattr(real, name) for name in Gpu.__slots__} | gpu
    with mock.patch.object(Gpu, "of", return_value=Gpu(**fields)):
        return TritonKernels(device, deterministic=deterministic)
