"""A schema is refused at once, or all its answers can be finished and are valid."""

import itertools
import json
import math
import random
import re
from collections import Counter
from fractions import Fraction

import jsonschema
import pytest

from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.schemas import Budget, exact_schema, json_part, schema_part
from kvrelay.proxy.text.schemas.formats import AT_ODD_LENGTHS
from support.schemas.random_schemas import random_pattern, random_schema
from support.schemas.walks import (
    DeadEnd,
    Refused,
    allows,
    allows_text,
    answers,
    compiled,
    may_count_a_key_twice,
)


def as_javascript(pattern: str) -> re.Pattern:
    return re.compile(re.sub(r"\$", r"\\Z", pattern), re.ASCII)


def check_pattern(validator, pattern, value, schema):
    if isinstance(value, str) and not as_javascript(pattern).search(value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {"pattern": check_pattern}
)


def holding(value: dict, required: bool = True, **more) -> dict:
    return {"type": "object", "properties": {"x": value}, "required": ["x"] * required, **more}


def test_random_schemas():
    outcomes = Counter()
    for seed in range(400):
        schema = random_schema(random.Random(seed))
        answers(compiled(schema_part(schema, lenient=True)), 2, seed)
        try:
            start = compiled(schema_part(schema))
        except InvalidRequest as error:
            assert "#" in str(error)
            outcomes["refused"] += 1
            continue
        for text in answers(start, 4, seed):
            if not may_count_a_key_twice(schema, text):
                Validator(schema).validate(json.loads(text))
                outcomes["valid"] += 1
    assert outcomes["valid"] > 800 and outcomes["refused"] < 180


def test_a_random_schema_that_llguidance_serves_as_written_is_accepted():
    served = 0
    for seed in range(1500):
        schema = random_schema(random.Random(seed))
        try:
            texts = answers(compiled(json_part(schema)), 2, seed)
        except (Refused, DeadEnd):
            continue
        if texts and all(Validator(schema).is_valid(json.loads(text)) for text in texts):
            compiled(schema_part(schema))
            served += 1
    assert served > 500


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"minProperties": 2}, '{"a":1,"b":2}', '{"a":1}'),
        ({"properties": {"a": False}, "minProperties": 2}, '{"b":1,"c":2}', '{"a":1,"b":2}'),
        (holding({}, minProperties=3), '{"x":1,"a":1,"b":2}', '{"x":1,"a":1}'),
        (holding({"enum": []}, False, minProperties=1), '{"a":1}', '{"x":1}'),
        (
            holding({"type": "integer", "minimum": 2, "maximum": 1}, False, minProperties=1),
            '{"a":1}',
            "{}",
        ),
        ({"multipleOf": 0.12345678}, "0.24691356", "0.24691357"),
        ({"multipleOf": 12.345678}, "24.691356", "24.691357"),
        ({"multipleOf": 1234.5678, "minimum": 0, "maximum": 2e4}, "2469.1356", "2469.1357"),
        ({"multipleOf": 1 / 512, "minimum": 0, "maximum": 0.01}, "0.001953125", "0.002"),
        ({"multipleOf": 1e-8}, "0.00000001", "0.000000001"),
        ({"multipleOf": 1e-10}, "0.0000000001", "0.00000000001"),
        ({"type": "integer", "minimum": 0, "multipleOf": 3_600_000}, "7200000", "7200001"),
        ({"const": 2**63 - 1}, str(2**63 - 1), str(2**63)),
        ({"enum": [6.022e23]}, "6022" + "0" * 20, "6022" + "0" * 19),
        ({"enum": [1.6e-19]}, f"{1.6e-19:.20f}", "0"),
        ({"pattern": r"^\[[^]]*\]$"}, '"[ab]"', '"[a]]"'),
        ({"pattern": "^[]a]+$"}, '"a]"', '"b"'),
        ({"pattern": "(?U)^a+$"}, '"aa"', '"b"'),
        ({"pattern": "(?R)^(?P<a.b[0]>a)$"}, '"a"', '"b"'),
        ({"pattern": "(?x)^a +$"}, '"aa"', '"a "'),
        ({"pattern": "^a{2}{3}$"}, '"aaaaaa"', '"aaaa"'),
        ({"pattern": "^[a-z&&[^aeiou]]$"}, '"b"', '"a"'),
        ({"pattern": r"^\p{sc=Greek}\P{Greek}$"}, '"\u03c4a"', '"aa"'),
        ({"type": "string", "contentEncoding": None}, '"a"', "1"),
        ({"contentEncoding": "jwt", "maxLength": 1}, '"a"', '"ab"'),
        ({"contentEncoding": "base64", "minLength": 1, "maxLength": 3}, '"a"', '"YQ=="'),
        ({"contentEncoding": "base64", "format": "date"}, '"2020-01-01"', '"YQ=="'),
        ({"contentEncoding": "base64", "pattern": "^data:"}, '"data:,a"', '"YQ=="'),
    ],
    ids=str,
)
def test_rewriting_keeps_what_llguidance_serves_as_written(schema, allowed, forbidden):
    for part in (json_part(schema), schema_part(schema)):
        start = compiled(part)
        assert allows_text(start, allowed) and not allows_text(start, forbidden)


@pytest.mark.parametrize("name", ["time", "date-time", "duration", "email", "hostname", "uri"])
def test_a_format_has_every_length_that_llguidance_serves_as_written(name):
    edges = [n for one in AT_ODD_LENGTHS[name][:2] for n in (one - 1, one, one + 1) if n > 0]
    limits = [{"minLength": n} for n in (*edges, 39, 47, 90)] + [{"maxLength": n} for n in range(8)]
    checker, served = Validator.FORMAT_CHECKER, 0
    for limit in limits:
        schema = {"type": "string", "format": name, **limit}
        try:
            compiled(json_part(schema))
        except Refused:
            continue
        texts = answers(compiled(schema_part(schema)), 3)
        served += bool(texts)
        for text in texts:
            Validator(schema, format_checker=checker).validate(json.loads(text))
    assert served >= 4


@pytest.mark.parametrize(("length", "encoded"), [(4, True), (80, True), (81, False), (500, False)])
def test_an_encoding_gives_way_only_to_a_length_that_llguidance_would_refuse(length, encoded):
    start = compiled(schema_part({"contentEncoding": "base64", "minLength": length}))
    assert allows(start, "A" * 500) and allows(start, "!" * 500) != encoded


def test_rusts_classes_and_counts_allow_what_they_do_as_written():
    texts = ["".join(one) for size in range(5) for one in itertools.product("abC", repeat=size)]
    draw, compared = random.Random(0), 0

    def members(depth: int) -> str:
        own = draw.choice(["", "^"]) + draw.choice(["a", "ab", "a-c", "bC", "[:alpha:]"])
        nested = (members(depth - 1) for _ in range(draw.randint(0, depth)))
        return f"[{own}{''.join(f'&&{one}' + draw.choice(['', 'a']) for one in nested)}]"

    for _ in range(200):
        counts = draw.choices(["*", "+", "{2}", "{1,2}", "+?"], k=draw.randint(0, 3))
        schema = {"pattern": f"{draw.choice(['', '(?i)'])}^{members(2)}{''.join(counts)}$"}
        starts = [compiled(json_part(schema)), compiled(schema_part(schema))]
        written, rewritten = ([one for one in texts if allows(start, one)] for start in starts)
        assert written == rewritten, schema
        compared += bool(written)
    assert compared > 100


def test_the_multiples_of_a_large_step_are_listed_between_bounds():
    day, first = 86_400_000, 18_519
    schema = {"type": "integer", "multipleOf": day, "minimum": 16 * 10**11, "maximum": 19 * 10**11}
    start = compiled(schema_part(schema))
    allowed = [allows(start, one) for one in (first * day, first * day + 1, (first - 1) * day)]
    assert allowed == [True, False, False]
    with pytest.raises(InvalidRequest, match=r"`multipleOf` at # .* at most 4096 multiples"):
        schema_part(schema | {"minimum": 0})
    with pytest.raises(InvalidRequest, match="no answer fits"):
        schema_part(schema | {"minimum": 1, "maximum": day - 1})


@pytest.mark.long
def test_a_fine_step_gives_only_its_multiples_or_is_one_that_llguidance_cannot_read():
    draw, outcomes = random.Random(0), Counter()
    for _ in range(40):
        decimals = draw.randint(2, 8)
        step = Fraction(draw.randint(1, min(3 * 10**8, 99 * 10**decimals)), 10**decimals)
        bounds = draw.choice([{}, {"minimum": 0}, {"minimum": -(2**53), "maximum": 2**53}])
        schema = {"type": "number", "multipleOf": float(step), **bounds}
        try:
            texts = answers(compiled(schema_part(schema)), 3)
        except InvalidRequest:
            outcomes["refused"] += 1
            with pytest.raises(Refused, match="too many digits"):
                compiled(json_part(schema))
            texts = answers(
                compiled(schema_part(schema | {"minimum": 0, "maximum": float(step * 50)})), 3
            )
        outcomes["answers"] += len(texts)
        assert all(Fraction(text) % step == 0 for text in texts), step
    assert outcomes["answers"] > 80 and outcomes["refused"] > 3


def test_a_listed_number_is_accepted_if_and_only_if_it_comes_out_the_same():
    draw, outcomes = random.Random(0), Counter()
    numbers = [0.0012345678901234567, 1.5e-18, -2e18, 9.11e-22, 5e-324, 1e308, 2**53 + 1, 2**63]
    for _ in range(1000):
        digits = f"{draw.uniform(-10, 10):.{draw.choice([0, 2, 8, 16])}f}"
        number = float(f"{digits}e{draw.randint(-30, 30)}")
        numbers += [number, int(number), int(Fraction(repr(number)))]
    for number in set(map(repr, numbers)):
        schema = {"const": json.loads(number)}
        (text,) = answers(compiled(json_part(schema)), 1)
        same = Fraction(text) == Fraction(number)
        outcomes[same] += 1
        if same:
            assert answers(compiled(schema_part(schema)), 1) == [text]
        else:
            with pytest.raises(InvalidRequest, match="`const` at # cannot"):
                schema_part(schema)
    assert outcomes[True] > 1000 and outcomes[False] > 100


@pytest.mark.parametrize("number", [-(2**63), 1 - 2**63, -(2.0**63), 10**400], ids="abcd")
def test_a_listed_number_that_llguidance_cannot_read_is_refused(number):
    with pytest.raises(InvalidRequest, match="`enum` at # cannot"):
        schema_part({"enum": [number]})


def test_a_bound_of_many_digits_keeps_out_the_next_double():
    draw = random.Random(0)
    for _ in range(300):
        bound = draw.uniform(-10, 10) * 10 ** draw.randint(0, 12)
        for keyword, outward in (("minimum", -1), ("maximum", 1)):
            start = compiled(schema_part({"type": "number", keyword: bound}))
            assert not allows(start, math.nextafter(bound, outward * math.inf)), (keyword, bound)
            assert allows(start, round(bound) - 2 * outward)


def test_a_property_that_must_differ():
    start = compiled(schema_part({"pattern": r"^\p{sc!=Greek}$"}))
    assert allows(start, "a") and not allows(start, "\u03c4")


def test_javascripts_class_of_any_character():
    start = compiled(schema_part({"pattern": "^[^][ab]$"}))
    assert allows(start, "]a") and not allows(start, "a")


def test_random_patterns_allow_what_a_search_finds():
    texts = ["".join(one) for size in range(5) for one in itertools.product("ab-", repeat=size)]
    draw = random.Random(0)
    for _ in range(200):
        pattern = f"^({random_pattern(draw)})"
        expected = [text for text in texts if as_javascript(pattern).search(text)]
        try:
            start = compiled(schema_part({"type": "string", "pattern": pattern}))
        except (InvalidRequest, Refused):
            assert not expected, pattern
        else:
            assert [text for text in texts if allows(start, text)] == expected, pattern


def allows_number(start, number: Fraction, padded: bool) -> bool:
    """llguidance may want as many decimals as `multipleOf` has."""
    shortest = str(float(number) if number % 1 else number)
    return allows_text(start, shortest) or (padded and allows_text(start, f"{float(number):.2f}"))


def test_ranges_allow_exactly_their_numbers():
    draw = random.Random(0)
    grid = [Fraction(n, 100) for n in (*range(-130, 131, 5), 1, -1, 29, 99, -99, 1000, 1234)]
    for _ in range(150):
        low, high = sorted(draw.sample(grid, 2))
        names = [draw.choice([f"m{end}imum", f"exclusiveM{end}imum", "_"]) for end in ("in", "ax")]
        step = draw.choice([None, None, Fraction(1, 10), Fraction(1, 4)])
        schema = {"type": "number", **dict(zip(names, map(float, (low, high)), strict=True))}
        inside = [one for one in grid if Validator(schema).is_valid(float(one))]
        expected = [one for one in inside if not step or one % step == 0]
        if expected:
            start = compiled(schema_part(schema | ({"multipleOf": float(step)} if step else {})))
            found = [one for one in grid if allows_number(start, one, padded=bool(step))]
            assert found == expected, (schema, step)


@pytest.mark.parametrize(
    "dead",
    [
        {"type": "integer", "minimum": 0.2, "maximum": 0.8},
        {"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 0.2, "multipleOf": 0.1},
        {"type": "string", "pattern": "^(aa)+$", "minLength": 3, "maxLength": 3},
        {"type": "string", "pattern": "^(?!a)a"},
        {"type": "string", "enum": [1]},
        {"type": "array", "items": False, "minItems": 1},
        {"type": "array", "items": {"type": "boolean"}, "minItems": 3, "uniqueItems": True},
        {"type": "object", "required": ["b"], "additionalProperties": False},
        {"type": "object", "required": ["b"], "propertyNames": {"pattern": "^a"}},
        holding({"$ref": "#/properties/x"}),
        {"type": "array", "minItems": 1, "allOf": [{"items": {"$ref": "#/properties/x"}}]},
    ],
    ids=json.dumps,
)
def test_a_dead_end_is_left_out_or_refused_with_its_place(dead):
    with pytest.raises(InvalidRequest, match=r"no answer fits the schema.* #/properties/x"):
        schema_part(holding(dead))
    optional = holding(dead, required=False, additionalProperties=False)
    assert set(answers(compiled(schema_part(optional)), 10)) == {"{}"}
    assert answers(compiled(schema_part(holding(dead), lenient=True)), 10)


def test_no_comma_comes_when_no_key_is_left():
    schema = holding({"const": 1}, patternProperties={"^x$": {}}, additionalProperties=False)
    assert set(answers(compiled(schema_part(schema)), 20)) == {'{"x":1}', '{"x": 1}'}


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("pattern", r"(a)\1"),
        ("pattern", "(?<!a)b"),
        ("pattern", "[a"),
        pytest.param("pattern", "a" + "{1}" * 2000, id="counts on counts"),
        pytest.param("pattern", "[a&&" * 2000, id="classes in classes"),
        ("pattern", r"\p{Nothing}"),
        ("pattern", "^(?!.*a.{20}$)"),
        ("format", "jwt"),
        ("type", "str"),
        ("required", True),
        ("minItems", "2"),
        ("multipleOf", 0),
        ("minimum", 1e30),
        pytest.param("exclusiveMinimum", 10**400, id="past a double"),
        ("uniqueItems", True),
        ("contains", {}),
        ("multipleOf", 1 / 512),
        ("multipleOf", 0.07),
        ("patternProperties", {"(?<=a)b": {}}),
        ("dependentRequired", {"a": ["b"]}),
        ("not", {"maxLength": 1}),
        ("oneOf", [{"minLength": 1}, {"maxLength": 9}]),
        ("$ref", "#/$defs/missing"),
        ("$ref", "#/properties/x"),
    ],
    ids=str,
)
def test_a_keyword_is_refused_with_its_place_or_alone_is_skipped(keyword, value):
    schema = holding({keyword: value, "maxLength": 3})
    with pytest.raises(InvalidRequest, match=re.escape(f"`{keyword}` at #/properties/x cannot")):
        schema_part(schema)
    start = compiled(schema_part(schema, lenient=True))
    assert [allows(start, one) for one in ({"x": "abc"}, {"x": "abcd"}, {})] == [True, False, False]


def test_a_lenient_format_gives_way_to_a_pattern_that_contradicts_it():
    schema = {"type": "string", "format": "time", "pattern": r"^\d\d:\d\d$"}
    assert allows(compiled(schema_part(schema, lenient=True)), "12:30")
    with pytest.raises(Refused, match="Unsatisfiable"):
        compiled(schema_part(schema))


def test_a_lenient_pattern_outranks_a_long_minimum_length():
    start = compiled(schema_part({"pattern": r"\S", "minLength": 500}, lenient=True))
    assert (allows(start, " a"), allows(start, " ")) == (True, False)


def chained(count: int) -> dict:
    parts = {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(count)}
    return {"$ref": "#/$defs/0", "$defs": {**parts, str(count): {"anyOf": [{}, {"minimum": 1}]}}}


@pytest.mark.parametrize(
    "schema",
    [
        {
            "allOf": [
                {"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)
            ]
        },
        {"oneOf": [{"type": "integer", "minimum": i, "maximum": i} for i in range(3000)]},
        {"properties": {str(i): {"pattern": f"^(?!.*a.{{7}}{i}$)"} for i in range(3000)}},
        {"enum": ["a" * 100], "pattern": "^(a?|b?){90}c"},
        chained(40),
        chained(2000),
    ],
    ids=["product", "pairs", "automata", "backtracking", "doubling", "chain"],
)
def test_a_costly_schema_runs_out_of_its_budget(schema):
    with pytest.raises(InvalidRequest, match="too complex"):
        exact_schema(schema, lenient=False, budget=Budget(0.05))


def test_a_short_schema_cannot_become_a_huge_grammar():
    schema = {"const": "x" * 100_000, "anyOf": [{"minLength": i} for i in range(1000)]}
    with pytest.raises(InvalidRequest, match="too complex"):
        schema_part(schema)


def test_large_ordinary_schemas_stay_small():
    options = [holding({"const": i}) for i in range(300)]
    dates = {f"day{i}": {"type": "string", "format": "date-time"} for i in range(300)}
    for schema, value in [
        ({"oneOf": options}, {"x": 299}),
        ({"oneOf": [{"const": i, "title": "A"} for i in range(1000)]}, 999),
        ({"enum": [f"v{i}" for i in range(5000)]}, "v4999"),
        ({"type": "object", "properties": dates}, {"day9": "2020-01-01T00:00:00Z"}),
    ]:
        part = schema_part(schema)
        assert len(json.dumps(part)) < 100_000 and allows(compiled(part), value)
