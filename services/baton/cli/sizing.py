"""`baton doctor --gpu-memory-gb`: reports what each rank would hold, and whether it fits."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence

from baton.cli.chat_report import describe_chat
from baton.cli.hardware import TargetHardware
from baton.cli.options import flag_name
from baton.models.config import Json, read_model_config
from baton.startup.capacity import (
    DRIVER_BYTES,
    MAX_RANKS,
    CapacityEstimate,
    Suggestion,
    WorkerEstimate,
    find_suggestions,
)
from baton_common.checkpoint import locate_checkpoint
from baton_common.errors import StartupError
from baton_common.settings import EngineSettings, Role, ServeSettings, WorkerSettings

_GIB = 2**30


def run(settings: ServeSettings, hardware: TargetHardware) -> bool:
    """Prints a report for every worker role, and returns whether all of them fit."""
    if settings.device == "cpu" or settings.kernel_backend == "cpu":
        raise StartupError("--gpu-memory-gb sizes GPU workers, but the CPU was asked for")
    folder = locate_checkpoint(settings.model_path, weights=False, revision=settings.revision)
    raw_config = read_model_config(folder)
    gpu_bytes, working = _bytes(hardware.gpu_memory_gb) or 0, _bytes(hardware.working_memory_gb)
    roles = [role for role, count in settings.worker_counts.items() if count]
    workers = [_worker_settings(settings, role, hardware) for role in roles]
    estimates = [WorkerEstimate.from_config(w, raw_config, working_bytes=working) for w in workers]
    plan = estimates[0].profiles[0].plan
    _print_wrapped(
        f"{settings.model_path}: {estimates[0].config.model_type} in {plan.dtype}, with a context "
        f"of {plan.context_length:,}. Each rank has a GPU of {gpu_bytes / _GIB:g} GiB, and takes "
        f"{settings.mem_fraction_static:g} of what is free. Sizes are in GiB."
    )
    fits = [_report_role(estimate, raw_config, gpu_bytes, working) for estimate in estimates]
    note = f"Estimated: the {DRIVER_BYTES / _GIB:g} GiB that the driver and CUDA's context take"
    if working is None:
        note += (
            ", and the working memory. A worker measures that on its GPU, and logs it as "
            '"steps, graphs and workspaces". Pass that figure as --working-memory-gb'
        )
    print()
    _print_wrapped(f"{note}.")
    _report_chat(settings)
    return all(fits)


def _report_chat(settings: ServeSettings) -> None:
    try:
        facts = describe_chat(settings)
    except StartupError as error:
        facts = {"WARNING": f"A router would refuse to start: {error}."}
    print("\nChat")
    for name, fact in facts.items():
        _print_wrapped(f"{name}: {fact}", indent=2)


def _worker_settings(serve: ServeSettings, role: Role, hardware: TargetHardware) -> WorkerSettings:
    return WorkerSettings.model_validate(
        {name: getattr(serve, name) for name in EngineSettings.model_fields}
        | serve.parallel_config_for(role).as_settings()
        | {"role": role, "host_memory": _bytes(hardware.host_memory_gb)}
        | {"dist_init_addr": "localhost:1"}  # multi-node settings require one; it is never dialed
    )


def _report_role(
    estimate: WorkerEstimate, raw_config: Json, gpu_bytes: int, working_bytes: int | None
) -> bool:
    """Prints the table and the notes for one role, and returns whether it fits."""
    settings, context = estimate.settings, estimate.profiles[0].limits.context_length
    capacity = None
    notes: list[str] = []
    try:
        capacity = estimate.capacity_on(gpu_bytes)
        notes += _capacity_notes(estimate, capacity)
    except StartupError as error:
        notes.append(f"A worker would refuse to start: {error}.")
    is_short = capacity and capacity.pools.tokens < context
    if is_short:
        notes.append(f"That is less than one context of {context:,}: longer requests are refused.")
    if not capacity or (is_short and not settings.max_total_tokens):
        suggestions = find_suggestions(estimate, raw_config, gpu_bytes, working_bytes)
        notes += [_format_suggestion(settings, each, gpu_bytes) for each in suggestions] or [
            f"Neither larger GPUs nor up to {MAX_RANKS} of them would help."
        ]
    verdict = "fits" if capacity else "DOES NOT FIT"
    print(f"\n{settings.role}, {settings.parallel_config}: {verdict}")
    _print_table(list(_table_rows(estimate, capacity)))
    for note in notes:
        _print_wrapped(note, indent=2)
    return bool(capacity)


def _table_rows(
    estimate: WorkerEstimate, capacity: CapacityEstimate | None
) -> Iterator[Sequence[str]]:
    yield "rank", "group", "weight bytes", "weights", "staging", "working", "pools", "KV tokens"
    overheads = _gib(estimate.profiles[0].plan.staging_bytes), _gib(estimate.working_bytes)
    pools = capacity.pools if capacity else None
    kv = (_gib(pools.device_bytes), f"{pools.tokens:,}") if pools else ("-", "-")
    for rank, profile in enumerate(estimate.profiles):
        weight_bytes, dp_rank = profile.weight_bytes, rank // estimate.settings.tp_size
        yield str(rank), str(dp_rank), f"{weight_bytes:,}", _gib(weight_bytes), *overheads, *kv


def _capacity_notes(estimate: WorkerEstimate, capacity: CapacityEstimate) -> Iterator[str]:
    groups, pools = estimate.profiles[0].plan.kv_groups, capacity.pools
    token_bytes = sum(group.token_bytes for group in groups if group.is_full_attn)
    dp_size = estimate.settings.dp_size
    total = f"{dp_size * pools.tokens:,} tokens" + f" in its {dp_size} groups" * (dp_size > 1)
    yield f"The worker holds {total}, at {token_bytes:,} bytes per token on each rank."
    states = [n for group, n in zip(groups, pools.pages, strict=True) if group.spec.is_recurrent]
    if states:
        size = sum(group.page_bytes for group in groups if group.spec.is_recurrent)
        yield f"A rank's pools include {min(states):,} recurrent states of {size / 2**20:,.1f} MiB."
    yield from pools.extension.capacity_notes(pools.max_total_tokens)
    if capacity.host_bytes:
        yield f"KV takes {_gib(capacity.host_bytes)} GiB of each machine's host memory."


def _format_suggestion(settings: WorkerSettings, suggestion: Suggestion, gpu_bytes: int) -> str:
    old = settings.parallel_config.as_settings()
    new = suggestion.settings.parallel_config.as_settings()
    if suggestion.gpu_bytes != gpu_bytes:
        change = f"GPUs of {suggestion.gpu_bytes // _GIB} GiB"
    elif new == old:
        change = f"--mem-fraction-static {suggestion.settings.mem_fraction_static:g}"
    else:
        changed = (name for name in new if new[name] != old[name])
        change = " ".join(f"{_flag_for(settings.role, name)} {new[name]}" for name in changed)
    return f"Would hold {suggestion.tokens:,} tokens a group: {change}"


def _flag_for(role: Role, name: str) -> str:
    """Returns the role's own flag for a setting, such as `--decode-tp`, or else the general one."""
    role_name = f"{role}_{name.removesuffix('_size')}"
    return flag_name(role_name if role_name in ServeSettings.model_fields else name)


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("".join(cell.rjust(width + 2) for cell, width in zip(row, widths, strict=True)))


def _print_wrapped(text: str, indent: int = 0) -> None:
    width = max(40, shutil.get_terminal_size((100, 0)).columns) - indent
    lines = textwrap.fill(text, width, break_on_hyphens=False, break_long_words=False)
    print(textwrap.indent(lines, " " * indent), flush=True)


def _bytes(gib: float | None) -> int | None:
    return None if gib is None else max(1, int(gib * _GIB))


def _gib(nbytes: int) -> str:
    return f"{nbytes / _GIB:,.2f}"
