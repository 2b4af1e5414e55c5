"""Where the commands show their results and their progress."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


def plain_console() -> Console:
    """Names and errors come from servers and users, so nothing in a text is read as markup."""
    return Console(markup=False, highlight=False, emoji=False)


def progress_bar() -> Progress:
    terminal = Console(stderr=True)
    return Progress(
        TextColumn("{task.description:<10}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=terminal,
        refresh_per_second=2,  # drawing takes time from a local server
        transient=True,
        disable=not terminal.is_terminal,
    )
