"""How a router learns the workers' addresses."""

import asyncio
from collections.abc import AsyncIterator

from baton_proto.errors import StartupError


def watch(url: str) -> AsyncIterator[frozenset[str]]:
    """The workers' gRPC addresses, now and after each change. It never ends."""
    scheme, _, rest = url.partition("://")
    if scheme != "static":
        raise StartupError(f"--discovery must look like static://host:port,... and not {url!r}")
    addresses = [address.strip() for address in rest.split(",")]
    for address in addresses:
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise StartupError(f"--discovery lists {address!r}, which is not host:port")
    return _static(frozenset(addresses))


async def _static(addresses: frozenset[str]) -> AsyncIterator[frozenset[str]]:
    yield addresses
    await asyncio.Event().wait()
