"""The `Proposer` of every draft model, which predicts acceptance from the latest steps."""

from dataclasses import dataclass
from itertools import accumulate, repeat
from operator import mul

from baton.scheduler.proposer import Proposal
from baton.scheduler.request import Request
from baton_common.settings import WorkerSettings

# Without evidence, a draft is taken to be accepted this often if the one before it was.
_OPTIMISTIC_RATE = 0.8
# A request starts from a rate that is this much optimism, and otherwise the worker's own rate. It
# therefore gets a trial even after other requests have had little success.
_OPTIMISM = 0.25
_PRIOR_TRIALS = 3  # the weight of that starting rate
# Each trial multiplies the weight of the earlier ones by these factors.
_REQUEST_DECAY, _WORKER_DECAY = 0.975, 0.995
# So does each token without drafts for its request, and each request without drafts for the worker.
# Drafting is thus tried again after a while.
_IDLE_DECAY, _WORKER_IDLE_DECAY = 0.995, 0.95


@dataclass(slots=True)
class _Trials:
    """Drafts whose predecessors were accepted, with the older ones weighing less."""

    count: float = 0
    accepted: float = 0
    num_tokens: int = 0  # the request's length after the latest of them

    def rate(self, prior: float, weight: float = 1) -> float:
        accepted = weight * self.accepted + _PRIOR_TRIALS * prior
        return accepted / (weight * self.count + _PRIOR_TRIALS)

    def add(self, count: int, accepted: int, weight: float) -> None:
        self.count = weight * self.count + count
        self.accepted = weight * self.accepted + accepted


class AcceptanceProposer:
    """Proposes chains whose tokens are not known yet, at each request's recent acceptance rate."""

    def __init__(self, settings: WorkerSettings, model_share: float) -> None:
        self.model_share = model_share
        self._requests: dict[Request, _Trials] = {}
        self._worker = _Trials()
        self._starting_rate = _OPTIMISTIC_RATE

    def propose(self, request: Request, max_tokens: int) -> Proposal:
        rate = self._starting_rate
        if trials := self._requests.get(request):
            rate = trials.rate(rate, _idle_weight(trials, request))
        return Proposal(list(accumulate(repeat(rate, max_tokens), mul)))

    def on_verified(self, request: Request, num_drafts: int, num_accepted: int) -> None:
        trials = self._requests.get(request) or self._requests.setdefault(request, _Trials())
        count = min(num_drafts, num_accepted + 1)  # the drafts after a rejected one had no chance
        trials.add(count, num_accepted, _REQUEST_DECAY**count * _idle_weight(trials, request))
        trials.num_tokens = request.num_tokens + num_accepted + 1
        self._worker.add(count, num_accepted, _WORKER_DECAY**count)
        self._update_starting_rate()

    def on_finished(self, request: Request) -> None:
        if not self._requests.pop(request, None) and len(request.output_tokens) > 1:
            self._worker.add(0, 0, _WORKER_IDLE_DECAY)
            self._update_starting_rate()

    def flush(self, namespace: str | None) -> None:
        """Does nothing, because it keeps no tokens."""

    def _update_starting_rate(self) -> None:
        own_rate = self._worker.rate(_OPTIMISTIC_RATE)
        self._starting_rate = _OPTIMISM * _OPTIMISTIC_RATE + (1 - _OPTIMISM) * own_rate


def _idle_weight(trials: _Trials, request: Request) -> float:
    return _IDLE_DECAY ** (request.num_tokens - trials.num_tokens)
