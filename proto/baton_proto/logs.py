"""The one format in which every process logs."""

import logging


def configure(process: str, level: str) -> None:
    """Sends Baton's messages at `level`, and libraries' warnings, to standard error."""
    logging.basicConfig(
        format=f"%(asctime)s {process} %(levelname)s %(message)s", datefmt="%H:%M:%S", force=True
    )
    for package in ("baton", "baton_proto", "baton_router"):
        logging.getLogger(package).setLevel(level.upper())
