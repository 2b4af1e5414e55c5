"""Chooses each row's experts, and sorts the assignments by expert."""

import math

import numpy as np

from baton.kernels.cpu.native import activations
from baton.kernels.cpu.native.bridge import (
    Address,
    Fields,
    address_of,
    ceil_div,
    emitted,
    kernel,
    reader,
)
from baton.kernels.cpu.native.target import LANES
from baton.kernels.cpu.native.vector import Code, Pointer, Value, Variable
from baton.kernels.cpu.records import ROW_GROUP, words_of
from baton.kernels.cpu.records.experts import SCORINGS, Assignments, Route, Scratch, Sort

as_assignments, as_scratch = reader(Assignments), reader(Scratch)
SCRATCH_WORDS = words_of(Scratch)
_LEAST, _TAKEN = np.float32(-math.inf), np.float32(math.nan)


@kernel
def count_routes(op: Route) -> int:
    return ceil_div(op.rows[0], ROW_GROUP)


@kernel
def route(op: Route, task: int, thread: int) -> None:
    scratch = as_scratch(op.scratch + thread * SCRATCH_WORDS)
    assignments, top_k = as_assignments(op.assignments), op.top_k
    for row in range(task * ROW_GROUP, min((task + 1) * ROW_GROUP, op.rows[0])):
        chosen, weights = assignments.chosen + row * top_k, assignments.weights + row * top_k
        _score(op, op.logits + row * op.logits_stride, scratch.scores)
        if address_of(op.table):
            for turn in range(top_k):
                chosen[turn] = op.table[op.tokens[row] * top_k + turn]
        else:
            _rate(op, scratch)
            for turn in range(top_k):
                chosen[turn] = _take_best(scratch.merits, op.experts)
        total = 1e-20
        for turn in range(top_k):
            total += scratch.scores[chosen[turn]]
        factor = op.scale / total if op.normalise else op.scale
        for turn in range(top_k):
            weights[turn] = scratch.scores[chosen[turn]] * factor


@emitted
def _score(code: Code, op: Fields, logits: Pointer, out: Pointer) -> None:
    with code.when(op.scoring.equals(SCORINGS.index("softmax"))):
        highest, total = Variable(code.constant(-math.inf)), Variable(code.constant(0.0))
        for k, rest in code.vectors(op.experts):
            highest.value = highest.value.at_least((logits + k).load().first(rest, -math.inf))
        peak = highest.value.across(Value.at_least)
        for k, rest in code.vectors(op.experts):
            weight = activations.exp((logits + k).load() - peak).first(rest, 0.0)
            (out + k).store(weight)
            total.value += weight
        denominator = total.value.across(Value.__add__)
        for k in code.range(op.experts, LANES):
            (out + k).store((out + k).load() / denominator)
    with code.when(op.scoring.equals(SCORINGS.index("sigmoid"))):
        for k in code.range(op.experts, LANES):
            (out + k).store(activations.sigmoid((logits + k).load()))
    with code.when(op.scoring.equals(SCORINGS.index("sqrtsoftplus"))):
        for k in code.range(op.experts, LANES):
            (out + k).store(activations.softplus((logits + k).load()).sqrt())


@kernel
def _rate(op: Route, scratch: Scratch) -> None:
    """The merits by which experts are chosen. None is NaN, which marks those that are taken."""
    merits, group_merits = scratch.merits, scratch.group_merits
    for expert in range(op.experts):
        merit = scratch.scores[expert] + (op.bias[expert] if address_of(op.bias) else np.float32(0))
        merits[expert] = merit if merit > _LEAST else _LEAST
    if op.top_groups >= op.groups:
        return
    size = op.experts // op.groups
    for group in range(op.groups):
        best, second = _LEAST, _LEAST
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, merits[expert]), max(second, min(best, merits[expert]))
        group_merits[group] = best + second if second > _LEAST else _LEAST
    for _ in range(op.top_groups):
        _take_best(group_merits, op.groups)
    for group in range(op.groups):
        if not math.isnan(group_merits[group]):
            for expert in range(group * size, (group + 1) * size):
                merits[expert] = _LEAST


@kernel
def _take_best(merits: Address, size: int) -> int:
    """Of equals, the earliest."""
    best, floor = 0, _LEAST
    for index in range(size - 1, -1, -1):
        if merits[index] >= floor:
            best, floor = index, merits[index]
    merits[best] = _TAKEN
    return best


@kernel
def count_sorts(op: Sort) -> int:
    return 1


@kernel
def sort(op: Sort, task: int, thread: int) -> None:
    assignments, total = as_assignments(op.assignments), op.rows[0] * op.top_k
    chosen, ends = assignments.chosen, assignments.ends
    for expert in range(op.experts):
        ends[expert] = 0
    for index in range(total):
        if chosen[index] >= 0:
            ends[chosen[index]] += 1
    start, blocks = 0, 0
    for expert in range(op.experts):
        count, ends[expert] = ends[expert], start
        parts = ceil_div(count, op.block_rows)
        for part in range(parts):
            assignments.block_experts[blocks] = expert
            assignments.block_starts[blocks] = start + count * part // parts
            blocks += 1
        start += count
    assignments.block_count[0], assignments.block_starts[blocks] = blocks, start
    for index in range(total):
        if chosen[index] >= 0:
            assignments.order[ends[chosen[index]]] = index
            ends[chosen[index]] += 1
