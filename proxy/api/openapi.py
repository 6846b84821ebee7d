"""Describes the msgspec bodies in the OpenAPI document, which FastAPI cannot see."""

from typing import Any

import msgspec
from fastapi import FastAPI

from kvrelay.common.config import ApiConfig
from kvrelay.proxy.api.bodies import ErrorBody
from kvrelay.proxy.api.errors import AnthropicErrorBody, speaks_anthropic
from kvrelay.proxy.api.unsupported import UNSUPPORTED, Neutral
from kvrelay.proxy.http.access import Access

_REFERENCE = "#/components/schemas/{name}"


def reference(kind: type) -> dict[str, str]:
    """The schema that points to a type's. The document must `include` the type, or name it."""
    return {"$ref": _REFERENCE.format(name=kind.__name__)}


class Schemas:
    """Collects the types that routes name, and adds them when the document is first asked for."""

    def __init__(self, app: FastAPI, config: ApiConfig, access: Access) -> None:
        self._access = access
        self._generate = app.openapi
        self._config = config
        self._types: list[type] = []
        self._refused = dict(UNSUPPORTED)
        self._error = {"description": "In OpenAI's shape.", "content": self._content(ErrorBody)}
        content = self._content(AnthropicErrorBody)
        self._anthropic_error = {"description": "In Anthropic's shape.", "content": content}

    def operation(
        self, request: type | None, response: type | None, *, streams: bool = False
    ) -> dict[str, Any]:
        """The keyword arguments of `add_api_route` that describe a route's bodies."""
        content = self._content(response) if response else {"application/json": {"schema": {}}}
        if streams:
            content["text/event-stream"] = {"schema": {}}
        extra = request and {"requestBody": {"required": True, "content": self._content(request)}}
        return {"responses": {200: {"content": content}}, "openapi_extra": extra}

    def refuses(self, request: type, fields: Neutral) -> None:
        """Describe a dialect's own table of unsupported fields."""
        self._refused[request] = fields

    def include(self, *kinds: type) -> None:
        """Describe types that a body holds only as free-form JSON."""
        self._types += kinds

    def document(self) -> dict[str, Any]:
        document = self._generate()
        _, schemas = msgspec.json.schema_components(self._types, ref_template=_REFERENCE)
        for kind, fields in self._refused.items():
            schemas[kind.__name__]["properties"] |= {
                name: {"enum": [*neutral, None], "description": "Not supported."}
                for name, neutral in fields.items()
            }
        for name, schema in schemas.items():
            if name.endswith("Request"):
                schema["properties"]["model"] = {
                    "enum": [*self._config.served_model_names, "", None]
                }
        schemas["TokenizeRequest"]["oneOf"] = [
            {"required": [name], "properties": {name: {"type": kind}}}
            for name, kind in (("prompt", "string"), ("messages", "array"))
        ]
        components = document.setdefault("components", {})
        components.setdefault("schemas", {}).update(schemas)
        if any(map(self._access.guards, document["paths"])):
            components["securitySchemes"] = {
                "apiKey": {"type": "http", "scheme": "bearer"},
                "apiKeyHeader": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            }
        for path, operations in document["paths"].items():
            error = self._anthropic_error if speaks_anthropic(path, {}) else self._error
            for operation in operations.values():
                # Routes added later too answer a bad value with a 400, whatever FastAPI assumes.
                operation["responses"].pop("422", None)
                operation["responses"] |= {"4XX": error, "503": error}
                if self._access.guards(path):
                    operation["security"] = [{"apiKey": []}, {"apiKeyHeader": []}]
        return document

    def _content(self, kind: type) -> dict[str, Any]:
        self._types.append(kind)
        return {"application/json": {"schema": reference(kind)}}
