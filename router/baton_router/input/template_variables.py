"""Turns a request's reasoning controls into the variables that its chat template reads.

Templates differ in the names of these variables and in the values that they take, so both are found
at start-up, by rendering a conversation with each candidate.
"""

from collections.abc import Callable, Mapping
from typing import Any

from baton_router.errors import RequestError
from baton_router.input.chat_template import ChatTemplate
from baton_router.input.request import REASONING_EFFORTS, ChatPrompt, ReasoningControls

Variables = Mapping[str, Any]

# Each variable that turns reasoning on and off in some template, with its two values.
_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_mode", "enabled", "disabled"),
)
_EFFORT_VARIABLES = "reasoning_effort", "reasoning_strength"
_EFFORT_FLAGS = {"low": "low_effort", "medium": "medium_effort"}  # Nemotron's. Without one: high.
_COMMON_EFFORTS = "low", "medium", "high"
_CONVERSATION = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "b", "reasoning_content": "c"},
    {"role": "user", "content": "d"},
]


class TemplateVariables:
    """Chooses a template's variables for each request.

    `defaults` is the value of `--default-chat-template-kwargs`. A request's own reasoning fields
    override it, and the request's `chat_template_kwargs` override both, under any spelling.
    """

    def __init__(self, template: ChatTemplate, defaults: Variables) -> None:
        def render(variables: Variables) -> str:
            try:
                return template.render(_CONVERSATION, {**variables, "add_generation_prompt": True})
            except RequestError:
                return ""

        self._default_controls, self._defaults = _split_controls(defaults)
        self._switch: dict[bool, dict[str, Any]] = {True: {}, False: {}}
        for name, on, off in _SWITCHES:
            texts = render({name: on}), render({name: off})
            if all(texts) and texts[0] != texts[1]:
                self._switch[True].setdefault(name, on)
                self._switch[False].setdefault(name, off)
        # the variables for each effort that the template knows, from the lowest to the highest
        self.efforts = _probe_efforts(lambda v: render(self._switch[True] | v), template.source)
        self.has_switch = bool(self._switch[True]) or "none" in self.efforts
        if self.efforts and not self._switch[True]:  # The effort is the only switch that it has.
            self._switch[False] = next(iter(self.efforts.values()))
            if "none" in self.efforts and render({}) == render(self.efforts["none"]):
                self._switch[True] = self._nearest_effort("high")

    def for_chat(self, chat: ChatPrompt) -> dict[str, Any]:
        """Returns the variables that come from the request and from the server's defaults."""
        given_controls, given = _split_controls(chat.template_kwargs)
        requested = given_controls, chat.reasoning
        enabled = _is_enabled(*requested)
        if enabled is None:
            enabled = _is_enabled(self._default_controls)
        effort = given_controls.effort or chat.reasoning.effort or self._default_controls.effort
        variables = dict(self._defaults)
        if enabled is not None:
            # A template may read this one in a case that the probes did not render.
            variables |= {"enable_thinking": enabled, **self._switch[enabled]}
        if effort and enabled:
            variables |= self._nearest_effort(effort)
        if chat.reasoning.token_budget is not None:
            variables["thinking_budget"] = chat.reasoning.token_budget
        return variables | given

    def _nearest_effort(self, effort: str) -> dict[str, Any]:
        """Returns the nearest known effort's variables. Ties go toward `high`, and then upward."""
        rank = REASONING_EFFORTS.index

        def distance(known: str) -> tuple[int, int, int]:
            return abs(rank(known) - rank(effort)), abs(rank(known) - rank("high")), -rank(known)

        known = [each for each in self.efforts if each != "none"]
        return self.efforts[min(known, key=distance)] if known else {"reasoning_effort": effort}


def _is_enabled(*controls: ReasoningControls) -> bool | None:
    """Returns the first switch that is set. Without one, an effort turns reasoning on."""
    switches = (each.enabled for each in controls if each.enabled is not None)
    return next(switches, True if any(each.effort for each in controls) else None)


def _split_controls(kwargs: Variables) -> tuple[ReasoningControls, dict[str, Any]]:
    """Separates the controls from the other variables, such as an effort that is a number."""
    rest, enabled, effort = dict(kwargs), None, None
    for name in _EFFORT_VARIABLES:
        if rest.get(name) in REASONING_EFFORTS:
            effort = rest.pop(name)
    if effort == "none":
        enabled, effort = False, None
    for name, on, off in reversed(_SWITCHES):
        if type(rest.get(name)) is type(on) and rest[name] in (on, off):
            enabled = rest.pop(name) == on
    return ReasoningControls(enabled, effort), rest


def _probe_efforts(
    render: Callable[[dict[str, Any]], str], source: str
) -> dict[str, dict[str, Any]]:
    for name in _EFFORT_VARIABLES:
        texts = {effort: text for effort in REASONING_EFFORTS if (text := render({name: effort}))}
        if len(set(texts.values())) < 2:
            continue
        # A template that takes any word knows those that it quotes, or else the common ones.
        if unknown := render({name: "probe5f2c"}):
            known = {each for each in texts if f"'{each}'" in source or f'"{each}"' in source}
            known.update(_COMMON_EFFORTS if "probe5f2c" in unknown else ())
            texts = {effort: text for effort, text in texts.items() if effort in known}
        return {effort: {name: effort} for effort in texts}
    flags = {e: flag for e, flag in _EFFORT_FLAGS.items() if render({flag: True}) != render({})}
    levels = [*flags, "high"] if flags else []
    return {level: {flag: each == level for each, flag in flags.items()} for level in levels}
