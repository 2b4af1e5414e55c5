"""How many drafts a step gets, on a scheduler whose steps take known times."""

from collections import deque
from dataclasses import replace
from itertools import product
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from baton.cache.manager import KVCacheManager
from baton.engine.step_work import StepWork
from baton.hisparse.config import HiSparseConfig
from baton.hisparse.extension import HiSparseExtension
from baton.scheduler.draft_budget import MIN_GAIN, DraftCosts, choose_drafts
from baton.scheduler.events import MaskResult, MasksReady, PeerLoad, StepMeasured
from baton.scheduler.limits import NO_LIMITS, SchedulerLimits
from baton.scheduler.plan import StepResult
from baton.scheduler.proposer import Proposal
from baton.scheduler.scheduler import Scheduler
from baton.speculative.acceptance import AcceptanceProposer
from baton_common.step_cost import StepCost
from baton_sim.device import make_kv_group
from tests.baton.scheduler.test_scheduler import SAMPLED_TOKEN, SchedulerHarness
from tests.support.simulation import random_tokens, settings

COST = StepCost(0.05, 0.0005, 0.002, 1e-7, 1e-8)
ANY_TOKEN = np.array([-1], np.int32)


class DraftingHarness(SchedulerHarness):
    """Accepts each request's drafts at its own rate, and plans ahead where the scheduler does."""

    def __init__(self, proposer=None, pass_seconds=0.004, cost=COST, limits=NO_LIMITS, **changes):
        super().__init__()
        self.settings = settings(speculative_algorithm="NEXTN", **changes)
        cache = KVCacheManager([make_kv_group("kv", 16)], 2**18)
        self.scheduler = Scheduler(cache, self.settings, 512, limits=limits, proposer=proposer)
        self.scheduler.handle(StepMeasured(0, cost))
        self.cost, self.pass_seconds = cost, pass_seconds
        self.is_catching_up = False  # whether the draft model samples no drafts
        self.draft_factor = 1  # of a draft's real cost to the one that the scheduler is told
        self.rates, self.requests, self.steps, self.num_overlapped = [], [], [], 0
        self._in_flight, self._random = deque(), Random(0)

    def start(self, rates, max_tokens=400, prompt_length=4):
        for rate in rates:
            index = len(self.rates)
            self.rates.append(rate)
            self.requests.append(
                self.add(str(index), random_tokens(prompt_length, index), max_tokens)
            )
        return self

    def add_grammar(self, index, *, jump_forward=True):
        """Gives a request a grammar that allows any token. The test must `give_mask` each time."""
        request = self.requests[index]
        request.matcher = SimpleNamespace(jump_forward=jump_forward, can_mask_drafts=True)
        request.mask = ANY_TOKEN

    def give_mask(self, index, forced_tokens=()):
        result = MaskResult(ANY_TOKEN, forced_tokens)
        self.scheduler.handle(MasksReady([(self.requests[index], result)]))

    def run(self, num_steps=10**6):
        """Returns the seconds that the steps took."""
        first = len(self.steps)
        while self.scheduler.requests and len(self.steps) - first < num_steps:
            while len(self._in_flight) < 2 and (plan := self.scheduler.plan()):
                self.num_overlapped += len(self._in_flight)
                self._in_flight.append(plan)
            self._finish_step(self._in_flight.popleft())
        return sum(seconds for _, seconds in self.steps[first:])

    def num_drafts(self, index):
        """Returns a request's drafts in each step."""
        spans = [span for plan, _ in self.steps for span in plan.spans if span.req_index == index]
        return [span.drafts.max_tokens if span.drafts else 0 for span in spans]

    def _finish_step(self, plan):
        counts = []
        for span in (span for span in plan.spans if span.drafts):
            rate, count = self.rates[span.req_index], 0
            # Like a real draft model, it stops once its chain has become unlikely.
            while count < span.drafts.max_tokens and rate ** (count + 1) >= span.drafts.min_chance:
                count += 1
            luck = [self._random.random() < rate for _ in range(max(1, count))]
            if self.is_catching_up:
                luck = []
            counts.append((len(luck), [*luck, False].index(False)))
        num_tokens = sum(span.samples_token for span in plan.spans) + sum(n for _, n in counts)
        passes = max((count for count, _ in counts), default=0)
        result = StepResult([SAMPLED_TOKEN] * num_tokens, [None] * num_tokens, draft_counts=counts)
        result = replace(result, num_draft_passes=passes, draft_seconds=passes * self.pass_seconds)
        work = StepWork.of(plan, result)
        work = work._replace(draft_tokens=work.draft_tokens * self.draft_factor)
        seconds = self.cost.seconds(work.size) + result.draft_seconds
        self.steps.append((plan, seconds))
        self.scheduler.handle(StepMeasured(seconds, self.cost))
        self.scheduler.commit(result)


def with_model(**options):
    return DraftingHarness(AcceptanceProposer(settings(), model_share=0.08), **options)


class FixedProposer(AcceptanceProposer):
    """Proposes tokens, as an n-gram drafter does, at a rate that the test sets."""

    def __init__(self, rate):
        super().__init__(settings(), model_share=0)
        self.rate = rate

    def propose(self, request, max_tokens):
        chances = [self.rate**depth for depth in range(1, max_tokens + 1)]
        return Proposal(chances, [SAMPLED_TOKEN] * max_tokens)


def speedup(rates, **options):
    return DraftingHarness().start(rates).run() / with_model(**options).start(rates).run()


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_is_the_best_of_all_lengths(seed):
    random = Random(seed)
    chains = [[rate**n for n in range(1, 5)] for rate in [random.random() for _ in range(3)]]
    costs = DraftCosts(3, 1, random.uniform(0.005, 0.15), per_pass=0)

    def time_per_token(lengths):
        steps = sum(1 / (1 + sum(chain[:n])) for chain, n in zip(chains, lengths, strict=True))
        return (1 + costs.per_draft * sum(lengths)) * steps / 3

    worthwhile = [sum(chance > costs.min_chance for chance in chain) for chain in chains]
    best = min(map(time_per_token, product(*(range(n + 1) for n in worthwhile))))
    expected = best if best < 1 - MIN_GAIN else 1
    assert time_per_token(choose_drafts(chains, costs, 99).lengths) == pytest.approx(expected)


@pytest.mark.parametrize("rate", [0, 0.15])
def test_a_poor_draft_model_costs_little(rate):
    assert speedup([rate]) > 0.97


@pytest.mark.parametrize("rate", [0.4, 0.6, 0.9])
def test_a_good_draft_model_gains_nearly_as_much_as_its_best_fixed_length(rate):
    def seconds(**options):
        return with_model(**options).start([rate], max_tokens=3000).run()

    forced = {"disable_adaptive_speculation": True}
    best = min(seconds(speculative_num_draft_tokens=n, **forced) for n in (1, 2, 3, 5, 8, 12))
    assert seconds() < 1.05 * best


@pytest.mark.parametrize("rates", [[0.1] * 16, [0.5] * 16, [0.4] * 64, [0.95] + [0] * 15])
def test_a_batch_is_never_much_slower(rates):
    assert speedup(rates) > 0.97


def test_a_draft_model_that_is_slower_than_its_size_suggests_is_soon_left_out():
    assert speedup([0.6], pass_seconds=0.06) > 0.97


def test_one_slow_pass_does_not_stop_the_drafting():
    # A grammar rules out planning ahead, so no second step with drafts is already under way.
    harness = with_model(pass_seconds=1).start([0.8])
    harness.add_grammar(0)
    for _ in range(10):
        harness.run(1)
        harness.give_mask(0)
        if any(harness.num_drafts(0)):
            harness.pass_seconds = 0.004
    assert all(harness.num_drafts(0)[1:])


def test_a_draft_model_that_was_slow_for_a_while_is_tried_again():
    harness = with_model(pass_seconds=0.1).start([0.8], max_tokens=4000)
    harness.run(50)
    assert not any(harness.num_drafts(0)[10:])
    harness.pass_seconds = 0.004
    harness.run(2000)
    assert all(harness.num_drafts(0)[-10:])


def test_each_request_gets_drafts_by_its_own_acceptance():
    harness = with_model().start([0.95, 0], max_tokens=2000)
    harness.run(150)
    assert sum(harness.num_drafts(0)[50:]) > 5 * sum(harness.num_drafts(1)[50:])


@pytest.mark.parametrize(("factor", "length"), [(1, 6), (0.3, 8)])
def test_chains_grow_where_drafts_cost_less_than_the_linear_model_says(factor, length):
    class EveryOtherStep(FixedProposer):
        def propose(self, request, max_tokens):
            return super().propose(request, max_tokens) if len(harness.steps) % 2 else None

    harness = DraftingHarness(EveryOtherStep(0.7), pass_seconds=0).start([0.7])
    harness.draft_factor = factor
    harness.run(40)
    assert (max(harness.num_drafts(0)[:6]), max(harness.num_drafts(0)[-6:])) == (6, length)


def test_a_large_batch_has_no_drafts():
    harness = with_model().start([0.7] * 128, max_tokens=40)
    harness.run(30)
    assert not any(plan.has_drafts for plan, _ in harness.steps[10:])


def test_drafting_resumes_when_the_text_becomes_predictable():
    harness = with_model().start([0], max_tokens=5000)
    harness.run(300)
    assert sum(map(bool, harness.num_drafts(0)[100:])) < 20
    harness.rates[0] = 0.95
    harness.run(200)
    assert all(harness.num_drafts(0)[-20:])


@pytest.mark.parametrize("running", [1, 256])
def test_the_ceiling_holds_and_a_full_batch_of_one_still_has_drafts(running):
    harness = with_model(speculative_num_draft_tokens=3, max_running_requests=running).start([1])
    harness.run()
    assert max(harness.num_drafts(0)) == 3
    assert len(harness.requests[0].output_tokens) == 400


def test_the_gap_target_bounds_the_time_for_each_accepted_token():
    harness = DraftingHarness(FixedProposer(1), pass_seconds=0, speculative_num_draft_tokens=3)
    harness.start([1], max_tokens=1000).run(5)
    harness.start([1], max_tokens=1, prompt_length=3000).run(5)
    assert harness.num_drafts(0)[-5:] == [3] * 5
    assert all(0.38 < seconds <= 0.4 for _, seconds in harness.steps[-5:])


@pytest.mark.parametrize("other", ["in another DP group", "with forced tokens", "catching up"])
def test_prompts_keep_the_gap_target_of_a_stream_that_gets_no_drafts(other):
    harness = with_model(pass_seconds=0, speculative_num_draft_tokens=3).start([1], 1000)
    harness.run(20)
    if other == "with forced tokens":
        harness.start([1]).add_grammar(1)
        while not harness.requests[1].output_tokens.size:
            harness.run(1)
    harness.scheduler.handle(PeerLoad(has_streams=other == "in another DP group"))
    harness.is_catching_up = other == "catching up"
    harness.start([1], max_tokens=1, prompt_length=3000)
    for _ in range(8):
        if other == "with forced tokens" and harness.scheduler.awaits_masks:
            harness.give_mask(1, [SAMPLED_TOKEN] * 2)
        harness.run(1)
    assert all(0.08 < seconds <= 0.1 for _, seconds in harness.steps[-4:])


def test_one_streams_drafts_do_not_take_the_prompts_time_while_another_has_none():
    def prompt_tokens(proposer):
        harness = DraftingHarness(proposer, pass_seconds=0).start([1, 0], max_tokens=1000)
        harness.run(50)
        harness.start([1], max_tokens=1, prompt_length=3000).run(20)
        assert all(seconds <= 0.1 for _, seconds in harness.steps[-18:])
        return sum(plan.num_tokens for plan, _ in harness.steps[-18:])

    class OnlyFirst(FixedProposer):
        def propose(self, request, max_tokens):
            return super().propose(request, max_tokens) if request.id == "0" else None

    assert prompt_tokens(OnlyFirst(1)) > 0.9 * prompt_tokens(None)


def test_steps_with_a_draft_model_are_planned_ahead():
    harness = with_model().start([0.7])
    harness.run(50)
    assert all(harness.num_drafts(0)[2:])
    assert harness.num_overlapped == 50


@pytest.mark.parametrize(("rate", "is_overlapped"), [(0.01, True), (0.9, False)])
def test_short_steps_wait_for_the_last_token_only_if_drafts_are_likely(rate, is_overlapped):
    harness = DraftingHarness(FixedProposer(rate), pass_seconds=0, cost=COST * 0.1).start([rate])
    harness.run(20)
    assert harness.num_overlapped == 20 if is_overlapped else harness.num_overlapped <= 1
    assert any(harness.num_drafts(0)) != is_overlapped


@pytest.mark.parametrize("is_forced", [False, True])
def test_a_features_limit_caps_the_drafts_of_a_step(is_forced):
    limits = SchedulerLimits(max_drafts=5)
    harness = with_model(limits=limits, disable_adaptive_speculation=is_forced).start([0.95] * 3)
    harness.run(30)
    counts = [sum(s.drafts.max_tokens for s in plan.spans if s.drafts) for plan, _ in harness.steps]
    assert max(counts) == 5


@pytest.mark.parametrize(("is_exact", "jump_forward"), list(product([False, True], repeat=2)))
def test_lossy_hisparse_gives_a_request_with_jump_forward_no_drafts(is_exact, jump_forward):
    config = HiSparseConfig(0, is_exact, 1, 4, 8, 8, prefill_scratch_tokens=100, max_drafts=8)
    limits = HiSparseExtension(config, make_kv_group("kv", 16)).scheduler_limits()
    harness = DraftingHarness(FixedProposer(1), pass_seconds=0, limits=limits).start([1])
    harness.add_grammar(0, jump_forward=jump_forward)
    for _ in range(4):
        harness.run(1)
        harness.give_mask(0)
    assert any(harness.num_drafts(0)) == (is_exact or not jump_forward)


def test_drafts_that_save_less_than_the_overlap_are_left_out():
    costs = DraftCosts(1, plain_step=0.004, per_draft=1e-5, per_pass=0)
    assert choose_drafts([[0.08]], costs, 9).lengths == [1]
    assert choose_drafts([[0.08]], replace(costs, lost_overlap=3e-4), 9).lengths == [0]
    assert choose_drafts([[0.08]], replace(costs, per_chain=3e-4), 9).lengths == [0]


def test_fruitless_proposals_become_rare_but_drafting_resumes():
    class CountingProposer(FixedProposer):
        count = 0

        def propose(self, request, max_tokens):
            self.count += 1
            return super().propose(request, max_tokens)

    proposer, fast = CountingProposer(0.01), StepCost(6e-3, 2e-5, 0, 0, 0)
    harness = DraftingHarness(proposer, pass_seconds=0, cost=fast).start([1] * 32, 2000)
    harness.run(100)
    assert 0 < proposer.count < 100 * 32 / 30
    proposer.rate = 1
    harness.run(55)  # A batch of this size and speed skips about 50 steps.
    assert all(harness.num_drafts(0)[-5:])


def test_drafting_starts_as_soon_as_a_step_has_been_measured():
    unmeasured = COST * 1e-12
    harness = DraftingHarness(FixedProposer(1), pass_seconds=0, cost=unmeasured).start([1])
    harness.run(4)
    harness.cost = COST
    harness.run(4)
    assert harness.num_drafts(0)[-1]


@pytest.mark.parametrize(("delayed_streams", "has_drafts"), [(0, True), (2, True), (60, False)])
def test_drafts_must_make_up_for_the_streams_of_other_groups(delayed_streams, has_drafts):
    harness = DraftingHarness(FixedProposer(0.7), pass_seconds=0).start([0.7], max_tokens=40)
    harness.scheduler.handle(PeerLoad(delayed_streams=delayed_streams))
    harness.run(6)
    assert any(harness.num_drafts(0)) == has_drafts
    assert harness.scheduler.speculator.wants_drafts
