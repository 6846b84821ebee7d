"""Turns a parsed request into prompts for a backend and rules for reading their tokens."""

import random
from dataclasses import dataclass, replace
from typing import cast

from msgspec import structs

from kvrelay.common.config import ModelInfo
from kvrelay.common.protocol.grammar import control_tokens
from kvrelay.common.protocol.request import Sampling
from kvrelay.proxy.api import limits
from kvrelay.proxy.api.constraints import AnswerFormat, answer_format, check_grammar_size
from kvrelay.proxy.api.conversation import chat_prompt
from kvrelay.proxy.api.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from kvrelay.proxy.api.sampling import check_token_ids, sampling_for_prompt, shared_sampling
from kvrelay.proxy.api.tool_use import tool_use
from kvrelay.proxy.backend import Prompt
from kvrelay.proxy.text.choices import TextRules
from kvrelay.proxy.text.formats.call_format import CallFormat
from kvrelay.proxy.text.formats.reasoning import ReasoningFormat, Thinking
from kvrelay.proxy.text.grammar_check import BadGrammar, GrammarChecker
from kvrelay.proxy.text.grammars import CallGrammar, compose
from kvrelay.proxy.text.invalid import InvalidRequest, in_batch
from kvrelay.proxy.text.template import ChatTemplate, find_template
from kvrelay.proxy.text.tokenizer import TextTokenizer
from kvrelay.proxy.text.tool_calls import CallRules

COMPLETION_MAX_TOKENS = 16  # OpenAI's default


@dataclass(slots=True, frozen=True)
class Capacity:
    """What the backend can take."""

    context: int
    honours_priority: bool
    shortens: bool = False  # a max_tokens that does not fit is lowered, not refused


@dataclass(slots=True, frozen=True)
class Plan:
    prompts: list[Prompt]
    texts: list[str | None]  # each prompt's text, unless it came as tokens
    rules: TextRules


class Planner:
    """Its methods block and are safe to call from several threads. They raise InvalidRequest."""

    def __init__(self, model: ModelInfo, chat_template: str | None) -> None:
        self._model = model
        self.tokenizer = TextTokenizer(model)
        self.vocabulary = self.tokenizer.vocabulary
        self.template = template = find_template(self.tokenizer, chat_template, model)
        # The parsers must see their markers, even where the tokenizer calls them special.
        control = control_tokens(self.vocabulary, model)
        added = {text: id_ for text, id_ in self.vocabulary.added.items() if id_ in control}
        self._call_markers = _markers_among(added, template.call_format if template else None)
        self._reasoning_markers = _markers_among(added, template.reasoning if template else None)
        # As text, because Random takes an integer's magnitude, and -1 would equal 1.
        self._seeds = (
            random.SystemRandom() if model.seed is None else random.Random(f"{model.seed}")
        )
        self._checker = GrammarChecker(model)

    def close(self) -> None:
        self._checker.close()

    def completion(self, request: CompletionRequest, capacity: Capacity) -> Plan:
        batch = _batch(request)
        answer = answer_format(request, self._checker, self._model.token_limit)
        wanted = [request.prompt_logprobs, request.logprobs if request.echo else None]
        sampling = shared_sampling(
            request,
            self._model,
            logprobs=request.logprobs,
            prompt_logprobs=max((count for count in wanted if count is not None), default=None),
            grammar=self._grammar(answer, None, "off"),
        )
        add_special = request.add_special_tokens is not False
        tokens = []
        for i, one in enumerate(batch):
            with in_batch("prompt", i, len(batch)):
                tokens.append(self._tokens(one, add_special, request, capacity, "prompt"))
        if request.echo or request.return_token_ids or sampling.prompt_logprobs is not None:
            entries = (
                sum(map(len, tokens)) * (request.n or 1) * (1 + (sampling.prompt_logprobs or 0))
            )
            if entries > limits.MAX_PROMPT_ENTRIES:
                raise InvalidRequest(
                    f"the response would repeat {entries} prompt tokens and alternatives; "
                    f"the limit is {limits.MAX_PROMPT_ENTRIES}",
                    "prompt",
                )
        prompts = []
        for i, ids in enumerate(tokens):
            with in_batch("prompt", i, len(batch)):
                prompts += self._prompts([ids], sampling, request, capacity, COMPLETION_MAX_TOKENS)
        texts = [one if isinstance(one, str) else None for one in batch]
        return Plan(prompts, texts, self._rules(request))

    def chat(self, request: ChatRequest, capacity: Capacity) -> Plan:
        template = self._chat_template()
        if request.top_logprobs and not request.logprobs:
            raise InvalidRequest("needs logprobs to be true", "top_logprobs")
        for name in ("max_tokens", "max_completion_tokens"):
            if getattr(request, name) == 0:
                raise InvalidRequest("must be at least 1", name)
        answer = answer_format(request, self._checker, self._model.token_limit)
        calls, call_grammar = tool_use(request, template.call_format, has_format=bool(answer))
        forced = call_grammar is not None and call_grammar.required
        prompt = chat_prompt(request, template, constrained=forced or answer is not None)
        sampling = shared_sampling(
            request,
            self._model,
            logprobs=(request.top_logprobs or 0) if request.logprobs else None,
            prompt_logprobs=request.prompt_logprobs,
            grammar=self._grammar(None if forced else answer, call_grammar, prompt.thinking),
        )
        opening = template.effort.opening_token
        if request.reasoning_effort == "none" and opening is not None:
            sampling = structs.replace(sampling, logit_bias={**sampling.logit_bias, opening: -100})
        add_special = bool(request.add_special_tokens)
        tokens = self._tokens(prompt.text, add_special, request, capacity, "messages")
        tokens = self._with_one_bos(tokens) if add_special else tokens
        prompts = self._prompts([tokens], sampling, request, capacity, capacity.context)
        rules = self._chat_rules(request, prompt.thinking, calls, sampling.grammar is not None)
        if answer is None and not request.continue_final_message:
            rules = replace(rules, strip_space=self.vocabulary.pads_start)
        return Plan(prompts, [prompt.text], rules)

    def tokenize(self, request: TokenizeRequest, context: int) -> list[int]:
        """For messages, the tokens that a chat request would send to the model."""
        if request.messages is not None and request.prompt is None:
            chat = ChatRequest(
                messages=request.messages,
                tools=request.tools,
                add_generation_prompt=request.add_generation_prompt,
                continue_final_message=request.continue_final_message,
                chat_template_kwargs=request.chat_template_kwargs,
            )
            text = chat_prompt(chat, self._chat_template(), constrained=False).text
            param, add_special = "messages", bool(request.add_special_tokens)
        elif request.prompt is not None and request.messages is None:
            text = request.prompt
            param, add_special = "prompt", request.add_special_tokens is not False
        else:
            raise InvalidRequest("give either prompt or messages", "prompt")
        limit = max(context, limits.MAX_TOKENIZE_TOKENS)
        tokens = self.tokenizer.encode(text, add_special=add_special, limit=limit)
        if tokens is None:
            raise InvalidRequest(f"has more than {limit} tokens", param)
        return self._with_one_bos(tokens) if add_special and request.messages else tokens

    def detokenize(self, request: DetokenizeRequest, context: int) -> str:
        limit = max(context, limits.MAX_TOKENIZE_TOKENS)
        if len(request.tokens) > limit:
            raise InvalidRequest(f"has more than {limit} tokens", "tokens")
        check_token_ids(request.tokens, self._model.spec.vocab_size, "tokens")
        skip_special = bool(request.skip_special_tokens)
        return self.vocabulary.decode(request.tokens, skip_special=skip_special)

    def _chat_template(self) -> ChatTemplate:
        if self.template is None:
            raise InvalidRequest(
                "this model has no chat template; give one with --chat-template", "messages"
            )
        return self.template

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        return tokens[1:] if tokens[:2] == [self.tokenizer.bos] * 2 else tokens

    def _grammar(
        self, answer: AnswerFormat | None, calls: CallGrammar | None, thinking: Thinking
    ) -> str | None:
        if answer is None and calls is None:
            return None
        if answer is not None and calls is not None:
            self._grammar(answer, None, "off")  # so that an error names the right field
        param = answer.param if answer is not None and calls is None else "tools"
        try:
            return self._checked(answer, calls, thinking, param)
        except BadGrammar as error:
            cause = f"cannot be enforced: {error}"
        raise InvalidRequest(cause if calls is None else self._blame(calls) or cause, param)

    def _checked(
        self, answer: AnswerFormat | None, calls: CallGrammar | None, thinking: Thinking, param: str
    ) -> str:
        reasoning = self.template.reasoning if self.template else None
        markers = self._call_markers | self._reasoning_markers
        try:
            grammar = compose(answer.part if answer else None, calls, reasoning, thinking, markers)
        except InvalidRequest as error:
            raise InvalidRequest(error.reason, param) from None
        check_grammar_size(len(grammar), param)
        self._checker.check(grammar)
        return grammar

    def _blame(self, calls: CallGrammar) -> str | None:
        """Find a tool whose grammar fails by itself, by halving, as each check can take seconds."""
        tools, cause = calls.tools, None
        while cause is None or len(tools) > 1:
            half = (len(tools) + 1) // 2
            for some in filter(None, (tools[:half], tools[half:])):
                try:
                    self._checked(None, replace(calls, tools=some), "off", "tools")
                except BadGrammar as error:
                    tools, cause = some, error
                    break
            else:
                return None
        return f"the tool {tools[0].name!r}: cannot be enforced: {cause}"

    def _tokens(
        self,
        prompt: str | list[int],
        add_special: bool,
        request: GenerationRequest,
        capacity: Capacity,
        param: str,
    ) -> list[int]:
        asked = request.max_completion_tokens
        scoring_only = (request.max_tokens if asked is None else asked) == 0
        limit = capacity.context if scoring_only else capacity.context - 1
        if isinstance(prompt, str):
            tokens = self.tokenizer.encode_or_bound(prompt, add_special=add_special, limit=limit)
        else:
            tokens = prompt
        if isinstance(tokens, int) or len(tokens) > limit:
            length = f"at least {tokens}" if isinstance(tokens, int) else len(tokens)
            raise InvalidRequest(
                f"this model's maximum context length is {capacity.context} tokens, "
                f"and the prompt has {length}; it may have {limit}",
                param,
                "context_length_exceeded",
            )
        if not tokens:
            raise InvalidRequest("gives no tokens", param)
        # A tokenizer too may know added tokens that the model has no row for.
        check_token_ids(tokens, self._model.spec.vocab_size, param)
        return tokens

    def _prompts(
        self,
        batch: list[list[int]],
        shared: Sampling,
        request: GenerationRequest,
        capacity: Capacity,
        default_max_tokens: int,
    ) -> list[Prompt]:
        if request.priority and not capacity.honours_priority:
            raise InvalidRequest("needs --scheduling-policy priority", "priority")
        default = int(self._model.sampling_defaults.get("max_new_tokens") or default_max_tokens)
        prompts = []
        for tokens in batch:
            sampling = sampling_for_prompt(
                shared,
                request,
                prompt_tokens=len(tokens),
                context=capacity.context,
                default_max_tokens=default,
                shorten=capacity.shortens,
                most_tokens=self._model.max_output_tokens,
                seeds=self._seeds,
            )
            n, priority = request.n or 1, request.priority or 0
            prompts.append(Prompt(tokens, sampling, n, priority, request.cache_salt))
        return prompts

    def _chat_rules(
        self, request: ChatRequest, thinking: Thinking, calls: CallRules | None, has_grammar: bool
    ) -> TextRules:
        rules, kind = self._rules(request), self._chat_template().reasoning
        shown = {*self._call_markers.values()} if calls else set()
        if kind is not None and thinking != "off":
            shown.update(self._reasoning_markers.values())
            # A grammar opens reasoning with the marker's token. Spelled out, it is an answer.
            by_token = has_grammar and thinking == "possible"
            rules = replace(
                rules,
                reasoning=kind,
                reasoning_opened=thinking == "open",
                has_grammar=has_grammar,
                think_token=self._reasoning_markers.get(kind.opener) if by_token else None,
                include_reasoning=request.include_reasoning is not False,
            )
        return replace(rules, calls=calls, hidden=rules.hidden - shown if shown else rules.hidden)

    def _rules(self, request: GenerationRequest) -> TextRules:
        return TextRules(
            hidden=frozenset() if request.skip_special_tokens is False else self.vocabulary.special,
            eos_ids=frozenset(() if request.ignore_eos else self._model.eos_token_ids),
            stop_ids=frozenset(request.stop_token_ids or ()),
            stop=(request.stop,) if isinstance(request.stop, str) else tuple(request.stop or ()),
            include_stop=bool(request.include_stop_str_in_output),
            min_tokens=request.min_tokens or 0,
        )


def _markers_among(
    added: dict[str, int], kind: CallFormat | ReasoningFormat | None
) -> dict[str, int]:
    markers = kind.markers if kind else ()
    return {text: token for text, token in added.items() if any(text in one for one in markers)}


def _batch(request: CompletionRequest) -> list[str | list[int]]:
    prompt = request.prompt
    if isinstance(prompt, str):
        return [prompt]
    kind = type(prompt[0])
    if any(type(item) is not kind for item in prompt):
        raise InvalidRequest("must not mix texts, token ids and lists of token ids", "prompt")
    if kind is int:
        return [cast(list[int], prompt)]
    if len(prompt) > limits.MAX_PROMPTS:
        raise InvalidRequest(f"has more than {limits.MAX_PROMPTS} prompts", "prompt")
    if len(prompt) * (request.n or 1) > limits.MAX_CHOICES:
        raise InvalidRequest(f"times the prompts is more than {limits.MAX_CHOICES}", "n")
    return cast(list[str | list[int]], prompt)
