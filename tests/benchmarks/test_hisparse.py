import pytest
from tokenizers import Tokenizer

from baton_common.checkpoint import locate_checkpoint
from benchmarks import chats, hisparse, sparse_quality
from tests.baton.models.test_families import SMOL


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(str(locate_checkpoint(SMOL, weights=False) / "tokenizer.json"))


def test_the_same_device_bytes_admit_five_times_as_many_requests():
    v32, v4_auto, v4_fp8, v4_fp4 = (figure.value for figure in hisparse.capacity())
    assert v32 >= 5
    assert v4_auto < v4_fp8 < v4_fp4
    assert v4_fp4 >= 5


def test_a_document_states_each_answer_once(tokenizer):
    task = sparse_quality.make_task(tokenizer, [2048], 4)
    (document,) = task.documents
    assert (len(document), len(task.questions)) == (2048, 24)
    for each in task.questions:
        answer = tokenizer.decode(each.tokens).rpartition("\n")[2]
        assert tokenizer.decode(document).count(f" {answer}.") == 1


@pytest.mark.full
def test_quality_is_lost_only_where_the_budget_leaves_pages_out(tokenizer):
    task = sparse_quality.make_task(tokenizer, [1024], 8)
    del task.questions[2:]
    found = sparse_quality.quality(locate_checkpoint(SMOL, weights=True), task, [2048, 64], 0)
    values = {figure.name: figure.value for figure in found}
    assert 10 * values["top_k 2048 KL from dense"] < values["top_k 64 KL from dense"]
    assert values["top_k 2048, buffer 4096: misses"] == 0 < values["top_k 64, buffer 128: misses"]


@pytest.mark.full
def test_chats_decode_in_a_larger_batch_from_no_more_device_bytes():
    values = {figure.name: figure.value for figure in chats.figures(chats.REHEARSAL)}
    assert values["Device bytes"] <= 1 < values["Decode batch"]
