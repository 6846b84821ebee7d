"""Turns a JSON schema into a part of an llguidance grammar.

The schema is rewritten in the few keywords that llguidance enforces exactly. The result allows no
value that the client's schema forbids, and none that cannot be finished.
"""

from typing import Any

import msgspec

from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.schemas.branches import all_of
from kvrelay.proxy.text.schemas.budget import MAX_SCHEMA_CHARS, TOO_COMPLEX, Budget
from kvrelay.proxy.text.schemas.graph import build_graph
from kvrelay.proxy.text.schemas.output import write_schema
from kvrelay.proxy.text.schemas.sources import Document

__all__ = ["Budget", "exact_schema", "json_part", "schema_part"]


def schema_part(
    schema: dict[str, Any], *, whitespace: str | None = None, lenient: bool = False
) -> dict[str, Any]:
    return json_part(exact_schema(schema, lenient=lenient, budget=Budget()), whitespace)


def exact_schema(schema: dict[str, Any], *, lenient: bool, budget: Budget) -> dict[str, Any]:
    """Raises InvalidRequest, with no param. If `lenient`, what cannot be enforced is skipped.

    All the schemas of one request should share a `budget`.
    """
    document = Document(schema, lenient=lenient, budget=budget)
    try:
        if len(msgspec.json.encode(schema).decode()) > MAX_SCHEMA_CHARS:
            raise InvalidRequest(f"the schema is longer than {MAX_SCHEMA_CHARS} characters")
        root = all_of([document.source((), schema)])
        return write_schema(root, build_graph(root, document), budget)
    except RecursionError:
        raise InvalidRequest(TOO_COMPLEX) from None


def json_part(exact: dict[str, Any], whitespace: str | None = None) -> dict[str, Any]:
    """Unless `whitespace` gives a pattern, the only free space is one after `,` and `:`.

    Given the freedom, a small model writes blank lines until it runs out of tokens.
    """
    options: dict[str, Any] = {"whitespace_pattern": whitespace}
    if whitespace is None:
        options = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    return {"json_schema": {**exact, "x-guidance": options}}
