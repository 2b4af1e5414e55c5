"""`baton doctor`: reports the device, kernels and transport that a worker would use here.

With `--model`, it also reports whether the model loads, fits, chats and calls tools.
"""

import json
import platform
import shutil
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import psutil
from rich.table import Table

from baton.cli.hardware import TargetHardware
from baton.cli.terminal import plain_console
from baton_common.errors import StartupError
from baton_common.settings import EngineSettings, ServeSettings
from baton_loadtest.machine import describe_processor

Sections = dict[str, dict[str, str]]  # the facts under each title, by name

_SHARED_MEMORY = Path("/dev/shm")


def report_machine(settings: EngineSettings, *, as_json: bool) -> bool:
    """Prints what a worker would use here, and returns whether one could start."""
    sections = _machine_sections(settings)
    if as_json:
        print(json.dumps({"machine": sections}, indent=2))
    else:
        _print_table(sections)
    return _is_healthy(sections)


def report_model(settings: ServeSettings, hardware: TargetHardware, *, as_json: bool) -> bool:
    """Prints the report on a model, and returns whether it found no problem.

    Without a GPU size it also describes this machine. That a model is too large for this machine is
    no problem then, because it may be meant for another.
    """
    from baton.cli import sizing  # these load torch
    from baton.cli.model_report import describe_model

    model = describe_model(settings, hardware)
    machine = {} if hardware.gpu_memory_gb else _machine_sections(settings)
    sections = {"Model": model.facts()} | ({"Chat": model.chat.facts} if model.chat.facts else {})
    if as_json:
        print(json.dumps(model.as_json() | {"machine": machine}, indent=2))
    elif machine:
        _print_table(machine | sections)
    else:
        for title, facts in sections.items():
            print(title)
            for name, fact in facts.items():
                sizing.print_wrapped(f"{name}: {fact}", indent=2)
        if model.workers:
            sizing.print_roles(model.workers, hardware, settings.mem_fraction_static)
    if hardware.gpu_memory_gb:
        return model.fits
    return model.loads and not model.chat.is_refused and _is_healthy(machine)


def print_refusal(error: StartupError) -> None:
    """Prints the JSON report for settings that are not valid."""
    from baton.cli.model_report import ModelReport

    print(json.dumps(ModelReport(reason=str(error)).as_json() | {"machine": {}}, indent=2))


def _machine_sections(settings: EngineSettings) -> Sections:
    describers: dict[str, Callable[[EngineSettings], dict[str, str]]] = {
        "Machine": _describe_machine,
        "Device and kernels": _describe_kernels,
        "Kernel trials": _describe_trials,
        "KV transport": _describe_transport,
    }
    sections = {}
    for title, describe in describers.items():
        try:
            sections[title] = describe(settings)
        except (StartupError, ImportError) as error:
            sections[title] = {"PROBLEM": str(error)}
    return {title: facts for title, facts in sections.items() if facts}


def _is_healthy(sections: Sections) -> bool:
    return not any("PROBLEM" in facts for facts in sections.values())


def _print_table(sections: Sections) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for title, facts in sections.items():
        table.add_row(title, style="bold")
        for name, fact in facts.items():
            table.add_row(f"  {name}", fact)
    plain_console().print(table)


def _describe_machine(_: EngineSettings) -> dict[str, str]:
    memory = psutil.virtual_memory()
    shared = f"there is no {_SHARED_MEMORY}"
    if _SHARED_MEMORY.is_dir():
        usage = shutil.disk_usage(_SHARED_MEMORY)
        shared = f"{_format_free(usage.free, usage.total)} in {_SHARED_MEMORY}"
    versions = [
        f"{found.name} {found.version}"
        for name in ("baton-serve", "torch", "numba", "triton", "flashinfer-python", "nixl-cu13")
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


def _describe_trials(settings: EngineSettings) -> dict[str, str]:
    from baton.kernels.select import describe_trials

    try:
        return describe_trials(settings)
    except StartupError:  # the section on the device reports it
        return {}


def _describe_transport(settings: EngineSettings) -> dict[str, str]:
    from baton.transfer.select import describe_transport

    return describe_transport(settings)
