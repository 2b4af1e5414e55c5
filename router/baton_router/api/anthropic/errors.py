"""Writes a `RequestError` in the shape of Anthropic's errors."""

from msgspec import Struct

from baton_router.api.responses import ErrorEncoder
from baton_router.errors import ContextLengthError, RequestError
from baton_router.input.request import new_id

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class MessagesError(Struct):
    """The category of an error, and a message that says what is wrong and what to do."""

    type: str
    message: str


class MessagesErrorResponse(Struct, tag="error"):
    """The body of an error response, and the data of a stream's `error` event."""

    error: MessagesError
    request_id: str


def error_body(error: RequestError, request_id: str) -> MessagesErrorResponse:
    default_type = "api_error" if error.status >= 500 else "invalid_request_error"
    details = MessagesError(_ERROR_TYPES.get(error.status, default_type), _message(error))
    return MessagesErrorResponse(details, request_id)


def _message(error: RequestError) -> str:
    """Returns the error's message in the words of this API.

    Clients compact their conversation when a message starts with "prompt is too long".
    """
    if error.param and error.param.endswith(".parameters"):  # a tool's schema
        renamed = error.param.removesuffix("parameters") + "input_schema"
        return error.message.replace(error.param, renamed)
    if isinstance(error, ContextLengthError) and error.param == "messages":
        maximum = error.context_length - 1  # The output needs at least one token.
        sizes = f"{error.prompt_length} tokens > {maximum} maximum"
        return f"prompt is too long: {sizes}. {error.message}"
    return error.message


ANTHROPIC_ERRORS = ErrorEncoder(
    lambda error: (error.status, error_body(error, new_id("req_"))),
    MessagesErrorResponse,
    headers=lambda body: {"request-id": body.request_id},
)
