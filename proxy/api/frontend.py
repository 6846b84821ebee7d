"""The path that every dialect shares, from a body to a generation."""

import logging
from collections.abc import Callable, Mapping
from typing import TypeVar

from msgspec.json import encode
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from kvrelay.common.config import ApiConfig
from kvrelay.common.protocol.vocabulary import Vocabulary
from kvrelay.proxy.api import footprint, limits
from kvrelay.proxy.api.constraints import may_need_grammar
from kvrelay.proxy.api.dialect import Renderer
from kvrelay.proxy.api.errors import ApiError
from kvrelay.proxy.api.exchange import Exchange, WhileConnected, send_json
from kvrelay.proxy.api.parsing import count_marks
from kvrelay.proxy.api.planner import Capacity, Plan, Planner
from kvrelay.proxy.api.requests import GenerationRequest
from kvrelay.proxy.api.threads import Threads
from kvrelay.proxy.backend import Backend, Generation
from kvrelay.proxy.http.open_request import OpenRequest, open_request
from kvrelay.proxy.text.invalid import renamed

logger = logging.getLogger(__name__)

Body = TypeVar("Body", bound=GenerationRequest)
Result = TypeVar("Result")


class Frontend:
    """A dialect parses its body into a neutral request, and renders the pieces that come back.

    The neutral requests are `ChatRequest` and `CompletionRequest`.
    """

    def __init__(self, config: ApiConfig, backend: Backend) -> None:
        self.config = config
        self.planner = Planner(config.model, config.chat_template)
        if (template := self.planner.template) and template.warning:
            logger.warning("%s", template.warning)
        self.threads = Threads()
        self._backend = backend

    def close(self) -> None:
        self.threads.close()
        self.planner.close()

    async def read(self, http: Request, parse: Callable[[bytes], Result]) -> tuple[Result, int]:
        """The request, and the size of its body. `parse` runs in a thread if the body is large."""
        try:
            data = b"".join([part async for part in http.stream()])
        except ClientDisconnect:
            raise ApiError(400, "The body ended early.") from None
        size = len(data)
        open_request(http.scope).hold(await self.threads.parse(lambda: _parsed_bytes(data), size))
        return await self.threads.parse(lambda: parse(data), size), size

    def answer_in_thread(
        self, answer: Callable[[int], object], body_bytes: int, *, grammar: bool = False
    ) -> Response:
        """`answer` is given the context's length. With `grammar`, it may have to check one."""

        async def respond(send: Send) -> None:
            context = await self.context()
            body = await self.threads.plan(
                lambda: encode(answer(context)), body_bytes, grammar=grammar
            )
            await send_json(send, body)

        return WhileConnected(respond)

    def generate(
        self,
        http: Request,
        request: Body,
        body_bytes: int,
        make_plan: Callable[[Body, Capacity], Plan],
        make_renderer: Callable[[Body, Plan, Generation, Vocabulary], Renderer],
        field_names: Mapping[str, str] | None = None,
        *,
        keeps_answer: bool = False,
    ) -> Response:
        """`field_names` gives the dialect's name for a neutral field, for errors to use.

        With `keeps_answer`, what a stream has sent still counts against the memory budget.
        """
        self.check_model(request.model)
        request.model = self.config.served_model_names[0]
        opened = open_request(http.scope)
        _share_id(request, opened)

        async def respond(send: Send) -> None:
            capacity = Capacity(await self.context(queues=True), self._backend.honours_priority)
            grammar = may_need_grammar(request)
            with renamed(field_names or {}):
                plan = await self.threads.plan(
                    lambda: make_plan(request, capacity), body_bytes, grammar=grammar
                )
                footprint.fit_answer(plan, request, opened.limit_bytes)
            opened.hold(footprint.planned_bytes(plan, body_bytes))
            opened.prompt_tokens = sum(len(prompt.tokens) for prompt in plan.prompts)
            generation = opened.generation = self._backend.submit(plan.prompts)
            try:
                vocabulary = self.planner.vocabulary
                renderer = make_renderer(request, plan, generation, vocabulary)
                exchange = Exchange(
                    plan,
                    generation,
                    renderer,
                    vocabulary,
                    self.threads,
                    opened,
                    keeps_answer=keeps_answer,
                )
                opened.growth, opened.error_events = exchange.held_bytes, renderer.error_events
                await (exchange.stream(send) if request.stream else exchange.whole(send))
            finally:
                generation.close()

        return WhileConnected(respond)

    async def context(self, *, queues: bool = False) -> int:
        await self._backend.wait_available(queues=queues)
        return self._backend.max_model_len

    def check_model(self, name: str | None) -> None:
        names = self.config.served_model_names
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
