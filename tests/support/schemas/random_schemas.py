"""Small random schemas and patterns, with keywords that often contradict each other."""

import random

NAMES = ["a", "b", "ab", "é"]
VALUES = [None, True, 0, 1, 2.5, -3, "", "a", "ab", "b\n", [], [1, "a"], {}, {"a": 1}]
NUMBERS = [-3, -0.5, 0, 0.25, 0.3, 1, 1.5, 2, 7, 10.125, 1000, 2**53, -(2**63), 1e300, 1e-7]
TYPES = ["null", "boolean", "integer", "number", "string", "string", "array", "object", "object"]


def random_pattern(draw: random.Random, depth: int = 2) -> str:
    def item() -> str:
        roll = draw.random()
        if roll < 0.12:
            return draw.choice(["^", "$", r"\b"])
        if roll < 0.25 and depth:
            return f"(?{draw.choice('=!')}{random_pattern(draw, depth - 1)})"
        atom = draw.choice(["a", "b", "-", "[ab]", "[^a]", "."])
        atom = f"({random_pattern(draw, depth - 1)})" if roll < 0.45 and depth else atom
        return atom + draw.choice(["", "", "", "*", "+", "?", "{2}", "{1,2}"])

    options = [
        "".join(item() for _ in range(draw.randint(1, 3))) for _ in range(draw.randint(1, 2))
    ]
    return draw.choice(["{}", "^{}", "^({})$"]).format("|".join(options))


def random_schema(draw: random.Random) -> dict:
    return {**_schema(draw, 3), "$defs": {name: _schema(draw, 2) for name in "xy"}}


def _schema(draw: random.Random, depth: int) -> dict:
    def part() -> dict | bool:
        return (
            draw.random() < 0.5 if draw.random() < 0.12 or not depth else _schema(draw, depth - 1)
        )

    def parts() -> list:
        return [part() for _ in range(draw.randint(1, 3))]

    def count() -> int:
        return draw.randint(0, 3)

    def key_pattern() -> str:
        return draw.choice(["^a", "b$", "^a$", "^(a|b)$", "", "^(?!a)"])

    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    numbers = dict.fromkeys(bounds, lambda: draw.choice(NUMBERS))
    numbers["multipleOf"] = lambda: draw.choice([0.25, 1.5, 2, 3])
    by_type = {
        "integer": numbers,
        "number": numbers,
        "string": {"minLength": count, "maxLength": count, "pattern": lambda: random_pattern(draw)},
        "array": {
            "items": part,
            "prefixItems": parts,
            "minItems": count,
            "maxItems": count,
            "uniqueItems": lambda: draw.random() < 0.3,
        },
        "object": {
            "properties": lambda: {name: part() for name in draw.sample(NAMES, count())},
            "required": lambda: draw.sample(NAMES, draw.randint(0, 2)),
            "additionalProperties": part,
            "patternProperties": lambda: {key_pattern(): part() for _ in range(count())},
            "propertyNames": lambda: draw.choice(
                [{"pattern": key_pattern()}, {"enum": NAMES[:2]}, {"maxLength": count()}]
            ),
            "minProperties": lambda: draw.randint(0, 2),
            "maxProperties": count,
        },
    }
    general = {
        "$ref": lambda: draw.choice(["#", "#/$defs/x", "#/$defs/y"]),
        "enum": lambda: draw.sample(VALUES, 5),
        "const": lambda: draw.choice(VALUES),
        "not": part,
        **dict.fromkeys(["anyOf", "oneOf", "allOf"], parts),
    }
    kind = draw.choice(TYPES)
    schema = {"type": kind} if draw.random() < 0.75 else {}
    schema |= {name: make() for name, make in by_type.get(kind, {}).items() if draw.random() < 0.4}
    return schema | {name: make() for name, make in general.items() if draw.random() < 0.08}
