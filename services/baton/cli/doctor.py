"""`baton doctor`: reports the device, kernels and transport that a worker would use here.

With `--model`, it also reports the model's chat formats.
"""

import platform
import shutil
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import psutil
from rich.table import Table

from baton.cli.chat_report import describe_chat
from baton.cli.terminal import plain_console
from baton_common.errors import StartupError
from baton_common.settings import EngineSettings
from baton_common.settings.router import FrontendSettings
from baton_loadtest.machine import describe_processor

_SHARED_MEMORY = Path("/dev/shm")


def run(settings: EngineSettings, frontend: FrontendSettings | None) -> bool:
    """Prints every section of the report, and returns True if none of them found a problem."""
    sections: dict[str, Callable[[EngineSettings], dict[str, str]]] = {
        "Machine": _describe_machine,
        "Device and kernels": _describe_kernels,
        "KV transport": _describe_transport,
    }
    if frontend:
        sections["Chat"] = lambda _: describe_chat(frontend)
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    is_healthy = True
    for title, describe in sections.items():
        table.add_row(title, style="bold")
        try:
            facts = describe(settings)
        except (StartupError, ImportError) as error:
            facts, is_healthy = {"PROBLEM": str(error)}, False
        for name, fact in facts.items():
            table.add_row(f"  {name}", fact)
    plain_console().print(table)
    return is_healthy


def _describe_machine(_: EngineSettings) -> dict[str, str]:
    memory = psutil.virtual_memory()
    shared = f"there is no {_SHARED_MEMORY}"
    if _SHARED_MEMORY.is_dir():
        usage = shutil.disk_usage(_SHARED_MEMORY)
        shared = f"{_format_free(usage.free, usage.total)} in {_SHARED_MEMORY}"
    versions = [
        f"{found.name} {found.version}"
        for name in ("baton-serve", "torch", "numba", "nixl-cu13")
        for found in list(metadata.distributions(name=name))[:1]
    ]
    return {
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "packages": ", ".join(versions),
        "processor": describe_processor(),
        "memory": _format_free(memory.available, memory.total),
        "shared memory": shared,
    }


def _format_free(free: int, total: int) -> str:
    return f"{free / 2**30:.2f} of {total / 2**30:.2f} GiB free"


def _describe_kernels(settings: EngineSettings) -> dict[str, str]:
    from baton.kernels.select import describe_selection

    return describe_selection(settings)


def _describe_transport(settings: EngineSettings) -> dict[str, str]:
    from baton.transfer.select import describe_transport

    return describe_transport(settings)
