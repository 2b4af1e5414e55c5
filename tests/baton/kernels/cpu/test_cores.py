import os
import tempfile
import time

import pytest

from baton.kernels.cpu.cores import BusyWorkers, CoreClaims, usable_cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "9900000 100000"}, 64),
        ({"pod/cpu.max": "400000 100000", "pod/worker/cpu.max": "max 100000"}, 4),
        ({"pod/worker/cpu.max": "10000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_usable_cores_keep_within_affinity_and_quotas(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": "0::/pod/worker\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


def test_other_workers_see_a_busy_flag_until_the_outermost_block_ends():
    with tempfile.TemporaryFile() as file:
        mine, theirs = BusyWorkers(file.fileno(), 5), BusyWorkers(file.fileno(), 0)
    with mine.mark_busy():
        with mine.mark_busy():
            pass
        assert theirs.busy_flags.nonzero()[0].tolist() == [5]
    assert not theirs.busy_flags.any()


def claims(threads, cores):
    with tempfile.TemporaryFile() as file:
        return [
            CoreClaims(file.fileno(), index, num_threads=count, num_cores=cores)
            for index, count in enumerate(threads)
        ]


def test_a_claim_binds_only_the_others_until_it_is_withdrawn_or_expires():
    prefill, decode = claims([2, 2], cores=2)
    assert not decode.is_claimed_by_others()
    prefill.claim(60)
    assert decode.is_claimed_by_others()
    assert not prefill.is_claimed_by_others()
    prefill.claim(0)
    assert not decode.is_claimed_by_others()
    prefill.claim(0.01)  # and then it freezes
    time.sleep(0.02)
    assert not decode.is_claimed_by_others()


def test_no_worker_gives_way_while_there_are_cores_for_all():
    decode, *prefills = claims([16, 24, 24, 24], cores=64)
    seen = []
    for prefill in prefills:
        prefill.claim(60)
        seen.append(decode.is_claimed_by_others())
    assert seen == [False, False, True]


def test_a_restarted_worker_withdraws_its_claim_and_keeps_those_of_others():
    with tempfile.TemporaryFile() as file:
        first, second = (CoreClaims(file.fileno(), n, num_threads=2, num_cores=2) for n in (0, 1))
        first.claim(60)
        second.claim(60)
        assert not BusyWorkers(file.fileno(), 0).busy_flags.any()
        restarted = CoreClaims(file.fileno(), 0, num_threads=2, num_cores=2)
    assert restarted.is_claimed_by_others()
    assert not second.is_claimed_by_others()
