"""The simulated model's drafters, whose guesses are often right."""

from baton.scheduler.proposer import Proposal, Proposer
from baton.scheduler.request import Request
from baton.speculative.acceptance import AcceptanceProposer
from baton_common.settings import WorkerSettings
from baton_sim.device import guess_tokens

_MODEL_SHARE = 0.05


def create_proposer(settings: WorkerSettings) -> Proposer | None:
    """`NGRAM` stands for drafts from the scheduler, and `NEXTN` for drafts from the device."""
    if settings.speculative_algorithm == "NGRAM":
        return _GuessingProposer(settings, model_share=0)
    if settings.speculative_algorithm == "NEXTN":
        return AcceptanceProposer(settings, _MODEL_SHARE)
    return None


class _GuessingProposer(AcceptanceProposer):
    def propose(self, request: Request, max_tokens: int) -> Proposal:
        known = request.token_buffer[: request.num_tokens]
        tokens = guess_tokens(known, request.sampling, max_tokens)
        return Proposal(super().propose(request, len(tokens)).chances, tokens)
