import pytest

from benchmarks import growth


@pytest.mark.parametrize(("power", "verdict"), [(1, "met"), (2, "MISSED")])
def test_a_cost_of_a_higher_order_than_the_job_misses_its_target(power, verdict):
    def measure(size):
        return {"work": growth.Cost(size**power, "steps", growth.LINEAR)}

    (figure,) = growth.compare("Items", 3, measure)
    assert figure.value == 10**power
    assert figure.target.endswith(verdict)


@pytest.mark.parametrize(("part", "usual"), [("tree", 100), ("index", 100), ("workers", 2)])
def test_memory_grows_with_the_size_and_no_faster(part, usual, monkeypatch):
    monkeypatch.setattr(growth, "PROBES", 10)
    *_, memory = growth.PARTS[part](usual)
    assert memory.name.endswith("memory")
    assert 4 < memory.value < memory.most


@pytest.mark.full
def test_a_real_cluster_is_measured_process_by_process():
    names = [figure.name.partition(": ")[2] for figure in growth.streams(1)]
    assert names == ["router", "prefill-0", "decode-0", "prefill's event loop", "memory"]
