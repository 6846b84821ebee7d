"""Top-k and top-p passes that read only the parts of a row of logits above a threshold.

A row is cut into groups of GROUP tokens, and `group_max` holds each group's largest x, which is
logit / temperature. A group whose maximum is below a threshold has no token that reaches it, so
a pass reads only a shortlist of groups: for top-k, about k of them.

`row` is the tuple (logits_ptr, vocab, temperature, shortlist_ptr).
"""

import triton
import triton.language as tl

from kvrelay.kernels.gpu.noise import gumbel_noise

GROUP = tl.constexpr(128)
LARGEST = tl.constexpr(3.4028234663852886e38)  # the largest finite float32
_GROUPS_AT_ONCE = tl.constexpr(32)


@triton.jit
def sanitised(x):
    """With NaN as -inf and +inf as the largest float, x is ordered and x - max(x) is defined."""
    return tl.where(x == x, tl.minimum(x, LARGEST), float("-inf"))


@triton.jit
def load_x(row, tokens, mask):
    logits_ptr, vocab, temperature, _ = row
    logits = tl.load(logits_ptr + tokens, mask & (tokens < vocab), other=float("-inf"))
    return sanitised(tl.div_rn(logits, temperature))


@triton.jit
def make_shortlist(row, chosen):
    """List the groups for which `chosen` is true, in order, and return how many they are."""
    ones = chosen.to(tl.int32)
    places = tl.cumsum(ones, 0) - 1
    # The list passes between threads through global memory, where Triton adds no barriers.
    tl.debug_barrier()
    tl.store(row[3] + places, tl.arange(0, chosen.shape[0]), chosen)
    tl.debug_barrier()
    return tl.sum(ones, 0)


@triton.jit
def _load_listed(row, first, listed):
    places = first + tl.arange(0, _GROUPS_AT_ONCE)[:, None]
    groups = tl.load(row[3] + places, places < listed, other=0)
    tokens = groups * GROUP + tl.arange(0, GROUP)[None, :]
    return tokens, load_x(row, tokens, places < listed)


@triton.jit
def survey(row, listed, row_max, pivot, STRICT: tl.constexpr):
    """Count the listed tokens from `pivot` up, and sum their exp(x - row_max).

    Also returns the smallest x among them, and the largest x among the others.
    """
    count = tl.full((_GROUPS_AT_ONCE, GROUP), 0, tl.int32)
    mass = tl.full((_GROUPS_AT_ONCE, GROUP), 0.0, tl.float32)
    least = tl.full((_GROUPS_AT_ONCE, GROUP), float("inf"), tl.float32)
    next_below = tl.full((_GROUPS_AT_ONCE, GROUP), float("-inf"), tl.float32)
    for first in range(0, listed, _GROUPS_AT_ONCE):
        x = _load_listed(row, first, listed)[1]
        above = x > pivot if STRICT else x >= pivot
        count += above.to(tl.int32)
        mass += tl.where(above, tl.exp(x - row_max), 0.0)
        least = tl.where(above, tl.minimum(least, x), least)
        next_below = tl.where(above, next_below, tl.maximum(next_below, x))
    return tl.sum(count), tl.sum(mass), tl.min(least), tl.max(next_below)


@triton.jit
def draw(row, group_max, floor, key):
    """The first token with the largest x + noise among those whose x is at least `floor`."""
    listed = make_shortlist(row, group_max >= floor)
    best = tl.full((_GROUPS_AT_ONCE, GROUP), float("-inf"), tl.float32)
    best_tokens = tl.full((_GROUPS_AT_ONCE, GROUP), 0, tl.int32)
    for first in range(0, listed, _GROUPS_AT_ONCE):
        tokens, x = _load_listed(row, first, listed)
        noisy = x + gumbel_noise(key, tokens)
        better = (x >= floor) & (noisy > best)
        best = tl.where(better, noisy, best)
        best_tokens = tl.where(better, tokens, best_tokens)
    return tl.min(tl.where(best == tl.max(best), best_tokens, row[1]))


@triton.jit
def _between(low, high):
    """A pivot in (low, high], so that either outcome of a bisection drops at least one value."""
    middle = 0.5 * low + 0.5 * high
    return tl.where(middle > low, middle, high)


@triton.jit
def _kth_group_max(group_max, row_max, k):
    """The k-th largest group maximum, which k or more tokens reach; -LARGEST if too few exist."""
    finite = group_max >= -LARGEST
    count = tl.sum(finite.to(tl.int32), 0)
    low = tl.where(count >= k, tl.min(tl.where(finite, group_max, row_max), 0), -LARGEST)
    high = row_max
    while (count > k) & (low < high):
        above = group_max >= _between(low, high)
        count_above = tl.sum(above.to(tl.int32), 0)
        if count_above >= k:
            low = tl.min(tl.where(above, group_max, row_max), 0)
            count = count_above
        else:
            high = tl.max(tl.where(above, low, group_max), 0)
    return low


@triton.jit
def kth_largest(row, group_max, row_max, k):
    """Top-k's threshold, and the sum of exp(x - row_max) over the tokens that it keeps.

    Both ends of the bisection move to values that occur, so ties end it too.
    """
    bound = _kth_group_max(group_max, row_max, k)
    listed = make_shortlist(row, group_max >= bound)
    count, mass, low, _ = survey(row, listed, row_max, bound, STRICT=False)
    high = row_max
    while (count > k) & (low < high):
        count_above, mass_above, least, next_below = survey(
            row, listed, row_max, _between(low, high), STRICT=False
        )
        if count_above >= k:
            low = least
            count = count_above
            mass = mass_above
        else:
            high = next_below
    return low, mass
