"""What offline generation returns, under vLLM's names."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.common.protocol.request import Logprobs
from kvrelay.common.protocol.vocabulary import Vocabulary
from kvrelay.proxy.api.logprobs import ranked
from kvrelay.proxy.api.planner import Plan
from kvrelay.proxy.backend import PromptReport
from kvrelay.proxy.text.choices import Piece


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a token outside the alternatives asked for
    decoded_token: str


@dataclass(slots=True)
class ToolCall:
    name: str
    arguments: str  # JSON


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: str | int | None
    reasoning_content: str | None
    tool_calls: list[ToolCall]


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


def request_output(
    request_id: str, plan: Plan, report: PromptReport, choices: list[Piece], vocabulary: Vocabulary
) -> RequestOutput:
    """`plan` has one prompt, and `choices` are its whole answers."""

    def table(tokens: list[int], entries: Sequence[Logprobs]) -> list[dict[int, Logprob]]:
        return [
            {
                top_id: Logprob(logprob, rank, vocabulary.label(top_id))
                for top_id, logprob, rank in ranked(token, entry, len(entry.top_ids))
            }
            for token, entry in zip(tokens, entries, strict=True)
        ]

    def output(index: int, choice: Piece) -> CompletionOutput:
        entries = choice.logprobs
        return CompletionOutput(
            index=index,
            text=choice.text,
            token_ids=choice.tokens,
            cumulative_logprob=None if entries is None else sum(e.logprob for e in entries),
            logprobs=None if entries is None else table(choice.tokens, entries),
            finish_reason=choice.finish,
            stop_reason=choice.stop_reason,
            reasoning_content=choice.reasoning or None,
            tool_calls=[ToolCall(call.name or "", call.arguments) for call in choice.calls],
        )

    (prompt,) = plan.prompts
    scored = prompt.sampling.prompt_logprobs is not None
    return RequestOutput(
        request_id=request_id,
        prompt=plan.texts[0],
        prompt_token_ids=prompt.tokens,
        prompt_logprobs=[None, *table(prompt.tokens[1:], report.logprobs or [])]
        if scored
        else None,
        outputs=[output(index, choice) for index, choice in enumerate(choices)],
        num_cached_tokens=report.cached_tokens,
    )
