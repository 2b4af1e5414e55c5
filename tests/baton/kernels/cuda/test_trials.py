"""Checks that a trial drops a kernel that is wrong, flaky, slow or missing, and caches that."""

import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

from baton.kernels.cuda.graphs import graph_capturer
from baton.kernels.cuda.trials import results, selector
from baton.kernels.cuda.trials.results import Gpu, ResultCache
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.cuda.trials.trial import Candidate, Case, Trial, why_not_importable, within
from baton_common.errors import StartupError
from baton_common.settings import EngineSettings
from tests.support.cuda import DEVICE, ON_GPU
from tests.support.ranks import ThreadRanks

pytestmark = pytest.mark.gpu
X = torch.arange(4.0, device=DEVICE)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


class Doubling:
    """A trial of `2 * x`, on a clock that each kernel advances by its own cost."""

    def __init__(self, **options):
        self.now, self.calls = 0, []
        self.selector = KernelSelector(DEVICE, repeats=5, timer=self._time, **options)

    def _time(self, work):
        began = self.now
        work()
        return self.now - began

    def candidate(self, name, cost=1, compute=lambda x: 2 * x, **options):
        def kernel(x):
            self.now += cost
            self.calls.append(name)
            return compute(x)

        return Candidate(name, kernel, **options)

    def choose(self, *candidates, shape="4", collectives=None, is_collective=False):
        def cases(kernel):
            yield Case("a ramp", lambda: kernel(X), within(2 * X, atol=0.1), is_timed=True)

        trial = Trial("doubling", shape, candidates, cases, is_collective)
        return self.selector.choose(trial, collectives).name

    @property
    def outcomes(self):
        return {name: each.outcome for name, each in self.selector.records[-1].results.items()}


def on_call(number, error):
    """Returns a kernel that is off by `error` in one of its calls."""
    calls = count(1)
    return lambda x: 2 * x + error * (next(calls) == number)


def raising(x):
    raise RuntimeError("ninja:\n  build stopped")


@pytest.mark.parametrize(
    ("make", "outcome", "reason"),
    [
        (lambda: lambda x: 2 * x + 0.3, "wrong", "a ramp: the error is 3 times the tolerance"),
        (lambda: lambda x: 2 * x * x / x, "wrong", "the error is nan"),
        (lambda: lambda x: 2 * x[:1], "wrong", "the error is inf"),
        (lambda: on_call(4, 1), "flaky", "10 times the tolerance in 1 of 5 runs"),
        (lambda: on_call(5, 1e-3), "flaky", "1 of 5 runs differ from the first"),
        (lambda: raising, "failed", "RuntimeError: ninja: build stopped"),
    ],
)
def test_a_faulty_kernel_is_dropped_with_its_reason(caplog, make, outcome, reason):
    trial = Doubling()
    assert (
        trial.choose(trial.candidate("fast", 1, make()), trial.candidate("triton", 9)) == "triton"
    )
    assert trial.outcomes == {"fast": outcome, "triton": "passed"}
    (warning,) = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert warning.startswith(f"dropping the kernel fast for doubling (4): {outcome}: ")
    assert reason in warning
    assert trial.selector.outcomes == {
        ("doubling", "fast", outcome): 1,
        ("doubling", "triton", "chosen"): 1,
    }


def test_a_kernel_that_writes_its_result_only_once_is_flaky():
    trial, out = Doubling(), 2 * X
    trial.choose(trial.candidate("lazy", 1, lambda x: out), trial.candidate("triton", 9))
    assert trial.outcomes["lazy"] == "flaky"


def test_a_kernel_with_atomics_may_differ_within_the_tolerance():
    trial = Doubling()
    atomic = trial.candidate("atomic", 1, on_call(2, 1e-3), is_deterministic=False)
    assert trial.choose(atomic, trial.candidate("triton", 9)) == "atomic"


@pytest.mark.parametrize(("cost", "winner"), [(50, "first"), (102, "first"), (104, "second")])
def test_the_fastest_wins_and_a_near_tie_goes_to_the_preferred(cost, winner):
    trial = Doubling()
    assert trial.choose(trial.candidate("first", cost), trial.candidate("second", 100)) == winner
    assert sorted(outcome for *_, outcome in trial.selector.outcomes) == ["chosen", "slower"]


def test_kernels_that_cannot_be_used_are_not_run_and_only_a_missing_one_is_a_warning(caplog):
    trial = Doubling(excluded=["torch", "flashinfer.fa3"])
    candidates = (
        trial.candidate(
            "deep_gemm", why_missing=why_not_importable("no_such_kernels", "deep-gemm")
        ),
        trial.candidate("flashinfer.trtllm", why_unsupported="it needs sm_100"),
        trial.candidate("flashinfer.fa3"),
        trial.candidate("torch.fp8"),
        trial.candidate("flashinfer.fa2", 9),
    )
    assert [trial.choose(*candidates, shape=each) for each in "12"] == ["flashinfer.fa2"] * 2
    assert set(trial.calls) == {"flashinfer.fa2"}
    assert [*trial.outcomes.values()] == ["missing", "unsupported", *["excluded"] * 2, "passed"]
    (warning,) = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert "no_such_kernels cannot be imported" in warning
    assert "the extra `deep-gemm`" in warning


@pytest.mark.parametrize(
    ("name", "hint"),
    [("flashinfer.fa4", "flashinfer.fa3"), ("deep_ep.", "one of deep_ep"), ("cublas", "torch")],
)
def test_a_misspelled_kernel_is_refused_with_the_right_names(name, hint):
    with pytest.raises(ValueError, match=hint):
        EngineSettings(model_path="none", exclude_kernels=f"torch.fp8,{name}")


def test_an_excluded_last_kernel_runs_only_where_no_other_can(caplog):
    trial = Doubling(excluded=["triton"])
    portable, other = trial.candidate("triton"), trial.candidate("torch", 9)
    assert (trial.choose(other, portable), set(trial.calls)) == ("torch", {"torch"})
    assert "--exclude-kernels" not in caplog.text
    wrong, sibling = trial.candidate("torch", 1, torch.neg), trial.candidate("triton.fp8")
    assert trial.choose(wrong, sibling, portable, shape="8") == "triton"
    assert trial.outcomes == {"torch": "wrong", "triton.fp8": "excluded", "triton": "passed"}
    assert trial.choose(portable, shape="16") == "triton"
    assert caplog.text.count("--exclude-kernels names triton, but no other kernel can run") == 1


def test_the_memory_of_a_failed_trial_is_free_before_a_step_is_measured(monkeypatch):
    held, was_free = [], []

    def cases(kernel):
        x = X.clone()
        held.append(weakref.ref(x))
        yield Case("a ramp", lambda: kernel(x), within(X, atol=0))

    monkeypatch.setattr(selector, "release_memory", lambda _: was_free.append(held[-1]() is None))
    candidates = Candidate("broken", raising), Candidate("triton", torch.clone)
    KernelSelector(DEVICE, repeats=1).choose(Trial("copy", "4", candidates, cases))
    assert was_free == [True, True]


@pytest.mark.skipif(not ON_GPU, reason="cuBLAS needs a GPU")
def test_a_graph_keeps_its_cublas_workspace_when_another_is_destroyed():
    x, out = torch.ones(16, 2**16, device=DEVICE), torch.empty(16, 16, device=DEVICE)
    kept, dropped = (  # cuBLAS splits so long a sum, and adds the parts in its workspace
        graph_capturer(DEVICE).capture(lambda: torch.mm(x, x.T, out=out)) for _ in range(2)
    )
    del dropped
    selector.release_memory(DEVICE)
    out.zero_()
    kept()
    assert (out == 2**16).all()


def test_a_worker_without_a_correct_kernel_refuses_to_start():
    trial = Doubling()
    candidates = trial.candidate("a", why_unsupported="no FP8"), trial.candidate("b", 1, torch.neg)
    with pytest.raises(StartupError, match=r"correct for doubling \(4\).* a: no FP8; b: a ramp"):
        trial.choose(*candidates)


def test_a_graph_is_captured_once_and_follows_each_reset(graphs):
    x, calls = torch.zeros_like(X), []

    def cases(kernel):
        x.zero_()
        yield Case("ramp", kernel, within(2 * X, atol=0), lambda: x.copy_(X), in_graph=True)

    def follows():
        calls.append(None)
        return 2 * x

    candidates = Candidate("syncs", lambda: 2 * X * X[1].item()), Candidate("follows", follows)
    chosen = KernelSelector(DEVICE, repeats=5).choose(Trial("doubling", "4", candidates, cases))
    assert (chosen.name, len(calls)) == ("follows", 4 if ON_GPU else 2)


def rerun(shape="4", **options):
    """Starts a worker again, and returns the kernels that it tried."""
    trial = Doubling(**options)
    wrong, broken = trial.candidate("wrong", 1, torch.neg), trial.candidate("broken", 1, raising)
    slow, fast = trial.candidate("slow", 9), trial.candidate("fast", 2)
    winner = "slow" if options.get("excluded") else "fast"
    assert trial.choose(wrong, broken, slow, fast, shape=shape) == winner
    return set(trial.calls)


def test_results_are_cached_by_gpu_versions_and_shape_but_errors_are_retried(monkeypatch):
    everything = {"wrong", "broken", "slow", "fast"}
    assert rerun() == everything
    assert rerun() == rerun(excluded=["fast"]) == rerun() == {"broken"}
    assert rerun("8") == rerun(gpu=Gpu("NVIDIA B200", 100, 148)) == everything
    monkeypatch.setattr(results, "installed_versions", lambda: {"triton": "9.9"})
    assert rerun() == everything


def test_a_defect_on_one_gpu_does_not_stop_the_workers_that_share_its_cache():
    faulty, sound = Doubling(), Doubling()
    with pytest.raises(StartupError):
        faulty.choose(faulty.candidate("triton", 1, torch.neg))
    assert sound.choose(sound.candidate("triton")) == "triton"


@pytest.mark.parametrize("content", [b"", b'{"operation": "doub', b"[1]", b"\xff\xfe"])
def test_a_damaged_cache_file_is_replaced(content):
    rerun()
    (path,) = ResultCache(Gpu.of(DEVICE)).folder.glob("*.json")
    path.write_bytes(content)
    assert ResultCache(Gpu.of(DEVICE)).records() == []
    assert "fast" in rerun()
    assert "fast" not in rerun()


def test_a_cache_that_cannot_be_written_is_reported_once(tmp_path, caplog):
    (tmp_path / "baton").write_text("not a folder")
    assert "fast" in rerun()
    assert caplog.text.count("cannot cache kernel trials") == 1


def test_a_kernel_that_leaves_the_gpu_unusable_is_left_out_at_the_next_start(monkeypatch):
    def illegal_access(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    trial = Doubling()
    with monkeypatch.context() as patch:
        patch.setattr(selector, "release_memory", illegal_access)
        with pytest.raises(StartupError, match=r"fast for doubling.*illegal.*Start the worker"):
            trial.choose(trial.candidate("fast"), trial.candidate("triton", 9))
    trial = Doubling()
    assert trial.choose(trial.candidate("fast"), trial.candidate("triton", 9)) == "triton"
    assert (trial.outcomes["fast"], set(trial.calls)) == ("crashed", {"triton"})


@pytest.mark.full
def test_a_kernel_that_kills_the_process_twice_is_left_out():
    program = (
        "import os; from tests.baton.kernels.cuda.test_trials import Doubling; t = Doubling(); "
        "print(t.choose(t.candidate('fast', 1, lambda x: os._exit(9)), t.candidate('triton', 9)))"
    )
    runs = [subprocess.run([sys.executable, "-c", program], capture_output=True) for _ in range(3)]
    assert [(each.returncode, each.stdout) for each in runs] == [
        (9, b""),
        (9, b""),
        (0, b"triton\n"),
    ]


def on_two_ranks(job):
    ranks = ThreadRanks(tp_size=2)
    return ranks.run(lambda rank: job(ranks.join(rank, DEVICE)))


def test_all_ranks_take_the_kernel_that_is_correct_on_all_and_fastest_on_the_slowest():
    def job(ranks):
        trial, rank = Doubling(), ranks.rank
        winner = trial.choose(
            trial.candidate("wrong_on_1", 1, torch.neg if rank else lambda x: 2 * x),
            trial.candidate("missing_on_0", 1, why_missing=None if rank else "no nvcc"),
            trial.candidate("uneven", (2, 8)[rank]),
            trial.candidate("even", 6),
            shape=str(rank),
            collectives=ranks,
        )
        return winner, trial.selector.records[0].results["wrong_on_1"].reason

    first, second = on_two_ranks(job)
    assert first == ("even", "see the log of rank 1")
    assert second[0] == "even"


def test_all_ranks_run_a_collective_kernel_if_any_lacks_its_result():
    def job(ranks, gpus):
        trial = Doubling(gpu=gpus[ranks.rank])
        one_sided = trial.candidate("one_sided", why_missing="no nvcc" if ranks.rank else None)
        summed = trial.candidate("nccl", 1, ranks.all_reduce)
        assert trial.choose(one_sided, summed, collectives=ranks, is_collective=True) == "nccl"
        return trial.calls

    a, b, c = map(Gpu, "abc")
    assert on_two_ranks(lambda ranks: job(ranks, (a, b))) == [["nccl"] * 5] * 2
    assert on_two_ranks(lambda ranks: job(ranks, (a, b))) == [[]] * 2
    assert on_two_ranks(lambda ranks: job(ranks, (a, c))) == [["nccl"] * 5] * 2


def choose_collective(ranks, compute, costs=(1, 1)):
    """Returns the winner among a library's kernel and NCCL, and the kernels that were run."""
    trial = Doubling(gpu=Gpu(str(ranks.rank)))  # so that no rank reads another's results
    library = trial.candidate("library", costs[ranks.rank], compute)
    nccl = trial.candidate("nccl", 5, ranks.all_reduce)
    return trial.choose(library, nccl, collectives=ranks, is_collective=True), set(trial.calls)


def test_every_rank_caches_that_a_collective_was_wrong_on_one():
    on_two_ranks(lambda ranks: choose_collective(ranks, lambda x: ranks.all_reduce(x) + ranks.rank))
    for rank in "01":
        (record,) = ResultCache(Gpu(rank)).records()
        assert record.results["library"].outcome == "wrong"


def test_a_collectives_time_leaves_out_the_wait_for_a_late_rank():
    for winner, _ in on_two_ranks(lambda ranks: choose_collective(ranks, ranks.all_reduce, (9, 1))):
        assert winner == "library"


def test_a_collective_that_raises_on_all_ranks_is_dropped():
    for winner, _ in on_two_ranks(lambda ranks: choose_collective(ranks, raising)):
        assert winner == "nccl"


def test_a_collective_that_raises_on_one_rank_stops_the_start_and_is_left_out_next(monkeypatch):
    def job(ranks):
        return choose_collective(ranks, raising if ranks.rank else ranks.all_reduce)

    monkeypatch.setattr(selector, "_PEER_SECONDS", 0.05)
    with pytest.raises(StartupError, match=r"library .* build stopped, and left other ranks"):
        on_two_ranks(job)
    assert on_two_ranks(job) == [("nccl", {"nccl"})] * 2


def test_workers_that_start_together_try_a_collective_kernel_only_once():
    """Each would otherwise count the others' running trials as unfinished, and so as crashes."""
    has_begun, may_end = threading.Event(), threading.Event()

    def job(ranks):
        def building(x):
            has_begun.set()
            may_end.wait(60)
            return ranks.all_reduce(x)

        trial = Doubling()
        candidates = trial.candidate("flashinfer", 1, building), trial.candidate("nccl", 9)
        return trial.choose(*candidates, collectives=ranks, is_collective=True), len(trial.calls)

    with ThreadPoolExecutor(4) as workers:
        first = workers.submit(on_two_ranks, job)
        assert has_begun.wait(60)
        later = [workers.submit(on_two_ranks, job) for _ in range(3)]
        threading.Timer(0.2, may_end.set).start()
    assert first.result() == [("flashinfer", 10)] * 2
    assert [each.result() for each in later] == [[("flashinfer", 0)] * 2] * 3
