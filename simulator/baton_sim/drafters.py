"""The simulated model's drafters, whose guesses are often right."""

from collections import Counter
from dataclasses import replace

from baton.cache.spec import KVCacheGroup
from baton.scheduler.proposer import Proposal, Proposer
from baton.scheduler.request import Request
from baton.speculative.acceptance import AcceptanceProposer
from baton.speculative.ngram_proposer import NgramProposer
from baton_common.settings import WorkerSettings
from baton_sim.device import KVGroupKind, guess_tokens, make_kv_group
from baton_sim.draft_models import DraftRows, SimDraftModel, SimHead, SimStandalone

_MODEL_SHARE = 0.05
_WITH_MODEL = "STANDALONE", "NEXTN"


def create_proposer(settings: WorkerSettings) -> Proposer | None:
    """`NGRAM` stands for drafts from the scheduler, and the others for drafts from the device.

    `auto` is the real n-gram drafter, which is seldom right about the simulated model's tokens.
    """
    if settings.speculative_algorithm == "auto":
        return NgramProposer(settings)
    if settings.speculative_algorithm == "NGRAM":
        return _GuessingProposer(settings, model_share=0)
    if settings.speculative_algorithm in _WITH_MODEL:
        return AcceptanceProposer(settings, _MODEL_SHARE)
    return None


def draft_kv_groups(settings: WorkerSettings, page_rows: int, heads: int) -> list[KVCacheGroup]:
    """Returns the draft model's groups. Its path is its identity, and `large` has two groups."""
    algorithm, path = settings.speculative_algorithm, settings.speculative_draft_model_path
    if algorithm not in _WITH_MODEL:
        return []
    kinds = [KVGroupKind(), KVGroupKind(tokens_per_row=3, heads=1)][: 1 + (path == "large")]
    groups = [make_kv_group("draft", page_rows, heads, kind) for kind in kinds]
    return [replace(group, drafter_id=f"{algorithm} {path}") for group in groups]


def create_draft_model(
    settings: WorkerSettings, rows: DraftRows, counts: Counter[str]
) -> SimDraftModel | None:
    if settings.speculative_algorithm == "STANDALONE":
        chunk, num_spans = settings.max_prefill_tokens(on_gpu=False), settings.max_logits_rows
        return SimStandalone(rows, counts, max_prefill_tokens=chunk, max_num_spans=num_spans)
    return SimHead(rows, counts) if settings.speculative_algorithm == "NEXTN" else None


class _GuessingProposer(AcceptanceProposer):
    def propose(self, request: Request, max_tokens: int) -> Proposal:
        known = request.token_buffer[: request.num_tokens]
        tokens = guess_tokens(known, request.sampling, max_tokens)
        return Proposal(super().propose(request, len(tokens)).chances, tokens)
