"""`NGRAM`: drafts the tokens that followed an earlier occurrence of a request's latest tokens.

It needs no model, so all of its work is done in the scheduler, by `NgramProposer`.
"""

from baton.speculative.drafters import TargetCheckpoint
from baton.speculative.ngram_proposer import NgramProposer
from baton_common.settings import WorkerSettings


def find_model(settings: WorkerSettings, target: TargetCheckpoint) -> None:
    return None


def create_proposer(settings: WorkerSettings, model_share: float) -> NgramProposer:
    return NgramProposer(settings)
