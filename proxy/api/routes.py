"""What each route does."""

import time
from collections.abc import Callable
from importlib.metadata import version
from typing import TypeVar

from msgspec.json import encode
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from kvrelay.common.config import ApiConfig
from kvrelay.proxy.api import footprint, limits
from kvrelay.proxy.api.constraints import may_need_grammar
from kvrelay.proxy.api.errors import ApiError
from kvrelay.proxy.api.exchange import Exchange, WhileConnected, send_json
from kvrelay.proxy.api.parsing import BodyParser, count_marks
from kvrelay.proxy.api.planner import Capacity, Plan, Planner
from kvrelay.proxy.api.render import ChatRenderer, CompletionRenderer, Renderer
from kvrelay.proxy.api.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from kvrelay.proxy.api.responses import Detokenized, ModelCard, ModelList, Tokenized
from kvrelay.proxy.api.threads import Threads
from kvrelay.proxy.backend import Backend, Unavailable
from kvrelay.proxy.http.open_request import OpenRequest, open_request
from kvrelay.proxy.http.supervisor import Supervisor, shutting_down
from kvrelay.proxy.text.invalid import InvalidRequest

Body = TypeVar("Body", bound=GenerationRequest)
Result = TypeVar("Result")


class Routes:
    def __init__(self, config: ApiConfig, backend: Backend, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._version = version("kvrelay")
        self._config = config
        self._backend = backend
        self._planner = Planner(config.model, config.chat_template)
        self._started = int(time.time())
        self._completion_parser = BodyParser(CompletionRequest)
        self._chat_parser = BodyParser(ChatRequest)
        self._tokenize_parser = BodyParser(TokenizeRequest)
        self._detokenize_parser = BodyParser(DetokenizeRequest)
        self._threads = Threads()

    def close(self) -> None:
        self._threads.close()
        self._planner.close()

    async def completions(self, http: Request) -> Response:
        """Continue a text, a list of token ids, or a batch of either."""
        request, size = await self._read(http, self._completion_parser)
        return self._generate(http, request, size, self._planner.completion, CompletionRenderer)

    async def chat_completions(self, http: Request) -> Response:
        """Reply to a conversation."""
        request, size = await self._read(http, self._chat_parser)
        return self._generate(http, request, size, self._planner.chat, ChatRenderer)

    async def tokenize(self, http: Request) -> Response:
        """The tokens of a text, or of a conversation in the chat template."""
        request, size = await self._read(http, self._tokenize_parser)
        self._check_model(request.model)

        def answer(context: int) -> Tokenized:
            tokens = self._planner.tokenize(request, context)
            names = (
                self._planner.tokenizer.token_names(tokens) if request.return_token_strs else None
            )
            return Tokenized(len(tokens), context, tokens, names)

        return self._answer_in_thread(answer, size)

    async def detokenize(self, http: Request) -> Response:
        """The text of a list of token ids."""
        request, size = await self._read(http, self._detokenize_parser)
        self._check_model(request.model)
        return self._answer_in_thread(
            lambda context: Detokenized(self._planner.detokenize(request, context)), size
        )

    async def models(self) -> Response:
        """One entry for each name of the served model."""
        context, names = await self._context(), self._config.served_model_names
        return _json(ModelList(data=[self._card(name, context) for name in names]))

    async def model(self, name: str) -> Response:
        """The entry for one name."""
        self._check_model(name)
        return _json(self._card(name or self._config.served_model_names[0], await self._context()))

    async def live(self) -> Response:
        """200 for as long as the proxy runs."""
        return _json({"status": "ok"})

    async def version(self) -> Response:
        """The release of kvrelay."""
        return _json({"version": self._version})

    async def ready(self) -> Response:
        """200 while requests can be served, and the server is not stopping."""
        if self._supervisor.stopping():
            raise shutting_down()
        if not self._backend.healthy:
            raise Unavailable("The cluster cannot serve requests now.")
        return _json({"status": "ok"})

    async def cluster(self) -> Response:
        """The workers, with their queues, pools and counters."""
        return _json(await self._backend.describe())

    async def _read(self, http: Request, parser: BodyParser[Result]) -> tuple[Result, int]:
        """The request, and the size of its body."""
        try:
            data = b"".join([part async for part in http.stream()])
        except ClientDisconnect:
            raise ApiError(400, "The body ended early.") from None
        size = len(data)
        open_request(http.scope).hold(await self._threads.parse(lambda: _parsed_bytes(data), size))
        return await self._threads.parse(lambda: parser.parse(data), size), size

    def _answer_in_thread(self, answer: Callable[[int], object], body_bytes: int) -> Response:
        """`answer` is given the context's length."""

        async def respond(send: Send) -> None:
            context = await self._context()
            body = await self._threads.plan(lambda: encode(answer(context)), body_bytes)
            await send_json(send, body)

        return WhileConnected(respond)

    def _generate(
        self,
        http: Request,
        request: Body,
        body_bytes: int,
        make_plan: Callable[[Body, Capacity], Plan],
        renderer_type: type[Renderer],
    ) -> Response:
        self._check_model(request.model)
        request.model = self._config.served_model_names[0]
        _check_stream_options(request)
        opened = open_request(http.scope)
        _share_id(request, opened)

        async def respond(send: Send) -> None:
            capacity = Capacity(await self._context(queues=True), self._backend.honours_priority)
            plan = await self._threads.plan(
                lambda: make_plan(request, capacity), body_bytes, grammar=may_need_grammar(request)
            )
            footprint.fit_answer(plan, request, opened.limit_bytes)
            opened.hold(footprint.planned_bytes(plan, body_bytes))
            opened.prompt_tokens = sum(len(prompt.tokens) for prompt in plan.prompts)
            generation = opened.generation = self._backend.submit(plan.prompts)
            try:
                vocabulary = self._planner.vocabulary
                renderer = renderer_type(request, plan, generation, vocabulary)
                exchange = Exchange(plan, generation, renderer, vocabulary, self._threads, opened)
                opened.growth = exchange.held_bytes
                await (exchange.stream(send) if request.stream else exchange.whole(send))
            finally:
                generation.close()

        return WhileConnected(respond)

    async def _context(self, *, queues: bool = False) -> int:
        await self._backend.wait_available(queues=queues)
        return self._backend.max_model_len

    def _card(self, name: str, context: int) -> ModelCard:
        root = self._config.model.name
        return ModelCard(id=name, created=self._started, root=root, max_model_len=context)

    def _check_model(self, name: str | None) -> None:
        names = self._config.served_model_names
        if name and name not in names:
            message = f"The model {name[:256]!r} does not exist. This server has {names[0]!r}."
            raise ApiError(404, message, param="model", code="model_not_found")


def _parsed_bytes(body: bytes) -> int:
    if (marks := count_marks(body)) > limits.MAX_BODY_MARKS:
        message = f"The body has more than {limits.MAX_BODY_MARKS} brackets and quotes."
        raise ApiError(413, message, code="body_too_large")
    return footprint.parsed_bytes(body, marks)


def _share_id(request: GenerationRequest, opened: OpenRequest) -> None:
    """The body's `request_id` and the `X-Request-Id` header each stand in for the other."""
    given = request.request_id
    if given and not opened.given_id and given.isascii() and given.isprintable():
        opened.id = given.strip() or opened.id
    request.request_id = given or opened.id


def _check_stream_options(request: GenerationRequest) -> None:
    options = request.stream_options
    if options is None:
        return
    if not request.stream and (options.include_usage or options.continuous_usage_stats):
        raise InvalidRequest("needs stream to be true", "stream_options")
    if options.include_obfuscation:
        raise InvalidRequest("not supported", "stream_options.include_obfuscation")


def _json(body: object) -> Response:
    return Response(encode(body), media_type="application/json")
