"""Looks into a tool's schema, for the formats whose arguments are not one JSON object.

Under a grammar the schema is the result of `exact_schema`. Otherwise it is the client's,
unchecked, and any part of it may have any type.
"""

import json
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# A parser looks up each argument's types on the event loop. Past either limit, they are unknown.
_MAX_STEPS = 256  # references and alternatives followed
_MAX_SIZE = 20_000  # the sum of `_size` over those
_REFERENCE = re.compile(r'"#/\$defs/(\d+)"')
_INDEX = re.compile(r"[0-9]{1,9}")
_ANNOTATIONS = frozenset(
    (
        *("$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated"),
        *("description", "discriminator", "examples", "readOnly", "title", "writeOnly"),
    )
)
_TEXT_KEYWORDS = frozenset({"type", "enum", "minLength", "maxLength"})
_TYPE_NAMES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(slots=True, frozen=True)
class Tool:
    name: str
    schema: Schema  # of an object
    strict: bool = False

    def parameter(self, key: str) -> Any:
        """The schema of one argument, or None if the tool does not describe it."""
        found = []
        for branch in self.branches(self.schema):
            if key in (listed := properties(branch)):
                found.append(listed[key])
            elif isinstance(other := branch.get("additionalProperties"), dict):
                found.append(other)
        return {"anyOf": found} if len(found) > 1 else found[0] if found else None

    def branches(self, schema: Any) -> list[Schema]:
        """The schema's alternatives, each with one `type` where that is known."""
        done: list[Schema] = []
        pending, size = [schema], 0
        for _ in range(_MAX_STEPS):
            if not pending:
                return done
            one = pending.pop()
            if one is False:
                continue
            one = one if isinstance(one, dict) else {}
            if (size := size + _size(one)) > _MAX_SIZE:
                break
            one = {key: value for key, value in one.items() if key not in _ANNOTATIONS}
            if (alternatives := self._alternatives(one)) is None:
                done.append(one)
            else:
                pending += reversed(alternatives)
                size += sum(len(other) for other in alternatives)
        return [{"anyOf": [schema]}]

    def is_bare_text(self, branches: list[Schema]) -> bool:
        """Whether a value with these branches is written as bare text, and not as JSON.

        Bare text has no quotes to tell a string from a number, and a grammar can hold it only to
        a length or a list. So a strict tool's other strings are written in quotes.
        """
        if self.strict and branches:
            return all(one.get("type") == "null" or is_plain_text(one) for one in branches)
        return any(one.get("type", "string") == "string" for one in branches)

    def standalone(self, schema: Any) -> Schema:
        """A part of an exact schema, with the definitions that it refers to."""
        part, needed = schema if isinstance(schema, dict) else {}, {}
        pending = [part]
        while pending:
            for name in _REFERENCE.findall(json.dumps(pending.pop())):
                if name not in needed and name in self.schema.get("$defs", ()):
                    needed[name] = self.schema["$defs"][name]
                    pending.append(needed[name])
        return {**part, "$defs": needed} if needed else part

    def _alternatives(self, schema: Schema) -> list[Schema] | None:
        if "const" in schema and "enum" not in schema:
            return [{**_without(schema, "const"), "enum": [schema["const"]]}]
        for keyword in ("$ref", "allOf", "anyOf", "oneOf"):
            if keyword not in schema:
                continue
            value, beside = schema[keyword], _without(schema, keyword)
            parts = [self._referenced(value)] if keyword == "$ref" else value
            if not isinstance(parts, list) or not all(isinstance(p, dict) for p in parts):
                return None
            copied = sum(map(len, parts)) + len(parts) * len(beside)
            too_many = len(parts) >= _MAX_STEPS or copied > _MAX_SIZE
            return None if too_many else [part | beside for part in parts]
        types, values = schema.get("type"), schema.get("enum")
        if isinstance(types, list):
            return [{**schema, "type": name} for name in types[:8] if isinstance(name, str)]
        if isinstance(values, list):
            if types is None:
                names = dict.fromkeys(_TYPE_NAMES[type(value)] for value in values)
                return [{**schema, "type": name} for name in names]
            if len(fitting := [value for value in values if fits(value, types)]) < len(values):
                return [{**schema, "enum": fitting}] if fitting else []
            if types == "null" or (types == "boolean" and set(values) == {True, False}):
                return [_without(schema, "enum")]
        if types is None and "properties" in schema:
            return [{**schema, "type": "object"}]
        return None

    def _referenced(self, pointer: Any) -> Any:
        if not isinstance(pointer, str) or pointer.partition("/")[0] != "#":
            return None
        node: Any = self.schema
        for step in pointer.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            if isinstance(node, list) and _INDEX.fullmatch(key) and int(key) < len(node):
                node = node[int(key)]
            else:
                node = node.get(key) if isinstance(node, dict) else None
        return node


def properties(schema: Schema) -> Schema:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def fits(value: Any, type_name: Any) -> bool:
    name = _TYPE_NAMES[type(value)]
    return bool(name == type_name) or (
        name in ("integer", "number") and type_name in ("integer", "number")
    )


def is_plain_text(branch: Schema) -> bool:
    return branch.get("type") == "string" and branch.keys() <= _TEXT_KEYWORDS


def _size(schema: Schema) -> int:
    """About how many items `Tool._alternatives` copies or scans."""
    keywords = ("$ref", "allOf", "anyOf", "oneOf", "enum")
    lists = (value for value in map(schema.get, keywords) if isinstance(value, list | str))
    return len(schema) + sum(map(len, lists))


def _without(schema: Schema, keyword: str) -> Schema:
    return {key: value for key, value in schema.items() if key != keyword}
