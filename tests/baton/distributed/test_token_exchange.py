"""The exchanges of tokens between ranks, and the joining of gathered columns."""

from types import SimpleNamespace

import pytest
import torch

from baton.distributed.collectives import join_columns
from baton.distributed.moe_dispatch import MIN_ROUTED_TOKENS, RoutedTokens, run_now
from benchmarks.dispatch import bytes_per_token
from tests.support.ranks import ThreadRanks

CPU, PER_RANK, TOP_K = torch.device("cpu"), 2, 3


def routes(kind, count, num_experts, seed):
    # As in hash routing, a row may name an expert twice.
    ids = torch.randint(num_experts, (count, TOP_K), generator=torch.Generator().manual_seed(seed))
    if kind == "one rank":
        ids = num_experts - 1 - ids % PER_RANK
    ids[1 :: 1 if kind == "mostly padding" else 4] = -1
    return ids


def weighted(tokens, experts):
    """Returns the sum of experts that multiply by their id plus one, over those in `experts`."""
    is_held = torch.isin(tokens.topk_ids, torch.tensor(experts))
    gain = torch.where(is_held, tokens.topk_weights * (tokens.topk_ids + 1), 0).sum(1, keepdim=True)
    return torch.where(is_held.any(1, keepdim=True), tokens.x * gain, 0)


@pytest.mark.parametrize("run_eagerly", [None, run_now], ids=["exact", "padded"])
@pytest.mark.parametrize("name", ["routed", "broadcast"])
@pytest.mark.parametrize(("tp_size", "dp_size"), [(1, 4), (2, 2)])
def test_every_choice_reaches_its_expert_under_any_imbalance(tp_size, dp_size, name, run_eagerly):
    ranks, num_experts = ThreadRanks(tp_size, dp_size), PER_RANK * tp_size * dp_size
    steps = [("even", [3, 3, 3, 3]), ("one rank", [9, 7, 9, 8]), ("mostly padding", [0, 5, 0, 1])]

    def job(rank):
        own, group = range(rank * PER_RANK, (rank + 1) * PER_RANK), rank // tp_size
        collectives = ranks.join(rank, CPU, own)
        exchange = getattr(collectives.moe_dispatcher, name)
        for kind, counts in steps:
            ids = routes(kind, counts[group], num_experts, group)
            # The values are small integers, so every order of summation is exact.
            x = (torch.arange(len(ids) * 5.0).view(-1, 5) + 100 * group).where(
                ids[:, :1] >= 0, torch.nan
            )
            local = RoutedTokens(x, ids, ids % 3 + 1.0)
            received, combine = exchange.dispatch(local, counts[:dp_size], run_eagerly)
            if run_eagerly:
                assert {len(each) for each in received} == {sum(counts[:dp_size])}
            elif name == "routed":
                assert torch.isin(received.topk_ids, torch.tensor(own)).any(1).all()
            found = collectives.all_reduce(combine(weighted(received, own)))
            assert torch.equal(found, weighted(local, range(num_experts)))

    ranks.run(job)


def test_32_groups_exchange_under_a_third_of_the_bytes_and_8_groups_broadcast():
    def saving(num_groups):
        before, after = (bytes_per_token(num_groups, 4, 1024, broadcast=b) for b in (True, False))
        assert before == (num_groups - 1) * (2 * 1024 * 2 + 8 * (4 + 4))
        return before / after

    assert saving(32) >= 3
    assert saving(8) == 1


@pytest.mark.parametrize("num_rows", [0, 1, 3])
@pytest.mark.parametrize("features", [12, 10, 9])
def test_gathered_columns_are_joined_without_their_padding(num_rows, features):
    parts = torch.arange(4.0 * num_rows * 3).view(4, num_rows, 3)
    joined = join_columns(parts, features)
    assert joined.is_contiguous()
    assert torch.equal(joined, torch.cat(list(parts), 1)[:, :features])


@pytest.mark.parametrize("total", [MIN_ROUTED_TOKENS - 1, MIN_ROUTED_TOKENS])
def test_by_default_only_a_large_step_follows_the_routes(total):
    ranks, counts = ThreadRanks(dp_size=2), (1, total - 1)

    def num_received(rank):
        dispatcher = ranks.join(rank, torch.device("cpu"), range(rank, rank + 1)).moe_dispatcher
        dispatcher.sync_step_shape(counts[rank], counts[rank], is_decode=False)
        ones = torch.ones(counts[rank], 1)
        to_last_expert = RoutedTokens(ones, ones.int(), ones)
        layer = SimpleNamespace(only_logits_rows=False)
        return len(dispatcher.dispatch(to_last_expert, layer).tokens.x)

    assert ranks.run(num_received) == [0 if total == MIN_ROUTED_TOKENS else total, total]
