"""How KV memory is divided between full attention, sliding windows and recurrent states."""

from dataclasses import replace

import pytest

from baton.cache.sizing import pool_pages
from baton.cache.spec import FullAttentionSpec, KVCacheGroup, RecurrentSpec, SlidingWindowSpec

FULL = KVCacheGroup("full", FullAttentionSpec(), 1, 1, 16, "float32", 16)  # 128 bytes a token
# One state is as large as 1,000 tokens of FULL, and one sequence's window takes 65 pages.
STATE = KVCacheGroup("state", RecurrentSpec(), 1, 1, 32_000, "float32", 1, ("s",))
WINDOW = KVCacheGroup("window", SlidingWindowSpec(1017), 1, 1, 16, "float32", 16)


def pages(groups, tokens, running=256, ratio=None):
    return pool_pages(groups, tokens, running=running, chunk=64, ratio=ratio)


@pytest.mark.parametrize(
    ("tokens", "options", "states"),
    [
        (64_000, {}, 64),
        (64_000, {"ratio": 0.25}, 16),
        (64_000, {"ratio": 1e-9}, 1),
        (64_000, {"running": 4}, 16),
        (1600, {}, 8),
    ],
)
def test_states_get_as_much_memory_as_the_full_kv_within_bounds(tokens, options, states):
    assert pages([FULL, STATE], tokens, **options) == (tokens // 16, states + 4)


def test_windows_have_room_for_a_chunk_besides():
    assert pages([FULL, WINDOW], 104_000, ratio=0.1) == (6500, 10 * 65 + 4 + 1)


def test_a_window_longer_than_the_pool_takes_little_more_than_full_kv_would():
    assert pages([FULL, WINDOW], 512) == (32, 32 + 8 + 4 + 1)


def test_a_model_without_full_attention_still_gets_more_states_from_more_tokens():
    assert [pages([STATE], tokens) for tokens in (1024, 65_536)] == [(8 + 4,), (64 + 4,)]


@pytest.mark.parametrize("groups", [[FULL, STATE], [WINDOW]])
@pytest.mark.parametrize("ratio", [None, 0.25])
def test_a_drafter_does_not_change_the_number_of_states(groups, ratio):
    with_drafter = pages([*groups, replace(FULL, drafter_id="small")], 64_000, ratio=ratio)
    assert with_drafter == (*pages(groups, 64_000, ratio=ratio), 4000)
