"""The routes that take a request for a response."""

from dataclasses import dataclass
from functools import partial

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from kvrelay.proxy.api import footprint, limits
from kvrelay.proxy.api.constraints import may_need_grammar
from kvrelay.proxy.api.frontend import Frontend
from kvrelay.proxy.api.openapi import Schemas
from kvrelay.proxy.api.parsing import BodyParser, count_marks
from kvrelay.proxy.api.planner import Capacity
from kvrelay.proxy.api.requests import ChatRequest
from kvrelay.proxy.api.responses.bodies import InputTokenCount, ResponseObject
from kvrelay.proxy.api.responses.history import History, Recall
from kvrelay.proxy.api.responses.render import ResponseRenderer
from kvrelay.proxy.api.responses.requests import NESTED_KINDS, REFUSED, ResponsesRequest
from kvrelay.proxy.api.responses.store import ResponseStore
from kvrelay.proxy.api.responses.stored_routes import add_stored_routes
from kvrelay.proxy.api.responses.translate import FIELD_NAMES, to_chat
from kvrelay.proxy.api.responses.truncation import plan_truncated
from kvrelay.proxy.http.open_request import open_request
from kvrelay.proxy.text.invalid import renamed


@dataclass(slots=True, frozen=True)
class _Translated:
    request: ResponsesRequest
    history: History
    chat: ChatRequest
    size_bytes: int  # of the body, and of what it takes from the store


def add_routes(app: FastAPI, frontend: Frontend, schemas: Schemas, store_bytes: int) -> None:
    store = ResponseStore(store_bytes)
    read = partial(_read, frontend, BodyParser(ResponsesRequest, REFUSED), store)
    plan_whole = frontend.planner.chat
    plan_cut = partial(plan_truncated, plan_whole)
    schemas.refuses(ResponsesRequest, REFUSED)
    schemas.include(*NESTED_KINDS)

    @app.post("/v1/responses", **schemas.operation(ResponsesRequest, ResponseObject, streams=True))
    async def create_response(http: Request) -> Response:
        """Reply to a conversation of items, which may continue a stored response."""
        asked = await read(http)
        return frontend.generate(
            http,
            asked.chat,
            asked.size_bytes,
            plan_cut if asked.request.truncation == "auto" else plan_whole,
            partial(ResponseRenderer, asked.request, asked.history, asked.size_bytes, store),
            FIELD_NAMES,
            keeps_answer=True,
        )

    @app.post("/v1/responses/input_tokens", **schemas.operation(ResponsesRequest, InputTokenCount))
    async def count_input_tokens(http: Request) -> Response:
        """The length of the prompt that this request would have."""
        asked = await read(http)

        def count(context: int) -> InputTokenCount:
            asked.chat.seed = 0  # or it would use up one of the server's seeds
            with renamed(FIELD_NAMES):
                if asked.request.truncation == "auto":
                    plan = plan_cut(asked.chat, Capacity(context, honours_priority=True))
                else:
                    most = max(context, limits.MAX_TOKENIZE_TOKENS)
                    plan = plan_whole(asked.chat, Capacity(most, True, shortens=True))
            return InputTokenCount(len(plan.prompts[0].tokens))

        grammar = may_need_grammar(asked.chat)
        return frontend.answer_in_thread(count, asked.size_bytes, grammar=grammar)

    add_stored_routes(app, frontend, schemas, store)


async def _read(
    frontend: Frontend, parser: BodyParser[ResponsesRequest], store: ResponseStore, http: Request
) -> _Translated:
    def parse(body: bytes) -> tuple[ResponsesRequest, int, int]:
        marks = count_marks(body)
        return parser.parse(body), marks, footprint.parsed_bytes(body, marks)

    (request, body_marks, body_held_bytes), body_bytes = await frontend.read(http, parse)
    frontend.check_model(request.model)
    threads = frontend.threads
    recall = await threads.plan(lambda: Recall(request, store, body_bytes), body_bytes)
    request.input = None  # the renderer keeps the request
    size_bytes = body_bytes + recall.stored_bytes

    def translate() -> tuple[_Translated, int]:
        items, history, held_bytes = recall.decode(body_marks)
        return _Translated(request, history, to_chat(request, items), size_bytes), held_bytes

    translated, stored_held_bytes = await threads.plan(translate, size_bytes)
    open_request(http.scope).hold(body_held_bytes + stored_held_bytes)
    return translated
