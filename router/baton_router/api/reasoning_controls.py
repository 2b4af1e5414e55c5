"""Parses a request's reasoning switches, which each API and each server spells differently."""

from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from msgspec import Struct

from baton_router.api.body import JsonBody
from baton_router.errors import invalid_value
from baton_router.input.request import REASONING_EFFORTS, ReasoningControls

T = TypeVar("T")

MAX_TOKEN_BUDGET = 2**31 - 1
_UNLIMITED = -1  # the budget that vLLM reads as no limit


class ReasoningFields(Struct, kw_only=True):
    """The request fields that control reasoning. Those that set the same thing must agree."""

    reasoning_effort: str | None = None
    reasoning: dict[str, Any] | None = None
    thinking: bool | dict[str, Any] | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: int | None = None
    thinking_budget: int | None = None


class ReasoningParam(Struct):
    """The `reasoning` object of OpenAI and OpenRouter. Baton never summarizes the reasoning."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    summary: str | None = None
    generate_summary: str | None = None


class ThinkingParam(Struct):
    """The `thinking` object of Anthropic, DeepSeek and GLM."""

    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    budget_tokens: int | None = None
    effort: str | None = None


def parse_reasoning_controls(body: JsonBody) -> ReasoningControls:
    """Removes the `ReasoningFields` from the body, and returns what they ask for.

    The effort `none` is returned as `enabled=False`, without an effort.
    """
    fields = body.extract(ReasoningFields)
    neutral = {"exclude": (False,)}
    reasoning = body.parse_field(ReasoningParam, fields.reasoning or {}, "reasoning", neutral)
    switches = {"enable_thinking": fields.enable_thinking, "reasoning.enabled": reasoning.enabled}
    efforts = {"reasoning_effort": fields.reasoning_effort, "reasoning.effort": reasoning.effort}
    budgets = {
        "thinking_token_budget": fields.thinking_token_budget,
        "thinking_budget": fields.thinking_budget,
        "reasoning.max_tokens": reasoning.max_tokens,
    }
    if isinstance(fields.thinking, dict):
        thinking = body.parse_field(ThinkingParam, fields.thinking, "thinking")
        switches["thinking.type"] = thinking.type != "disabled"
        efforts["thinking.effort"] = thinking.effort
        budgets["thinking.budget_tokens"] = thinking.budget_tokens
    else:
        switches["thinking"] = fields.thinking

    for param, effort in efforts.items():
        if effort not in (None, *REASONING_EFFORTS):
            raise invalid_value(param, f"must be one of {', '.join(REASONING_EFFORTS)}")
        if effort == "none":
            switches[param] = False
    for param, budget in budgets.items():
        if budget is not None and not _UNLIMITED <= budget <= MAX_TOKEN_BUDGET:
            rule = f"must be between 0 and {MAX_TOKEN_BUDGET}, or {_UNLIMITED} for no limit"
            raise invalid_value(param, rule)
    effort, budget = _agreed_value(efforts), _agreed_value(budgets)
    return ReasoningControls(
        enabled=_agreed_value(switches),
        effort=None if effort == "none" else effort,
        token_budget=None if budget == _UNLIMITED else budget,
    )


def _agreed_value(values: Mapping[str, T | None]) -> T | None:
    """Returns the one value that these fields give, or None if all of them are unset."""
    given = [(param, value) for param, value in values.items() if value is not None]
    for param, value in given[1:]:
        if value != given[0][1]:
            raise invalid_value(param, f"contradicts `{given[0][0]}`. Send only one of them")
    return given[0][1] if given else None
