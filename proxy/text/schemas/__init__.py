"""Turns a JSON schema into a part of an llguidance grammar."""

from typing import Any


def schema_part(
    schema: dict[str, Any], *, whitespace: str | None = None, lenient: bool = False
) -> dict[str, Any]:
    """Unless `whitespace` gives a pattern, the only free space is one after `,` and `:`.

    Given the freedom, a small model writes blank lines until it runs out of tokens.
    """
    options: dict[str, Any] = {"lenient": lenient, "coerce_one_of": lenient}
    if whitespace is None:
        options |= {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    else:
        options["whitespace_pattern"] = whitespace
    return {"json_schema": {**schema, "x-guidance": options}}
