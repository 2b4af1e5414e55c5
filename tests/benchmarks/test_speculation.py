import pytest

from benchmarks.speculation import Answer, figures


def turns(*answers):
    return [[Answer(*answer)] for answer in answers]


def test_a_drafter_is_compared_with_the_baseline_and_with_the_fastest_peer():
    results = {
        "none": turns(("a", 10, 1, 0), ("b", 30, 3, 0)),
        "NGRAM": turns(("a", 10, 0.5, 5), ("c", 30, 0.5, 25)),
        "llama.cpp none": turns(("a", 10, 2, 0), ("d", 30, 3, 0)),
        "llama.cpp ngram": turns(("a", 10, 1, 0), ("d", 30, 1, 20)),
    }
    found = {figure.name.removeprefix("edit, "): figure for figure in figures("edit", results)}
    assert [figure.value for figure in found.values()] == pytest.approx([10, 40, 8, 20, 4, 2])
    assert found["NGRAM"].detail.endswith("length 4.00, 1 of 2 answers as without speculation")
    assert "length 2.00, 2 of 2 answers" in found["llama.cpp ngram"].detail
    assert found["NGRAM over none"].detail == "by turn: 2.00 6.00"
    assert (found["NGRAM over none"].least, found["NGRAM over llama.cpp ngram"].least) == (2.5, 1.2)
