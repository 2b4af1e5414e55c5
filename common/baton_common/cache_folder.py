"""Locates the folder in which Baton keeps what it can make again, such as compiled kernels."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Returns `baton` in `XDG_CACHE_HOME`, or else in `~/.cache`. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "baton")
