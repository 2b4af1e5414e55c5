"""The `signature` of a thinking block.

Baton checks no signature, but clients drop a thinking block that has none. If a request asks not to
be shown the reasoning, the signature carries it, so that the next turn's prompt has it again.
"""

from base64 import b64decode, b64encode

PLAIN_SIGNATURE = "baton"
_PREFIX = "baton:"


def pack_reasoning(reasoning: bytes | bytearray) -> str:
    """Returns the signature that carries this UTF-8 text. It is encoded, and not encrypted."""
    return _PREFIX + b64encode(reasoning).decode()


def unpack_reasoning(signature: str) -> str:
    """Returns the reasoning in a signature, or "" if `pack_reasoning` did not write it."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
