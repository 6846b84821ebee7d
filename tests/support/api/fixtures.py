"""Servers in front of a scripted backend, one for each style of tokenizer and template."""

import contextlib

import pytest

from kvrelay.common.config import ApiConfig
from kvrelay.proxy.api.app import create_app
from kvrelay.proxy.http.config import HttpConfig
from kvrelay.proxy.http.supervisor import Supervisor
from support.api.fake_backend import FakeBackend, serving
from support.api.models import bare_model, plain_model, tagged_model
from support.api.served import FakeApi


@pytest.fixture(scope="session")
def serve_fake():
    """Starts a server for a model and ApiConfig's options, which lasts for the session."""
    with contextlib.ExitStack() as stack:

        def start(model, add_routes=lambda app: None, http=None, **options) -> FakeApi:
            backend = FakeBackend()
            config = ApiConfig(model=model, served_model_names=("tiny", "alias"), **options)
            app = create_app(config, backend, Supervisor(http or HttpConfig()))
            add_routes(app)
            api = FakeApi(stack.enter_context(serving(app)), backend, model)
            api.app = app
            stack.callback(api.http.close)
            return api

        yield start


@pytest.fixture(scope="session")
def fake_apis(serve_fake, tmp_path_factory):
    return {
        "plain": serve_fake(plain_model()),
        "tagged": serve_fake(tagged_model(tmp_path_factory.mktemp("tagged"))),
        "bare": serve_fake(bare_model(tmp_path_factory.mktemp("bare"))),
    }


def _fresh(api: FakeApi) -> FakeApi:
    api.backend.reset()
    return api


@pytest.fixture
def api(fake_apis):
    return _fresh(fake_apis["plain"])


@pytest.fixture
def tagged(fake_apis):
    return _fresh(fake_apis["tagged"])


@pytest.fixture
def bare(fake_apis):
    return _fresh(fake_apis["bare"])
