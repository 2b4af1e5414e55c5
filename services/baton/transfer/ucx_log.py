"""Learns which lane UCX chose. No API says so, but UCX can print its choice for each operation."""

import asyncio
import logging
import os
import re
from contextlib import suppress

log = logging.getLogger(__name__)

# The last column of a table's last row, which is for the largest messages:
#   | 0..inf | zero-copy | cma/memory |
_LAST_ROW = re.compile(r"\|\s*\d+\w*\.\.inf\s*\|[^|]*\|([^|]*)\|")
_OPERATION = re.compile(r"(?<= by )ucp_[a-z]+")  # in a table's title
_TABLE_LINE = re.compile(r"\]\s+[|+]")


class UcxLog:
    """Takes over UCX's log, so it must exist before UCX is loaded. Other lines go to Baton's."""

    def __init__(self) -> None:
        self._lane = "unknown"
        self._in_read_table = False
        self._partial = b""
        self._pipe, sink = os.pipe()
        os.set_blocking(self._pipe, False)
        os.environ["UCX_LOG_FILE"] = f"/proc/self/fd/{sink}"
        os.environ["UCX_PROTO_INFO"] = "y"
        asyncio.get_running_loop().add_reader(self._pipe, self._drain)

    def lane_to(self, peer: str) -> str:
        """Call it after the first read from `peer`. UCX prints only a choice that is new."""
        self._drain()
        log.info("reading KV from %s over UCX lane %s", peer, self._lane)
        return self._lane

    def _drain(self) -> None:
        with suppress(BlockingIOError):
            while data := os.read(self._pipe, 1 << 16):
                *lines, self._partial = (self._partial + data).split(b"\n")
                for line in lines:
                    self._read(line.decode(errors="replace"))

    def _read(self, line: str) -> None:
        if operation := _OPERATION.search(line):
            self._in_read_table = operation[0] == "ucp_get"
        elif self._in_read_table and (row := _LAST_ROW.search(line)):
            self._lane = row[1].strip()
        elif line.strip() and not _TABLE_LINE.search(line):
            log.warning("UCX: %s", line)
