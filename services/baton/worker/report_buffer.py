"""Accumulates the next report for one router."""

import asyncio

from baton_proto.v1.worker_pb2 import (
    MeasuredCosts,
    OtherRoutersLoad,
    RequestProgress,
    WorkerLoad,
    WorkerReport,
)


class ReportBuffer:
    """Merges all updates since the last send into one report, so a slow router builds no queue."""

    def __init__(self, first: WorkerReport) -> None:
        self._next = first  # the prefix hashes are added when it is sent
        self._num_sent = 0
        self._costs, self._others = MeasuredCosts(), OtherRoutersLoad()
        self._prefixes: dict[int, bool] = {}  # by hash: True if it was stored, False if evicted
        self._should_send = asyncio.Event()
        self.heartbeat()

    def add(self, report: WorkerReport) -> None:
        self._next.MergeFrom(report)
        self._should_send.set()

    def add_prefixes(self, stored: bool, hashes: list[int]) -> None:
        for prefix_hash in hashes:
            # A store and an eviction cancel out, which bounds this at twice the cache's hashes.
            if self._prefixes.setdefault(prefix_hash, stored) != stored:
                del self._prefixes[prefix_hash]
        self._should_send.set()

    def set_load(self, load: WorkerLoad) -> None:
        self._next.load.CopyFrom(load)
        self._should_send.set()

    def set_full_index(self, hashes: list[int]) -> None:
        """Replaces the pending prefix changes with the full list of cached prefixes."""
        self._next.is_full_index, self._prefixes = True, dict.fromkeys(hashes, True)
        self._should_send.set()

    def set_estimates(self, costs: MeasuredCosts, others: OtherRoutersLoad) -> None:
        if costs != self._costs:  # new costs do not justify a report of their own
            self._next.costs.CopyFrom(costs)
        if others != self._others:
            self._next.others.CopyFrom(others)
            self._should_send.set()
        self._costs, self._others = costs, others

    def set_progress(self, progress: RequestProgress) -> None:
        """Adds the progress to the next report. It does not justify a report of its own."""
        self._next.progress.CopyFrom(progress)

    def heartbeat(self) -> None:
        """Causes a report to be sent, even if it is empty."""
        self._should_send.set()

    async def next_message(self) -> WorkerReport:
        """Waits until there is something to send, and returns it as one report."""
        await self._should_send.wait()
        self._should_send.clear()
        report, self._num_sent = self._next, self._num_sent + 1
        report.sequence = self._num_sent
        for prefix_hash, stored in self._prefixes.items():
            (report.stored if stored else report.evicted).append(prefix_hash)
        self._prefixes, self._next = {}, WorkerReport()
        return report
