"""Runs the comparison of layouts on a small simulated cluster."""

import pytest

from baton_sim.layouts import MixedLoad
from benchmarks.layouts import compare


@pytest.mark.full
def test_auto_beats_a_split_that_lacks_prefill_workers():
    auto, _, fixed, _ = compare(MixedLoad(num_workers=3, phase_seconds=4), [1])
    assert auto.value > fixed.value
    assert " 0 computed on decode" in fixed.detail
    assert " 0 computed on decode" not in auto.detail
