"""Reads a trace's arrival times, lengths and prefixes: Baton's, Mooncake's or Azure's format."""

import csv
import heapq
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import chain, groupby, islice, pairwise
from operator import attrgetter
from pathlib import Path
from typing import Annotated

import msgspec

from baton_common.errors import StartupError
from baton_loadtest.replay.trace_file import TraceLine, json_lines, text_lines
from baton_loadtest.workloads import MAX_ARRIVALS

_AZURE_COLUMNS = "TIMESTAMP", "ContextTokens", "GeneratedTokens"
_MAX_LENGTH = 10**9


class _TimedLine(TraceLine, kw_only=True):
    input_length: Annotated[int, msgspec.Meta(ge=0, lt=_MAX_LENGTH)]
    output_length: Annotated[int, msgspec.Meta(ge=0, lt=_MAX_LENGTH)]
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # in milliseconds


@dataclass(frozen=True)
class TraceRequest:
    """One request of a trace."""

    seconds: float  # its arrival time
    prompt_tokens: int
    output_tokens: int
    hashes: Sequence[int] = ()  # one for each block of the prompt; Azure's traces have none
    block_tokens: int = 0
    is_time_exact: bool = False  # Baton records each arrival to the millisecond.


def read_arrivals(
    path: Path, num_requests: int | None = None, block_tokens: int | None = None
) -> list[TraceRequest]:
    """Returns a trace's first `num_requests` requests in the order of arrival, from time 0."""
    lines = text_lines(path)
    first = list(islice(lines, 1))
    if not first or first[0][1].lstrip().startswith(("{", "[")):
        found = _json_requests(chain(first, lines), block_tokens)
    else:  # Azure's files are in the order of arrival, and some have tens of millions of rows.
        found = islice(_csv_requests(*first[0], lines), MAX_ARRIVALS + 1)
    # A router records requests in the order in which they end.
    requests = heapq.nsmallest(MAX_ARRIVALS + 1, found, key=attrgetter("seconds"))
    if not requests:
        raise StartupError(f"{path} holds no request")
    start = requests[0].seconds
    requests = [replace(request, seconds=request.seconds - start) for request in requests]
    if not requests[0].is_time_exact:
        requests = list(_spread_equal_times(requests))
    if len(requests := requests[:num_requests]) > MAX_ARRIVALS:
        raise StartupError(
            f"{path} has more than the {MAX_ARRIVALS:,} requests that a run takes. "
            "Choose how many to replay with --num-requests."
        )
    return requests


def _spread_equal_times(requests: Sequence[TraceRequest]) -> Iterator[TraceRequest]:
    """Spreads requests that have the same timestamp evenly over one tick of the trace's clock.

    Mooncake's clock ticks every 3 s, so its bursts come from the logging and not from its users.
    The tick is taken to be the median gap between different timestamps.
    """
    groups = [list(group) for _, group in groupby(requests, attrgetter("seconds"))]
    gaps = [after[0].seconds - before[0].seconds for before, after in pairwise(groups)]
    tick = statistics.median_low(gaps) if gaps else 0.0
    for group, gap in zip(groups, [*gaps, tick], strict=True):
        for index, request in enumerate(group):
            yield replace(request, seconds=request.seconds + min(gap, tick) * index / len(group))


def _json_requests(
    lines: Iterator[tuple[str, str]], block_tokens: int | None
) -> Iterator[TraceRequest]:
    for line, size in json_lines(lines, _TimedLine, block_tokens):
        yield TraceRequest(
            line.timestamp / 1000,
            line.input_length,
            line.output_length,
            line.hash_ids,
            size,
            is_time_exact=line.block_size is not None,
        )


def _csv_requests(
    header_place: str, header: str, lines: Iterator[tuple[str, str]]
) -> Iterator[TraceRequest]:
    delimiter = max(",;\t", key=header.count)
    names = [name.lower() for name in _cells(header_place, header, delimiter)]
    if any(names.count(name.lower()) != 1 for name in _AZURE_COLUMNS):
        raise StartupError(
            f"{header_place}: a trace must begin with a request in JSON, or with a CSV header that "
            f"has each of {', '.join(_AZURE_COLUMNS)} once"
        )
    columns = [names.index(name.lower()) for name in _AZURE_COLUMNS]
    for where, text in lines:
        if not any(cells := _cells(where, text, delimiter)):
            continue
        if len(cells) <= max(columns) or any(cells[len(names) :]):
            raise StartupError(f"{where}: {len(cells)} values, but the header has {len(names)}")
        time, prompt, output = (cells[column] for column in columns)
        yield TraceRequest(
            _parse_time(where, time),
            _parse_length(where, _AZURE_COLUMNS[1], prompt),
            _parse_length(where, _AZURE_COLUMNS[2], output),
        )


def _cells(where: str, text: str, delimiter: str) -> list[str]:
    try:
        [row] = csv.reader([text], delimiter=delimiter, skipinitialspace=True)
    except csv.Error as error:
        raise StartupError(f"{where}: {error}") from None
    return [cell.strip() for cell in row]


def _parse_time(where: str, text: str) -> float:
    """Parses a time of Azure's 2024 traces, or of its 2023 traces, which have no time zone."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise StartupError(
            f"{where}: TIMESTAMP is {text[:40]!r}, not a time such as 2023-11-16 18:15:46.68"
        ) from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _parse_length(where: str, column: str, text: str) -> int:
    # "374.0" is how pandas writes an integer. "1.000" is refused, because it may mean a thousand.
    if not (match := re.fullmatch(r"([0-9]{1,9})(\.00?)?", text)):
        raise StartupError(f"{where}: {column} is {text[:40]!r}, not a whole number of tokens")
    return int(match[1])
