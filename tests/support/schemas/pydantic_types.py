"""Common pydantic types, each as the one field of a model."""

import datetime as dt
import enum
import ipaddress
import pathlib
import re
import uuid
from collections import deque
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple

import pydantic as p
from pydantic import BaseModel, Field
from typing_extensions import TypedDict


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    good: bool


class Circle(BaseModel):
    shape: Literal["circle"] = "circle"
    radius: float = 1


class Square(BaseModel):
    shape: Literal["square"] = "square"
    side: float = 1


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []


class Point(NamedTuple):
    x: int
    y: int


class Film(TypedDict):
    title: str
    year: int


TYPES = {
    "str": Annotated[str, Field(min_length=2, max_length=20)],
    "pattern": Annotated[str, Field(pattern=r"^[A-Z]{2}-\d{4}$")],
    "int": Annotated[int, Field(ge=1, le=5)],
    "float": Annotated[float, Field(gt=0, lt=1)],
    "multiple": Annotated[int, Field(multiple_of=5)],
    "bool": bool,
    "optional": str | None,
    "union": int | str | list[int],
    "literal": Literal["a", 1, None],
    "enum": Colour,
    "int_enum": Level,
    "any": Any,
    "list": Annotated[list[str], Field(min_length=1, max_length=3)],
    "deque": deque[int],
    "tuple": tuple[int, str],
    "open_tuple": tuple[int, ...],
    "named_tuple": Point,
    "set": set[str],
    "int_set": frozenset[int],
    "enum_set": set[Colour],
    "dict": dict[str, int],
    "enum_keys": dict[Colour, int],
    "pattern_keys": dict[Annotated[str, Field(pattern="^[a-z]+$")], int],
    "short_keys": dict[Annotated[str, Field(max_length=3)], int],
    "uuid_keys": dict[uuid.UUID, bool],
    "typed_dict": Film,
    "nested": list[Cat],
    "models": Cat | Dog,
    "discriminated": Annotated[Cat | Dog, Field(discriminator="kind")],
    "default_tags": Annotated[Circle | Square, Field(discriminator="shape")],
    "recursive": Tree,
    "json_value": p.JsonValue,
    "bytes": bytes,
    "base64": p.Base64Bytes,
    "secret": p.SecretStr,
    "decimal": Decimal,
    "money": Annotated[Decimal, Field(max_digits=6, decimal_places=2)],
    "fraction": Fraction,
    "path": pathlib.Path,
    "regex": re.Pattern,
    "uuid": uuid.UUID,
    "uuid4": p.UUID4,
    "date": dt.date,
    "datetime": dt.datetime,
    "time": dt.time,
    "timedelta": dt.timedelta,
    "url": p.AnyUrl,
    "http_url": p.HttpUrl,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "any_ip": p.IPvAnyAddress,
    "network": ipaddress.IPv4Network,
    "byte_size": p.ByteSize,
}


def model_of(kind: Any) -> type[BaseModel]:
    return p.create_model("Answer", value=(kind, ...))
