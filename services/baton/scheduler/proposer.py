"""The scheduler's view of a drafter: what it can draft for a request, and how likely that is."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from baton.scheduler.request import Request


class Proposal(NamedTuple):
    """A chain of drafts that could follow a request's last token."""

    # For each draft, the probability that it is accepted, which needs all earlier ones to be.
    chances: Sequence[float]
    tokens: Sequence[int] = ()  # empty if a draft model will sample them during the step


class Proposer(Protocol):
    """The part of a drafter that runs in the scheduler, and so has no tensors and no clock."""

    @property
    def model_share(self) -> float:
        """The size of the draft model relative to the target model, or 0 if there is none.

        Without a model, proposals have tokens, so the request's last token must be known.
        """

    def propose(self, request: Request, max_tokens: int) -> Proposal | None:
        """Returns up to `max_tokens` drafts to follow the request's known tokens.

        The scheduler may use only some of them, or none. It may skip any number of steps, and may
        ask twice between two tokens.
        """

    def on_verified(self, request: Request, num_drafts: int, num_accepted: int) -> None:
        """Is told how many of a step's drafts were accepted, before they are appended."""

    def on_finished(self, request: Request) -> None:
        """Is told of every request that leaves the scheduler, even if it never had a proposal."""

    def flush(self, namespace: str | None) -> None:
        """Forgets the finished requests of one cache namespace, or of all."""
