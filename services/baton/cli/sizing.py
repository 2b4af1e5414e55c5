"""`baton doctor --gpu-memory-gb`: reports what each rank would hold, and whether it fits."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from baton.cli.hardware import TargetHardware
from baton.cli.options import flag_name
from baton.models.config import Json
from baton.startup.capacity import (
    DRIVER_BYTES,
    MAX_RANKS,
    CapacityEstimate,
    Suggestion,
    WorkerEstimate,
    find_suggestions,
)
from baton_common.errors import StartupError
from baton_common.settings import EngineSettings, Role, ServeSettings, WorkerSettings

_GIB = 2**30


@dataclass(frozen=True)
class RankSizing:
    """The memory of one rank. The last two fields are None if the model does not fit."""

    rank: int
    dp_rank: int
    weight_bytes: int
    staging_bytes: int
    working_bytes: int
    pool_bytes: int | None
    kv_tokens: int | None


@dataclass(frozen=True)
class RoleSizing:
    """The memory of one role's workers. If they do not fit, the first note says why."""

    role: Role
    layout: str
    drafter: str
    fits: bool
    ranks: tuple[RankSizing, ...]
    notes: tuple[str, ...]


def estimate_roles(
    settings: ServeSettings, hardware: TargetHardware, raw_config: Json
) -> list[WorkerEstimate]:
    """Returns an estimate for each role that has workers, or raises if the model is refused."""
    if hardware.gpu_memory_gb and "cpu" in (settings.device, settings.kernel_backend):
        raise StartupError("--gpu-memory-gb sizes GPU workers, but the CPU was asked for")
    roles = [role for role, count in settings.worker_counts.items() if count]
    workers = [_worker_settings(settings, role, hardware) for role in roles]
    working = _bytes(hardware.working_memory_gb)
    return [WorkerEstimate.from_config(w, raw_config, working_bytes=working) for w in workers]


def print_roles(roles: Sequence[RoleSizing], hardware: TargetHardware, mem_fraction: float) -> None:
    """Prints a table and its notes for each role."""
    print()
    print_wrapped(
        f"Each rank has a GPU of {hardware.gpu_memory_gb:g} GiB, and takes {mem_fraction:g} of "
        "what is free. Sizes are in GiB."
    )
    for role in roles:
        print(f"\n{role.role}, {role.layout}: {'fits' if role.fits else 'DOES NOT FIT'}")
        _print_table(list(_table_rows(role.ranks)))
        for note in role.notes:
            print_wrapped(note, indent=2)
    note = f"Estimated: the {DRIVER_BYTES / _GIB:g} GiB that the driver and CUDA's context take"
    if hardware.working_memory_gb is None:
        note += (
            ", and the working memory. A worker measures that on its GPU, and logs it as "
            '"steps, graphs and workspaces". Pass that figure as --working-memory-gb'
        )
    print()
    print_wrapped(f"{note}.")


def _worker_settings(serve: ServeSettings, role: Role, hardware: TargetHardware) -> WorkerSettings:
    return WorkerSettings.model_validate(
        {name: getattr(serve, name) for name in EngineSettings.model_fields}
        | serve.parallel_config_for(role).as_settings()
        | {"role": role, "host_memory": _bytes(hardware.host_memory_gb)}
        | {"dist_init_addr": "localhost:1"}  # multi-node settings require one; it is never dialed
    )


def size_role(asked: WorkerEstimate, hardware: TargetHardware, raw_config: Json) -> RoleSizing:
    """Returns what one role's workers would hold, with advice if that is too little."""
    gpu_bytes, working_bytes = (
        _bytes(hardware.gpu_memory_gb) or 0,
        _bytes(hardware.working_memory_gb),
    )
    estimate = asked.as_started_on(gpu_bytes)
    settings, context = estimate.settings, estimate.profiles[0].limits.context_length
    capacity = None
    notes: list[str] = []
    try:
        capacity = estimate.capacity_on(gpu_bytes)
        notes += _capacity_notes(estimate, capacity)
    except StartupError as error:
        notes.append(f"A worker would refuse to start: {error}.")
    if estimate is not asked:
        notes.append("The MTP layer is left out for lack of room, so the drafter is NGRAM.")
    is_short = capacity and capacity.pools.tokens < context
    if is_short:
        notes.append(f"That is less than one context of {context:,}: longer requests are refused.")
    if not capacity or (is_short and not settings.max_total_tokens):
        suggestions = find_suggestions(asked, raw_config, gpu_bytes, working_bytes)
        notes += [_format_suggestion(settings, each, gpu_bytes) for each in suggestions] or [
            f"Neither larger GPUs nor up to {MAX_RANKS} of them would help."
        ]
    overheads = estimate.profiles[0].plan.staging_bytes, estimate.working_bytes
    kv = (capacity.pools.device_bytes, capacity.pools.tokens) if capacity else (None, None)
    ranks = tuple(
        RankSizing(rank, rank // settings.tp_size, profile.weight_bytes, *overheads, *kv)
        for rank, profile in enumerate(estimate.profiles)
    )
    layout, drafter = str(settings.parallel_config), estimate.speculative_algorithm
    return RoleSizing(settings.role, layout, drafter, bool(capacity), ranks, tuple(notes))


def _table_rows(ranks: Sequence[RankSizing]) -> Iterator[Sequence[str]]:
    yield "rank", "group", "weight bytes", "weights", "staging", "working", "pools", "KV tokens"
    for each in ranks:
        sizes = map(_gib, (each.weight_bytes, each.staging_bytes, each.working_bytes))
        kv = (_gib(each.pool_bytes), f"{each.kv_tokens:,}") if each.pool_bytes else ("-", "-")
        yield str(each.rank), str(each.dp_rank), f"{each.weight_bytes:,}", *sizes, *kv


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
    if draft := estimate.profiles[0].draft:
        yield (
            f"The weights include {_gib(draft.packed_bytes)} GiB for the "
            f"{estimate.speculative_algorithm} drafter, and the pools include its KV."
        )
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


def print_wrapped(text: str, indent: int = 0) -> None:
    """Prints a paragraph at the terminal's width."""
    width = max(40, shutil.get_terminal_size((100, 0)).columns) - indent
    lines = textwrap.fill(text, width, break_on_hyphens=False, break_long_words=False)
    print(textwrap.indent(lines, " " * indent), flush=True)


def _bytes(gib: float | None) -> int | None:
    return None if gib is None else max(1, int(gib * _GIB))


def _gib(nbytes: int) -> str:
    return f"{nbytes / _GIB:,.2f}"
