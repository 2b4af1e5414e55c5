"""Why a request was refused or failed, in terms that both HTTP and gRPC can say."""


class RequestError(Exception):
    """`status` is HTTP's; `code` and `param` are those of OpenAI's error object."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
