"""The part of `baton doctor` that says whether a model can chat, call tools and reason."""

from dataclasses import dataclass, field
from pathlib import Path

from baton_common.errors import StartupError
from baton_common.settings.router import FrontendSettings
from baton_router.errors import RequestError
from baton_router.input.request import ChatPrompt
from baton_router.input.template_adapter import ChatTemplateAdapter


@dataclass(frozen=True)
class ChatReport:
    """What a model's chat template supports."""

    chats: bool = False
    tool_call_format: str | None = None
    facts: dict[str, str] = field(default_factory=dict)  # for people, with any warning
    is_refused: bool = False  # whether a router would refuse to start


def describe_chat(settings: FrontendSettings, folder: Path) -> ChatReport:
    """Returns the formats of the model in `folder`, and a warning of what it cannot do."""
    try:
        adapter = ChatTemplateAdapter.load(folder, settings)
    except StartupError as error:
        warning = f"A router would refuse to start: {error}."
        return ChatReport(facts={"WARNING": warning}, is_refused=True)
    problem = adapter.problem()
    facts = adapter.describe() | ({"WARNING": problem} if problem else {})
    try:
        adapter.render(ChatPrompt([{"role": "user", "content": "Hello"}]))
    except RequestError:
        return ChatReport(facts={"chats": "no"} | facts)
    return ChatReport(True, adapter.output_format.tool_call_parser, {"chats": "yes"} | facts)
