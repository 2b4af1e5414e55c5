import pytest
from tokenizers import decoders

from baton_proto.errors import StartupError
from baton_router.text.vocabulary import Vocabulary
from tests.router.small_tokenizers import byte_fallback, byte_level


def test_text_gets_one_bos_whether_or_not_it_has_its_own():
    vocabulary = Vocabulary(byte_fallback())
    plain = vocabulary.encode("a", False)
    assert 1 not in plain
    assert vocabulary.encode("a", True) == vocabulary.encode("<s>a", True) == [1, *plain]


def test_a_repeated_special_token_stays_if_the_tokenizer_added_neither():
    assert Vocabulary(byte_level()).encode("<s><s>", True) == [1, 1]


def test_truncation_and_padding_saved_in_the_file_are_not_applied():
    tokenizer = byte_level()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=16)
    assert len(Vocabulary(tokenizer).encode("xyzxyz", True)) == 6


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_parts_of_a_character_have_distinct_labels_and_their_own_bytes(make):
    vocabulary = Vocabulary(make())
    tokens = vocabulary.encode("글", False)[-3:]
    assert [vocabulary.label(t) for t in tokens] == [r"bytes:\xea", r"bytes:\xb8", r"bytes:\x80"]
    assert b"".join(vocabulary.spellings[token] for token in tokens) == "글".encode()


def test_a_decoder_that_rewrites_earlier_text_is_refused():
    tokenizer = byte_level()
    tokenizer.decoder = decoders.CTC()
    with pytest.raises(StartupError, match="CTC"):
        Vocabulary(tokenizer)


def test_a_missing_or_broken_file_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"no tokenizer\.json"):
        Vocabulary.load(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match=r"tokenizer\.json cannot be read"):
        Vocabulary.load(tmp_path)
