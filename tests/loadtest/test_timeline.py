"""Tests the timeline that is built from a router's metrics."""

from baton_loadtest.timeline import TimelinePoint, mean_transfer_ms, parse_timeline


def reading(router, prompt, cached, transfers, seconds):
    return f"""
process_start_time_seconds {router}
baton_prompt_tokens_total {prompt}
baton_cached_tokens_total {cached}
baton_kv_transfer_seconds_count {transfers}
baton_kv_transfer_seconds_sum {seconds}
baton_role_requests{{role="decode",state="running"}} 5
baton_role_requests{{role="decode",state="queued"}} 3
baton_role_kv_tokens{{role="decode",state="free"}} 50
baton_role_kv_tokens{{role="decode",state="cached"}} 25
baton_role_kv_tokens{{role="decode",state="in_use"}} 25
"""


def test_a_timeline_counts_what_rose_during_the_run_at_each_router():
    readings = [
        reading(1, prompt=1000, cached=900, transfers=10, seconds=8),
        reading(1, prompt=1100, cached=900, transfers=12, seconds=9),
        reading(2, prompt=7, cached=7, transfers=1, seconds=1),
        reading(1, prompt=1200, cached=950, transfers=12, seconds=9),
    ]
    state = {"decode": 0.25}, {"decode": 3}
    assert list(parse_timeline(list(enumerate(readings)))) == [
        TimelinePoint(0, None, None, *state),
        TimelinePoint(1, 0, 500, *state, transfers=2),
        TimelinePoint(2, 0, None, *state),
        TimelinePoint(3, 0.25, None, *state),
    ]


def test_a_run_s_transfer_time_is_the_mean_of_its_transfers_and_not_of_its_points():
    points = [TimelinePoint(0, None, ms, {}, {}, n) for ms, n in ((None, 0), (10, 3), (50, 1))]
    assert (mean_transfer_ms(points), mean_transfer_ms(points[:1])) == (20, None)
