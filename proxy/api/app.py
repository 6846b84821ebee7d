"""Builds the HTTP app."""

import functools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Match, Route
from starlette.types import ASGIApp

from kvrelay.common.config import ApiConfig
from kvrelay.proxy.api import bodies, requests
from kvrelay.proxy.api.completions import routes as completions
from kvrelay.proxy.api.errors import EXPECTED_ERRORS, ApiError, as_api_error
from kvrelay.proxy.api.frontend import Frontend
from kvrelay.proxy.api.messages import routes as messages
from kvrelay.proxy.api.openapi import Schemas
from kvrelay.proxy.api.responses import routes as responses
from kvrelay.proxy.api.routes import Routes
from kvrelay.proxy.backend import Backend
from kvrelay.proxy.http.access import Access
from kvrelay.proxy.http.config import HttpConfig
from kvrelay.proxy.http.open_request import open_request
from kvrelay.proxy.http.pacing import paced
from kvrelay.proxy.http.supervisor import Supervisor

_MAX_PATH_CHARS = 200  # quoted in an error


class _App(FastAPI):
    supervisor: Supervisor

    def build_middleware_stack(self) -> ASGIApp:
        """Outside Starlette's own layers, so that a 500 too gets its headers and its log line."""
        app = self.supervisor.wrap(super().build_middleware_stack())
        if (cors := self.supervisor.config.cors) is None:
            return app
        return CORSMiddleware(
            app,
            allow_origins=cors.origins,
            allow_methods=cors.methods,
            allow_headers=cors.headers,
            allow_credentials=cors.credentials,
            expose_headers=("X-Request-Id", "Request-Id", "Retry-After"),
        )


def create_app(
    config: ApiConfig, backend: Backend, supervisor: Supervisor | None = None
) -> FastAPI:
    """Loads the tokenizer, and raises ConfigError if it or the chat template cannot work.

    Routes added afterwards get the same API key check and the same shape of errors.
    """
    supervisor = supervisor or Supervisor(HttpConfig())
    frontend = Frontend(config, backend)
    access = Access([config.api_key, *config.more_api_keys], supervisor.config)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            frontend.close()

    # FastAPI's documentation pages load their scripts from a CDN, so they are off.
    app = _App(
        title="kvrelay",
        version=version("kvrelay"),
        docs_url=None,
        redoc_url=None,
        lifespan=lifespan,
    )
    app.supervisor = supervisor
    template = frontend.planner.template
    app.state.formats = template.formats if template else None
    schemas = Schemas(app, config, access)
    completions.add_routes(app, frontend, schemas)
    messages.add_routes(app, frontend, schemas)
    responses.add_routes(app, frontend, schemas, supervisor.config.response_store_bytes)
    _add_routes(app, Routes(frontend, backend, supervisor), schemas)
    app.openapi = functools.cache(schemas.document)  # type: ignore[method-assign]
    for kind in (*EXPECTED_ERRORS, RequestValidationError, Exception):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(paced)
    app.add_middleware(access.wrap)  # outside that, so that only callers with a key take a turn
    return app


def _add_routes(app: FastAPI, routes: Routes, schemas: Schemas) -> None:
    describe = schemas.operation
    tokenize = describe(requests.TokenizeRequest, bodies.Tokenized)
    detokenize = describe(requests.DetokenizeRequest, bodies.Detokenized)
    app.post("/tokenize", **tokenize)(routes.tokenize)
    app.post("/detokenize", **detokenize)(routes.detokenize)
    app.get("/v1/models", **describe(None, bodies.ModelList))(routes.models)
    app.get("/v1/models/{name:path}", **describe(None, bodies.ModelCard))(routes.model)
    probes = {"/health": routes.ready, "/health/ready": routes.ready, "/health/live": routes.live}
    for path, probe in probes.items():
        app.get(path, **describe(None, None))(probe)
        app.head(path, include_in_schema=False)(probe)
    app.get("/version", **describe(None, None))(routes.version)
    app.get("/cluster", **describe(None, None))(routes.cluster)


async def _error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"][1:])) or None
        error = ApiError(400, f"{param}: {first['msg']}" if param else first["msg"], param=param)
    elif isinstance(error, HTTPException) and error.status_code in (404, 405):
        error = _no_route(http)
    answer, request = as_api_error(error), open_request(http.scope)
    request.failed(answer)
    return request.error_response(answer)


def _no_route(http: Request) -> ApiError:
    """The router says only "Not Found", which clients report as a missing model."""
    path = http.scope["path"].removeprefix(http.scope["root_path"])[:_MAX_PATH_CHARS]
    message = f"This server has no route {http.method} {path}."
    routes = [route for route in http.app.routes if isinstance(route, Route)]
    same_path = [route for route in routes if route.matches(http.scope)[0] is Match.PARTIAL]
    if allowed := ", ".join(sorted({name for route in same_path for name in route.methods or ()})):
        message += f" That path takes {allowed}."
        return ApiError(405, message, code="method_not_allowed", headers={"Allow": allowed})
    # A base URL often has one `/v1` too few, or one too many.
    if meant := {f"/v1{path}", path.removeprefix("/v1")} & {route.path for route in routes}:
        message += f" It has {meant.pop()}, so check the client's base URL."
    return ApiError(404, message, code="route_not_found")
