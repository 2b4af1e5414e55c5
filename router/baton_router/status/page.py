"""Builds the status page as one HTML document.

The document contains no data, so it is served without an API key. Its Content-Security-Policy
allows only its own script and style.
"""

import base64
import hashlib
from functools import cache
from importlib import resources


@cache
def render_page() -> tuple[str, dict[str, str]]:
    """Returns the page's HTML and its response headers."""
    files = resources.files(__package__)
    html, style, *parts = (
        files.joinpath(name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", "plot.js", "page.js")
    )
    script = "\n".join(parts)
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace('"module"></script>', f'"module">{script}</script>')
    policy = (
        f"default-src 'none'; script-src {_csp_hash(script)}; style-src {_csp_hash(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return html, {
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }


def _csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
