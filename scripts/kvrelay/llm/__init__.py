"""Offline batches, with no server: the same engine, validation and text pipeline."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar, get_args, get_type_hints

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import DEFAULT_MODEL
from kvrelay.common.errors import ConfigError
from kvrelay.llm.in_process import InProcessEngine
from kvrelay.llm.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall, request_output
from kvrelay.proxy.api.parsing import convert
from kvrelay.proxy.api.planner import COMPLETION_MAX_TOKENS, Capacity, Plan, Planner
from kvrelay.proxy.api.requests import ChatRequest, CompletionRequest, SamplingFields
from kvrelay.proxy.api.requests import StructuredOutputs as StructuredOutputsParams
from kvrelay.proxy.text.choices import ChoiceReader, Transcript
from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.settings.options import DEFAULT_LOAD_FORMAT, EngineOptions, LoadFormatName
from kvrelay.settings.placement import wants_gpus

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "ToolCall",
]

PromptInput = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Item = TypeVar("Item")


class SamplingParams(SamplingFields, kw_only=True):
    """The HTTP API's sampling fields. With `max_tokens` None, only EOS or the context ends it."""

    max_tokens: int | None = COMPLETION_MAX_TOKENS
    logprobs: int | None = None


class LLM:
    """A model for offline generation, to be used by one thread at a time.

    A bad prompt or sampling parameter raises a ValueError that names the field.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        chat_template: str | None = None,
        load_format: LoadFormatName = DEFAULT_LOAD_FORMAT,
        **engine_options: Any,
    ) -> None:
        """`engine_options` are the engine's flags in snake case. Raises ConfigError."""
        options = _engine_options(engine_options)
        if load_format not in get_args(LoadFormatName):
            raise ConfigError(f"load_format must be auto, safetensors or dummy, not {load_format}.")
        wants_gpus(options.device, None)  # unusable GPUs are refused before the download
        info = resolve_model(os.fspath(model), dummy=load_format == "dummy")
        self._planner = Planner(info, chat_template)
        self._engine: InProcessEngine | None = InProcessEngine(info, options)
        self.max_model_len = self._engine.max_model_len
        self._capacity = Capacity(self.max_model_len, self._engine.honours_priority, shortens=True)
        self._request_ids = itertools.count()
        for notice in self._engine.notices:
            Console(stderr=True).print(notice, markup=False, highlight=False)

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order.

        A prompt is text, token ids, or a dict with `prompt` or `prompt_token_ids` and perhaps
        `cache_salt`. Nothing runs unless every prompt is valid.
        """
        batch = _as_batch(prompts, item_of_one=int)
        params = _one_each(sampling_params or SamplingParams(), len(batch), "sampling_params")
        priorities = _one_each(priority or 0, len(batch), "priority")
        plans = []
        for prompt, one, own_priority in zip(batch, params, priorities, strict=True):
            fields = {**self._fields(one), **_prompt_fields(prompt), "priority": own_priority}
            plans.append(
                self._planner.completion(convert(fields, CompletionRequest), self._capacity)
            )
            if len(plans[-1].prompts) > 1:
                raise InvalidRequest("each must be one text or one list of token ids", "prompts")
        return self._run(plans, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One output for each conversation, in order."""
        batch = _as_batch(messages, item_of_one=Mapping)
        params = _one_each(sampling_params or SamplingParams(), len(batch), "sampling_params")
        shared = {
            "tools": tools,
            "tool_choice": tool_choice,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs,
        }
        plans = []
        for conversation, one in zip(batch, params, strict=True):
            fields = {**self._fields(one), **shared, "messages": conversation}
            fields |= {"logprobs": one.logprobs is not None, "top_logprobs": one.logprobs}
            plans.append(self._planner.chat(convert(fields, ChatRequest), self._capacity))
        return self._run(plans, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The checkpoint's tokenizer, from transformers."""
        return self._planner.tokenizer.pretrained

    def close(self) -> None:
        """Free the weights and the KV pool. Safe to repeat."""
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()
            self._planner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fields(self, params: SamplingParams) -> dict[str, Any]:
        fields = msgspec.structs.asdict(params)
        if params.max_tokens is None:
            fields["max_tokens"] = self.max_model_len
        return fields

    def _run(self, plans: list[Plan], show_progress: bool) -> list[RequestOutput]:
        if self._engine is None:
            raise RuntimeError("This LLM is closed.")
        if not plans:
            return []
        vocabulary = self._planner.vocabulary
        rules = [plan.rules for plan in plans for _ in range(plan.prompts[0].n)]
        readers = [ChoiceReader(vocabulary, one) for one in rules]
        transcripts = [Transcript(index) for index in range(len(rules))]
        run = self._engine.run([plan.prompts[0] for plan in plans])
        with contextlib.closing(run), _progress(len(rules), show_progress) as advance:
            while deltas := run.read():
                pieces = [readers[delta.index].read(delta) for delta in deltas]
                for piece in pieces:
                    transcripts[piece.index].add(piece)
                    if isinstance(piece.stop_reason, str):
                        run.stop(piece.index)
                advance(sum(bool(p.finish) for p in pieces), sum(len(p.tokens) for p in pieces))
        answers = (transcript.joined() for transcript in transcripts)
        outputs = []
        for plan, report in zip(plans, run.reports, strict=True):
            choices = list(itertools.islice(answers, plan.prompts[0].n))
            request_id = str(next(self._request_ids))
            outputs.append(request_output(request_id, plan, report, choices, vocabulary))
        return outputs


@contextlib.contextmanager
def _progress(choices: int, shown: bool) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes the choices just finished and the tokens just made."""
    rate_column = TextColumn("{task.fields[rate]:.0f} tokens/s")
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), rate_column)
    started, total_tokens = time.perf_counter(), 0
    with Progress(*columns, console=Console(stderr=True), disable=not shown) as progress:
        task = progress.add_task("Generating", total=choices, rate=0.0)

        def advance(finished: int, tokens: int) -> None:
            nonlocal total_tokens
            total_tokens += tokens
            rate = total_tokens / (time.perf_counter() - started)
            progress.update(task, advance=finished, rate=rate)

        yield advance


def _engine_options(given: dict[str, Any]) -> EngineOptions:
    known = EngineOptions.__struct_fields__
    if unknown := sorted(given.keys() - known):
        raise ConfigError(f"{unknown[0]} is not an engine option. These are: {', '.join(known)}.")
    try:
        options = msgspec.convert(given, EngineOptions)
    except msgspec.ValidationError as error:
        raise ConfigError(f"An engine option is wrong: {error}") from None
    # The lower bounds are in the flags' descriptions, which only the command line applies.
    hints = get_type_hints(EngineOptions, include_extras=True)
    for name, value in given.items():
        least = getattr(get_args(hints[name])[-1], "min", None)
        if value is not None and least is not None and value < least:
            raise ConfigError(f"{name} must be at least {least}, not {value}.")
    return options


def _as_batch(given: Any, *, item_of_one: type) -> list[Any]:
    """A sequence of `item_of_one` is a single prompt or conversation, not a batch."""
    if isinstance(given, str | Mapping):
        return [given]
    items = list(given)
    return [items] if items and isinstance(items[0], item_of_one) else items


def _one_each(given: Item | Sequence[Item], count: int, param: str) -> Sequence[Item]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise InvalidRequest(f"has {len(given)} entries for {count} prompts", param)
    return given


def _prompt_fields(prompt: PromptInput) -> dict[str, Any]:
    if not isinstance(prompt, Mapping):
        return {"prompt": prompt}
    if unknown := sorted(prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}):
        raise InvalidRequest("is not supported in a prompt", unknown[0])
    given = prompt.get("prompt_token_ids", prompt.get("prompt"))
    return {"prompt": given, "cache_salt": prompt.get("cache_salt")}
