"""The Triton operations, on a card that a test describes."""

from unittest import mock

import torch

from kvrelay.kernels.gpu.operations import TritonOperations
from kvrelay.kernels.gpu.tiling import Card
from support.kernels.batches import DEVICE


def operations(deterministic=False, **card):
    """`card` overrides what the device says of itself."""
    device = torch.device(DEVICE)
    real = Card.of(device)
    fields = {name: getattr(real, name) for name in Card.__slots__} | card
    with mock.patch.object(Card, "of", return_value=Card(**fields)):
        return TritonOperations(device, deterministic=deterministic)
