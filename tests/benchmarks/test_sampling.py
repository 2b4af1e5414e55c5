import pytest
from click.testing import CliRunner

from benchmarks import sampling
from tests.support.cuda import ON_GPU

pytest.importorskip("triton")


@pytest.mark.full
@pytest.mark.skipif(ON_GPU, reason="a rehearsal needs Triton's interpreter")
def test_a_rehearsal_times_each_kind_of_sampling():
    result = CliRunner().invoke(sampling.main, ["--rehearse"], catch_exceptions=False)
    names = [line.split(", batch")[0] for line in result.output.splitlines()]
    assert names == [f"Sampling, {name}" for name in sampling.OPTIONS]
