"""`ParsedRequest` and its parts: the form of a request that does not depend on the protocol."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from baton_router.input.grammar.spec import Constraint
from baton_router.input.tools import ToolConfig, ToolDefinition

Message = Mapping[str, Any]  # one chat message, in the form that chat templates take

REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

# The lowest and the highest value that each sampling option may have.
SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0.01, 10),
    "top_k": (-1, 2**31 - 1),
    "min_tokens": (0, 2**31 - 1),
    "max_tokens": (0, 2**63 - 1),
    "seed": (-(2**63), 2**64 - 1),
}


class SamplingOptions(Struct, kw_only=True):
    """A request's sampling parameters and stop conditions. The HTTP body types extend this."""

    # These five are None if the request leaves them to the `SamplingDefaults`.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    n: int = 1
    json_schema: str | dict[str, Any] = ""
    regex: str = ""
    ebnf: str = ""

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class SessionParams(Struct):
    """The point in a session's history from which a request continues. The names are SGLang's."""

    id: str
    rid: str = ""  # the id of the earlier turn to continue from
    offset: int = 0  # Only `history[:offset]` is kept. 0 keeps all of it.
    replace: bool = False  # whether to forget the turns that followed the turn `rid`
    drop_previous_output: bool = False


@dataclass(frozen=True)
class ReasoningControls:
    """What a request says about reasoning, in any protocol. None leaves it to the defaults."""

    enabled: bool | None = None
    effort: str | None = None  # one of `REASONING_EFFORTS`
    token_budget: int | None = None  # The reasoning is closed after this many tokens.


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation, with everything else that its chat template needs."""

    messages: Sequence[Message]
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    tool_config: ToolConfig | None = None  # None if the model may not call tools
    continue_final_message: bool = False  # The output continues the last, assistant message.
    documents: Sequence[Mapping[str, Any]] = ()  # for templates that ground an answer in them
    reasoning: ReasoningControls = ReasoningControls()
    # The request's tools, for a prompt that has no `tool_config`, as under `tool_choice: none`.
    disabled_tools: Sequence[ToolDefinition] = ()


Prompt = str | list[int] | ChatPrompt


def new_id(prefix: str = "") -> str:
    return prefix + secrets.token_hex(16)


@dataclass(frozen=True, kw_only=True)
class ParsedRequest:
    """One prompt and its options. The types have been checked, but not yet the values."""

    api: str  # the route's label in the metrics
    prompt: Prompt
    options: SamplingOptions
    body_bytes: int  # the size of the whole API call's body, which bounds the work of tokenizing it
    default_max_tokens: int | None = None  # None means the rest of the context.
    top_logprobs: int | None = None  # the number of alternatives, or None for no logprobs at all
    cache_salt: str = ""
    add_special_tokens: bool = True  # only for a text prompt, since a chat template adds its own
    # The client's name for each option that its protocol names differently, for error messages.
    param_names: Mapping[str, str] = field(default_factory=dict)
    id: str = field(default_factory=new_id)  # An abort or a later session turn refers to this id.
    session_params: SessionParams | None = None
    session_id: str = ""  # Uses a session's workers and cached state, but prepends no history.
    priority: int = 0
    force_handoff: bool = False
    constraints: Sequence[Constraint] = ()  # With those in `options`, at most one may be given.
    echo: bool = False
    # As in SGLang, the response has the prompt's tokens from this position on, with their logprobs.
    # The first one's logprob is null.
    logprob_start_len: int | None = None
    separate_reasoning: bool = True

    def param_name(self, param: str) -> str:
        """Returns the name that the client's protocol has for `param`."""
        return self.param_names.get(param, param)
