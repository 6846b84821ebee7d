"""Writes a graph of shapes as one JSON schema."""

import json
from collections import Counter
from typing import Any

from kvrelay.proxy.text.schemas.branches import AllOf
from kvrelay.proxy.text.schemas.budget import Budget
from kvrelay.proxy.text.schemas.graph import Graph, children

_MAX_INLINE_DEPTH = 16  # llguidance reads JSON of 128 levels, and a value takes up to four
_MAX_COPIED_CHARS = 64


def write_schema(root: AllOf, graph: Graph, budget: Budget) -> dict[str, Any]:
    writer = _Writer(root, graph, budget)
    schema = writer.whole(root, 0)
    definitions = {}
    for number, sources in enumerate(writer.defined):  # which grows meanwhile
        definitions[str(number)] = writer.whole(sources, 0)
    return {**schema, "$defs": definitions} if definitions else schema


class _Writer:
    """What is used twice becomes a definition. So do equal leaves, as formats are long."""

    def __init__(self, root: AllOf, graph: Graph, budget: Budget) -> None:
        self._graph = graph
        self._budget = budget
        self._keys: dict[AllOf, AllOf | str] = {}
        for sources, shapes in graph.items():
            budget.check()
            is_leaf = all(one == () for shape in shapes for one in children(shape.schema))
            schemas = [shape.schema for shape in shapes]
            self._keys[sources] = json.dumps(schemas) if is_leaf else sources
        schemas = [shape.schema for shapes in graph.values() for shape in shapes]
        self._uses = Counter(self._keys[one] for schema in schemas for one in children(schema))
        self._uses[self._keys[root]] += 1
        self._numbers: dict[AllOf | str, int] = {}
        self.defined: list[AllOf] = []

    def whole(self, sources: AllOf, depth: int) -> dict[str, Any]:
        options = [self._filled(shape.schema, depth + 1) for shape in self._graph[sources]]
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _filled(self, value: Any, depth: int) -> Any:
        if isinstance(value, dict):
            return {name: self._filled(one, depth) for name, one in value.items()}
        if isinstance(value, list):
            return [self._filled(one, depth) for one in value]
        return self._part(value, depth) if isinstance(value, tuple) else value

    def _part(self, sources: AllOf, depth: int) -> dict[str, Any] | bool:
        self._budget.check()
        if not self._graph[sources]:
            return False
        key = self._keys[sources]
        is_short = isinstance(key, str) and len(key) <= _MAX_COPIED_CHARS
        if is_short or (self._uses[key] == 1 and depth < _MAX_INLINE_DEPTH):
            return self.whole(sources, depth)
        if self._numbers.setdefault(key, len(self.defined)) == len(self.defined):
            self.defined.append(sources)
        return {"$ref": f"#/$defs/{self._numbers[key]}"}
