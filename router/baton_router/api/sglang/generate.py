"""SGLang's `/generate`. Each streamed event repeats all text, ids and logprobs so far."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from baton_proto.v1.worker_pb2 import Logprobs
from baton_router.api.body import JsonBody
from baton_router.api.json_chunks import BLOCK_BYTES, EncodedArray, LazyArray
from baton_router.api.responses import (
    ParsedCall,
    ResponseFormatter,
    clamp_logprobs,
    sse_event,
    sse_event_chunks,
    token_logprobs,
)
from baton_router.api.sglang.other_fields import (
    GENERATE_NEUTRAL,
    SAMPLING_NEUTRAL,
    UnusedSglangFields,
)
from baton_router.api.sglang.sessions import parse_session_params
from baton_router.api.token_buffer import ItemBuilder, TokenBuffer
from baton_router.errors import RequestError, invalid_value
from baton_router.input.request import ParsedRequest, SamplingOptions, new_id
from baton_router.input.tokenizer import ModelTokenizer
from baton_router.input.validation import check_id, split_prompts
from baton_router.output.choice_stream import ChoiceDelta, ChoiceStream
from baton_router.output.response_stream import ResponseStream
from baton_router.pipeline import RequestPipeline

DEFAULT_MAX_TOKENS = 128


class SglangSamplingParams(SamplingOptions, kw_only=True):
    """The sampling parameters of `/generate`, under SGLang's names."""

    max_tokens: int | None = msgspec.field(default=None, name="max_new_tokens")
    min_tokens: int = msgspec.field(default=0, name="min_new_tokens")
    seed: int | None = msgspec.field(default=None, name="sampling_seed")
    include_stop_str_in_output: bool = msgspec.field(default=False, name="no_stop_trim")
    stream_interval: int = 1  # accepted and not used, since the router paces its events itself


_PARAM_NAMES = {
    option.name: f"sampling_params.{option.encode_name}"
    for option in msgspec.structs.fields(SglangSamplingParams)
} | {"top_logprobs": "top_logprobs_num"}


class GenerateBody(msgspec.Struct, kw_only=True):
    """A `/generate` request. In a batch, a field that is a list has one value for each prompt."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] = {}
    stream: bool = False
    rid: str | list[str] = ""
    model: str | None = None
    return_logprob: bool | list[bool] = False
    logprob_start_len: int | list[int] = -1
    top_logprobs_num: int | list[int] = 0
    return_text_in_logprobs: bool = False
    cache_salt: str | list[str] = ""
    priority: int = 0
    session_params: dict[str, Any] | None = None
    session_id: str = ""
    force_handoff: bool = False


class AbortBody(msgspec.Struct):
    """A request to abort the request, prompt or sample whose id is `rid`, or all requests."""

    rid: str = ""
    abort_all: bool = False


def parse_generate(pipeline: RequestPipeline, body: JsonBody) -> ParsedCall:
    body.extract(UnusedSglangFields)
    fields = body.parse(GenerateBody, GENERATE_NEUTRAL)
    pipeline.check_model(fields.model)
    if (fields.text is None) == (fields.input_ids is None):
        message = "Give exactly one of `text` and `input_ids`."
        raise RequestError(400, "invalid_value", message, "text")
    param = "text" if fields.input_ids is None else "input_ids"
    prompts = split_prompts(getattr(fields, param), param)
    is_batch = prompts[0] is not getattr(fields, param)

    def per_prompt(name: str) -> list[Any]:
        """Returns a field's value for each prompt."""
        if not isinstance(value := getattr(fields, name), list):
            return [value] * len(prompts)
        if not is_batch or len(value) != len(prompts):
            raise invalid_value(name, "may be a list only in a batch, with one value per prompt")
        return value

    id = check_id("rid", fields.rid) if fields.rid and isinstance(fields.rid, str) else new_id()
    ids = [f"{id}_{index}" for index in range(len(prompts))] if is_batch else [id]
    if isinstance(fields.rid, list):
        ids = [check_id("rid", rid) for rid in per_prompt("rid")]
    if isinstance(fields.sampling_params, dict):
        options = [_parse_sampling_params(body, fields.sampling_params)] * len(prompts)
    else:
        options = [_parse_sampling_params(body, each) for each in per_prompt("sampling_params")]
    session_params = parse_session_params(body, fields.session_params)
    names = "return_logprob", "top_logprobs_num", "logprob_start_len", "cache_salt"
    rows = zip(prompts, ids, options, *map(per_prompt, names), strict=True)
    requests = []
    for prompt, rid, sampling, return_logprob, top_logprobs, logprob_start, cache_salt in rows:
        if top_logprobs and not return_logprob:
            raise invalid_value("top_logprobs_num", "requires `return_logprob` to be true")
        request = ParsedRequest(
            api="generate",
            prompt=prompt,
            options=sampling,
            body_bytes=body.num_bytes,
            default_max_tokens=DEFAULT_MAX_TOKENS,
            top_logprobs=top_logprobs if return_logprob else None,
            logprob_start_len=logprob_start if return_logprob and logprob_start != -1 else None,
            cache_salt=cache_salt,
            priority=fields.priority,
            param_names=_PARAM_NAMES | {"prompt": param},
            id=rid,
            session_params=session_params,
            session_id=fields.session_id,
            force_handoff=fields.force_handoff,
        )
        requests.append(request)
    label_tokens = fields.return_text_in_logprobs
    make_formatter = partial(GenerateFormatter, pipeline.tokenizer, label_tokens, is_batch)
    return ParsedCall(id, requests, fields.stream, make_formatter)


def _parse_sampling_params(body: JsonBody, value: dict[str, Any]) -> SglangSamplingParams:
    return body.parse_field(SglangSamplingParams, value, "sampling_params", SAMPLING_NEUTRAL)


@dataclass
class _StreamState:
    """What a stream repeats in each event: either one choice's output, or one prompt's logprobs."""

    # The keys are "ids", "token_logprobs" and "top_logprobs".
    arrays: dict[str, EncodedArray] = field(default_factory=lambda: defaultdict(EncodedArray))
    text: str = ""
    num_prompt_deltas: int = 0  # how many a choice has seen, or a prompt has stored
    num_bytes: int = 0
    num_finished_samples: int = 0  # only for a prompt


class GenerateFormatter(ResponseFormatter):
    """The `ResponseFormatter` of `/generate`. With `label_tokens`, logprobs include token text."""

    def __init__(
        self, tokenizer: ModelTokenizer, label_tokens: bool, is_batch: bool, stream: ResponseStream
    ) -> None:
        self._tokenizer, self._label_tokens, self._stream = tokenizer, label_tokens, stream
        self._is_list = is_batch or stream.num_choices > 1
        # A streamed response uses these two. Prompts are keyed by `first_choice_index`.
        self._outputs = defaultdict[ChoiceStream, _StreamState](_StreamState)
        self._prompts = defaultdict[int, _StreamState](_StreamState)
        # A response that is not streamed uses these two.
        self._texts = defaultdict[ChoiceStream, bytearray](bytearray)
        self._tokens = TokenBuffer()

    def stream_events(self, delta: ChoiceDelta) -> bytes | Iterator[bytes]:
        choice = delta.choice
        output, prompt = self._outputs[choice], self._prompts[choice.first_choice_index]
        if delta.is_prompt:
            output.num_prompt_deltas += 1
            if output.num_prompt_deltas > prompt.num_prompt_deltas:  # No other sample has had it.
                prompt.num_prompt_deltas += 1
                self._extend(prompt, delta)
            return b""
        output.text += delta.text
        self._extend(output, delta)
        logprobs = {}
        for name in self._logprob_builders(choice):
            logprobs[f"input_{name}"] = prompt.arrays[name].value()
            logprobs[f"output_{name}"] = output.arrays[name].value()
        item = _choice_dict(choice, output.text, output.arrays["ids"].value(), logprobs)
        if self._is_list:
            item["index"] = choice.index
        if choice.finish:
            self._free(choice)
        if output.num_bytes + prompt.num_bytes < BLOCK_BYTES:  # Then none of its arrays is lazy.
            return sse_event(item)
        return sse_event_chunks(item)

    def accumulate(self, delta: ChoiceDelta) -> None:
        text = delta.text.encode()
        self._texts[delta.choice] += text
        self._stream.charge_memory(len(text) + self._tokens.add(delta))

    def full_response(self) -> object:
        choices = self._stream.choices
        if not self._is_list:
            return self._full_item(choices[0])
        return LazyArray([self._full_item(choice)] for choice in choices)

    def _extend(self, state: _StreamState, delta: ChoiceDelta) -> None:
        num_bytes = len(delta.text)
        num_bytes += 0 if delta.is_prompt else state.arrays["ids"].extend(delta.tokens)
        if delta.logprobs:
            for name, build in self._logprob_builders(delta.choice).items():
                num_bytes += state.arrays[name].extend(build(delta.tokens, delta.logprobs))
        state.num_bytes += num_bytes
        self._stream.charge_memory(num_bytes)

    def _free(self, choice: ChoiceStream) -> None:
        """Frees a finished choice's state, and its prompt's too if it was the last sample."""
        num_bytes = self._outputs.pop(choice).num_bytes
        prompt = self._prompts[choice.first_choice_index]
        prompt.num_finished_samples += 1
        if prompt.num_finished_samples == choice.request.options.n:
            num_bytes += self._prompts.pop(choice.first_choice_index).num_bytes
        self._stream.charge_memory(-num_bytes)

    def _full_item(self, choice: ChoiceStream) -> dict[str, Any]:
        array, logprobs = partial(self._tokens.array, choice), {}
        for name, build in self._logprob_builders(choice).items():
            logprobs[f"input_{name}"] = array(build, output=False)
            logprobs[f"output_{name}"] = array(build, prompt=False)
        ids = self._tokens.output_ids(choice)
        return _choice_dict(choice, self._texts[choice].decode(), ids, logprobs)

    def _logprob_builders(self, choice: ChoiceStream) -> dict[str, ItemBuilder]:
        """Returns the builder of each requested array, by its name after `input_` or `output_`."""
        if (top_logprobs := choice.request.top_logprobs) is None:
            return {}
        builders: dict[str, ItemBuilder] = {"token_logprobs": self._own_items}
        return builders | {"top_logprobs": self._top_items} if top_logprobs else builders

    def _own_items(self, tokens: Sequence[int], entries: Sequence[Logprobs | None]) -> list[Any]:
        return self._triples(tokens, token_logprobs(entries))

    def _top_items(self, tokens: Sequence[int], entries: Sequence[Logprobs | None]) -> list[Any]:
        return [e and self._triples(e.top_tokens, clamp_logprobs(e.top_logprobs)) for e in entries]

    def _triples(self, tokens: Iterable[int], logprobs: Iterable[float | None]) -> list[object]:
        """Returns SGLang's `[logprob, token id, text or null]` for each token."""
        return [
            (logprob, token, self._tokenizer.logprob_label(token) if self._label_tokens else None)
            for token, logprob in zip(tokens, logprobs, strict=True)
        ]


def _choice_dict(
    choice: ChoiceStream, text: str, ids: object, logprobs: dict[str, Any]
) -> dict[str, Any]:
    meta_info = {"id": choice.id, "finish_reason": _finish_reason(choice), **choice.meta_info()}
    return {"text": text, "output_ids": ids, "meta_info": meta_info | logprobs}


def _finish_reason(choice: ChoiceStream) -> dict[str, Any] | None:
    if choice.finish == "length":
        return {"type": "length", "length": choice.num_output_tokens}
    if choice.finish == "abort":
        return {"type": "abort", "message": "Aborted by /abort_request"}
    return {"type": "stop", "matched": choice.matched_stop} if choice.finish else None
