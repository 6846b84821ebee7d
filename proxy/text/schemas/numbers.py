"""Works out, in exact arithmetic, which numbers a branch allows."""

import math
import sys
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from kvrelay.proxy.text.schemas.branches import Branch, Shape

# llguidance holds bounds as doubles, and their whole parts as 64-bit integers.
_LARGEST = 10**18
_FINEST = Fraction(1, 10**18)
# It follows a multiple's remainder in 32 bits, and between bounds it may try every remainder.
_MAX_STEP_DECIMALS = 8
_MAX_STEP, _MAX_BOUNDED_STEP = 4 * 10**8, 10**6
_MAX_FINE_STEP, _MAX_FINE_DIGITS = 100, 3 * 10**8  # below this, decimals can make up a remainder
_MIN_FOLLOWED = 3  # llguidance's rounding can miss the multiples in a shorter range
_MAX_LISTED = 4096  # multiples of a step that llguidance cannot follow
_STEP_ADVICE = f"use a rounder number, or bounds that leave at most {_MAX_LISTED} multiples"


@dataclass(slots=True)
class Numbers:
    low: Fraction | None = None
    high: Fraction | None = None
    step: Fraction | None = None
    excluded: frozenset[Fraction] = frozenset()  # the bounds that are exclusive

    @staticmethod
    def of(branch: Branch) -> "Numbers":
        lows, open_lows = _bounds(branch, "minimum", "exclusiveMinimum")
        highs, open_highs = _bounds(branch, "maximum", "exclusiveMaximum")
        step = None if "fraction" in branch.kinds else Fraction(1)
        for source, given in branch.each("multipleOf"):
            if given > 0:
                step = _lcm(step or exact(given), exact(given))
            else:
                source.refuse("multipleOf", "it must be positive")
        excluded = frozenset(open_lows + open_highs)
        return Numbers(max(lows, default=None), min(highs, default=None), step, excluded)

    def __contains__(self, number: Fraction) -> bool:
        return (
            (self.low is None or self.low <= number)
            and (self.high is None or number <= self.high)
            and (self.step is None or number % self.step == 0)
            and number not in self.excluded
        )

    def ends(self) -> tuple[Fraction | None, Fraction | None]:
        """Inclusive bounds. An open one moves far enough that no number rounds back onto it."""
        return self._inside(self.low, 1), self._inside(self.high, -1)

    def is_empty(self) -> bool:
        low, high = self.ends() if self.step else (self.low, self.high)
        return low is not None and high is not None and low >= high and low not in self

    def _inside(self, bound: Fraction | None, sign: int) -> Fraction | None:
        if bound is None or bound in self:
            return bound
        if self.step:
            return sign * (sign * bound // self.step + 1) * self.step
        size = math.log10(abs(bound.numerator)) - math.log10(bound.denominator) if bound else -6
        return bound + sign * Fraction(10) ** (math.floor(size) - 12)


def exact(number: int | float) -> Fraction:
    """The number as the client wrote it: 0.1 is a tenth."""
    return Fraction(repr(number))


def number_shapes(branch: Branch) -> list[Shape]:
    numbers = Numbers.of(branch)
    if numbers.step and not _is_step(numbers.step, bounded=None not in numbers.ends()):
        if (multiples := _few_multiples(numbers)) is not None:
            return [Shape({"enum": multiples})] if multiples else []
        next(branch.each("multipleOf"))[0].refuse("multipleOf", _STEP_ADVICE)
        numbers.step = None if "fraction" in branch.kinds else Fraction(1)
    (low, high), step = numbers.ends(), numbers.step
    if low is not None and high is not None and low > high:
        return []
    if (low is not None and low > _LARGEST) or (high is not None and high < -_LARGEST):
        for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
            for source, value in branch.each(keyword):
                if abs(value) >= _LARGEST:
                    source.refuse(keyword, f"numbers end at {_LARGEST:.0e}; use a string")
        low = high = None
    if step and step % 1 and (low is None or low < 0) and (high is None or high >= 0):
        # In a range across zero, llguidance loses multiples such as -0.50.
        return _range(numbers, low, -step) + _range(numbers, Fraction(0), high)
    return _range(numbers, low, high)


def _range(numbers: Numbers, low: Fraction | None, high: Fraction | None) -> list[Shape]:
    step = numbers.step
    schema: dict[str, Any] = {"type": "integer" if step and step % 1 == 0 else "number"}
    if low is not None:
        schema["minimum"] = _written(low, 1)
    if high is not None:
        schema["maximum"] = _written(high, -1)
    if step and step != 1:
        if low is not None and high is not None and (high - low) / step + 1 < _MIN_FOLLOWED:
            return [Shape({"enum": list(_multiples(low, high, step).values())})]
        schema["multipleOf"] = _written(step, 1)
    # With a bound of 0.95, llguidance allows 0.90 and not 0.9.
    cut = {_cut(end, digits) for end in (low, high) if end and end % 1 for digits in range(18)}
    shorter = [_written(one, 1) for one in sorted(cut) if one in numbers]
    shorter = [one for one in shorter if is_writable(one) and exact(one) in numbers]
    return [Shape(schema), *([Shape({"enum": shorter})] if shorter else [])]


def _few_multiples(numbers: Numbers) -> list[int | float] | None:
    """None if they are too many to list, or llguidance could write none of them."""
    (low, high), step = numbers.ends(), numbers.step
    if low is None or high is None or not step or high - low >= _MAX_LISTED * step:
        return None
    written = _multiples(low, high, step)
    kept = [near for one, near in written.items() if exact(near) == one and is_writable(near)]
    return kept if kept or not written else None


def _multiples(low: Fraction, high: Fraction, step: Fraction) -> dict[Fraction, int | float]:
    """Each one from `low` to `high`, with the number that llguidance is given for it."""
    multiples = (low + i * step for i in range((high - low) // step + 1))
    return {one: _written(one, 1) for one in multiples}


def is_writable(number: int | float) -> bool:
    """Whether llguidance, given this listed number, writes the same one."""
    if abs(number) > sys.float_info.max or float(number) == -(2**63):  # the second one crashes it
        return False
    if isinstance(number, int) and abs(number) < 2**63:
        return min(int(float(number)), 2**63 - 1) == number
    return math.isfinite(read := _as_read(number)) and exact(read) == exact(number)


def _as_read(number: int | float) -> float:
    """llguidance rounds a number's digits to a double and then scales it, so it may be one off."""
    _, digits, exponent = Decimal(repr(number)).as_tuple()
    whole, power = int("".join(map(str, digits))), int(exponent)
    while whole >= 2**64:
        whole, power = whole // 10, power + 1
    size = float(whole)
    if power < -308:
        size, power = size / 1e308, power + 308
    return math.copysign(size * 10**power if power >= 0 else size / 10**-power, number)


def _is_step(step: Fraction, *, bounded: bool) -> bool:
    if step % 1 == 0:
        return step <= (_MAX_BOUNDED_STEP if bounded else _MAX_STEP)
    digits = float(min(step, Fraction(_MAX_STEP)))
    while digits % 1:  # as llguidance finds them, with rounding that 0.07 does not survive
        digits *= 10
    if digits >= 2**32:
        return False
    if step in (Fraction(1, 10**9), Fraction(1, 10**10)):  # these leave no remainder
        return True
    shifted = (step * 10**decimals for decimals in range(_MAX_STEP_DECIMALS + 1))
    most = _MAX_FINE_DIGITS if step < _MAX_FINE_STEP else _MAX_BOUNDED_STEP
    return any(one % 1 == 0 and one <= most for one in shifted)


def _cut(number: Fraction, decimals: int) -> Fraction:
    return Fraction(math.trunc(number * 10**decimals), 10**decimals)


def _written(bound: Fraction, inward: int) -> int | float:
    """The nearest number that llguidance takes, on the side that the bound allows."""
    bound = max(Fraction(-_LARGEST), min(bound, Fraction(_LARGEST)))
    bound = inward * math.ceil(inward * bound / _FINEST) * _FINEST
    number = float(bound)
    if bound % 1 == 0:
        rounded_out = (int(number) - bound) * inward < 0
        return int(math.nextafter(number, inward * math.inf) if rounded_out else number)
    while (exact(_as_read(number)) - bound) * inward < 0:
        number = math.nextafter(number, inward * math.inf)
    return number


def _bounds(branch: Branch, closed: str, opened: str) -> tuple[list[Fraction], list[Fraction]]:
    """All the bounds on one side, and the exclusive ones. In draft 4, `opened` is a flag."""
    given = [source.get(closed) if one is True else one for source, one in branch.each(opened)]
    exclusive = [exact(one) for one in given if one is not None and one is not False]
    return [exact(one) for _, one in branch.each(closed)] + exclusive, exclusive


def _lcm(first: Fraction, second: Fraction) -> Fraction:
    numerator = math.lcm(first.numerator, second.numerator)
    return Fraction(numerator, math.gcd(first.denominator, second.denominator))
