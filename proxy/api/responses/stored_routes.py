"""The routes that read and delete stored responses."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Depends, FastAPI, Query
from starlette.requests import Request
from starlette.responses import Response

from kvrelay.proxy.api.errors import ApiError
from kvrelay.proxy.api.exchange import WhileConnected, send_parts
from kvrelay.proxy.api.frontend import Frontend
from kvrelay.proxy.api.logprobs import LogprobWriter
from kvrelay.proxy.api.long_json import LongJson
from kvrelay.proxy.api.openapi import Schemas
from kvrelay.proxy.api.parsing import refuse
from kvrelay.proxy.api.responses.bodies import DeletedResponse, ItemList, ResponseObject
from kvrelay.proxy.api.responses.events import with_logprobs
from kvrelay.proxy.api.responses.history import decode_stored, not_stored
from kvrelay.proxy.api.responses.items import Item, ReasoningItem, pack_reasoning, reasoning_of
from kvrelay.proxy.api.responses.requests import LOGPROBS, PACKED_REASONING, Includable
from kvrelay.proxy.api.responses.store import ResponseStore, Scores, Stored, Turn
from kvrelay.proxy.http.open_request import open_request
from kvrelay.proxy.text.invalid import InvalidRequest

_PATH = "/v1/responses/{response_id}"
_COPIES = 3  # of stored bytes, while they are decoded, encoded and sent
_REFUSED = {"include_obfuscation": (False,), "starting_after": (), "stream": (False,)}


async def _included(
    include: Annotated[list[Includable] | None, Query()] = None,
    bracketed: Annotated[list[Includable] | None, Query(alias="include[]")] = None,
) -> list[str]:
    return [*(include or ()), *(bracketed or ())]


Included = Annotated[list[str], Depends(_included)]


def add_stored_routes(
    app: FastAPI, frontend: Frontend, schemas: Schemas, store: ResponseStore
) -> None:
    def find(response_id: str) -> Stored:
        if (stored := store.find(response_id)) is None:
            raise _not_found(response_id)
        return stored

    def answer(http: Request, parts: Iterator[bytes], stored_bytes: int) -> Response:
        open_request(http.scope).hold(_COPIES * stored_bytes)
        return WhileConnected(lambda send: send_parts(send, parts, frontend.threads))

    @app.get(_PATH, **schemas.operation(None, ResponseObject))
    async def retrieve_response(
        http: Request,
        response_id: str,
        include: Included,
        stream: bool | None = None,
        starting_after: int | None = None,
        include_obfuscation: bool | None = None,
    ) -> Response:
        """A stored response, as it was given."""
        given = (include_obfuscation, starting_after, stream)
        refuse(dict(zip(_REFUSED, given, strict=True)), _REFUSED)
        stored = find(response_id)
        if LOGPROBS in include and stored.scores is None:
            raise InvalidRequest("this response was created without logprobs", "include")
        parts = _response(stored.body, stored.turn.outputs, stored.scores or {}, include, frontend)
        return answer(http, parts, stored.held_bytes + stored.turn.held_bytes)

    @app.get(f"{_PATH}/input_items", **schemas.operation(None, ItemList))
    async def list_input_items(
        http: Request,
        response_id: str,
        include: Included,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        """The items that a response followed, with those of the responses before it."""
        if LOGPROBS in include:
            raise InvalidRequest("input items have no logprobs", "include")
        turn = find(response_id).turn
        return answer(http, _page(turn, include, after, limit, order), turn.history_bytes)

    @app.delete(_PATH, **schemas.operation(None, DeletedResponse))
    async def delete_response(response_id: str) -> Response:
        """Forget a response and its items. Responses that continue it keep their conversation."""
        if not store.delete(response_id):
            raise _not_found(response_id)
        body = msgspec.json.encode(DeletedResponse(response_id))
        return Response(body, media_type="application/json")


def _not_found(response_id: str) -> ApiError:
    message = f"response_id: {not_stored('response', response_id)}"
    return ApiError(404, message, param="response_id", code="response_not_found")


def _response(
    body: bytes,
    outputs: dict[str, bytes],
    scores: dict[str, Scores],
    include: list[str],
    frontend: Frontend,
) -> Iterator[bytes]:
    """It takes no turn, which would keep a deleted conversation alive for a slow reader."""
    json = LongJson()
    logprobs = LogprobWriter(frontend.planner.vocabulary, json, as_token_ids=False)
    response: dict[str, Any] = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    response["output"] = [
        with_logprobs(_item(item, include), scores.get(name), logprobs)
        for name, item in outputs.items()
    ]
    yield from json.parts(msgspec.json.encode(response))


def _page(
    turn: Turn, include: list[str], after: str | None, limit: int, order: str
) -> Iterator[bytes]:
    items = turn.context()
    names = list(items if order == "asc" else reversed(items))
    if after and after not in items:
        raise InvalidRequest("is not the id of one of this response's input items", "after")
    start = names.index(after) + 1 if after else 0
    page = names[start : start + limit]
    yield msgspec.json.encode(
        ItemList(
            data=[_item(items[name], include) for name in page],
            first_id=page[0] if page else "",
            last_id=page[-1] if page else "",
            has_more=start + limit < len(names),
        )
    )


def _item(stored: bytes, include: list[str]) -> Item:
    item = decode_stored(stored)
    if isinstance(item, ReasoningItem) and PACKED_REASONING in include:
        item.encrypted_content = pack_reasoning(reasoning_of(item))
    return item
