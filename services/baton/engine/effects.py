"""What the scheduler wants done in the world."""

from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from baton.engine.plan import Masks
from baton.engine.request import Guide, Request
from baton_proto.v1.worker_pb2 import Output, Report


@dataclass
class Effects:
    # By owner, with only outputs. They are written in place, so that a batch moves on as one.
    reports: defaultdict[int, Report] = field(default_factory=lambda: defaultdict(Report))
    pulls: list[Request] = field(default_factory=list)  # have pages, and need their source's KV
    failed: list[str] = field(default_factory=list)  # ended by a failed step, perhaps in mid-pull
    masks: list[tuple[dict[int, Guide], Future[Masks]]] = field(default_factory=list)  # to fill

    def emit(self, request: Request, **fields: Any) -> Output:
        return self.reports[request.owner].outputs.add(request_id=request.id, **fields)

    def take(self) -> "Effects":
        """All of them so far, which leaves none."""
        taken = Effects(self.reports, self.pulls, self.failed, self.masks)
        self.reports, self.pulls, self.failed, self.masks = defaultdict(Report), [], [], []
        return taken
