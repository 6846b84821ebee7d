import contextlib

import pytest

from kvrelay.common.config import ApiConfig
from kvrelay.proxy.api.app import create_app
from kvrelay.proxy.http.config import HttpConfig
from kvrelay.proxy.http.supervisor import Supervisor
from support.api.fake_backend import FakeBackend, serving
from support.api.models import plain_model
from support.api.served import Api


@pytest.fixture
def start():
    """Starts a server with HttpConfig's options, for one test."""
    with contextlib.ExitStack() as stack:

        def start(keys=(), **options):
            config = ApiConfig(
                model=plain_model(),
                served_model_names=("tiny",),
                api_key=next(iter(keys), None),
                more_api_keys=tuple(keys[1:]),
            )
            backend, supervisor = FakeBackend(), Supervisor(HttpConfig(**options))
            app = create_app(config, backend, supervisor)

            @app.post("/admin/echo")
            async def echo(body: dict) -> dict:
                return body

            @app.get("/metrics")
            async def metrics() -> int:
                return 1

            api = Api(stack.enter_context(serving(app)))
            stack.callback(api.http.close)
            api.app, api.backend, api.supervisor = app, backend, supervisor
            api.connections = app.server.connections
            return api

        yield start
