"""Kimi's tiktoken vocabulary, against the tiktoken library, on a generated vocabulary."""

import base64
import json
import random
from pathlib import Path

import pytest
import tiktoken
from llguidance import LLMatcher
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from baton_common.errors import StartupError
from baton_common.grammar import compile_grammar, load_grammar_tokenizer
from baton_common.tokenizer import read_tokenizer
from baton_router.input.tokenizer import ModelTokenizer

# Kimi's pattern, spelled without the intersections of classes that Baton's has.
UPPER, LOWER = (
    rf"(?:(?!\p{{Han}})[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}])" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
WORDS = [
    rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for word in (f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*")
]
OTHERS = [r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
PATTERN = "|".join([r"\p{Han}+", *WORDS, *OTHERS])
TEXTS = [
    "今天天气很好。我们用Python写代码吧! 共12345678元、二〇二五年",
    "def parseHTTPResponse(x):\n\tif x >= 3.14159:\r\n\n        return {'k': [1000000, -7]}  \n",
    "I'm sure THEY'LL say it's naïve; e\u0301te\u0301",
    "ひらがなと漢字とカタカナ 한국어 Привет ١٢٣٤ 🙂🙂\u3000\xa0 ",
    Path(__file__).read_text(),
]
# By their distance from the end of the vocabulary. Kimi's have gaps, and some are not special.
SPECIAL = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 4: "<|im_user|>", 255: "[PAD]"}
ADDED = SPECIAL | {11: "<|tool_calls_section_begin|>", 22: "<think>"}
TEMPLATE = "{% for m in messages %}<|im_user|>{{ m.content }}<|im_end|>{% endfor %}"


@pytest.fixture(scope="module")
def ranks():
    """Its merges cross the pattern's cuts, so that a wrong cut gives other tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"initial_alphabet": alphabet, "max_token_length": 8, "show_progress": False}
    tokenizer.train_from_iterator(
        TEXTS[:-1] * 20 + TEXTS[-1:], trainers.BpeTrainer(vocab_size=1200, **options)
    )
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    return {bytes(map(byte_of.get, token)): id for token, id in tokenizer.get_vocab().items()}


def write(folder, ranks):
    lines = (
        b"%s %d\n" % (base64.b64encode(token), ranks[token])
        for token in sorted(ranks, key=ranks.get)
    )
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            len(ranks) + offset: {
                "content": text,
                "special": offset in SPECIAL,
                "normalized": False,
            }
            for offset, text in ADDED.items()
        },
        "additional_special_tokens": ["<|im_end|>", "<|im_user|>"],
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text('{"model_type": "kimi_k2"}')
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('this code was run')")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory, ranks):
    return write(tmp_path_factory.mktemp("kimi"), ranks)


def test_the_router_encodes_as_tiktoken_does_and_decodes_it_back(folder, ranks):
    special = {text: len(ranks) + offset for offset, text in ADDED.items()}
    theirs = tiktoken.Encoding(
        "kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special
    )
    ours, rng, whole = ModelTokenizer.load(folder), random.Random(0), "".join(TEXTS[:-1])
    pieces = [whole[start : start + size] for start in range(len(whole)) for size in (1, 3, 7)]
    shuffled = ["".join(rng.choices([*pieces, *special], k=30)) for _ in range(500)]
    for text in TEXTS + shuffled:
        tokens = ours.encode(text, True)
        assert tokens == theirs.encode(text, allowed_special="all")
        assert ours.decode(tokens, False) == text


def test_special_tokens_and_the_template_come_from_the_other_files(folder, ranks):
    loaded, tokenizer = read_tokenizer(folder), ModelTokenizer.load(folder)
    assert (loaded.eos_token_id, loaded.chat_templates) == (len(ranks) + 1, {"default": TEMPLATE})
    assert tokenizer.decode([len(ranks) + offset for offset in (0, 2, 3, 22)], True) == "<think>"


def test_a_grammar_accepts_the_routers_tokens(folder, ranks):
    tokenizer = load_grammar_tokenizer(folder, len(ranks) + 256, [len(ranks) + 2])
    matcher = compile_grammar(tokenizer, LLMatcher.grammar_from_regex(r"今天天气很好\d{5}"))
    tokens = ModelTokenizer.load(folder).encode("今天天气很好12345", False)
    assert matcher.validate_tokens([*tokens, tokens[-1]]) == len(tokens)
    assert matcher.consume_tokens(tokens)
    assert matcher.is_accepting()


@pytest.mark.full
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "not a tiktoken vocabulary"),
        (lambda data: data.split(b"\n", 1)[1], "tiktoken.model is incomplete"),
        (lambda data: data.rsplit(b"\n", 9)[0], r"gives '\[PAD\]' the id"),
    ],
)
def test_a_damaged_vocabulary_is_refused_by_name(tmp_path, ranks, damage, message):
    file = write(tmp_path, ranks) / "tiktoken.model"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(StartupError, match=message):
        read_tokenizer(tmp_path)
