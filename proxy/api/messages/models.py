"""The list of models in Anthropic's shape, with its paging."""

from datetime import UTC, datetime

from starlette.datastructures import QueryParams

from kvrelay.proxy.api.bodies import ModelCard
from kvrelay.proxy.api.messages.bodies import ModelEntry, ModelPage
from kvrelay.proxy.text.invalid import InvalidRequest

_DEFAULT_PAGE, _LONGEST_PAGE = 20, 1000


def model_entry(card: ModelCard, most_tokens: int | None) -> ModelEntry:
    """`most_tokens` is the server's cap on an answer's length, if it has one."""
    room = card.max_model_len - 1  # a prompt has a token at least, and so has an answer
    return ModelEntry(
        id=card.id,
        display_name=card.id,
        created_at=datetime.fromtimestamp(card.created, UTC).isoformat(),
        max_input_tokens=room,
        max_tokens=min(room, most_tokens or room),
    )


def model_page(entries: list[ModelEntry], query: QueryParams) -> ModelPage:
    given = query.get("limit", str(_DEFAULT_PAGE))
    if not (given.isdecimal() and len(given) < 10 and 1 <= (limit := int(given)) <= _LONGEST_PAGE):
        raise InvalidRequest(f"must be an integer from 1 to {_LONGEST_PAGE}", "limit")
    names = [entry.id for entry in entries]
    for cursor in ("after_id", "before_id"):
        if cursor in query and query[cursor] not in names:
            raise InvalidRequest("is not the id of a model", cursor)
    start = names.index(query["after_id"]) + 1 if "after_id" in query else 0
    end = names.index(query["before_id"]) if "before_id" in query else len(names)
    stages = query.getlist("lifecycle[]") + query.getlist("lifecycle")
    found = entries[start:end] if not stages or "active" in stages else []
    page = found[-limit:] if "before_id" in query else found[:limit]
    first_id, last_id = (page[0].id, page[-1].id) if page else (None, None)
    return ModelPage(page, len(found) > limit, first_id, last_id)
