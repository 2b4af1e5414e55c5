"""The error that a client receives when its request is rejected or fails, over HTTP or gRPC."""


class RequestError(Exception):
    """An error for the client, with a message that says what is wrong and what to do.

    `status` is an HTTP status, which the gRPC service maps to a gRPC one. `code` and `param` are
    the fields of the same names in OpenAI's error object.
    """

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param


class ContextLengthError(RequestError):
    """The 400 for a request that is too long. Clients recognize its first sentence.

    `prompt_length` is a lower bound if only the start of the prompt was tokenized.
    """

    def __init__(self, param: str, context_length: int, prompt_length: int, detail: str) -> None:
        message = f"This model's maximum context length is {context_length} tokens. {detail}"
        super().__init__(400, "context_length_exceeded", message, param)
        self.context_length = context_length
        self.prompt_length = prompt_length


def invalid_value(param: str, requirement: str) -> RequestError:
    """Returns the 400 for a field that breaks a requirement, such as "must not be empty"."""
    return RequestError(400, "invalid_value", f"`{param}` {requirement}.", param)


def unsupported_parameter(param: str, message: str = "") -> RequestError:
    """Returns the 400 for a field that asks for a feature that Baton does not have."""
    message = message or f"`{param}` is not supported. Remove it from the request."
    return RequestError(400, "unsupported_parameter", message, param)


def check_at_most(param: str, count: int, limit: int, unit: str) -> None:
    """Raises a 400 if a field has more than `limit` of something. `unit` is its plural noun."""
    if count > limit:
        raise invalid_value(param, f"may have at most {limit} {unit}")
