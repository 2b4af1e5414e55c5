"""Builds `/openapi.json` from the route table, and from the types that parse the request bodies."""

import re
from functools import cache
from typing import Any

from msgspec import Struct
from msgspec.json import schema_components
from msgspec.structs import fields

from baton_router.api.route import HttpRoute
from baton_router.input.request import SAMPLING_RANGES, SamplingOptions
from baton_router.input.validation import MAX_SAMPLES

_PATH_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")  # aiohttp's, whose name a regex may follow
_KEY_NOTE = {"description": "Needed only with --api-key."}
_SECURITY_SCHEMES = {
    "key": {"type": "http", "scheme": "bearer", **_KEY_NOTE},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key", **_KEY_NOTE},
}


@cache
def openapi_document(routes: tuple[HttpRoute, ...], version: str) -> dict[str, Any]:
    schemas = _SchemaRegistry()
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        path = _PATH_PARAMETER.sub(r"{\1}", route.path)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": version},
        "paths": paths,
        "components": {"schemas": schemas.components(routes), "securitySchemes": _SECURITY_SCHEMES},
        "security": [{"key": []}, {"x-api-key": []}, {}],
    }


def _operation(route: HttpRoute, schemas: "_SchemaRegistry") -> dict[str, Any]:
    success: dict[str, Any] = {"description": "Success"}
    if route.response:
        success |= _json_content(schemas.add(route.response))
    if any("stream" in struct.__struct_fields__ for struct in route.body):
        success["content"]["text/event-stream"] = {}
    failure = {"description": "An error", **_json_content(schemas.add(route.errors.body_type))}
    operation: dict[str, Any] = {"summary": route.handler.__doc__ or route.endpoint}
    operation["responses"] = {"200": success, "default": failure}
    if route.body:
        body = {"allOf": list(map(schemas.add, route.body))}
        if route.optional_body:
            extended = {"allOf": list(map(schemas.add, route.body + route.optional_body))}
            body = {"anyOf": [body, extended]}
        operation["requestBody"] = {"required": True, **_json_content(body)}
    if names := _PATH_PARAMETER.findall(route.path):
        parameter = {"in": "path", "required": True, "schema": {"type": "string"}}
        operation["parameters"] = [{"name": name, **parameter} for name in names]
    return operation | ({} if route.needs_key else {"security": []})


def _json_content(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


class _SchemaRegistry:
    """Collects the named schemas that go under the document's `components`."""

    def __init__(self) -> None:
        self._named: dict[str, Any] = {}

    def add(self, kind: Any) -> dict[str, Any]:
        """Returns a type's schema, and registers the structs in it."""
        if isinstance(kind, tuple):  # msgspec has no unions of untagged structs.
            return {"anyOf": list(map(self.add, kind))}
        if isinstance(kind, list):
            return {"type": "array", "items": self.add(tuple(kind))}
        (schema,), named = schema_components([kind], ref_template="#/components/schemas/{name}")
        self._named = named | self._named
        return schema

    def components(self, routes: tuple[HttpRoute, ...]) -> dict[str, Any]:
        """Returns the named schemas, with the rules that validation adds to their types."""
        for route in routes:
            for (struct, name), kind in route.nested_types.items():
                self._properties(struct)[name] = self.add(kind)
            for (struct, name), values in route.enums.items():
                self._properties(struct)[name]["enum"] = values
        self._add_ranges(SamplingOptions)
        return self._named

    def _add_ranges(self, struct: type[Struct]) -> None:
        """Adds the limits of the sampling options to `struct` and to its subclasses."""
        ranges = SAMPLING_RANGES | {"n": (1, MAX_SAMPLES)}
        for field in fields(struct):
            if field.name in ranges and struct.__name__ in self._named:
                low, high = ranges[field.name]
                self._properties(struct)[field.encode_name].update(minimum=low, maximum=high)
        for subclass in struct.__subclasses__():
            self._add_ranges(subclass)

    def _properties(self, struct: type[Struct]) -> dict[str, Any]:
        self.add(struct)
        properties: dict[str, Any] = self._named[struct.__name__]["properties"]
        return properties
