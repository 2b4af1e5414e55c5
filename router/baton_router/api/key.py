"""The check of `--api-key`, which HTTP and gRPC share."""

from baton_proto.rpc import authorised
from baton_router.errors import RequestError


def check_key(header: object, api_key: str) -> None:
    """`header` is the request's `authorization`, if it has one."""
    if not (isinstance(header, str) and authorised(header, api_key)):
        raise RequestError(401, "invalid_api_key", "The API key is missing or wrong.")
