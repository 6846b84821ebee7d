"""The tensors that every form of the kernels takes."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

# An 8-bit KV cache holds float8 e4m3: each float32 key or value is clamped to this
# magnitude and rounded to the nearest, ties to even.
FP8_MAX = 448.0

# Under w8a8, this many consecutive activations of one token share a scale. A row's last group may
# be shorter. One scale for a whole token would let a few outliers round the rest to zero.
# The C core has groups of its own: see cpu/csrc/inputs.c.
ACTIVATION_GROUP = 128


@dataclass(frozen=True, slots=True)
class Quantized:
    """A matrix in 8 bits, or a stack of them: weight[o, i] = values[o, i] * scales[o, i // group].

    `group` divides the inputs. Where a row has one scale, it equals them.

    With `int8_inputs` (w8a8), the values are int8 with one scale a row. A matmul then divides each
    `ACTIVATION_GROUP` of a token's inputs by a scale of its own, rounds them to int8, sums their
    products with the weights in int32, and adds the groups' scaled sums in order, in float32.
    """

    values: Tensor  # [..., out, in] int8 or float8_e4m3fn, contiguous
    scales: Tensor  # [..., out, in // group] float32, contiguous
    int8_inputs: bool = False

    @property
    def group(self) -> int:
        return self.values.shape[-1] // self.scales.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)


@dataclass(frozen=True, slots=True)
class FourBit:
    """A matrix in 4 bits, or a stack of them. With g = i // group:

        weight[o, i] = value(code[o, i]) * scales[o, g] * row_scales[o]

    An integer code's value is code - zeros[o, g], or code - 8 with no zeros. A float code is e2m1.
    `group` is a multiple of 8 that divides the inputs. All tensors are contiguous.
    """

    codes: Tensor  # [..., out, in // 2] uint8; an even input is in the low half of its byte
    # [..., out, in // group]. Integers: float16, bfloat16 or float32. Floats: float8_e4m3fn
    # (NVFP4), or uint8 for 2 ** (scale - 127) (MXFP4).
    scales: Tensor
    floats: bool = False
    zeros: Tensor | None = None  # uint8 up to 16, shaped like the scales; only for integers
    row_scales: Tensor | None = None  # [..., out] float32; only for NVFP4
    # [..., in] int32, for GPTQ's activation order: column i meets the input order[i].
    order: Tensor | None = None

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], 2 * self.codes.shape[-1])


Matrix = Tensor | Quantized | FourBit


class Ranks(Protocol):
    """The ranks of one tensor-parallel worker. All make the same calls in the same order.

    On a GPU both calls run on the current stream, and a CUDA graph can hold them. A lost rank
    raises, or leaves the call waiting until the worker ends.
    """

    def sum(self, x: Tensor) -> Tensor:
        """The sum of every rank's contiguous x, the same bits on each. x may be overwritten.

        On a CPU and under --deterministic, an element's sum does not depend on its neighbours.
        """

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's contiguous x, as [ranks, *x.shape]."""


@dataclass(frozen=True, slots=True)
class Batch:
    """A step's T tokens in S entries. All tensors are contiguous int32 on the model's device.

    Entry i is tokens `offsets[i]:offsets[i + 1]`, at consecutive positions of one sequence, whose
    earlier positions are in the pool. Only a captured graph pads: a padding entry has row -1, and
    any number of tokens, whose slots are -1. A graph freezes the two integers, so they are only
    bounds, and kernels read each entry's length on the device.
    """

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    slots: Tensor  # [T] where each token's KV goes: block * block_size + offset
    rows: Tensor  # [S] into block_tables
    offsets: Tensor  # [S + 1]
    block_tables: Tensor  # [rows, blocks per sequence]; entries past a sequence's end are stale
    num_decodes: int  # at least this many leading entries have one token each
    longest_chunk: int  # no other entry has more tokens; 0 if there is none
    # For a bounded pool of windows, these two are as `slots` and `block_tables`, but a table's
    # entries behind the window are stale too, and their blocks may hold NaN.
    # For one of states, a table is [the block that an entry starts from, the one that it ends in],
    # which may be the same. An entry at position 0 starts from zeros. A token's slot is -1, or a
    # block that gets a snapshot of the state after that token.
    bounded_slots: Tensor | None = None
    bounded_tables: Tensor | None = None


@dataclass(frozen=True, slots=True)
class SamplingRows:
    """Each row's sampling parameters, on the model's device.

    With temperature 0 the sample is the first largest logit. Otherwise, with x = logit /
    temperature, top-k, then top-p over what is left, then min-p each drop the tokens below a
    threshold (ties with it stay), and the sample is the first largest x + noise among the rest.
    A row with no finite logit still gives a valid id.

    The noise is Gumbel, and a pure function of (noise_key, position, token). In wrapping
    unsigned arithmetic, with SplitMix64's and MurmurHash3's finalizers as mix64 and mix32:

        k = mix64(noise_key + position * 0x9E3779B97F4A7C15)
        h = mix32(mix32(low32(k) ^ (token * 0x9E3779B1)) + high32(k))
        noise = -log(-log(((h >> 9) + 0.5) / 2**23))
    """

    temperature: Tensor  # [rows] float32
    top_k: Tensor  # [rows] int32; 0 is off
    top_p: Tensor  # [rows] float32; 1 is off
    min_p: Tensor  # [rows] float32; 0 is off
    noise_key: Tensor  # [rows] int64, from the seed and the choice
