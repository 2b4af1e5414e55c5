import pytest

from benchmarks import soak
from benchmarks.serving import serve, tiny_model


@pytest.mark.parametrize(
    ("size", "verdict"),
    [
        (lambda minute: 100 + minute % 2, "met"),
        (lambda minute: 100 + 8 * (minute == 19), "met"),
        (lambda minute: 100 + minute / 2, "MISSED"),
    ],
    ids=["noise", "one late peak", "a leak"],
)
def test_only_a_steady_rise_is_a_climb(size, verdict):
    figure = soak.climb("router", [(minute, size(minute)) for minute in range(20)])
    assert figure.target.endswith(verdict)


@pytest.mark.full
async def test_every_kind_of_visit_is_served_and_every_process_sampled():
    with tiny_model() as model, serve([*model, *soak.FLAGS]) as server:
        run = await soak.soak(server, seconds=3, rate=10, seed=0)
    assert (run.failed, set(run.visits)) == (0, set(soak.KINDS))
    assert {"router", "prefill-0", "decode-0", "grammar compiler"} <= set(run.names.values())
    assert set(run.samples) == set(run.names)


@pytest.mark.full
async def test_a_request_that_is_wrongly_refused_is_a_failure():
    with tiny_model() as model, serve([*model, "--context-length", 200]) as server:
        run = await soak.soak(server, seconds=0.1, rate=0.1, seed=0)
    assert run.failed >= run.visits["stream"] + run.visits["whole"] > 0
