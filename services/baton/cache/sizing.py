"""Divides KV memory between the full-attention groups and the bounded groups.

The memory of a bounded group (a sliding window or a recurrent state) is counted in *states*. One
state is what a single sequence needs in order to resume.
"""

from collections.abc import Sequence

from baton.cache.spec import KVCacheGroup, target_groups

# A chat template often rewrites the last few tokens of a prompt when the next turn arrives, so a
# snapshot is also saved this many positions before the end of a prompt.
SNAPSHOT_MARGIN = 8

MIN_STATES = 8
STATES_PER_REQUEST = 4  # the live state, two snapshots of the prompt and one of the output
TOKENS_PER_STATE = 1024  # used only if the model has no full-attention group


def request_quota(group: KVCacheGroup, max_length: int) -> int:
    """Returns the most pages of a bounded group that one request holds between steps."""
    if group.spec.is_recurrent:
        return 1
    assert group.spec.lookback is not None
    window_pages = group.pages_for(group.spec.lookback + SNAPSHOT_MARGIN) + 1
    return min(window_pages, group.pages_for(max_length))


def chunk_headroom(group: KVCacheGroup, chunk: int) -> int:
    """Returns the pages, beyond all quotas, that a request needs to prefill `chunk` tokens.

    A recurrent group needs them for the request's new snapshots, which would otherwise evict the
    snapshot that the request resumed from.
    """
    return STATES_PER_REQUEST if group.spec.is_recurrent else group.pages_for(chunk) + 1


def pool_pages(
    groups: Sequence[KVCacheGroup], tokens: int, *, running: int, chunk: int, ratio: float | None
) -> tuple[int, ...]:
    """Returns the number of pages in each group's pool.

    Full-attention groups get room for `tokens`. The bounded groups get `ratio` times as much
    memory. Without a ratio they get the same amount, but at least `MIN_STATES` states, and at most
    `STATES_PER_REQUEST` for each of the `running` requests. A drafter's memory does not count.
    """
    full_attn = [group for group in target_groups(groups) if group.is_full_attn]
    full_bytes = sum(group.pages_for(tokens) * group.page_bytes for group in full_attn)
    bounded = [group for group in groups if not group.is_full_attn]
    state_bytes = sum(request_quota(group, tokens) * group.page_bytes for group in bounded)
    at_parity = full_bytes / state_bytes if full_bytes and bounded else tokens / TOKENS_PER_STATE
    if ratio is None:
        num_states = max(MIN_STATES, min(int(at_parity), STATES_PER_REQUEST * running))
    else:
        num_states = max(1, int(at_parity * ratio))

    def num_pages(group: KVCacheGroup) -> int:
        if group.is_full_attn:
            return group.pages_for(tokens)
        # A window never needs more than one row for each token in the cache.
        pages = min(num_states * request_quota(group, tokens), group.pages_for(tokens) + num_states)
        return pages + chunk_headroom(group, min(chunk, tokens))

    return tuple(map(num_pages, groups))


def pool_bytes(groups: Sequence[KVCacheGroup], pages: Sequence[int]) -> int:
    return sum(count * group.page_bytes for group, count in zip(groups, pages, strict=True))
