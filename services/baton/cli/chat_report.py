"""The part of `baton doctor` that says whether a model can chat, call tools and reason."""

from baton_common.checkpoint import locate_checkpoint
from baton_common.settings.router import FrontendSettings
from baton_router.input.template_adapter import ChatTemplateAdapter


def describe_chat(settings: FrontendSettings) -> dict[str, str]:
    """Returns the model's formats, and a warning of what it cannot do. It needs no weights."""
    folder = locate_checkpoint(settings.model_path, weights=False, revision=settings.revision)
    adapter = ChatTemplateAdapter.load(folder, settings)
    problem = adapter.problem()
    return adapter.describe() | ({"WARNING": problem} if problem else {})
