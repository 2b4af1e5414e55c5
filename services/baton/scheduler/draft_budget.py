"""Decides how many of each request's proposed drafts are worth verifying in a step.

The aim is the lowest mean time per output token. A step of T seconds, in which a request expects E
tokens, gives that request T / E. A long chain for one request therefore has to make up for the time
that it adds for all the others.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import heapify, heappop, heapreplace
from itertools import islice
from math import inf

# A step has drafts only if they are expected to lower the time per token by this share, because
# both their costs and their chances are estimates.
MIN_GAIN = 0.02


@dataclass(frozen=True, slots=True)
class DraftCosts:
    """The predicted seconds of a decode step, and of what drafts add to it."""

    batch_size: int
    plain_step: float
    per_draft: float  # verifying one draft
    per_pass: float  # one forward pass of the draft model, which extends every chain by one
    delayed_streams: float = 0  # as in `PeerLoad`: outside the batch, but waiting for its step
    per_chain: float = 0  # the host's work for a request that has drafts
    lost_overlap: float = 0  # the host's other work, if the next step cannot be planned ahead

    @property
    def min_chance(self) -> float:
        """The chance below which a draft costs more than a plain step spends on a token."""
        return self.per_draft * self.batch_size / self.plain_step


@dataclass(frozen=True, slots=True)
class DraftChoice:
    """The drafts of one step, and what they are predicted to cost and to yield."""

    lengths: Sequence[int]  # for each proposal
    seconds: float  # added to the step
    expected_tokens: Sequence[float]  # for each proposal, including the token that needs no draft

    @property
    def num_drafts(self) -> int:
        return sum(self.lengths)

    def break_even_chance(self, costs: DraftCosts) -> float:
        """Returns the chance at which a further draft saves the time to sample and to verify it."""
        num_others = costs.batch_size - len(self.lengths) + costs.delayed_streams
        num_chains = len(self.lengths) - self.lengths.count(0)
        num_tokens = sum(self.expected_tokens) + num_others
        seconds_per_token = (costs.plain_step + self.seconds) / num_tokens
        return (costs.per_draft + costs.per_pass / num_chains) / seconds_per_token

    def min_expected_tokens(self, batch_size: int) -> float:
        """Returns the expected tokens of the batch's slowest request."""
        return min(self.expected_tokens) if len(self.lengths) >= batch_size else 1


def choose_drafts(
    chances: Sequence[Sequence[float]], costs: DraftCosts, max_drafts: int, max_seconds: float = inf
) -> DraftChoice:
    """Returns the best lengths for chains with these chances, within the two limits.

    Each draft gains less than the one before it in its chain. Taking drafts in the order of their
    gains therefore keeps the chains whole, and the best choice is a prefix of that order.
    """
    drafts = list(islice(_by_gain(chances, costs.min_chance), max_drafts))
    steps_per_token, num_passes, best_count = costs.batch_size + costs.delayed_streams, 0, 0
    best = costs.plain_step * (steps_per_token - MIN_GAIN * costs.batch_size)
    seconds = costs.lost_overlap
    for count, (change, depth, _) in enumerate(drafts, 1):
        steps_per_token += change
        seconds += costs.per_draft if depth > 1 else costs.per_draft + costs.per_chain
        if depth > num_passes:
            num_passes, seconds = depth, seconds + costs.per_pass
        if seconds > max_seconds:
            break
        if (total := (costs.plain_step + seconds) * steps_per_token) < best:
            best, best_count = total, count
    lengths = [0] * len(chances)
    for _, depth, index in drafts[:best_count]:
        lengths[index] = depth
    return _describe(lengths, chances, costs)


def all_drafts(
    chances: Sequence[Sequence[float]], costs: DraftCosts, max_drafts: int
) -> DraftChoice:
    """Returns as many drafts as the limit allows, whatever they cost, shared out evenly."""
    each, remainder = divmod(max_drafts, len(chances))
    lengths = [min(len(chain), each + (i < remainder)) for i, chain in enumerate(chances)]
    return _describe(lengths, chances, costs)


def _by_gain(
    chances: Sequence[Sequence[float]], min_chance: float
) -> Iterator[tuple[float, int, int]]:
    """Yields the change in steps per token, the depth and the chain of each draft, best first."""
    # The heap has each chain's next draft, and the chain's expected tokens with that draft.
    heap = [
        (1 / (1 + chain[0]) - 1, 1, index, 1 + chain[0])
        for index, chain in enumerate(chances)
        if chain and chain[0] > min_chance
    ]
    heapify(heap)
    while heap:
        change, depth, index, expected = heap[0]
        yield change, depth, index
        if depth < len(chain := chances[index]) and chain[depth] > min_chance:
            more = expected + chain[depth]
            heapreplace(heap, (1 / more - 1 / expected, depth + 1, index, more))
        else:
            heappop(heap)


def _describe(
    lengths: Sequence[int], chances: Sequence[Sequence[float]], costs: DraftCosts
) -> DraftChoice:
    seconds = sum(lengths) * costs.per_draft + max(lengths) * costs.per_pass
    if num_chains := len(lengths) - lengths.count(0):
        seconds += num_chains * costs.per_chain + costs.lost_overlap
    expected = [1 + sum(chain[:n]) for chain, n in zip(chances, lengths, strict=True)]
    return DraftChoice(lengths, seconds, expected)
