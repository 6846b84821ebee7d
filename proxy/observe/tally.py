"""The counts and durations of requests since the proxy started."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from kvrelay.proxy.cluster.meter import EndedChoice, EndedPrompt, Meter, Outcome
from kvrelay.proxy.observe.finished import TTFT_BOUNDS_S, Finished
from kvrelay.proxy.observe.histogram import Histogram

PARTS = ("queue", "decode_wait", "prefill", "transfer", "transfer_exposed", "decode")
_HAND_OVER_PARTS = ("decode_wait", "transfer", "transfer_exposed")


class Tally(Meter):
    def __init__(self) -> None:
        self.ttft = Histogram()
        self.coarse_ttft = Histogram(TTFT_BOUNDS_S)
        self.itl = Histogram()
        self.second_gap = Histogram()
        self.end_to_end = Histogram()
        self.loop_lag = Histogram()
        self.parts = {part: Histogram() for part in PARTS}
        self.finished = Finished()
        self.outcomes: Counter[Outcome] = Counter(dict.fromkeys(get_args(Outcome), 0))
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.output_tokens = 0

    def prefilled(self, prompt_tokens: int, cached_tokens: int) -> None:
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens

    def first_token(self, ttft_s: float) -> None:
        self.ttft.add(ttft_s)
        self.coarse_ttft.add(ttft_s)

    def second_token(self, gap_s: float) -> None:
        self.second_gap.add(gap_s)

    def tokens(self, count: int, gaps_s: list[float]) -> None:
        self.output_tokens += count
        self.itl.add(*gaps_s)

    def ended(
        self, outcome: Outcome, total_s: float, state: EndedPrompt, choices: Sequence[EndedChoice]
    ) -> None:
        self.outcomes[outcome] += 1
        if outcome != "completed":
            return  # its times say when it was cut off, not how fast the cluster is
        self.end_to_end.add(total_s)
        self.finished.add(state, choices)
        breakdown = state.report.breakdown
        for part, histogram in self.parts.items():
            # Zeros from requests that stayed on one worker would make the links look fast.
            if part not in _HAND_OVER_PARTS or len(breakdown.workers) > 1:
                histogram.add(getattr(breakdown, f"{part}_ms") / 1000)
