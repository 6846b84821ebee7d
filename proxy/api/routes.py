"""The routes that generate nothing."""

import time
from importlib.metadata import version

from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response

from kvrelay.proxy.api.bodies import Detokenized, ModelCard, ModelList, Tokenized
from kvrelay.proxy.api.frontend import Frontend
from kvrelay.proxy.api.messages.bodies import ModelEntry
from kvrelay.proxy.api.messages.models import model_entry, model_page
from kvrelay.proxy.api.parsing import BodyParser
from kvrelay.proxy.api.requests import (
    DetokenizeRequest,
    TokenizeRequest,
)
from kvrelay.proxy.backend import Backend, Unavailable
from kvrelay.proxy.http.open_request import open_request
from kvrelay.proxy.http.supervisor import Supervisor, shutting_down


class Routes:
    def __init__(self, frontend: Frontend, backend: Backend, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._version = version("kvrelay")
        self._frontend = frontend
        self._config = frontend.config
        self._backend = backend
        self._planner = frontend.planner
        self._started = int(time.time())
        self._tokenize_parser = BodyParser(TokenizeRequest)
        self._detokenize_parser = BodyParser(DetokenizeRequest)

    async def tokenize(self, http: Request) -> Response:
        """The tokens of a text, or of a conversation in the chat template."""
        request, size = await self._frontend.read(http, self._tokenize_parser.parse)
        self._frontend.check_model(request.model)

        def answer(context: int) -> Tokenized:
            tokens = self._planner.tokenize(request, context)
            names = (
                self._planner.tokenizer.token_names(tokens) if request.return_token_strs else None
            )
            return Tokenized(len(tokens), context, tokens, names)

        return self._frontend.answer_in_thread(answer, size)

    async def detokenize(self, http: Request) -> Response:
        """The text of a list of token ids."""
        request, size = await self._frontend.read(http, self._detokenize_parser.parse)
        self._frontend.check_model(request.model)
        return self._frontend.answer_in_thread(
            lambda context: Detokenized(self._planner.detokenize(request, context)), size
        )

    async def models(self, http: Request) -> Response:
        """One entry for each name of the served model. `anthropic-version` picks that shape."""
        context, names = await self._frontend.context(), self._config.served_model_names
        cards = [self._card(name, context) for name in names]
        if open_request(http.scope).anthropic:
            return _json(model_page(list(map(self._entry, cards)), http.query_params))
        return _json(ModelList(data=cards))

    async def model(self, http: Request, name: str) -> Response:
        """The entry for one name."""
        self._frontend.check_model(name)
        context = await self._frontend.context()
        card = self._card(name or self._config.served_model_names[0], context)
        return _json(self._entry(card) if open_request(http.scope).anthropic else card)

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

    def _card(self, name: str, context: int) -> ModelCard:
        root = self._config.model.name
        return ModelCard(id=name, created=self._started, root=root, max_model_len=context)

    def _entry(self, card: ModelCard) -> ModelEntry:
        return model_entry(card, self._config.model.max_output_tokens)


def _json(body: object) -> Response:
    return Response(encode(body), media_type="application/json")
