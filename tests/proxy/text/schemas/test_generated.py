"""What pydantic and zod generate is accepted, and random answers to it are valid."""

import json
from typing import Annotated

import jsonschema
import pydantic
import pytest

from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.schemas import formats, schema_part
from support.schemas.pydantic_types import TYPES, model_of
from support.schemas.walks import allows, answers, compiled

SETS = {"set", "int_set"}
# Their schemas allow strings that the types do not.
STRICTER_THAN_THEIR_SCHEMAS = {"decimal", "money", "byte_size"}

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
SAFE = 2**53 - 1


def text(pattern: str, **more) -> dict:
    return {**TEXT, "pattern": pattern, **more}


def record(keys: dict, **more) -> dict:
    return {"type": "object", "propertyNames": keys, "additionalProperties": NUMBER, **more}


def tagged(tag: str) -> dict:
    return {"type": "object", "properties": {"kind": {"const": tag}}, "required": ["kind"]}


def assert_valid(schema: dict, texts: list[str]) -> None:
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    validator = jsonschema.validators.validator_for(schema)(schema, format_checker=checker)
    assert texts
    for one in texts:
        validator.validate(json.loads(one))


@pytest.mark.parametrize("name", sorted(TYPES.keys() - SETS))
def test_pydantics_types(name):
    model = model_of(TYPES[name])
    schema = model.model_json_schema()
    texts = answers(compiled(schema_part(schema)), 12)
    assert_valid(schema, texts)
    for one in () if name in STRICTER_THAN_THEIR_SCHEMAS else texts:
        model.model_validate_json(one)


@pytest.mark.parametrize("name", sorted(SETS))
def test_a_set_of_any_values_is_refused_with_advice(name):
    with pytest.raises(InvalidRequest, match=r"`uniqueItems` at #/properties/value .* use a list"):
        schema_part(model_of(TYPES[name]).model_json_schema())


@pytest.mark.parametrize(
    ("schema", "usual"),
    [
        ({"type": "integer", "minimum": -SAFE, "maximum": SAFE}, [0, -SAFE, SAFE]),
        (record(TEXT), [{}, {"a b": 1, "": 2.5}]),
        (record({"enum": ["a", "b"]}, required=["a", "b"]), [{"a": 1, "b": 2}]),
        (record({"enum": ["a", "b"]}), [{}, {"b": 2}]),
        (record(text("^[a-z]+$", maxLength=32)), [{"abc": 1, "z": 2}]),
        (record(TEXT, properties={"id": TEXT}, required=["id"]), [{"id": "x", "i": 1, "ids": 2}]),
        ({"oneOf": [tagged("a"), tagged("b")]}, [{"kind": "a"}, {"kind": "b", "x": 1}]),
        ({"oneOf": [TEXT, NUMBER, {"type": "array"}]}, ["a", 1, []]),
        ({"oneOf": [text("^a"), text("^b")]}, ["ab", "ba"]),
        ({"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}]),
        ({"anyOf": [{"not": {}}, TEXT]}, ["a"]),
        ({"type": "array", "prefixItems": [TEXT, NUMBER], "items": False}, [["a", 1]]),
        (
            {
                "$schema": "http://json-schema.org/draft-07/schema#",
                "type": "array",
                "items": [TEXT],
                "additionalItems": NUMBER,
            },
            [["a", 1, 2]],
        ),
        ({"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True}, [[], [3, 1]]),
        ({"type": "array", "items": {"enum": [*"abcdefgh"]}, "uniqueItems": True}, [["b", "h"]]),
        ({"anyOf": [NUMBER, {"type": "array", "items": {"$ref": "#"}}]}, [[1, [[2]]]]),
        (
            {"$defs": {"a": {"$anchor": "x", **TEXT}}, "type": "array", "items": {"$ref": "#x"}},
            [["a"]],
        ),
        (
            {
                "$id": "urn:a",
                "$defs": {"b": {"$id": "urn:b", **TEXT}},
                "allOf": [{"$ref": "urn:b"}],
            },
            ["a"],
        ),
        (text(r"^(?!\.)(?!.*\.\.)[\w.+-]*\w@([a-z]+\.)+[a-z]{2,}$", format="email"), ["a.b@c.de"]),
        (text(r"^(?=.*[A-Z])(?=.*\d).{8,64}$"), ["passWord1"]),
        (text(r"^(?=.{1,253}$)[a-z]{1,63}(\.[a-z]{1,63})*$", format="hostname"), ["a.example"]),
        (text(r"^P(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+S)?)?$"), ["P1YT2S"]),
        (text(r"^(?!^[-+.]*$)[+-]?(?=[\d.]{1,7}$)\d{0,4}\.?\d{0,2}$"), ["-12.5", "7"]),
        (text("^$|^[a-z]{2}$", format="made-up"), ["", "en"]),
        (text(r"(?i)^yes\b"), ["YES", "yes, sir"]),
    ],
    ids=lambda value: json.dumps(value)[:50] if isinstance(value, dict) else "",
)
def test_shapes_like_zods(schema, usual):
    start = compiled(schema_part(schema))
    assert [value for value in usual if not allows(start, value)] == []
    assert_valid(schema, [one for one in answers(start, 20) if one.isascii()])


@pytest.mark.parametrize(
    ("name", "kind", "usual"),
    [
        ("date", "date", ["2024-02-29", "2000-02-29", "0900-12-31"]),
        ("date-time", "datetime", ["2025-01-31T23:59:59.123Z", "1999-06-30T00:00:00+05:30"]),
        ("duration", "timedelta", ["P1Y2M3DT4H5M6S", "PT90M", "P2W"]),
        ("uri", "url", ["https://a.example:8080/b%20c?d=e#f", "mailto:a@b.c", "s3://my-b/k"]),
        (
            "uri",
            "url",
            ["http://localhost", "postgres://u:p@10.0.0.1/db", "http://b.s3.us-east-1.a.io"],
        ),
        ("email", None, ["first.o'neil+tag@mail.example-1.co.uk", "a.b.c.d@x.io"]),
        ("ipv6", "ipv6", ["::", "2001:db8::1", "1:2:3:4:5:6:7:8"]),
        ("ipvanynetwork", pydantic.IPvAnyNetwork, ["10.16.0.0/12", "2001:db8::/32"]),
        ("ipvanyinterface", pydantic.IPvAnyInterface, ["10.1.2.3/8", "::1/128"]),
        ("base64url", pydantic.Base64UrlBytes, ["aGk=", "-_8="]),
        ("uuid7", Annotated[pydantic.UUID7, ""], ["018f3c1e-7b2a-7c3d-9e4f-0123456789ab"]),
        ("regex", "regex", [r"^(\d{3}|[a-z_]+)-\w*$"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formats_keep_the_usual_values(name, kind, usual):
    start = compiled(schema_part({**TEXT, "format": name}))
    assert [value for value in usual if not allows(start, value)] == []
    for one in answers(start, 40):
        pydantic.TypeAdapter(TYPES.get(kind, kind or str)).validate_json(one)


def test_every_format_compiles_also_beside_a_length():
    for name in formats.PATTERNS:
        schema = {**TEXT, "format": name, "minLength": 2, "maxLength": 200}
        assert_valid(schema, answers(compiled(schema_part(schema)), 4))
