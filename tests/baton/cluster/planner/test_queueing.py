"""The decode workers that the queueing model asks for when workers draft."""

from baton.cluster.planner.load import ClusterLoad
from baton.cluster.planner.observation import WorkCounters
from baton.cluster.planner.queueing import TypicalWorker, decode_workers_needed, spare_prompt_tokens
from baton_common.settings import FrontendSettings
from baton_common.step_cost import StepCost

WORKER = TypicalWorker(StepCost(0.04, 0, 0.0005, 0, 0), 1, 8192)
TARGETS = FrontendSettings(model_path="-", itl_target=0.05)


def load_of(tokens, *, drafts=0, accepted=0, is_even=True):
    """Returns `tokens` output tokens a second, from spans with these mean numbers of drafts."""
    spans = tokens / (1 + accepted)
    work = WorkCounters(
        steps=100,
        tokens=spans + 500,
        decode_tokens=spans,
        draft_tokens=drafts * spans,
        accepted_tokens=accepted * spans,
        evenly_accepted_tokens=accepted * spans * is_even,
    )
    return ClusterLoad(work, work, 1, 0, 0, 0, 256)


def needed(tokens, **drafts):
    return decode_workers_needed(load_of(tokens, **drafts), WORKER, TARGETS)


def test_accepted_drafts_lower_the_need():
    assert needed(5000, drafts=3, accepted=2) < needed(5000) / 2


def test_drafts_that_only_some_streams_have_do_not_relax_the_gap_target():
    assert needed(5000, drafts=3, accepted=2, is_even=False) == needed(5000)


def test_long_chains_of_a_quiet_cluster_are_not_charged_to_a_busy_one():
    assert needed(5000, drafts=16, accepted=1) == needed(5000)


def test_accepted_drafts_leave_decode_workers_time_for_prompts():
    assert spare_prompt_tokens(load_of(400), WORKER, TARGETS, 1) == 0
    assert spare_prompt_tokens(load_of(400, drafts=3, accepted=2), WORKER, TARGETS, 1) > 500
