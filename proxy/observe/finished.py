"""The sizes and times of finished choices, divided up as vLLM does for its requests."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from kvrelay.common.protocol.request import FinishReason
from kvrelay.proxy.cluster.meter import EndedChoice, EndedPrompt
from kvrelay.proxy.observe.histogram import Histogram

GAP_BOUNDS_S = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)  # fmt: skip
TTFT_BOUNDS_S = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
)  # fmt: skip
_PHASE_BOUNDS_S = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)  # fmt: skip
COUNT_BOUNDS = tuple(step * 10**power for power in range(9) for step in (1, 2, 5))


class Finished:
    def __init__(self) -> None:
        self.reasons: Counter[FinishReason] = Counter(dict.fromkeys(get_args(FinishReason), 0))
        self.end_to_end = Histogram(_PHASE_BOUNDS_S)
        self.queue = Histogram(_PHASE_BOUNDS_S)
        self.prefill = Histogram(_PHASE_BOUNDS_S)
        self.decode = Histogram(_PHASE_BOUNDS_S)
        self.inference = Histogram(_PHASE_BOUNDS_S)
        self.tpot = Histogram(GAP_BOUNDS_S)
        self.prompt_tokens = Histogram(COUNT_BOUNDS)
        self.computed_tokens = Histogram(COUNT_BOUNDS)
        self.output_tokens = Histogram(COUNT_BOUNDS)
        self.longest_output = Histogram(COUNT_BOUNDS)
        self.max_tokens = Histogram(COUNT_BOUNDS)
        self.n = Histogram(COUNT_BOUNDS[:5])

    def add(self, state: EndedPrompt, choices: Sequence[EndedChoice]) -> None:
        """Record a completed prompt. A failover after its first token counts as decoding."""
        prompt, report, n = state.prompt, state.report, len(choices)
        self.reasons.update(choice.finish or "stop" for choice in choices)
        lengths = [len(choice.tokens) for choice in choices]
        self.output_tokens.add(*lengths)
        self.longest_output.add(max(lengths))
        self.n.add(n)
        self.max_tokens.repeat(prompt.sampling.max_tokens, n)
        self.prompt_tokens.repeat(len(prompt.tokens), n)
        self.computed_tokens.add(len(prompt.tokens) - report.cached_tokens)
        self.computed_tokens.repeat(0, n - 1)  # the other choices share the first one's KV

        ends_s = (p.end_s for p in report.phases if p.name == "prefill" and not p.interrupted)
        prefilled_s = next(ends_s, state.arrived_s)
        ttft_s = prefilled_s - state.arrived_s
        prefill_s = min(ttft_s, report.breakdown.prefill_ms / 1000)
        decodes_s = [max(0.0, choice.last_token_s - prefilled_s) for choice in choices]
        self.queue.repeat(ttft_s - prefill_s, n)
        self.prefill.repeat(prefill_s, n)
        self.decode.add(*decodes_s)
        self.inference.add(*(prefill_s + decode_s for decode_s in decodes_s))
        self.end_to_end.add(*(ttft_s + decode_s for decode_s in decodes_s))
        self.tpot.add(
            *(s / (k - 1) if k > 1 else 0.0 for s, k in zip(decodes_s, lengths, strict=True))
        )
