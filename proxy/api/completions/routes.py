"""The two completion routes."""

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from kvrelay.proxy.api.completions.bodies import ChatCompletion, Completion
from kvrelay.proxy.api.completions.render import ChatRenderer, CompletionRenderer
from kvrelay.proxy.api.frontend import Frontend
from kvrelay.proxy.api.openapi import Schemas
from kvrelay.proxy.api.parsing import BodyParser
from kvrelay.proxy.api.requests import ChatRequest, CompletionRequest, GenerationRequest
from kvrelay.proxy.text.invalid import InvalidRequest


def add_routes(app: FastAPI, frontend: Frontend, schemas: Schemas) -> None:
    completion_parser, chat_parser = BodyParser(CompletionRequest), BodyParser(ChatRequest)
    planner = frontend.planner

    @app.post("/v1/completions", **schemas.operation(CompletionRequest, Completion, streams=True))
    async def completions(http: Request) -> Response:
        """Continue a text, a list of token ids, or a batch of either."""
        request, size = await frontend.read(http, completion_parser.parse)
        _check_stream_options(request)
        return frontend.generate(http, request, size, planner.completion, CompletionRenderer)

    @app.post(
        "/v1/chat/completions", **schemas.operation(ChatRequest, ChatCompletion, streams=True)
    )
    async def chat_completions(http: Request) -> Response:
        """Reply to a conversation."""
        request, size = await frontend.read(http, chat_parser.parse)
        _check_stream_options(request)
        return frontend.generate(http, request, size, planner.chat, ChatRenderer)


def _check_stream_options(request: GenerationRequest) -> None:
    options = request.stream_options
    if options is None:
        return
    if not request.stream and (options.include_usage or options.continuous_usage_stats):
        raise InvalidRequest("needs stream to be true", "stream_options")
    if options.include_obfuscation:
        raise InvalidRequest("not supported", "stream_options.include_obfuscation")
