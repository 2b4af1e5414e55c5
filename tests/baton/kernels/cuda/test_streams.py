"""Checks the signatures and the order of the `torch.cuda` calls that a CPU never reaches."""

import gc
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from baton.kernels.cuda import graphs
from baton.kernels.cuda.graphs import graph_capturer
from baton.kernels.reference import ReferenceBackend
from baton.kernels.sampling import sample
from baton.kernels.streams import DeviceStream
from baton.runner import model_runner
from baton.scheduler.plan import PageCopy, Plan
from tests.support.cuda import random_executor

GPU = torch.device("cuda", 1)
NAMES = (
    "set_device synchronize default_stream stream graph_pool_handle empty_cache Stream Event"
    " CUDAGraph"
)


@pytest.fixture
def calls(monkeypatch):
    """Mocks `torch.cuda`, and records the calls to all its functions and classes in order."""
    calls = mock.MagicMock()
    for name in NAMES.split():
        real = getattr(torch.cuda, name)

        def checked(*args, name=name, real=real, **kwargs):
            constructor = vars(real).get("__new__")
            if constructor:
                mock.create_autospec(constructor.__func__)(real, *args, **kwargs)
            else:
                mock.create_autospec(real)(*args, **kwargs)
            return getattr(calls, name)(*args, **kwargs)

        monkeypatch.setattr(torch.cuda, name, checked)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", calls.drop_cublas, raising=False)
    monkeypatch.setattr(graphs, "_capture_stream", graphs._capture_stream.__wrapped__)
    return calls


def pop_calls(calls):
    names = [name for name, _, _ in calls.mock_calls if not name.endswith("__")]
    calls.reset_mock()
    return names


def test_only_a_result_waits_for_a_step_and_a_copy_waits_for_its_own_stream(calls, monkeypatch):
    monkeypatch.setattr(
        model_runner, "DeviceStream", lambda device, **options: DeviceStream(GPU, **options)
    )
    runner = random_executor(ReferenceBackend(torch.device("cpu"), torch.float32), sample)
    steps, copies = calls.default_stream(), calls.Stream()
    pop_calls(calls)

    result = runner.launch(Plan(page_copies=[PageCopy(0, 0, 1, 1)]))
    calls.Event.return_value.record.assert_called_once_with(steps)
    assert pop_calls(calls) == ["set_device", "stream", "Event", "Event().record"]
    result()
    assert pop_calls(calls) == ["set_device", "Event().synchronize"]

    for move in (runner.gather, runner.scatter):
        move([])
        calls.stream.assert_called_once_with(copies)
        calls.Event.return_value.record.assert_called_once_with(copies)
        assert pop_calls(calls)[-1] == "Event().synchronize"


def test_work_runs_once_on_the_capture_stream_before_it_is_captured_in_pieces(calls):
    capturer, is_collecting = graph_capturer(GPU), []

    def work():
        is_collecting.append(gc.isenabled())
        calls.first()
        capturer.run_eagerly(calls.eager)
        calls.last()

    pop_calls(calls)
    replay = capturer.capture(work)
    leave = "synchronize", "drop_cublas"
    enter, begin = (*leave, "empty_cache", "stream"), ("CUDAGraph", "CUDAGraph().capture_begin")
    assert pop_calls(calls) == [
        *(*enter, "first", "eager", "last", *leave, *enter),
        *(*begin, "first", "CUDAGraph().capture_end"),
        *(*begin, "last", "CUDAGraph().capture_end", *leave),
    ]
    assert is_collecting == [True, False]
    assert gc.isenabled()
    replay()
    assert pop_calls(calls) == ["CUDAGraph().replay", "eager", "CUDAGraph().replay"]


def test_a_capture_that_fails_is_ended(calls):
    calls.work.side_effect = [None, ValueError("not capturable")]
    calls.CUDAGraph.return_value.capture_end.side_effect = RuntimeError("invalidated")
    with pytest.raises(ValueError, match="not capturable"):
        graph_capturer(GPU).capture(calls.work)
    assert pop_calls(calls)[-3:] == ["CUDAGraph().capture_end", "synchronize", "drop_cublas"]
    assert gc.isenabled()
