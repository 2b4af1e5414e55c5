"""Runs the randomized simulation, and checks that it finds bugs that are planted on purpose."""

from collections import Counter
from dataclasses import replace

import pytest

from baton.cache.block_table import BlockTable
from baton.cache.draft_kv import DraftKVMap
from baton.cache.host.tier import HostTier
from baton.cache.pool import Lease
from baton.cache.radix_tree import RadixTree
from baton.cache.tree_node import StateSnapshot
from baton.engine.loop import Engine
from baton.runner.request_states import RequestStates
from baton.runner.verification import Verification
from baton.scheduler.batch_builder import BatchBuilder, ScheduledBatch
from baton.speculative.catch_up import CatchUpTracker
from baton.transfer.staging import StagingBuffer
from baton.transfer.wire import KVChunk
from baton.worker.core import WorkerCore
from baton_sim.scenario import simulate


@pytest.mark.parametrize("seeds", [range(24), pytest.param(range(24, 80), marks=pytest.mark.full)])
def test_every_output_is_right_and_nothing_leaks(seeds):
    counts = sum(map(simulate, seeds), Counter())
    for event in (
        "completed",
        "aborts",
        "preemptions",
        "cached",
        "recomputed",
        "stalls",
        "cuts",
        "damaged",
        "sessions",
        "forced",
        "late masks",
        "host",
        "storage",
        "takeovers",
        "served by decode",
        "spec_accepted_tokens",
        "caught up",
        "zeroed",
    ):
        assert counts[event] > 20, f"too few {event} to prove anything: {counts}"
    assert counts["spec_draft_tokens"] > counts["spec_accepted_tokens"] + 20


def test_a_seed_gives_the_same_run():
    assert simulate(3) == simulate(3) != simulate(4)


def skip_page_copies(self, reservation):
    reservation.partial_pages.release()


def deepest_node_only(self, path, limit, resume_point=RadixTree._resume_point):
    return resume_point(self, path[-1:], limit)


def trim_early(self, n, trim=BlockTable.trim):
    trim(self, n + 20)


def keep_first_state(self, tokens, accept=Verification.accept):
    return replace(accept(self, tokens), page_copies=[])


def claim_skipped_rows(self, spans):
    return [range(span.end) for span in spans]


def skip_quarantine(self, copy, track_copy=StagingBuffer.track_copy):
    return track_copy(StagingBuffer(self.offset, self.id), copy)


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [
        (BatchBuilder, "copy_partial_pages", skip_page_copies),
        pytest.param(StagingBuffer, "track_copy", skip_quarantine, marks=pytest.mark.full),
        (ScheduledBatch, "requests_to_mask", lambda self: {}),
        (HostTier, "absorb_page_copy", lambda *_: False),
        pytest.param(HostTier, "is_loading", lambda *_: False, marks=pytest.mark.full),
        pytest.param(HostTier, "has_write_backs", False, marks=pytest.mark.full),
        pytest.param(
            KVChunk, "find_checksum_mismatch", lambda *_, **__: None, marks=pytest.mark.full
        ),
        (Verification, "drop_unmasked", lambda *_: None),
        (Verification, "accept", keep_first_state),
        (RequestStates, "on_verified", lambda *_: None),
        (DraftKVMap, "on_allocated", lambda *_: None),
        (DraftKVMap, "missing", lambda *_: []),
        pytest.param(Engine, "valid_draft_kv", lambda *args: [args[-1]], marks=pytest.mark.full),
        pytest.param(CatchUpTracker, "computed", claim_skipped_rows, marks=pytest.mark.full),
        (Lease, "release", lambda self: None),
        (StateSnapshot, "truncated", lambda self, n: replace(self, end=n, earliest=0)),
        (RadixTree, "_prune", lambda self, node: None),
        (RadixTree, "_resume_point", deepest_node_only),
        pytest.param(BlockTable, "trim", trim_early, marks=pytest.mark.full),
        (WorkerCore, "_report_prefixes", lambda self: None),
    ],
)
def test_a_planted_bug_is_found_and_its_seed_named(monkeypatch, owner, name, bug):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=r"failed with seed \d+"):
        sum(map(simulate, range(60)), Counter())
