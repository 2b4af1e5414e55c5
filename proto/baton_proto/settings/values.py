"""The kinds of value that the settings of several commands have."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SecretStr

from baton_proto.layout import MOST_RANKS


def is_address(text: str) -> bool:
    found = re.fullmatch(
        r"(?:(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[0-9a-fA-F:]+\]):(\d{1,5})", text, re.ASCII
    )
    return found is not None and 0 < int(found[1]) < 65536


def _fits_a_header(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value()
    if not (text and text.isascii() and text.isprintable() and text == text.strip()):
        raise ValueError("must be printable ASCII, not empty, with no space at either end")
    return secret


Role = Literal["prefill", "decode", "unified"]
Port = Annotated[int, Field(ge=0, le=65535)]
Count = Annotated[int, Field(ge=1)]
Size = Annotated[int, Field(ge=1, le=MOST_RANKS)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Secret = Annotated[SecretStr, AfterValidator(_fits_a_header)]
Host = Annotated[str, Field(min_length=1, description="The address to listen on.")]
AdvertiseHost = Annotated[
    str | None,
    Field(description="The name or address at which others reach a worker. Default: `--host`."),
]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"],
    Field(description="The least severe messages to log."),
]
LogFormat = Annotated[
    Literal["text", "json"],
    Field(description="`json` logs one object a line, with the request's id where it has one."),
]
