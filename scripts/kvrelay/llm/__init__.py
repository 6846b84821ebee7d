"""Offline batches, with no server: the same engine, validation and text pipeline."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self, TypeVar, get_args

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from kvrelay.common.config import DEFAULT_MODEL
from kvrelay.common.errors import ConfigError
from kvrelay.llm.in_process import InProcessEngine
from kvrelay.llm.options import LACKING_METHODS, accepted, check_method_options, pick
from kvrelay.llm.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall, request_output
from kvrelay.proxy.api.parsing import convert, refuse_unsupported
from kvrelay.proxy.api.planner import COMPLETION_MAX_TOKENS, Capacity, Plan, Planner
from kvrelay.proxy.api.requests import ChatRequest, CompletionRequest, SamplingFields
from kvrelay.proxy.api.requests import StructuredOutputs as StructuredOutputsParams
from kvrelay.proxy.text.choices import ChoiceReader, Transcript
from kvrelay.proxy.text.invalid import InvalidRequest, in_batch
from kvrelay.settings import configs
from kvrelay.settings.model import ModelOptions, RequestOptions, find_model
from kvrelay.settings.options import (
    DEFAULT_LOAD_FORMAT,
    EngineOptions,
    LoadFormatName,
    WorkerOptions,
)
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
    detokenize: bool = True  # if not, the outputs' text is empty
    # vLLM's, which are refused unless they ask for nothing.
    best_of: int | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    logits_processors: list[Any] | None = None
    spaces_between_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None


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
        """`engine_options` are flags of `kvrelay serve` in snake case. Raises ConfigError."""
        given = accepted(engine_options)
        options = _engine_options(given)
        if load_format not in get_args(LoadFormatName):
            raise ConfigError(f"load_format must be auto, safetensors or dummy, not {load_format}.")
        # What is wrong for any model is refused before the download.
        configs.check_engine(options, WorkerOptions(), wants_gpus(options.device, None))
        chat_template = configs.read_template(chat_template)
        info = find_model(
            os.fspath(model),
            load_format,
            pick(ModelOptions, given),
            pick(RequestOptions, given),
            chat_template,
            configs.model_check(options, WorkerOptions()),
        )
        self._sampling_defaults = info.sampling_defaults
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
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order.

        A prompt is text, token ids, or a dict with `prompt` or `prompt_token_ids` and perhaps
        `cache_salt`. Nothing runs unless every prompt is valid.
        """
        check_method_options(vllm_options)
        batch = _as_batch(prompts, item_of_one=Integral)
        params = _one_each(sampling_params or SamplingParams(), len(batch), "sampling_params")
        priorities = _one_each(_listed(priority) or 0, len(batch), "priority")
        plans = []
        for i, (prompt, one) in enumerate(zip(batch, params, strict=True)):
            with in_batch("prompts", i, len(batch)):
                fields = {**self._fields(one), **_prompt_fields(prompt), "priority": priorities[i]}
                request = convert(fields, CompletionRequest)
                plans.append(self._planner.completion(request, self._capacity))
            if len(plans[-1].prompts) > 1:
                raise InvalidRequest("each must be one text or one list of token ids", "prompts")
        return self._run(plans, params, use_tqdm)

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
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """One output for each conversation, in order."""
        check_method_options(vllm_options)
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
        for i, (conversation, one) in enumerate(zip(batch, params, strict=True)):
            with in_batch("messages", i, len(batch)):
                fields = {**self._fields(one), **shared, "messages": conversation}
                fields |= {"logprobs": one.logprobs is not None, "top_logprobs": one.logprobs}
                plans.append(self._planner.chat(convert(fields, ChatRequest), self._capacity))
        return self._run(plans, params, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The checkpoint's tokenizer, from transformers."""
        return self._planner.tokenizer.pretrained

    def get_default_sampling_params(self) -> SamplingParams:
        """What a field that is left out comes to, where the model or an option sets it."""
        defaults: dict[str, Any] = dict(self._sampling_defaults)
        return SamplingParams(
            max_tokens=int(defaults.pop("max_new_tokens", 0)) or COMPLETION_MAX_TOKENS,
            top_k=int(defaults.pop("top_k", 0)) or None,
            **defaults,
        )

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Forget every cached prefix. No request runs between calls, so this always succeeds."""
        self._open_engine().reset_prefix_cache()
        return True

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

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> Any:
            reason = f": {LACKING_METHODS[name]}" if name in LACKING_METHODS else ""
            raise AttributeError(f"LLM has no attribute {name!r}{reason}")

    def _open_engine(self) -> InProcessEngine:
        if self._engine is None:
            raise RuntimeError("This LLM is closed.")
        return self._engine

    def _fields(self, params: SamplingParams) -> dict[str, Any]:
        fields = msgspec.structs.asdict(params)
        refuse_unsupported({name: _listed(v) for name, v in fields.items()}, CompletionRequest)
        if params.max_tokens is None:
            fields["max_tokens"] = self.max_model_len
        return fields

    def _run(
        self, plans: list[Plan], params: Sequence[SamplingParams], show_progress: bool
    ) -> list[RequestOutput]:
        engine = self._open_engine()
        if not plans:
            return []
        vocabulary = self._planner.vocabulary
        rules = [plan.rules for plan in plans for _ in range(plan.prompts[0].n)]
        readers = [ChoiceReader(vocabulary, one) for one in rules]
        transcripts = [Transcript(index) for index in range(len(rules))]
        run = engine.run([plan.prompts[0] for plan in plans])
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
        for plan, one, report in zip(plans, params, run.reports, strict=True):
            choices = list(itertools.islice(answers, plan.prompts[0].n))
            request_id = str(next(self._request_ids))
            outputs.append(request_output(request_id, plan, report, choices, vocabulary))
            for output in () if one.detokenize else outputs[-1].outputs:
                output.text = ""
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
    return pick(EngineOptions, given)


def _listed(given: Any) -> Any:
    """An array becomes a list, and a NumPy number one of Python's."""
    return given.tolist() if hasattr(given, "tolist") else given


def _as_batch(given: Any, *, item_of_one: type) -> list[Any]:
    """A sequence of `item_of_one` is a single prompt or conversation, not a batch."""
    if isinstance(given, str | Mapping):
        return [given]
    items = list(_listed(given))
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
