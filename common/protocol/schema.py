"""A digest of message types, which changes when their form on the wire does."""

import hashlib
import json
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

_CONSTRAINTS = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length")
_SCALARS = (type(None), bool, int, float, str, bytes)


def schema_digest(*types: Any) -> bytes:
    """Docstrings, defaults and the versions of Python and msgspec have no part in it."""
    return hashlib.sha256(json.dumps([_describe(one) for one in types]).encode()).digest()


def _describe(annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        inner, *metas = arguments
        return [_describe(inner), [[getattr(one, name) for name in _CONSTRAINTS] for one in metas]]
    # Sorted, because `typing` may reuse an equal union or literal that has another order.
    if origin is Literal:
        return ["literal", sorted(map(json.dumps, arguments))]
    if origin in (Union, UnionType):
        return ["union", sorted(json.dumps(_describe(one)) for one in arguments)]
    if origin in (list, tuple, dict):
        return [origin.__name__, ["..." if one is ... else _describe(one) for one in arguments]]
    if annotation in _SCALARS:
        return annotation.__name__
    config = annotation.__struct_config__
    fields = [[one.encode_name, _describe(one.type)] for one in msgspec.structs.fields(annotation)]
    return ["struct", config.tag_field, config.tag, config.array_like, fields]
