"""Looks for the smallest changes with which a worker would fit its GPUs."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from baton.engine.forecast import Forecast
from baton.models.config import Json
from baton_proto.errors import StartupError
from baton_proto.layout import Layout
from baton_proto.settings import WorkerSettings

MOST_RANKS = 64
_GPUS_PER_MACHINE = 8
_FRACTIONS = 0.9, 0.95  # the rest is for NCCL and the kernels' code
_GPU_SIZES = range(2**30, 2**43, 2**30)


@dataclass(frozen=True)
class Remedy:
    settings: WorkerSettings
    gpu_bytes: int
    tokens: int  # of a group


def remedies(
    forecast: Forecast, written: Json, gpu_bytes: int, working_bytes: int | None
) -> list[Remedy]:
    """At most one of each kind. Each has room for `--max-total-tokens`, or else a whole context."""
    settings, layout = forecast.settings, forecast.settings.layout

    def first(changes: Iterable[dict[str, Any]]) -> Remedy | None:
        for change in changes:
            try:
                changed = WorkerSettings.model_validate(dict(settings) | change)
                other = Forecast.of(changed, written, working_bytes=working_bytes, first_only=True)
            except (StartupError, ValidationError):  # the model cannot be divided like that
                continue
            if found := _remedy(other, gpu_bytes):
                return found
        return None

    fractions = [share for share in _FRACTIONS if share > settings.mem_fraction_static]
    index = bisect_left(_GPU_SIZES, True, key=lambda size: bool(_remedy(forecast, size)))
    found = [
        first({"mem_fraction_static": share} for share in fractions),
        first(larger.fields() for larger in _layouts(layout, forecast.footprints[0].has_experts)),
        _remedy(forecast, _GPU_SIZES[index]) if index < len(_GPU_SIZES) else None,
    ]
    return [remedy for remedy in found if remedy]


def _remedy(forecast: Forecast, gpu_bytes: int) -> Remedy | None:
    try:
        tokens = forecast.on(gpu_bytes).pools.tokens
    except StartupError:
        return None
    context = forecast.footprints[0].limits.context_length
    is_enough = forecast.settings.max_total_tokens or tokens >= context
    return Remedy(forecast.settings, gpu_bytes, tokens) if is_enough else None


def _layouts(layout: Layout, has_experts: bool) -> Iterator[Layout]:
    """By their number of ranks. More groups help only where they divide the experts."""
    divides = has_experts and (layout.dp > 1 or layout.ep > 1)
    if divides and layout.ep == 1:
        yield replace(layout, ep=layout.ranks)
    factor = 2
    while (ranks := layout.ranks * factor) <= MOST_RANKS:
        nodes, ep = max(layout.nodes, -(-ranks // _GPUS_PER_MACHINE)), ranks if divides else 1
        if divides and layout.dp > 1:
            yield Layout(layout.tp, layout.dp * factor, ep, nodes)
        yield Layout(layout.tp * factor, layout.dp, ep, nodes)
        factor *= 2
