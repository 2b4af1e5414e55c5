"""Tells from a backend's description whether its attention has fallen back to Triton."""

import re

TRITON_WON = "it was the fastest in its trial"


def is_fallback(description: str) -> bool:
    """Whether Triton runs any attention for a reason other than its speed."""
    reasons = re.search(r"Triton(?: attention)?: (.*)\)$", description)
    return bool(reasons and reasons[1] != TRITON_WON)
