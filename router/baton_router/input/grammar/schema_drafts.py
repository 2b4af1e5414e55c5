"""Reads a JSON schema of any draft into one form of draft 2020-12.

That form has only the keywords that constrain a value, and each has a value of the right type.
`type` is a list, an `enum` holds no array or object, and every `$ref` is `#/$defs/NUMBER`.
"""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from baton_common.grammar import GrammarError
from baton_router.input.grammar.string_formats import CHECKED_FORMATS, ENFORCED_FORMATS

Keywords = dict[str, Any]
Schema = Keywords | bool

_TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
_ROOT_URI = "https://schema.invalid/"  # the base of a schema that has no `$id`; it is never fetched
_OLD_DRAFT = re.compile(r"draft-0[3-7]")
_REFERENCES = "$ref", "$dynamicRef", "$recursiveRef"

_SUBSCHEMAS = {"not", "if", "then", "else", "items", "contains", "unevaluatedItems"}
_SUBSCHEMAS |= {"additionalProperties", "propertyNames", "unevaluatedProperties"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_COUNTS = {
    end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")
}


def read_schema(source: str) -> Keywords:
    """Returns the schema in this module's form. Raises `GrammarError` if it is malformed."""
    try:
        return _SchemaReader(json.loads(source)).read()
    except GrammarError:
        raise
    except ValueError as error:  # The JSON or a URI in it is malformed.
        raise GrammarError(str(error)) from None


def in_place_subschemas(schema: Keywords, root: Keywords) -> Iterator[Keywords]:
    """Yields the subschemas that apply to the same value as `schema`."""
    found = [schema.get(keyword) for keyword in ("not", "if", "then", "else")]
    found += [each for keyword in ("allOf", "anyOf", "oneOf") for each in schema.get(keyword, ())]
    found += schema.get("dependentSchemas", {}).values()
    if "$ref" in schema:
        found.append(target_of(schema["$ref"], root))
    return (each for each in found if isinstance(each, dict))


def target_of(reference: str, root: Keywords) -> Schema:
    target: Schema = root["$defs"][reference.removeprefix("#/$defs/")]
    return target


class _SchemaReader:
    def __init__(self, document: Any) -> None:
        self._document = document
        self._draft = str(document.get("$schema", "")) if isinstance(document, dict) else ""
        self._by_uri: dict[str, Any] = {_ROOT_URI: document}
        self._bases: dict[int, str] = {}  # the base URI of each object, by its identity
        self._numbers: dict[int, int] = {}  # the place of each target in `_targets`
        self._targets: list[Any] = []

    def read(self) -> Keywords:
        self._index()
        root = {"allOf": [self._schema(self._document, "the schema")]}
        # Reading a target may append further ones, which this loop then reaches.
        definitions = {
            str(number): self._schema(target, "the target of a `$ref`")
            for number, target in enumerate(self._targets)
        }
        document: Keywords = {**root, "$defs": definitions}
        _check_no_cycle(document)
        return document

    def _index(self) -> None:
        """Finds each `$id` and anchor. A `$ref` may point into any keyword, known or not."""
        pending = [(self._document, _ROOT_URI)]
        while pending:
            node, base = pending.pop()
            if isinstance(node, list):
                pending += ((each, base) for each in node)
            elif isinstance(node, dict):
                if isinstance(name := node.get("$id", node.get("id")), str):
                    uri, fragment = _join(base, name)
                    self._by_uri.setdefault(f"{uri}#{fragment}" if fragment else uri, node)
                    if not fragment or node is self._document:
                        base = uri
                        self._by_uri.setdefault(uri, node)
                if isinstance(anchor := node.get("$anchor", node.get("$dynamicAnchor")), str):
                    self._by_uri.setdefault(f"{base}#{anchor}", node)
                self._bases[id(node)] = base
                pending += ((each, base) for each in node.values())

    def _reference(self, reference: str, base: str) -> str:
        uri, fragment = _join(base, reference)
        # Schemas that were pasted together often mean the outermost one by `#`.
        documents = [uri, _ROOT_URI] if reference.startswith("#") else [uri]
        if documents[-1] not in self._by_uri:
            raise GrammarError(
                f"the `$ref` to {reference} names another document. Copy that into `$defs`."
            )
        for document in documents:
            if (target := self._look_up(document, fragment)) is not None:
                if id(target) not in self._numbers:
                    self._numbers[id(target)] = len(self._targets)
                    self._targets.append(target)
                return f"#/$defs/{self._numbers[id(target)]}"
        raise GrammarError(f"the `$ref` to {reference} names nothing in the schema.")

    def _look_up(self, uri: str, fragment: str) -> Any:
        if fragment and not fragment.startswith("/"):
            return self._by_uri.get(f"{uri}#{fragment}")
        node = self._by_uri.get(uri)
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(node, list):
                node = {str(index): each for index, each in enumerate(node)}
            if not isinstance(node, dict):
                return None
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        return node

    def _schema(self, node: Any, place: str) -> Schema:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise GrammarError(f"{place} must be a schema, which is an object or a boolean.")
        base = self._bases[id(node)]
        if "$ref" in node and _OLD_DRAFT.search(self._draft):  # These ignore its siblings.
            node = {"$ref": node["$ref"]}
        schema: Keywords = {}
        for keyword, value in _with_current_keywords(node).items():
            if keyword in _REFERENCES:
                _require(isinstance(value, str), keyword, "a string")
                _add(schema, {"$ref": self._reference(value, base)})
            else:
                _add(schema, self._keyword(keyword, value))
        if node.get("nullable") is True and not self._draft:  # OpenAPI 3.0 has this keyword.
            return {"anyOf": [schema, {"type": ["null"]}]}
        return schema or True

    def _keyword(self, keyword: str, value: Any) -> Keywords:
        """Returns the keywords that stand for this one. An annotation has none."""
        if keyword in _SUBSCHEMAS:
            value = self._schema(value, f"`{keyword}`")
        elif keyword in _SCHEMA_LISTS:
            _require(isinstance(value, list), keyword, "a list")
            if not (value := [self._schema(each, f"each of `{keyword}`") for each in value]):
                return {"not": True} if keyword in ("anyOf", "oneOf") else {}
        elif keyword in _SCHEMA_MAPS:
            _require(isinstance(value, dict), keyword, "an object")
            value = {k: self._schema(each, f"`{k}` in `{keyword}`") for k, each in value.items()}
        elif keyword in _NUMBERS:
            _require(type(value) in (int, float) and abs(value) < 1.8e308, keyword, "a number")
            _require(keyword != "multipleOf" or value > 0, keyword, "above 0")
        elif keyword in _COUNTS:
            is_count = type(value) in (int, float) and value >= 0 and value % 1 == 0
            _require(is_count, keyword, "a whole number")
            value = int(value)
        else:
            return _plain_keyword(keyword, value)
        return {keyword: value}


def _plain_keyword(keyword: str, value: Any) -> Keywords:
    match keyword:
        case "type":
            names = value if isinstance(value, list) else [value]
            is_known = bool(names) and all(each in _TYPES for each in names)
            _require(is_known, keyword, f"among {', '.join(_TYPES)}, and not {json.dumps(value)}")
            return {keyword: list(dict.fromkeys(names))}
        case "const":
            return _one_of_values([value])
        case "enum":
            _require(isinstance(value, list), keyword, "a list")
            return _one_of_values(value)
        case "required":
            return {keyword: _names(value, keyword)}
        case "dependentRequired":
            _require(isinstance(value, dict), keyword, "an object")
            return {keyword: {key: _names(names, keyword) for key, names in value.items()}}
        case "pattern":
            _require(isinstance(value, str), keyword, "a string")
            return {keyword: value}
        case "format" if isinstance(value, str) and value in {*ENFORCED_FORMATS, *CHECKED_FORMATS}:
            return {keyword: value}
        case "uniqueItems" if value:
            return {keyword: True}
    return {}


def _with_current_keywords(old: Keywords) -> Keywords:
    """Returns a copy in which the forms of drafts 3 to 2019-09 are replaced."""
    # Servers in Go write null for a keyword that they have not set.
    node = {key: value for key, value in old.items() if value is not None or key == "const"}
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(dependencies := node.get("dependencies"), dict):
        for key, needs in dependencies.items():
            keyword = "dependentRequired" if isinstance(needs, list | str) else "dependentSchemas"
            if isinstance(others := node.get(keyword, {}), dict):
                node[keyword] = {**others, key: [needs] if isinstance(needs, str) else needs}
    if isinstance(node.get("required"), bool):
        del node["required"]
    if isinstance(properties := node.get("properties"), dict):
        subschemas = ((k, each) for k, each in properties.items() if isinstance(each, dict))
        if flagged := [key for key, each in subschemas if each.get("required") is True]:
            node["required"] = _names(node.get("required", []), "required") + flagged
    return node


def _one_of_values(values: list[Any]) -> Keywords:
    """Returns the schema that allows exactly these values."""
    scalars = [each for each in values if not isinstance(each, list | dict)]
    options: list[Keywords] = [{"enum": scalars}] if scalars else []
    for value in values:
        if isinstance(value, list):
            items = {"prefixItems": [_one_of_values([each]) for each in value]} if value else {}
            options.append({"type": ["array"], **items, "items": False, "minItems": len(value)})
        elif isinstance(value, dict):
            properties = {key: _one_of_values([each]) for key, each in value.items()}
            closed = {"required": list(value), "additionalProperties": False}
            options.append({"type": ["object"], "properties": properties, **closed})
    if len(options) == 1 and scalars:
        return options[0]
    return {"anyOf": options} if options else {"not": True}


def _add(schema: Keywords, keywords: Keywords) -> None:
    """Adds keywords to a schema. One that the schema has already goes into its `allOf`."""
    for keyword, value in keywords.items():
        if keyword not in schema:
            schema[keyword] = value
        else:
            schema.setdefault("allOf", []).extend(
                value if keyword == "allOf" else [{keyword: value}]
            )


def _check_no_cycle(document: Keywords) -> None:
    finished: set[int] = set()

    def visit(schema: Keywords, path: frozenset[int]) -> None:
        if id(schema) in path:
            raise GrammarError("a `$ref` leads back to itself without entering an object or array.")
        if id(schema) not in finished:
            for each in in_place_subschemas(schema, document):
                visit(each, path | {id(schema)})
            finished.add(id(schema))

    for definition in document["$defs"].values():
        if isinstance(definition, dict):
            visit(definition, frozenset())


def _join(base: str, reference: str) -> tuple[str, str]:
    """Returns the absolute URI and the fragment of a reference."""
    uri, fragment = urldefrag(reference)
    return urljoin(base, uri), fragment


def _names(value: Any, keyword: str) -> list[str]:
    is_valid = isinstance(value, list) and all(isinstance(each, str) for each in value)
    _require(is_valid, keyword, "a list of property names")
    return list(dict.fromkeys(value))


def _require(condition: bool, keyword: str, requirement: str) -> None:
    if not condition:
        raise GrammarError(f"`{keyword}` must be {requirement}.")
