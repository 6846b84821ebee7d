"""Finds the shapes of every value that a schema reaches, and which of them can be finished."""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.schemas.arrays import array_shapes
from kvrelay.proxy.text.schemas.branches import (
    KINDS,
    AllOf,
    Branch,
    Expander,
    Shape,
    declared_kinds,
    listing,
)
from kvrelay.proxy.text.schemas.budget import TOO_COMPLEX
from kvrelay.proxy.text.schemas.numbers import is_writable, number_shapes
from kvrelay.proxy.text.schemas.objects import object_shapes
from kvrelay.proxy.text.schemas.rivals import Rivals
from kvrelay.proxy.text.schemas.scalars import fitting_scalars
from kvrelay.proxy.text.schemas.sources import Document
from kvrelay.proxy.text.schemas.strings import string_shapes

Graph = dict[AllOf, list[Shape]]

_MAX_CHARS = 4 << 20
_CHARS_OF_A_VALUE = 8
_NUMBERS = frozenset({"integer", "fraction"})
_CONDITIONAL = "write the cases as an `anyOf`"
# By keyword: the kinds of value that it is about, and what to use in its place.
_UNENFORCEABLE = {
    "if": (KINDS, _CONDITIONAL),
    "$dynamicRef": (KINDS, "use `$ref`"),
    "$recursiveRef": (KINDS, "use `$ref`"),
    "contains": ({"array"}, "put that item first, with `prefixItems` and `minItems`"),
    "unevaluatedItems": ({"array"}, "use `items`"),
    "unevaluatedProperties": ({"object"}, "use `additionalProperties`"),
    "dependencies": ({"object"}, _CONDITIONAL),
    "dependentRequired": ({"object"}, _CONDITIONAL),
    "dependentSchemas": ({"object"}, _CONDITIONAL),
}


def build_graph(root: AllOf, document: Document) -> Graph:
    """Only shapes that some finite value has. Raises InvalidRequest if the root has none."""
    builder = _Builder(document)
    graph: Graph = {(): [Shape({})]}

    def explore(pending: list[AllOf]) -> None:
        while pending:
            if (sources := pending.pop()) not in graph:
                graph[sources] = list(builder.shapes(sources))
                pending += reversed(_values(graph[sources]))

    explore([root])
    finite = _finite(graph, document)
    if dead := graph.keys() - finite:
        for sources in [one for one in graph if one in dead and graph[one]]:
            graph[sources] += (more := list(builder.shapes(sources, dead)))
            explore(_values(more))
        finite = _finite(graph, document)
    while root not in finite:
        culprit = _culprit(root, graph, finite)
        if not document.lenient:
            raise InvalidRequest(_why_empty(culprit, graph))
        kinds = declared_kinds(culprit[0])
        types = sorted({"number" if kind == "fraction" else kind for kind in kinds})
        graph[culprit] = [Shape({"type": types} if types else {})]
        finite = _finite(graph, document)
    return {
        sources: [shape for shape in graph[sources] if finite.issuperset(shape.needs)]
        for sources in graph
    }


def children(schema: dict[str, Any]) -> Iterator[AllOf]:
    for keyword in ("properties", "patternProperties"):
        yield from schema.get(keyword, {}).values()
    yield from schema.get("prefixItems", ())
    for keyword in ("items", "additionalProperties"):
        if isinstance(schema.get(keyword), tuple):
            yield schema[keyword]


def _values(shapes: list[Shape]) -> list[AllOf]:
    return [one for shape in shapes for one in children(shape.schema)]


class _Builder:
    def __init__(self, document: Document) -> None:
        self._budget = document.budget
        self._chars = 0
        self._expander = Expander()
        self._rivals = Rivals(self._expander, self._budget)

    def shapes(self, sources: AllOf, dead: Container[AllOf] = ()) -> Iterator[Shape]:
        """With `dead`, only the objects that must reach `minProperties` without those values."""
        for branch in self._expander.branches(sources):
            if dead and not branch.counts("Properties")[0]:
                continue
            _refuse_unenforceable(branch)
            for part in _by_type(branch):
                self._budget.check()
                if (narrowed := self._rivals.avoid(part)) is not None:
                    for shape in self._of_one_type(narrowed, dead):
                        self._count(shape.schema)
                        yield shape

    def _count(self, value: Any) -> None:
        """Shapes share their strings, so writing them out could take far more than making them."""
        self._chars += len(value) if isinstance(value, str) else _CHARS_OF_A_VALUE
        if self._chars > _MAX_CHARS:
            raise InvalidRequest(TOO_COMPLEX)
        if isinstance(value, dict | list):
            for one in [*value, *value.values()] if isinstance(value, dict) else value:
                self._count(one)

    def _of_one_type(self, branch: Branch, dead: Container[AllOf]) -> list[Shape]:
        if branch.scalars is not None:
            values = fitting_scalars(branch, self._budget)
            if all(is_writable(one) for one in values if type(one) in (int, float)):
                return [Shape({"enum": values})] if values else []
            for keyword in ("const", "enum"):
                for source, _ in branch.each(keyword):
                    source.refuse(keyword, "a number in it cannot be written exactly; use a string")
            return [Shape({"type": "number" if "fraction" in branch.kinds else "integer"})]
        if "string" in branch.kinds:
            return string_shapes(branch, self._budget)
        if "array" in branch.kinds:
            return array_shapes(branch, self._expander, self._budget)
        if "object" in branch.kinds:
            return object_shapes(branch, self._expander, self._rivals, self._budget, dead)
        return number_shapes(branch)


def _by_type(branch: Branch) -> list[Branch]:
    parts = [
        replace(branch, kinds=branch.kinds & kinds, scalars=None)
        for kinds in (_NUMBERS, {"string"}, {"array"}, {"object"})
    ]
    if branch.scalars is None:
        parts.append(branch & listing([True, False, None]))
    else:
        parts = [branch & Branch(kinds=kinds) for kinds in (_NUMBERS, KINDS - _NUMBERS)]
    return [part for part in parts if part.kinds]


def _refuse_unenforceable(branch: Branch) -> None:
    for keyword, (kinds, advice) in _UNENFORCEABLE.items():
        for source, value in branch.each(keyword) if branch.kinds & kinds else ():
            if keyword == "if":
                idle = source.value.keys().isdisjoint(("then", "else"))
            else:
                idle = keyword != "contains" and (value is True or value == {})
            if not idle:
                source.refuse(keyword, advice)


def _finite(graph: Graph, document: Document) -> set[AllOf]:
    """Those with a shape whose needs are all finite, so that endless recursion is left out."""
    waiting: dict[AllOf, list[tuple[AllOf, set[AllOf]]]] = defaultdict(list)
    ready, finite = [], set()
    for sources, shapes in graph.items():
        for shape in shapes:
            document.budget.check()
            needs = set(shape.needs)
            ready += [] if needs else [sources]
            for need in needs:
                waiting[need].append((sources, needs))
    while ready:
        finite.add(need := ready.pop())
        for sources, needs in waiting.pop(need, ()):
            needs.remove(need)
            ready += [] if needs else [sources]
    return finite


def _culprit(sources: AllOf, graph: Graph, finite: set[AllOf]) -> AllOf:
    seen = set()
    while graph[sources] and sources not in seen:
        seen.add(sources)
        sources = next(need for need in graph[sources][0].needs if need not in finite)
    return sources


def _why_empty(sources: AllOf, graph: Graph) -> str:
    if forbidding := [source for source in sources if source.value is False]:
        return (
            f"no answer fits the schema: {forbidding[0].pointer} is false, yet `required` or "
            "`minItems` asks for a value there; describe that value, or do not ask for it"
        )
    start = f"no answer fits the schema at {' and '.join(one.pointer for one in sources)}"
    if graph[sources]:
        return f"{start}: it requires itself without end; make its `$ref` optional or nullable"
    keywords = dict.fromkeys(f"`{name}`" for source in sources for name in source.keywords)
    return f"{start}: no value satisfies {', '.join(keywords)}; loosen or remove one"
