"""Renders any chat with any chat template, whatever the template itself supports."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from baton_common.settings.router import FrontendSettings
from baton_router.errors import RequestError, invalid_value
from baton_router.input.chat_template import ChatTemplate
from baton_router.input.conversation import adapt_conversation, without_channel_headers
from baton_router.input.request import ChatPrompt, Message
from baton_router.input.template_probes import TemplateCapabilities, probe_capabilities
from baton_router.input.template_variables import TemplateVariables
from baton_router.input.tools import ToolDefinition
from baton_router.output import harmony
from baton_router.output.output_format import OutputFormat

log = logging.getLogger(__name__)

# The prompt of a continued message ends where this is rendered. Its space shows whether the
# template trims the message, in which case the prompt is trimmed too, as in transformers.
_CONTINUE_MARKER = "CONTINUE_FINAL_MESSAGE_TAG "


class ChatTemplateAdapter:
    """A chat template, together with the model's formats for tool calls and reasoning.

    `tool_parser`, `reasoning` and `default_kwargs` are the values of `--tool-call-parser`,
    `--reasoning-parser` and `--default-chat-template-kwargs`.
    """

    def __init__(
        self,
        template: ChatTemplate | None,
        tool_parser: str = "auto",
        reasoning: str = "auto",
        default_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.template = template
        source, self._renders_tools = "", False
        if template:
            self._variables = TemplateVariables(template, default_kwargs or {})
            self._caps_without_tools = probe_capabilities(template, with_tools=False)
            self._caps_with_tools = probe_capabilities(template, with_tools=True)
            source, self._renders_tools = template.source, self._caps_with_tools.tools
        self._is_harmony = harmony.ANALYSIS_HEADER in source
        self.output_format = OutputFormat.detect(
            source, tool_parser, reasoning, has_tools=self._renders_tools
        )

    @classmethod
    def load(cls, folder: Path, settings: FrontendSettings) -> Self:
        """Returns the adapter for the checkpoint in `folder`."""
        template = ChatTemplate.load(
            folder, settings.chat_template, settings.json_model_override_args
        )
        parsers = settings.tool_call_parser, settings.reasoning_parser
        return cls(template, *parsers, settings.default_chat_template_kwargs)

    def problem(self) -> str | None:
        """Says that the model cannot chat or cannot call tools, and what to do about it."""
        if self.template is None:
            return "The model has no chat template, so it cannot chat. Give it --chat-template."
        try:
            self.render(ChatPrompt([{"role": "user", "content": "Hello"}]))
        except RequestError as error:
            return (
                f"The model cannot chat. {error.message.rstrip('.')}. "
                "Check --chat-template and --default-chat-template-kwargs."
            )
        if self.output_format.tool_call_parser is None:
            return (
                "The model's tool-call format is not supported, so it can call tools only when "
                "`tool_choice` requires a call. If a --tool-call-parser has its format, give that."
            )
        return None

    def describe(self) -> dict[str, str]:
        """Says in which formats the model calls tools and reasons, if it can chat."""
        if self.template is None:
            return {}
        calls = self.output_format.tool_call_parser or "unknown format"
        if not self._renders_tools:
            calls += ", with the tools described in the messages, since the template takes none"
        reasoning = ["parsed" if self.output_format.has_reasoning else "not parsed"]
        if self._variables.has_switch:
            reasoning.append("a request can turn it on or off")
        if self._variables.efforts:
            reasoning.append(f"the efforts are {', '.join(self._variables.efforts)}")
        return {"tool calls": calls, "reasoning": "; ".join(reasoning)}

    def log_findings(self) -> None:
        """Logs what the model can do, and warns of what it cannot."""
        if self.template:
            caps = self._caps_with_tools
            findings = {
                "tool definitions": caps.tools,
                "tool calls": caps.calls,
                "parallel tool calls": caps.parallel_calls,
                "tool results": caps.results,
                "system messages": caps.system,
                "system messages in mid-conversation": caps.late_system_after,
                "developer messages": self.template.has_developer_role,
                "documents": caps.documents,
            }
            log.info(
                "the chat template supports: %s. Tool-call parser: %s. Reasoning parser: %s",
                ", ".join(name for name, found in findings.items() if found) or "only plain text",
                self.output_format.tool_call_parser or "none (unknown format)",
                "on" if self.output_format.has_reasoning else "off",
            )
        if problem := self.problem():
            log.warning("%s", problem)

    def render(self, chat: ChatPrompt) -> str:
        """Returns the prompt text for a chat."""
        if self.template is None:
            reason = "This model has no chat template. Send a text prompt, or set --chat-template."
            raise RequestError(400, "invalid_value", reason, "messages")
        try:
            return self._render(self.template, chat)
        except RecursionError:
            reason = "A tool, a call or a document is nested too deeply. Use fewer levels."
            raise RequestError(400, "invalid_value", reason, "messages") from None

    def _render(self, template: ChatTemplate, chat: ChatPrompt) -> str:
        tools = [tool.for_template() for tool in _tools_in_prompt(chat)]
        passes_tools = bool(tools) and self._renders_tools
        caps = self._caps_with_tools if passes_tools else self._caps_without_tools
        messages = _with_marker(chat.messages) if chat.continue_final_message else chat.messages
        if self._is_harmony:
            messages = list(map(without_channel_headers, messages))
        preamble = self._preamble(() if passes_tools else tools, chat.documents, caps)
        write_calls = self.output_format.tool_calls.render
        messages = adapt_conversation(messages, caps, write_calls, preamble)
        variables = self._variables.for_chat(chat) | {
            "tools": tools if passes_tools else None,
            "documents": list(chat.documents) or None,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
        }
        try:
            text = template.render(messages, variables)
        except RequestError as error:
            if not passes_tools or error.code == "request_too_large":
                raise
            # Templates that rewrite schemas in a notation of their own fail on some valid ones.
            variables["tools"] = [_with_flat_schema(tool) for tool in tools]
            text = template.render(messages, variables)
        return _cut_at_marker(text) if chat.continue_final_message else text

    def _preamble(
        self,
        tools: Sequence[Mapping[str, Any]],
        documents: Sequence[Mapping[str, Any]],
        caps: TemplateCapabilities,
    ) -> str:
        """Returns text that presents the tools and documents that the template would drop."""
        sections = []
        if tools:
            schemas = "\n".join(_to_json(tool["function"]) for tool in tools)
            example = self.output_format.tool_calls.render([("NAME", '{"PARAMETER": "VALUE"}')])
            sections += [f"You can use these tools:\n{schemas}", f"To call one, write:\n{example}"]
            # Without this, a small model repeats its call after the result.
            sections.append("When you have its result, answer the user in plain text.")
        if documents and not caps.documents:
            sections.append("You can use these documents:\n" + "\n".join(map(_to_json, documents)))
        return "\n\n".join(sections)


def _tools_in_prompt(chat: ChatPrompt) -> Sequence[ToolDefinition]:
    """Disabled tools stay once the history has calls, since removing them changes every token."""
    if chat.tool_config:
        return chat.tool_config.tools
    return chat.disabled_tools if any(each.get("tool_calls") for each in chat.messages) else ()


def _with_flat_schema(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves each parameter only a type and a description, which has the rest of its schema."""
    function = tool["function"]
    rest = dict(function["parameters"])
    rest.pop("type", None)
    properties = rest.pop("properties") if isinstance(rest.get("properties"), dict) else {}
    required = rest.pop("required") if isinstance(rest.get("required"), list) else []
    parameters = {
        "type": "object",
        "properties": {name: _flat_property(schema) for name, schema in properties.items()},
        "required": [name for name in required if isinstance(name, str)],
    }
    description = _described(function["description"], rest)
    return {**tool, "function": {**function, "description": description, "parameters": parameters}}


def _flat_property(schema: object) -> dict[str, str]:
    rest = dict(schema) if isinstance(schema, dict) else {}
    kind = rest.pop("type") if isinstance(rest.get("type"), str) else "any"
    description = rest.pop("description") if isinstance(rest.get("description"), str) else ""
    return {"type": kind, "description": _described(description, rest)}


def _described(description: str, keywords: Mapping[str, Any]) -> str:
    return f"{description} Schema: {_to_json(keywords)}".lstrip() if keywords else description


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_marker(messages: Sequence[Message]) -> list[Message]:
    *earlier, last = messages
    content = last.get("content") or ""
    if isinstance(content, str):
        return [*earlier, {**last, "content": content + _CONTINUE_MARKER}]
    part = {**content[-1], "text": content[-1]["text"] + _CONTINUE_MARKER}
    return [*earlier, {**last, "content": [*content[:-1], part]}]


def _cut_at_marker(text: str) -> str:
    before, found, after = text.rpartition(_CONTINUE_MARKER.strip())
    if not found:
        rule = "cannot be used, because the chat template does not render the last message's text"
        raise invalid_value("continue_final_message", rule)
    return before if after.startswith(" ") else before.rstrip()
