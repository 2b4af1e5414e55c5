"""Tools and reasoning with small templates and tokenizers that imitate published ones."""

import re

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models

from baton_common.grammar import compile_grammar, load_grammar_tokenizer
from baton_router.api.openai.chat_messages import tool_call_dict
from baton_router.input.chat_template import ChatTemplate
from baton_router.input.grammar.compile_worker import compile_spec
from baton_router.input.grammar.spec import Constraint, GrammarBuilder
from baton_router.input.request import ChatPrompt
from baton_router.input.template_adapter import ChatTemplateAdapter
from baton_router.input.tokenizer import ModelTokenizer
from baton_router.input.tools import ToolDefinition, make_tool_config
from baton_router.output.reasoning import THINK_END, THINK_START, ReasoningState
from baton_router.output.tool_call_formats import HERMES, LLAMA3, TOOL_CALL_FORMATS
from tests.router.output.test_output_parser import parse
from tests.router.small_tokenizers import byte_fallback, byte_level

NUMBER = {"properties": {"a": {"type": "integer"}}}
TOOLS = [ToolDefinition(name, None, NUMBER, True, "tools") for name in ("get", "get_more")]
AUTO = make_tool_config(TOOLS, "auto", None, True)
CALLS = [("get", '{"a": 1}'), ("get_more", "{}")]
WRONG = [("get", '{"a": "one"}')]

EACH = "{% for m in messages %}RULE[{{ m.role }}]{{ m.content }}{% endfor %}"
ONE_CALL_A_TURN = '{# <|start_header_id|> "parameters" #}{{ tools }}' + EACH.replace(
    "RULE",
    "{% if m.tool_calls %}{% if m.tool_calls[1:] %}{{ raise_exception('one') }}{% endif %}"
    "{{ m.tool_calls[0].function | tojson }}{% endif %}",
)
TAKES_TURNS = EACH.replace(
    "RULE",
    "{% if m.role != 'system' and (m.role == 'user') == "
    "(not loop.first and loop.previtem.role == 'user') %}{{ raise_exception('turns') }}{% endif %}",
)
NO_SYSTEM = EACH.replace("RULE", "{% if m.role == 'system' %}{{ raise_exception('') }}{% endif %}")
LAST_SYSTEM = (
    "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
    "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
)


def chat_message(role, content):
    return {"role": role, "content": content}


def called(calls):
    return chat_message("assistant", "") | {
        "tool_calls": [tool_call_dict("1", *call) for call in calls]
    }


def render(template, *messages):
    return ChatTemplateAdapter(ChatTemplate(template, {})).render(
        ChatPrompt(messages, tool_config=AUTO)
    )


@pytest.mark.parametrize(
    ("template", "fmt"),
    [(ONE_CALL_A_TURN, LLAMA3), (TAKES_TURNS, HERMES), (NO_SYSTEM, HERMES)],
    ids=["as Llama 3", "as Gemma 3", "without a system role"],
)
def test_a_chat_goes_on_after_parallel_calls(template, fmt):
    results = chat_message("tool", "snow"), chat_message("tool", "noon")
    prompt = render(
        template, chat_message("user", "Hi"), called(CALLS), *results, chat_message("user", "Well?")
    )
    assert re.search(f"(?s)Hi.*{re.escape(fmt.render(CALLS))}.*snow.*noon.*Well", prompt)


def test_tools_are_described_to_a_template_that_keeps_one_system_message():
    assert "get_more" in render(
        LAST_SYSTEM, *(chat_message(r, "Hi") for r in ("system", "system", "user"))
    )


def test_a_past_call_without_arguments_is_written_as_json():
    assert HERMES.render([("get", "{}")]) in render(
        NO_SYSTEM, chat_message("user", "Hi"), called([("get", "")])
    )


class Model:
    """A tokenizer that has a format's markers as `special` or `added` tokens, or as `text`."""

    def __init__(self, folder, parser, markers, make=byte_level):
        self.fmt, self._adapter = TOOL_CALL_FORMATS[parser], ChatTemplateAdapter(None, parser)
        self._tokenizer = tokenizer = make()
        written = THINK_START + THINK_END + self.fmt.trigger + self.fmt.render(CALLS)
        for name in sorted(set(re.findall("<[^<>]+>", written))) * (markers != "text"):
            tokenizer.add_tokens([AddedToken(name, special=markers == "special", normalized=False)])
        tokenizer.normalizer = None
        tokenizer.save(str(folder / "tokenizer.json"))
        self._grammar_tokenizer = load_grammar_tokenizer(folder, tokenizer.get_vocab_size(), [2])

    def bind(self, tool_config, content=None, state=ReasoningState.OFF):
        builder = GrammarBuilder(ModelTokenizer(self._tokenizer).split_at_markers)
        result = compile_spec(
            self._adapter.output_format.grammar_spec(builder, state, tool_config, content),
            self._grammar_tokenizer,
            None,
        )
        assert not result.error
        self._source = result.source

    def allows(self, *pieces):
        """Whether the grammar accepts the pieces. A marker split over two is plain text."""
        matcher = compile_grammar(self._grammar_tokenizer, self._source)
        tokens = [token for piece in pieces for token in self._tokenizer.encode(piece).ids]
        return matcher.consume_tokens(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("markers", ["special", "added", "text"])
@pytest.mark.parametrize("parser", ["qwen", "llama3", "deepseekv3", "deepseekv31"])
class TestMarkers:
    def test_the_output_may_be_tool_calls_or_match_the_response_format(
        self, tmp_path, parser, markers
    ):
        model = Model(tmp_path, parser, markers)
        for key, value in ("answer", "1"), ("name", '"gerd"'), ("name", '"get"'), ("n", "1"):
            for schema in {"properties": {key: {}}, "required": [key]}, {}:
                model.bind(
                    AUTO,
                    Constraint.from_schema({"type": "object", **schema}, ""),
                    ReasoningState.MAY_START,
                )
                for reasoning in "", "<think>\nHm.\n</think>\n\n":
                    assert model.allows(f'{reasoning}{{"{key}": {value}}}')
                    assert model.allows(reasoning + model.fmt.render(CALLS))
                    assert not model.allows(reasoning + "Hello")

    def test_spelling_a_marker_out_escapes_no_grammar(self, tmp_path, parser, markers):
        model = Model(tmp_path, parser, markers)
        model.bind(AUTO)
        assert model.allows("No <b>call</b>.")
        assert model.allows(model.fmt.render(CALLS))
        wrong = model.fmt.render(WRONG)
        assert not model.allows(wrong)
        assert not model.allows(wrong[:2], wrong[2:])
        if parser == "llama3":
            assert not model.allows("<|py", "thon_tag|>", wrong)
            assert not model.allows("So: <|python_tag|>", wrong)

        model.bind(None, Constraint.from_source("regex", r"\d", ""), ReasoningState.STARTED)
        assert model.allows("a</think>1")
        assert not model.allows("a</th", "ink>b</think>1")


def test_a_tool_that_is_not_allowed_cannot_be_called():
    loose = [ToolDefinition(tool.name, None, None, False, "") for tool in TOOLS]
    assert make_tool_config(loose, "auto", ["get"], True).is_enforced
    assert not make_tool_config(loose, "auto", ["get", "get_more"], True).is_enforced


def test_content_keeps_its_leading_space_after_the_reasoning():
    assert parse(list("a</think>\n\n yes"), state=ReasoningState.STARTED) == ("a", " yes", [])


def test_grammars_work_where_merges_lead_to_a_marker(tmp_path):
    vocab = byte_fallback().get_vocab()
    vocab |= {name: len(vocab) + at for at, name in enumerate(["<", "b>", "<b>"])}
    tokenizer = Tokenizer(models.BPE(vocab, [("a", "b"), ("<", "b>")], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_tokens(["<b>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    grammar_tokenizer = load_grammar_tokenizer(tmp_path, len(vocab), [2])
    assert grammar_tokenizer.tokenize_str("ab") == [vocab["ab"]]


def test_classes_in_a_regex_are_ascii_as_in_a_schema_pattern(tmp_path):
    model = Model(tmp_path, "qwen", "text")
    model.bind(None, Constraint.from_source("regex", r"\d[\w.-][^\d]", ""))
    assert model.allows("3_\N{ARABIC-INDIC DIGIT THREE}")
    assert model.allows("3-a")
    assert not model.allows("\N{ARABIC-INDIC DIGIT THREE}_a")
    assert not model.allows("3한a")
