"""Applies the chat template to the new messages of a session, as a continuation of its history.

Rendered by themselves, the messages would start with the template's default system message again,
and would lack the text that the template writes after an assistant message.
"""

from collections.abc import Callable
from dataclasses import replace

from baton_router.input.request import ChatPrompt, new_id


def render_next_turn(chat: ChatPrompt, render: Callable[[ChatPrompt], str], last_token: str) -> str:
    """Returns the text to append to the session's history, which ends with the model's output.

    `last_token` is the text of the history's last token if that is a special token, and otherwise
    empty. It is not repeated if the template ends a turn with it. A turn with a system message,
    tools or documents is rendered as a new conversation, because templates write those first.
    """
    if chat.tool_config or chat.documents or chat.messages[0]["role"] != "user":
        return render(chat)
    # Render a dummy exchange before the new messages, and keep what follows its assistant text.
    marker = new_id()
    earlier = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": marker}]
    _, found, rest = render(replace(chat, messages=[*earlier, *chat.messages])).partition(marker)
    if not found:  # The template renders only the latest message.
        return render(chat)
    has_ended = last_token and rest.lstrip().startswith(last_token)
    return rest.lstrip().removeprefix(last_token) if has_ended else rest
