"""Validates a `ParsedRequest`, and builds the `GenerationRequest` that the workers receive.

Workers check only lengths and token ids again, so the sampling values must be checked here.
"""

import random
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton_common.cache_namespace import MAX_CACHE_SALT
from baton_common.settings.field_types import RESERVED_TEMPLATE_VARIABLES
from baton_proto.v1.worker_pb2 import Sampling
from baton_router.errors import (
    ContextLengthError,
    check_at_most,
    invalid_value,
    unsupported_parameter,
)
from baton_router.input.grammar.spec import MAX_GRAMMAR_BYTES, Constraint
from baton_router.input.request import SAMPLING_RANGES, ChatPrompt, ParsedRequest
from baton_router.input.sampling_defaults import SamplingDefaults
from baton_router.routing.interface import GenerationRequest, WorkerLimits

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
MAX_TOP_LOGPROBS = 20
MAX_SAMPLES = 128  # the largest `n`
MAX_CHOICES = 4096  # in one API call: the number of prompts times `n`
MAX_BATCH_GRAMMAR_CHARS = 64 << 20  # Each choice sends its own copy of its grammar to the workers.
MAX_STOP_STRINGS = 32
MAX_STRING_CHARS = 256  # for a stop string or an id
MAX_TOKEN_SET_SIZE = 1024  # for `logit_bias` and `stop_token_ids`

# A temperature or top-p below this leaves one candidate token, and dividing by it may overflow.
_GREEDY_THRESHOLD = 1e-6


def split_prompts(prompt: str | list[Any], param: str) -> list[str | list[int]]:
    """Returns the prompts in a field that holds text or token ids, or a list of either."""
    if isinstance(prompt, str) or (types := set(map(type, prompt))) <= {int}:
        return [prompt]
    if len(types) > 1:
        raise invalid_value(param, "must not mix strings, token ids and lists of token ids")
    check_at_most(param, len(prompt), MAX_CHOICES, "prompts")
    return prompt


def check_api_call(requests: Sequence[ParsedRequest]) -> None:
    """Checks the number of choices that one API call asks for."""
    param, num_choices = requests[0].param_name("n"), sum(each.options.n for each in requests)
    if not all(1 <= request.options.n <= MAX_SAMPLES for request in requests):
        raise invalid_value(param, f"must be between 1 and {MAX_SAMPLES}")
    if num_choices > MAX_CHOICES:
        raise invalid_value(param, f"times the number of prompts must not exceed {MAX_CHOICES}")
    if num_choices > 1 and requests[0].session_params:
        raise invalid_value("session_params", "can be used only with one prompt and an `n` of 1")


def check_total_grammar_size(requests: Sequence[ParsedRequest]) -> None:
    """Bounds the grammar text that a call sends to the workers. It is slow: it parses schemas."""
    if sum(each.options.n for each in requests) * MAX_GRAMMAR_BYTES <= MAX_BATCH_GRAMMAR_CHARS:
        return
    constraint, options, num_chars = None, None, 0
    for request in requests:
        if request.options is not options:  # The prompts of most batches share one options object.
            constraint, options = get_constraint(request), request.options
        if constraint:
            num_chars += len(constraint.source) * request.options.n
            unit = "characters, summed over all choices"
            check_at_most(constraint.param, num_chars, MAX_BATCH_GRAMMAR_CHARS, unit)


def check_options(request: ParsedRequest, limits: WorkerLimits) -> None:
    """Checks every option that does not depend on the prompt's tokens."""
    options, name = request.options, request.param_name
    for param, (low, high) in SAMPLING_RANGES.items():
        value = getattr(options, param)
        if value is not None and not low <= value <= high:  # NaN fails every comparison.
            raise invalid_value(name(param), f"must be between {low} and {high}")
    max_top_logprobs = min(MAX_TOP_LOGPROBS, limits.vocab_size)
    if not 0 <= (request.top_logprobs or 0) <= max_top_logprobs:
        raise invalid_value(name("top_logprobs"), f"must be between 0 and {max_top_logprobs}")
    if (request.logprob_start_len or 0) < 0:
        raise invalid_value(name("logprob_start_len"), "must be a position in the prompt, or -1")
    check_at_most(name("stop"), len(options.stop_strings), MAX_STOP_STRINGS, "strings")
    if not all(0 < len(stop) <= MAX_STRING_CHARS for stop in options.stop_strings):
        raise invalid_value(name("stop"), f"strings must have 1 to {MAX_STRING_CHARS} characters")
    if not -(2**63) <= request.priority < 2**63:
        raise invalid_value("priority", "must fit in a signed 64-bit integer")
    check_at_most("cache_salt", len(request.cache_salt), MAX_CACHE_SALT, "characters")
    for param in ("logit_bias", "stop_token_ids"):
        tokens = getattr(options, param)
        check_at_most(name(param), len(tokens), MAX_TOKEN_SET_SIZE, "tokens")
        check_token_ids(name(param), tokens, limits.vocab_size)
    if not all(-100 <= bias <= 100 for bias in options.logit_bias.values()):
        raise invalid_value(name("logit_bias"), "must have values between -100 and 100")


def get_constraint(request: ParsedRequest) -> Constraint | None:
    """Returns the request's structured output constraint. Raises if it gives more than one."""
    options, name, found = request.options, request.param_name, list(request.constraints)
    if options.json_schema != "":
        found.append(Constraint.from_schema(options.json_schema, name("json_schema")))
    if options.regex:
        found.append(Constraint.from_source("regex", options.regex, name("regex")))
    if options.ebnf:
        found.append(Constraint.from_source("ebnf", options.ebnf, name("ebnf")))
    if len(found) > 1:
        raise invalid_value(found[0].param, f"cannot be given with `{found[1].param}`. Choose one")
    return found[0] if found else None


def check_chat(chat: ChatPrompt) -> None:
    """Checks a chat's roles, and that its template arguments replace nothing that Baton sets."""
    if not chat.messages:
        raise invalid_value("messages", "must not be empty")
    for index, message in enumerate(chat.messages):
        if message["role"] not in ROLES:
            raise invalid_value(f"messages[{index}].role", f"must be one of {', '.join(ROLES)}")
        if message.get("tool_calls") and message["role"] != "assistant":
            raise invalid_value(f"messages[{index}].tool_calls", "requires the role `assistant`")
    if chat.continue_final_message and chat.messages[-1].get("tool_calls"):
        rule = "cannot continue a message with tool calls. Send their results instead"
        raise invalid_value("continue_final_message", rule)
    for name in RESERVED_TEMPLATE_VARIABLES:
        if name in chat.template_kwargs:
            reason = f"`chat_template_kwargs` cannot set `{name}`. Remove that key."
            raise unsupported_parameter("chat_template_kwargs", reason)


def check_id(param: str, id: str) -> str:
    """Returns a request id or session id that a client chose, after checking its length."""
    if not 0 < len(id) <= MAX_STRING_CHARS:
        raise invalid_value(param, f"must have 1 to {MAX_STRING_CHARS} characters")
    return id


def check_token_ids(param: str, tokens: Collection[int], vocab_size: int) -> None:
    if tokens and not (min(tokens) >= 0 and max(tokens) < vocab_size):
        raise invalid_value(param, f"must have token ids between 0 and {vocab_size - 1}")


def make_generation_request(
    request: ParsedRequest,
    tokens: list[int],
    limits: WorkerLimits,
    defaults: SamplingDefaults,
    history: NDArray[np.int32] | None = None,
) -> GenerationRequest:
    """Checks the tokenized prompt, and builds the workers' request. Call `check_options` first.

    The prompt is the session's `history`, if there is one, followed by `tokens`.
    """
    history_length = 0 if history is None else len(history)
    if not (length := history_length + len(tokens)):
        raise invalid_value(request.param_name("prompt"), "must not be empty")
    max_tokens = _resolve_max_tokens(request, length, history_length, limits.context_length)
    check_token_ids(request.param_name("prompt"), tokens, limits.vocab_size)
    prompt = np.array(tokens, dtype=np.int32)
    if history is not None:
        prompt = np.concatenate([history, prompt])
    start = request.logprob_start_len
    if start is not None and start > length:
        rule = f"must not exceed the prompt's length of {length} tokens"
        raise invalid_value(request.param_name("logprob_start_len"), rule)
    return GenerationRequest(
        tokens=prompt,
        sampling=_resolve_sampling(request, limits, defaults),
        max_tokens=max_tokens,
        cache_salt=request.cache_salt,
        priority=request.priority,
        force_handoff=request.force_handoff,
        # The token at `logprob_start_len` gets no logprob, so the workers start one position later.
        prompt_logprobs_start=start + 1 if start is not None and start + 1 < length else 0,
        client_request_id=request.id,
    )


def _resolve_max_tokens(
    request: ParsedRequest, prompt_length: int, history_length: int, context_length: int
) -> int:
    options, name = request.options, request.param_name
    remaining, max_tokens = context_length - prompt_length, options.max_tokens
    if max_tokens is None:  # The default shrinks to fit the context, and grows to `min_tokens`.
        default = min(request.default_max_tokens or remaining, remaining)
        max_tokens = max(default, options.min_tokens, 1)
    if max_tokens > remaining:
        history = f" ({history_length} from the session's history)" if history_length else ""
        detail = (
            f"The request needs {prompt_length + max_tokens}: {prompt_length} in the prompt"
            f"{history} and {max_tokens} for the output. Shorten the prompt or the output."
        )
        limit = "min_tokens" if options.max_tokens is None else "max_tokens"
        param = name(limit if remaining > 0 else "prompt")
        raise ContextLengthError(param, context_length, prompt_length, detail)
    if options.min_tokens > max_tokens:
        raise invalid_value(name("min_tokens"), f"must not exceed `{name('max_tokens')}`")
    return max_tokens


def _resolve_sampling(
    request: ParsedRequest, limits: WorkerLimits, defaults: SamplingDefaults
) -> Sampling:
    """Applies the defaults, and replaces extreme values with ones that the kernels can take."""
    options = request.options
    stop_tokens = {*options.stop_token_ids, *(() if options.ignore_eos else limits.eos_tokens)}
    if options.min_tokens and len(stop_tokens) >= limits.vocab_size:
        rule = "must not cover the whole vocabulary when a minimum output length is set"
        raise invalid_value(request.param_name("stop_token_ids"), rule)
    resolved = defaults.overridden_by(options)
    is_greedy = min(resolved.temperature, resolved.top_p) < _GREEDY_THRESHOLD
    return Sampling(
        temperature=0 if is_greedy else resolved.temperature,
        top_k=resolved.top_k if 0 < resolved.top_k < limits.vocab_size else 0,
        top_p=1 if is_greedy else resolved.top_p,
        min_p=resolved.min_p,
        frequency_penalty=options.frequency_penalty,
        presence_penalty=options.presence_penalty,
        repetition_penalty=resolved.repetition_penalty,
        seed=random.getrandbits(64) if options.seed is None else options.seed % 2**64,
        stop_tokens=sorted(stop_tokens),
        min_tokens=options.min_tokens,
        top_logprobs=request.top_logprobs,
    )
