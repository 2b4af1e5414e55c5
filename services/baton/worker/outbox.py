"""What one router has not been told yet. However far it lags, it next gets one report."""

import asyncio

from baton_proto.v1.worker_pb2 import Load, Output, Report


class Outbox:
    def __init__(self) -> None:
        self._outputs: list[Output] = []
        self._prefixes: dict[int, bool] = {}  # True if stored
        self._load: Load | None = None
        self._has_news = asyncio.Event()

    def add_outputs(self, outputs: list[Output]) -> None:
        self._outputs += outputs
        self._has_news.set()

    def add_prefixes(self, stored: bool, hashes: list[int]) -> None:
        for value in hashes:
            # Opposite events cancel, so this never outgrows two trees.
            if self._prefixes.setdefault(value, stored) != stored:
                del self._prefixes[value]
        self._has_news.set()

    def set_load(self, load: Load) -> None:
        self._load = load
        self._has_news.set()

    async def next_report(self) -> Report:
        await self._has_news.wait()
        self._has_news.clear()
        report = Report(outputs=self._outputs, load=self._load)
        for value, stored in self._prefixes.items():
            (report.stored if stored else report.evicted).append(value)
        self._outputs, self._prefixes, self._load = [], {}, None
        return report
