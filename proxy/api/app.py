"""Builds the HTTP app."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError

from kvrelay.common.config import ApiConfig
from kvrelay.proxy.api import requests, responses
from kvrelay.proxy.api.auth import RequireApiKey
from kvrelay.proxy.api.errors import EXPECTED_ERRORS, ApiError, as_api_error
from kvrelay.proxy.api.openapi import Schemas
from kvrelay.proxy.api.routes import Routes
from kvrelay.proxy.backend import Backend


def create_app(config: ApiConfig, backend: Backend) -> FastAPI:
    """Loads the tokenizer, and raises ConfigError if it or the chat template cannot work.

    Routes added afterwards get the same API key check and the same shape of errors.
    """
    routes = Routes(config, backend)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            routes.close()

    # FastAPI's documentation pages load their scripts from a CDN, so they are off.
    app = FastAPI(
        title="kvrelay",
        version=version("kvrelay"),
        docs_url=None,
        redoc_url=None,
        lifespan=lifespan,
    )
    schemas = Schemas(app, config)
    _add_routes(app, routes, schemas)
    app.openapi = schemas.document  # type: ignore[method-assign]
    for kind in (*EXPECTED_ERRORS, RequestValidationError, Exception):
        app.add_exception_handler(kind, _error_response)
    if config.api_key:
        app.add_middleware(RequireApiKey, key=config.api_key)
    return app


def _add_routes(app: FastAPI, routes: Routes, schemas: Schemas) -> None:
    describe = schemas.operation
    completion = describe(requests.CompletionRequest, responses.Completion, streams=True)
    chat = describe(requests.ChatRequest, responses.ChatCompletion, streams=True)
    tokenize = describe(requests.TokenizeRequest, responses.Tokenized)
    detokenize = describe(requests.DetokenizeRequest, responses.Detokenized)
    app.post("/v1/completions", **completion)(routes.completions)
    app.post("/v1/chat/completions", **chat)(routes.chat_completions)
    app.post("/tokenize", **tokenize)(routes.tokenize)
    app.post("/detokenize", **detokenize)(routes.detokenize)
    app.get("/v1/models", **describe(None, responses.ModelList))(routes.models)
    app.get("/v1/models/{name:path}", **describe(None, responses.ModelCard))(routes.model)
    app.get("/health", **describe(None, None))(routes.health)
    app.get("/cluster", **describe(None, None))(routes.cluster)


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"][1:])) or None
        error = ApiError(400, f"{param}: {first['msg']}" if param else first["msg"], param=param)
    return as_api_error(error).response()
