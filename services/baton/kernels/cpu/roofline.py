"""Measures the two limits of this machine's speed: memory bandwidth and the matrix rate."""

import time

import psutil
import torch

from baton.kernels.cpu import records
from baton.kernels.cpu.backend import choose_target
from baton.kernels.cpu.cores import usable_cores
from baton.kernels.cpu.isa import Isa, Target
from baton.kernels.cpu.library import Library
from baton.kernels.cpu.memory import reserve
from baton.kernels.cpu.team import Team

_BUFFER_BYTES = 1 << 30
_TASK_FLOATS = 1 << 18


def read_bandwidth() -> float:
    """Bytes per second that all usable cores read from memory, in the best of several ways."""
    target = choose_target(torch.bfloat16)
    tasks = min(_BUFFER_BYTES, psutil.virtual_memory().available // 2) // (4 * _TASK_FLOATS)
    memory = reserve(tasks * _TASK_FLOATS * 4).fill_(1)  # untouched pages are all one cached page
    out = torch.empty(tasks, target.isa.lanes)
    ways = [
        records.Stream(memory.data_ptr(), tasks, _TASK_FLOATS, streams, ahead, out.data_ptr())
        for streams in (1, 2, 4)
        for ahead in (0, 512)
    ]
    return len(memory) / _best_seconds(target, ways * 4)


def matrix_rate(dtype: torch.dtype = torch.bfloat16, isa: Isa | str | None = None) -> float:
    """FLOP/s of all usable cores, on a register tile that loads nothing."""
    target = choose_target(dtype, isa)
    tasks, steps = 64 * usable_cores(), 20_000
    out = torch.zeros(tasks, target.isa.lanes)
    products = target.isa.tile_rows * target.panel * (2 if target.operand == "bfloat16" else 1)
    seconds = _best_seconds(target, [records.Multiply(tasks, steps, out.data_ptr())] * 40)
    return 2 * products * steps * tasks / seconds


def _best_seconds(target: Target, ops: list[records.Stream] | list[records.Multiply]) -> float:
    team = Team(Library(target), usable_cores())
    times = []
    for op in ops:
        program = records.assemble([op])
        started = time.perf_counter()
        team.run(program)
        times.append(time.perf_counter() - started)
    return min(times)
