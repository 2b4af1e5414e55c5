"""Predicts in seconds what a request would cost on a worker, from rates that workers measure."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from baton_proto.v1.worker_pb2 import Rates
from baton_router.fleet.member import Member

# Until some worker has measured them. Only their proportions matter.
_STEP_SECONDS, _TOKENS_PER_STEP, _BYTES_PER_SECOND = 0.01, 16, 1e9
_LOAD_SHARES = 0.05, 0.25  # of computing a token: from the host, and from storage to there
# Workers whose rates are within this factor of the usual one are taken to be alike.
_ALIKE = 2


@dataclass(frozen=True, slots=True)
class Speed:
    """As in `Rates`, with nothing unknown."""

    step: float
    token: float
    pull: float
    byte: float
    _by_worker: dict[str, Rates] = field(default_factory=dict, compare=False)

    @classmethod
    def usual(cls, members: Sequence[Member]) -> "Speed":
        seen = _median_rates(members)
        step = seen.step or _TOKENS_PER_STEP * seen.token or _STEP_SECONDS
        token = seen.token or step / _TOKENS_PER_STEP
        return cls(step, token, seen.pull or step / 4, seen.byte or 1 / _BYTES_PER_SECOND)

    def on(self, member: Member) -> "Speed":
        """Noise between equal workers must not outweigh a prefix, but a slow one must show."""
        own = member.rates
        if member.info.ep > 1:  # its groups wait for each other, so only noise tells them apart
            if member.worker not in self._by_worker:
                self._by_worker[member.worker] = _median_rates(member.groups)
            own = self._by_worker[member.worker]

        def choose(measured: float, usual: float) -> float:
            return usual if not measured or 1 / _ALIKE < measured / usual < _ALIKE else measured

        # A step's fixed time is seen mostly in decoding, and the rest mostly in prefill.
        step, token = choose(own.step, self.step), choose(own.token, self.token)
        return Speed(step, token, choose(own.pull, self.pull), choose(own.byte, self.byte))

    def transfer(self, member: Member, tokens: int) -> float:
        size = member.info.state_bytes + tokens * member.info.token_bytes
        return self.pull + size * self.byte if tokens > 0 else 0.0

    def fetch(self, member: Member, tokens: int) -> float:
        """A prefix from a peer, which is first asked what it has."""
        return self.pull + self.transfer(member, tokens)

    def savings(self, member: Member) -> tuple[float, float]:
        """The share of a token's work that it saves to have it on the host, and in storage."""
        host = member.rates.host / self.token or _LOAD_SHARES[0]
        storage = member.rates.storage / self.token or _LOAD_SHARES[1]
        return max(0.0, 1 - host), max(0.0, 1 - host - storage)

    def queue(self, member: Member) -> float:
        """Until the worker has computed the prompts that it has."""
        prefills = member.requests if member.info.role == "prefill" else member.queued
        return (member.backlog + member.others.backlog) * self.token + prefills * self.step

    def decode(self, member: Member, prompt: int, answer: int) -> float:
        """An answer's steps, what it adds to those of the others, and any wait for their pages."""
        batch = member.requests
        excess = (
            member.tokens + member.others.tokens + batch * answer + prompt - member.info.pool_tokens
        )
        turns = 1 + max(0, excess) / max(1, member.info.pool_tokens - prompt)
        return answer * (self.step + 2 * batch * self.token) * turns


def _median_rates(members: Sequence[Member]) -> Rates:
    """Of those that have been measured."""

    def of(name: str) -> float:
        return float(median([r for m in members if (r := getattr(m.rates, name))] or [0]))

    return Rates(step=of("step"), token=of("token"), pull=of("pull"), byte=of("byte"))
