"""The route for a reply, and the one that counts its prompt's tokens."""

from functools import partial

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from kvrelay.proxy.api.constraints import may_need_grammar
from kvrelay.proxy.api.frontend import Frontend
from kvrelay.proxy.api.messages.bodies import AssistantReply, TokenCount
from kvrelay.proxy.api.messages.planning import count_tokens, plan_reply
from kvrelay.proxy.api.messages.render import MessageRenderer
from kvrelay.proxy.api.messages.requests import REFUSED, CountTokensRequest, MessagesRequest
from kvrelay.proxy.api.messages.translate import parse
from kvrelay.proxy.api.openapi import Schemas
from kvrelay.proxy.api.parsing import BodyParser


def add_routes(app: FastAPI, frontend: Frontend, schemas: Schemas) -> None:
    parse_reply = partial(parse, BodyParser(MessagesRequest, REFUSED))
    parse_count = partial(parse, BodyParser(CountTokensRequest, REFUSED))
    schemas.refuses(MessagesRequest, REFUSED)
    schemas.refuses(CountTokensRequest, REFUSED)
    planner = frontend.planner

    @app.post("/v1/messages", **schemas.operation(MessagesRequest, AssistantReply, streams=True))
    async def messages(http: Request) -> Response:
        """Reply to a conversation, in Anthropic's shapes."""
        (request, chat), size = await frontend.read(http, parse_reply)
        omits = request.thinking is not None and request.thinking.display == "omitted"
        most_tokens = frontend.config.model.max_output_tokens
        renderer = partial(MessageRenderer, omit_thinking=omits, most_tokens=most_tokens)
        plan = partial(plan_reply, planner)
        return frontend.generate(http, chat, size, plan, renderer, keeps_answer=omits)

    @app.post("/v1/messages/count_tokens", **schemas.operation(CountTokensRequest, TokenCount))
    async def count_message_tokens(http: Request) -> Response:
        """The length of the prompt that `/v1/messages` would make of the same body."""
        (_, chat), size = await frontend.read(http, parse_count)
        frontend.check_model(chat.model)
        return frontend.answer_in_thread(
            lambda context: TokenCount(count_tokens(planner, chat, context)),
            size,
            grammar=may_need_grammar(chat),
        )
