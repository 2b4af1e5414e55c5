"""Extra limits on a batch, which an optional feature sets through its `Extension`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


class StepResource(Protocol):
    """Something that spans consume and each step has a fixed amount of, such as scratch memory."""

    @property
    def capacity(self) -> int: ...

    def cost(self, start: int, end: int, *, is_decode: bool, is_continuation: bool) -> int:
        """Returns how much the span from `start` to `end` consumes.

        `is_decode` means that the request has one output token left to compute. Such a span must
        cost nothing, since every decoding request is in every step. `is_continuation` means that
        the span follows another span of the same request in the same step.
        """


@dataclass(frozen=True)
class SchedulerLimits:
    """Limits in addition to those of the settings."""

    max_batch_size: int | None = None  # at most `--max-running-requests`, which is the default
    resources: Sequence[StepResource] = ()
    max_drafts: int | None = None  # in one step, over all requests. Drafts use no `resources`.
    # Whether decode spans and drafts are computed less exactly than longer spans. A request with
    # jump-forward then has no drafts, because its answer would depend on which tokens were drafts.
    has_lossy_decode: bool = False


NO_LIMITS = SchedulerLimits()
