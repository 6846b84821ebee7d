"""The settings of rotary position embeddings."""

from msgspec import Struct


class Llama3Rope(Struct, frozen=True, tag=True):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int


class LinearRope(Struct, frozen=True, tag=True):
    factor: float


class YarnRope(Struct, frozen=True, tag=True):
    factor: float
    original_max_positions: int
    attention_factor: float  # multiplies the cosines and the sines
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True


class ProportionalRope(Struct, frozen=True, tag=True):
    """Only a head's fastest pairs rotate, at the frequencies that they have in the whole head."""

    fraction: float
    factor: float = 1.0


Scaling = Llama3Rope | LinearRope | YarnRope | ProportionalRope


class Rope(Struct, frozen=True):
    theta: float
    scaling: Scaling | None = None
