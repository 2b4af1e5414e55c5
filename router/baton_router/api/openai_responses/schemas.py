"""The types of the Responses API's JSON responses, which exist only for the OpenAPI document."""

from typing import Any, Literal

from msgspec import Struct


class ResponseObject(Struct):
    """A response. It also repeats the request's settings, such as `tools` and `temperature`."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[str, str | None] | None
    output: list[dict[str, Any]]
    usage: dict[str, int | dict[str, int]]


class DeletedResponse(Struct):
    """The result of deleting a stored response."""

    id: str
    object: Literal["response.deleted"]
    deleted: bool


class InputItemList(Struct):
    """One page of the items from which a response was made."""

    object: Literal["list"]
    data: list[dict[str, Any]]
    first_id: str
    last_id: str
    has_more: bool


class InputTokenCount(Struct):
    """The length of the prompt that a request would have."""

    object: Literal["response.input_tokens"]
    input_tokens: int
