"""The sampling noise that `SamplingRows` defines."""

import triton
import triton.language as tl


@triton.jit
def position_key(noise_key, position):
    """The uint64 that seeds all noise at one position of one sequence."""
    k = noise_key.to(tl.uint64) + position.to(tl.uint64) * 0x9E3779B97F4A7C15
    k = (k ^ (k >> 30)) * 0xBF58476D1CE4E5B9
    k = (k ^ (k >> 27)) * 0x94D049BB133111EB
    return k ^ (k >> 31)


@triton.jit
def _mix32(h):
    h = (h ^ (h >> 16)) * 0x85EBCA6B
    h = (h ^ (h >> 13)) * 0xC2B2AE35
    return h ^ (h >> 16)


@triton.jit
def gumbel_noise(key, tokens):
    h = _mix32(key.to(tl.uint32) ^ (tokens.to(tl.uint32) * 0x9E3779B1))
    h = _mix32(h + (key >> 32).to(tl.uint32))
    uniform = ((h >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)
    return -tl.log(-tl.log(uniform))
