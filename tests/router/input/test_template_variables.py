"""A request's reasoning controls reach each template in the form that it knows."""

import pytest

from baton_router.errors import RequestError
from baton_router.input.chat_template import ChatTemplate
from baton_router.input.template_adapter import ChatTemplateAdapter
from tests.router.input.conversations import render
from tests.router.input.test_published_templates import SOURCES, SPECIAL_TOKENS, load

USER = [{"role": "user", "content": "Hi"}]


def kwargs(**variables):
    return {"chat_template_kwargs": variables}


def spellings(on):
    yield {"enable_thinking": on}
    yield {"thinking": on}
    yield {"thinking": {"type": "enabled" if on else "disabled"}}
    yield {"reasoning": {"enabled": on}}
    yield kwargs(thinking=on)
    yield kwargs(enable_thinking=on)
    yield kwargs(thinking_mode="thinking" if on else "chat")
    yield {"thinking": not on} | kwargs(enable_thinking=on)
    if not on:
        yield {"reasoning_effort": "none"}
        yield {"reasoning": {"effort": "none"}}
        yield {"thinking": False, "reasoning_effort": "high"}
        yield kwargs(reasoning_effort="none")


def with_variables(adapter, **variables):
    return adapter.template.render(USER, variables | {"add_generation_prompt": True})


@pytest.mark.parametrize(
    ("name", "variable", "on", "off"),
    [
        ("qwen3_5_think", "enable_thinking", True, False),
        ("gemma4_v10", "enable_thinking", True, False),
        ("deepseekv3_v6", "thinking", True, False),
        ("deepseekv4_1_flash", "thinking_mode", "thinking", "chat"),
        ("mistral_medium_3_5", "reasoning_effort", "high", "none"),
        ("gptoss", "reasoning_effort", "medium", "low"),
    ],
)
def test_every_spelling_of_the_switch_reaches_the_template(name, variable, on, off):
    adapter = load(name)
    expected = {True: with_variables(adapter, **{variable: on})}
    expected[False] = with_variables(adapter, **{variable: off})
    assert expected[True] != expected[False]
    for is_on, prompt in expected.items():
        for fields in spellings(is_on):
            assert render(adapter, USER, **fields) == prompt, fields


@pytest.mark.parametrize(
    ("name", "variable", "values"),
    [
        ("gptoss", "reasoning_effort", "low low medium high high high"),
        ("qwen3_8", "reasoning_effort", "low low medium xhigh xhigh xhigh"),
        ("glm5_2", "reasoning_effort", "high high high high high max"),
        ("glm5_3", "reasoning_effort", "low low high high high max"),
        ("muse_glimmer", "reasoning_strength", "low low medium high high high"),
        ("nemotron_3_super", "low_effort", [True, True, False, False, False, False]),
        ("gemma4_v10", "enable_thinking", [True] * 6),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(name, variable, values):
    adapter, efforts = load(name), ["minimal", "low", "medium", "high", "xhigh", "max"]
    values = values.split() if isinstance(values, str) else values
    for effort, value in zip(efforts, values, strict=True):
        expected = with_variables(adapter, **{variable: value})
        assert render(adapter, USER, reasoning_effort=effort) == expected, effort
        assert render(adapter, USER, **kwargs(reasoning_effort=effort)) == expected, effort


def test_an_effort_in_the_templates_own_terms_is_passed_as_it_is():
    prompt = render(load("built_in_deepseek_v41"), USER, **kwargs(reasoning_effort=37))
    assert "Reasoning Effort: 37 " in prompt


def test_a_request_overrides_the_default_under_any_spelling():
    template = ChatTemplate(SOURCES["qwen3_8"], SPECIAL_TOKENS)
    defaults = {"thinking": False, "reasoning_effort": "low"}
    adapter = ChatTemplateAdapter(template, default_kwargs=defaults)
    assert render(adapter, USER) == with_variables(adapter, enable_thinking=False)
    for fields in spellings(True):
        assert render(adapter, USER, **fields) == with_variables(adapter, reasoning_effort="low")
    expected = with_variables(adapter, reasoning_effort="medium")
    assert render(adapter, USER, reasoning_effort="medium") == expected


def test_glms_thinking_object_can_keep_earlier_reasoning():
    assert "thought1x" not in render(load("glm5"), "uAu", thinking={"type": "enabled"})
    assert "thought1x" in render(load("glm5"), "uAu", thinking={"clear_thinking": False})


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"reasoning": {"effort": 3}}, "reasoning.effort"),
        ({"reasoning": {"exclude": True}}, "reasoning.exclude"),
        ({"thinking": {"type": "on"}}, "thinking.type"),
        ({"thinking": "yes"}, "thinking"),
        ({"thinking": {"budget_tokens": -2}}, "thinking.budget_tokens"),
        ({"thinking_budget": 2**31}, "thinking_budget"),
        ({"enable_thinking": True, "reasoning_effort": "none"}, "reasoning_effort"),
        ({"thinking_token_budget": 1, "thinking_budget": 2}, "thinking_budget"),
    ],
)
def test_a_bad_control_is_refused_by_name(fields, param):
    with pytest.raises(RequestError) as caught:
        render(load("qwen3"), USER, **fields)
    assert (caught.value.status, caught.value.param) == (400, param)
