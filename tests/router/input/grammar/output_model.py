"""A tokenizer with a format's markers, on which the grammar of a whole output is tried."""

import random
import re

from tokenizers import AddedToken

from baton_common.grammar import compile_grammar, load_grammar_tokenizer
from baton_router.input.grammar.compile_worker import compile_spec
from baton_router.input.grammar.spec import GrammarBuilder
from baton_router.input.output_grammar import output_grammar
from baton_router.input.tokenizer import ModelTokenizer
from baton_router.output.reasoning import ReasoningState
from tests.router.output.parsing import layout_of, tool_config
from tests.router.small_tokenizers import byte_level

EOS = 2
NUMBER = {"properties": {"a": {"type": "integer"}}}
AUTO = tool_config(NUMBER, ["get", "get_more"], strict=True)
CALLS = [("get", '{"a": 1}'), ("get_more", "{}")]
WRONG = [("get", '{"a": "one"}')]
# The makers' tokenizers have these as tokens. DeepSeek's has only the middle of its DSML tags.
MARKER = re.compile(r"\uff5cDSML\uff5c|\[/?[A-Z_]+\]|<[^<> =\uff5c]+>|<\uff5ctool[^<>]+>")


def with_markers(markup, kind):
    """Returns a tokenizer that has the markers as `special` or `added` tokens, or as `text`."""
    tokenizer = byte_level()
    for name in sorted(set(MARKER.findall(markup))) * (kind != "text"):
        tokenizer.add_tokens([AddedToken(name, special=kind == "special", normalized=False)])
    return tokenizer


class Model:
    def __init__(self, folder, fmt, markers, markup=""):
        self.fmt = fmt
        markup += layout_of(fmt, ReasoningState.MAY_START).markup
        self._tokenizer = tokenizer = with_markers(markup, markers)
        tokenizer.save(str(folder / "tokenizer.json"))
        self._grammar_tokenizer = load_grammar_tokenizer(folder, tokenizer.get_vocab_size(), [EOS])

    def bind(self, tools, content=None, state=ReasoningState.OFF):
        self.layout = layout_of(self.fmt, state, tools)
        if tools is None:
            self.layout = type(self.layout)(self.layout.format, self.layout.state)
        self.bind_layout(self.layout, content)

    def bind_layout(self, layout, content=None):
        builder = GrammarBuilder(ModelTokenizer(self._tokenizer).markers)
        spec = output_grammar(builder, layout, content)
        result = compile_spec(spec, self._grammar_tokenizer, None)
        assert not result.error
        self._matcher = compile_grammar(self._grammar_tokenizer, result.source)

    def allows(self, *pieces):
        """Whether the grammar accepts the pieces. A marker split over two is plain text."""
        matcher = self._matcher.deep_copy()
        tokens = [token for piece in pieces for token in self._tokenizer.encode(piece).ids]
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    def write(self, seed, max_tokens=3000):
        """Returns a random output that the masks allow. It prefers tokens that end something."""
        matcher, choices, tokens = self._matcher.deep_copy(), random.Random(seed), []
        closers = {EOS, *self._tokenizer.encode(self.fmt.markup + '\n]}",').ids}
        endings = re.findall(r"<[/|][^<>]+>", self.layout.markup)
        while len(tokens) < max_tokens:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error(), (
                matcher.get_error(),
                self._tokenizer.decode(tokens, False),
            )
            step = [
                choices.choice(
                    list(closers.intersection(allowed)) * choices.randrange(2) or allowed
                )
            ]
            if endings and choices.random() < 0.3:  # Free text ends only with a whole closing tag.
                ending = self._tokenizer.encode(
                    choices.choice(["", "\n"]) + choices.choice(endings)
                ).ids
                step = ending if matcher.validate_tokens(ending) == len(ending) else step
            if step == [EOS] or (EOS in allowed and choices.random() < 0.5):
                return self._tokenizer.decode(tokens, False)
            assert matcher.consume_tokens(step)
            tokens += step
        raise AssertionError(f"the output does not end: {self._tokenizer.decode(tokens, False)}")
