"""Decoding a custom tool's input from JSON arguments while they are written."""

import json
import random

import pytest

from baton_router.api.openai_responses.custom_input import CustomInputDecoder


def decode(pieces, is_cut_off=False):
    decoder = CustomInputDecoder()
    return "".join(map(decoder.push, pieces)) + decoder.finish(is_cut_off=is_cut_off)


def test_any_chunking_gives_the_text_and_any_cut_gives_a_prefix():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices('au0d8"\\/\n\t\0é😀{} ', k=rng.randrange(12)))
        arguments = json.dumps({"input": text, "more": "x"}, ensure_ascii=rng.random() < 0.7)
        assert decode(arguments) == text
        for cut in range(len(arguments)):
            assert decode([arguments[:cut], arguments[cut:]]) == text
            assert text.startswith(decode([arguments[:cut]], is_cut_off=True))


def test_the_input_streams_before_the_arguments_end():
    assert CustomInputDecoder().push('{"input": "a\\nb\\ud83d') == "a\nb"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (r'{"input": "\ud83d!\ude00\ud83d\n"}', "\ufffd!\ufffd\ufffd\n"),
        (r'{"input": "\d+\uZZ"}', r"\d+\uZZ"),
        ('{"patch": "a\\nb"}', "a\nb"),
        ('{"path": "p", "input": "a"}', "a"),
        ('{"input": 12}', '{"input": 12}'),
        ("{}", ""),
        ("plain", "plain"),
    ],
)
def test_arguments_of_another_shape_still_give_an_input(arguments, expected):
    assert decode([arguments]) == decode(arguments) == expected
