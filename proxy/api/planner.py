"""Turns a parsed request into prompts for a backend and rules for reading their tokens."""

import random
from dataclasses import dataclass, replace
from typing import cast

from kvrelay.common.config import ModelInfo
from kvrelay.common.protocol.request import Sampling
from kvrelay.proxy.api import limits
from kvrelay.proxy.api.constraints import AnswerFormat, answer_format, check_grammar_size, tool_use
from kvrelay.proxy.api.conversation import chat_prompt
from kvrelay.proxy.api.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from kvrelay.proxy.api.sampling import check_token_ids, sampling_for_prompt, shared_sampling
from kvrelay.proxy.backend import Prompt
from kvrelay.proxy.text.choices import TextRules
from kvrelay.proxy.text.grammar_check import BadGrammar, GrammarChecker
from kvrelay.proxy.text.grammars import CallGrammar, compose
from kvrelay.proxy.text.invalid import InvalidRequest, in_batch
from kvrelay.proxy.text.reasoning import THINK_CLOSE, THINK_OPEN, Thinking
from kvrelay.proxy.text.template import ChatTemplate, find_template
from kvrelay.proxy.text.tokenizer import TextTokenizer
from kvrelay.proxy.text.tool_calls import CALL_CLOSE, CALL_OPEN, CallRules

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
        self._template = find_template(self.tokenizer, chat_template, model.template_defaults)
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
        add_special = bool(request.add_special_tokens)
        tokens = self._tokens(prompt.text, add_special, request, capacity, "messages")
        tokens = self._with_one_bos(tokens) if add_special else tokens
        prompts = self._prompts([tokens], sampling, request, capacity, capacity.context)
        rules = self._rules(request, prompt.thinking, calls, request.include_reasoning is not False)
        if sampling.grammar is not None and prompt.thinking == "possible":
            # The grammar opens reasoning with the tag's token. Spelled out, the tag is an answer.
            rules = replace(rules, think_token=self.vocabulary.added.get(THINK_OPEN))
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
        if self._template is None:
            raise InvalidRequest(
                "this model has no chat template; give one with --chat-template", "messages"
            )
        return self._template

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        return tokens[1:] if tokens[:2] == [self.tokenizer.bos] * 2 else tokens

    def _grammar(
        self, answer: AnswerFormat | None, calls: CallGrammar | None, thinking: Thinking
    ) -> str | None:
        if answer is None and calls is None:
            return None
        grammar = compose(answer.part if answer else None, calls, thinking, self.vocabulary.added)
        if answer is not None and calls is not None:
            self._grammar(answer, None, "off")  # so that an error names the right field
        param = answer.param if answer is not None and calls is None else "tools"
        check_grammar_size(len(grammar), param)
        try:
            self._checker.check(grammar)
        except BadGrammar as error:
            raise InvalidRequest(f"cannot be enforced: {error}", param) from None
        return grammar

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

    def _rules(
        self,
        request: GenerationRequest,
        thinking: Thinking = "off",
        calls: CallRules | None = None,
        include_reasoning: bool = True,
    ) -> TextRules:
        hidden = self.vocabulary.special
        if request.skip_special_tokens is False:
            hidden = frozenset()
        # The parsers must see their markers, even where the tokenizer calls them special.
        markers = [THINK_OPEN, THINK_CLOSE] if thinking != "off" else []
        markers += [CALL_OPEN, CALL_CLOSE] if calls else []
        if markers:
            hidden -= {self.vocabulary.added.get(marker) for marker in markers}
        return TextRules(
            hidden=hidden,
            eos_ids=frozenset(() if request.ignore_eos else self._model.eos_token_ids),
            stop_ids=frozenset(request.stop_token_ids or ()),
            stop=(request.stop,) if isinstance(request.stop, str) else tuple(request.stop or ()),
            include_stop=bool(request.include_stop_str_in_output),
            min_tokens=request.min_tokens or 0,
            thinking=thinking,
            include_reasoning=include_reasoning,
            calls=calls,
        )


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
