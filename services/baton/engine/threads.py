"""Runs an executor off the event loop: steps on one thread, and copies beside them on another."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from baton.engine.plan import Executor, Extent, Plan, StepResult


class ThreadedDevice:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._loop = asyncio.get_running_loop()
        self._steps = ThreadPoolExecutor(1, "step")
        self._copies = ThreadPoolExecutor(1, "copy")

    def run(self, plan: Plan) -> asyncio.Future[StepResult]:
        return self._loop.run_in_executor(self._steps, self._executor.run, plan)

    def gather(self, extents: Sequence[Extent]) -> asyncio.Future[None]:
        return self._loop.run_in_executor(self._copies, self._executor.gather, extents)

    def scatter(self, extents: Sequence[Extent]) -> asyncio.Future[None]:
        return self._loop.run_in_executor(self._copies, self._executor.scatter, extents)

    def close(self) -> None:
        for thread in (self._steps, self._copies):
            thread.shutdown(cancel_futures=True)
