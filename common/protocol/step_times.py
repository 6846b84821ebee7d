"""The step-time model: how long a worker takes over a step, from its tokens and their context."""

from bisect import bisect_left
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from kvrelay.common.protocol.request import Count

Seconds = Annotated[float, Meta(ge=0)]


class StepWork(NamedTuple):
    """What a step's time depends on."""

    decodes: int = 0  # with each draft token that is verified
    context_tokens: int = 0  # that the decodes attend to, summed
    prompt_tokens: int = 0
    attention_pairs: int = 0  # of a prompt or draft token and a key
    sampled_chunks: int = 0

    def with_chunk(self, start: int, count: int, sampled: bool) -> "StepWork":
        return StepWork(
            self.decodes,
            self.context_tokens,
            self.prompt_tokens + count,
            self.attention_pairs + count * start + count * (count + 1) // 2,
            self.sampled_chunks + sampled,
        )

    def with_drafts(self, context: int, count: int) -> "StepWork":
        """They attend to KV that their sequence's decode reads anyway."""
        pairs = self.attention_pairs + count * context
        return self._replace(decodes=self.decodes + count, attention_pairs=pairs)


class StepTimes(Struct, frozen=True, kw_only=True):
    """The layers' time is a curve over the step's tokens, and the other terms add to it.

    The curve is straight between its points. Past the last one it grows in proportion to the
    tokens, which no device exceeds, so a step larger than any measured is never underestimated.
    """

    tokens: Annotated[tuple[Count, ...], Meta(min_length=1)]  # ascending
    layers_s: tuple[Seconds, ...]  # for each of `tokens`; it never falls
    head_s: Seconds = 0.0  # if anything is sampled
    sample_s: Seconds = 0.0
    context_token_s: Seconds = 0.0
    attention_pair_s: Seconds = 0.0
    # On a CPU, how many times as long a step takes on this many of the worker's threads.
    slowdowns: dict[int, Seconds] = {}

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.layers_s) or list(self.tokens) != sorted({*self.tokens}):
            raise ValueError("`tokens` must ascend, and `layers_s` must have a time for each")

    @property
    def lone_decode_s(self) -> float:
        """The step of one stream with no context: the cost of taking a step at all."""
        return self.layers_s[0] + self.head_s + self.sample_s

    def seconds(self, work: StepWork) -> float:
        decodes, context_tokens, prompt_tokens, attention_pairs, sampled_chunks = work
        total_s = context_tokens * self.context_token_s + attention_pairs * self.attention_pair_s
        if samples := decodes + sampled_chunks:
            total_s += self.head_s + samples * self.sample_s
        count, tokens, layers_s = decodes + prompt_tokens, self.tokens, self.layers_s
        above = bisect_left(tokens, count)
        if above == len(tokens):
            return total_s + layers_s[-1] * count / tokens[-1]
        if not above:
            return total_s + layers_s[0]
        way = (count - tokens[above - 1]) / (tokens[above] - tokens[above - 1])
        return total_s + layers_s[above - 1] + way * (layers_s[above] - layers_s[above - 1])

    def largest_chunk(self, work: StepWork, start: int, most: int, within_s: float) -> int:
        """The most prompt tokens from `start` on, up to `most`, that `work` has time for."""
        if self.seconds(work.with_chunk(start, most, False)) <= within_s:
            return most
        fits, too_many = 0, most
        while too_many - fits > 1:
            middle = (fits + too_many) // 2
            if self.seconds(work.with_chunk(start, middle, False)) <= within_s:
                fits = middle
            else:
                too_many = middle
        return fits

    def slowdown(self, threads: int, of: int) -> float:
        """Until it has been measured, a step is taken to gain from each of its threads alike."""
        return 1.0 if threads >= of else self.slowdowns.get(threads, of / threads)
