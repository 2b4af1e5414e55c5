"""The content blocks of a Messages request, and the text that each one gives the model."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct, field

from baton_router.api.body import JsonBody
from baton_router.errors import RequestError, invalid_value, unsupported_parameter

Content = str | list[Any]


class RawBlock(NamedTuple):
    """A content block of which only the type has been read."""

    type: str
    value: dict[str, Any]
    path: str  # its place in the request, for error messages


class ContentBlockParam(Struct, kw_only=True):
    """What every content block has. Baton caches every prefix, so `cache_control` has no effect."""

    type: str
    cache_control: dict[str, Any] | None = None


class TextBlockParam(ContentBlockParam, kw_only=True):
    """A block of text. The model is not shown its `citations`."""

    text: str
    citations: list[Any] | None = None
    parsed_output: Any = None  # The SDK's `parse` adds this to the blocks that it returns.


class _DocumentBlock(ContentBlockParam, kw_only=True):
    source: dict[str, Any]
    title: str = ""
    context: str = ""


class _DocumentSource(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    content: Content = field(default_factory=list)


class _SearchResultBlock(ContentBlockParam, kw_only=True):
    source: str
    title: str
    content: Content


def split_blocks(content: Content, path: str) -> Iterator[RawBlock]:
    """Yields the blocks of the content at `path`. A string is the same as one text block."""
    if isinstance(content, str):
        yield RawBlock("text", {"type": "text", "text": content}, path)
        return
    for index, value in enumerate(content):
        yield as_block(value, f"{path}[{index}]")


def as_block(value: Any, path: str) -> RawBlock:
    if not (isinstance(value, dict) and isinstance(value.get("type"), str)):
        raise invalid_value(path, "must be an object with a `type`")
    return RawBlock(value["type"], value, path)


def block_text(body: JsonBody, block: RawBlock) -> str:
    """Returns the text of a text block, a text document or a search result, and refuses others."""
    if block.type == "document":
        document = body.parse_field(_DocumentBlock, block.value, block.path)
        text = _source_text(body, document.source, f"{block.path}.source")
        return _element("document", text, title=document.title, context=document.context)
    if block.type == "search_result":
        result = body.parse_field(_SearchResultBlock, block.value, block.path)
        text = _joined_text(body, result.content, f"{block.path}.content")
        return _element("search_result", text, title=result.title, source=result.source)
    return plain_text(body, block)


def plain_text(body: JsonBody, block: RawBlock) -> str:
    """Returns the text of a text block, and refuses every other type."""
    if block.type != "text":
        raise _unsupported_block(block)
    return body.parse_field(TextBlockParam, block.value, block.path).text


def json_text(value: object, path: str) -> str:
    """Returns a value of the request as JSON, spaced as models and chat templates write it."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise invalid_value(path, "is nested too deeply. Use fewer levels") from None


def _source_text(body: JsonBody, value: dict[str, Any], path: str) -> str:
    if value.get("type") not in ("text", "content"):
        message = (
            "PDFs and other files are not supported. "
            f"Send the document's text in `{path}`, with the type `text` or `content`."
        )
        raise unsupported_parameter(f"{path}.type", message)
    source = body.parse_field(_DocumentSource, value, path)
    return source.data or _joined_text(body, source.content, f"{path}.content")


def _joined_text(body: JsonBody, content: Content, path: str) -> str:
    return "\n".join(plain_text(body, block) for block in split_blocks(content, path))


def _element(tag: str, text: str, **details: str) -> str:
    lines = [f"<{name}>{detail}</{name}>" for name, detail in details.items() if detail]
    return "\n".join([f"<{tag}>", *lines, text, f"</{tag}>"])


def _unsupported_block(block: RawBlock) -> RequestError:
    message = f"A block of the type {block.type[:64]!a} is not supported at `{block.path}`."
    if block.type == "image":
        message = f"Images are not supported, and `{block.path}` is an `image` block."
    return unsupported_parameter(f"{block.path}.type", f"{message} Remove it, or send it as text.")
