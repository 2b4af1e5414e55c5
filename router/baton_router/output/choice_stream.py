"""Turns each generation's token ids into one choice of a response.

A *choice* is one sample of one prompt, as in OpenAI's API. Its `ChoiceStream` passes new tokens
through a `StopAwareDetokenizer` and an `OutputParser`, and returns a `ChoiceDelta`.
"""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal

from baton_common import logs
from baton_proto.v1.worker_pb2 import FINISH_NONE, FINISH_STOP, Logprobs
from baton_router.features import feature_meta_info
from baton_router.input.request import ChatPrompt
from baton_router.input.tokenized_request import TokenizedRequest
from baton_router.input.tokenizer import ModelTokenizer
from baton_router.metrics.requests import RouterMetrics
from baton_router.output.blocks import BlockDelta
from baton_router.output.detokenizer import make_detokenizer
from baton_router.output.event_pacer import EventPacer
from baton_router.output.output_parser import OutputParser
from baton_router.output.schema_check import SchemaCheck
from baton_router.output.stop_strings import StopAwareDetokenizer
from baton_router.routing.generation import Generation
from baton_router.routing.interface import GenerationOutput

# Tokens pile up while a client is not reading. They are then processed in deltas of at most this
# many, so that other requests can run in between.
_MAX_DELTA_TOKENS = 64
_TRANSFER_KEYS = "tokens", "bytes", "seconds", "transport", "lane", "recomputed_tokens"


@dataclass(slots=True)
class ChoiceDelta:
    """The new output of one choice.

    The text lags behind the tokens while a character, a stop string, or a tag such as `<think>` or
    `<tool_call>` is incomplete.
    """

    choice: "ChoiceStream"
    text: str
    tokens: list[int]
    logprobs: Sequence[Logprobs | None]  # The token at `logprob_start_len` has None.
    blocks: Sequence[BlockDelta] = ()  # A chat has its output in these, and no `text`.
    is_prompt: bool = False  # These deltas echo the prompt or its logprobs, and come first.
    parts: Sequence["ChoiceDelta"] = ()  # one for each token, under `parses_each_token`


class ChoiceStream:
    """The output of one choice, as a sequence of deltas. It also records the choice's metrics.

    Call `wait` and `take` in turn until `finish` is set, and then call `close`. To abort, close
    `generation`. The stream then ends after the tokens that have already arrived.
    """

    def __init__(
        self,
        tokenized: TokenizedRequest,
        generations: Sequence[Generation],
        sample_index: int,
        factory: "ChoiceStreamFactory",
    ) -> None:
        """`generations` has all samples of the prompt. Only the first computes prompt logprobs."""
        self.request = request = tokenized.parsed
        self.sample_index = sample_index
        self.first_choice_index = tokenized.first_choice_index  # the same for a prompt's samples
        self.index = self.first_choice_index + sample_index  # among all choices of the response
        self.id = f"{request.id}_{sample_index}" if sample_index else request.id
        self.num_prompt_tokens = len(tokenized.gen_request.tokens)
        self.num_output_tokens = 0
        self.system_fingerprint = tokenized.system_fingerprint
        self.finish: Literal["stop", "length", "abort"] | None = None  # set with the last delta
        self.matched_stop: str | int | None = None  # the stop string or stop token that ended it
        self.parses_each_token = False  # for a formatter that must know which token wrote what
        self._tokenized, self._parser = tokenized, _make_parser(tokenized)
        self.generation, self._first_generation = generations[sample_index], generations[0]
        self._detokenizer = factory.create_detokenizer(tokenized)
        self.schema_check = _make_schema_check(tokenized)
        self._tokenizer = factory.tokenizer
        self._metrics, self._pacer = factory.metrics, factory.pacer
        self._turn = None if sample_index else tokenized.turn
        self._output_tokens: list[int] = []  # kept only in a session, for its history
        self._backlog: GenerationOutput | None = None  # taken, but not yet processed
        self._delay = 0.0  # how long to let tokens collect before the next delta
        self._last_token_time = tokenized.arrival_time
        self._ttft: float | None = None
        self._num_recorded_handoffs = 0
        returns_prompt = tokenized.echo is not None or request.logprob_start_len is not None
        self._prompt_deltas = self._make_prompt_deltas() if returns_prompt else None

    async def wait(self) -> None:
        """Waits until `take` has a delta to return."""
        if self._backlog:
            await asyncio.sleep(0)
            return
        if self._delay:
            await asyncio.sleep(self._delay)
        await self.generation.wait()
        if self._prompt_deltas:
            await self._first_generation.wait_for_prompt_logprobs()

    def take(self) -> ChoiceDelta:
        """Returns the next delta. Raises the generation's `RequestError` if it has failed."""
        output, self._backlog = self._backlog or self.generation.take(), None
        if output is None:
            self.finish = "abort"
            return self._parse(ChoiceDelta(self, self._detokenizer.flush(), [], []))
        if self._prompt_deltas:
            if delta := next(self._prompt_deltas, None):
                self._backlog = output
                return delta
            self._prompt_deltas = None
        if len(output.tokens) > (limit := _MAX_DELTA_TOKENS):
            tokens, logprobs = output.tokens, output.logprobs
            self._backlog = GenerationOutput(tokens[limit:], logprobs[limit:], output.finish)
            output = GenerationOutput(tokens[:limit], logprobs[:limit])
        if self.parses_each_token and len(output.tokens) > 1:
            delta = self._parse_each_token(output)
        else:
            delta = self._parse(self._detokenize(output))
        self._record_tokens(len(delta.tokens))
        if self._turn:
            self._output_tokens += delta.tokens
            if self.finish:  # Update the history before the client can send its next turn.
                self._turn.end(self._output_tokens)
        return delta

    async def check_schemas(self, delta: ChoiceDelta) -> None:
        """Raises if the delta completes JSON that breaks its schema. It needs a `schema_check`."""
        assert self.schema_check
        finish, self.finish = self.finish, None  # If the check fails, the choice has not finished.
        if not delta.is_prompt:
            await self.schema_check.push(delta.text, delta.blocks)
        if finish == "stop" and isinstance(token := self.matched_stop, int):
            stop_text = self._tokenizer.decode([token], self.request.options.skip_special_tokens)
            await self.schema_check.finish(
                stop_text * self.request.options.include_stop_str_in_output
            )
        self.finish = finish

    def close(self, *, has_failed: bool = False) -> None:
        """Stops the workers if they still run, and records the choice's final metrics and log."""
        self.generation.close()
        self._pacer.remove(self)
        outcome = self.finish or ("error" if has_failed else "abort")
        self._metrics.requests.labels(self.request.api, outcome).inc()
        self._metrics.record_generation(self.generation.stats)
        self._record_handoffs()
        if not self.sample_index:
            self._metrics.record_prompt(self.num_prompt_tokens, self.generation.stats)
        last_token = self._last_token_time - self._tokenized.arrival_time
        if outcome in ("stop", "length"):
            self._metrics.e2e_latency.observe(last_token)
        self._metrics.goodput.record(
            outcome,
            num_tokens=self.num_output_tokens,
            first_token=self._ttft,
            last_token=last_token,
            end=perf_counter() - self._tokenized.arrival_time,
        )
        if logs.request_events_enabled():
            fields = {"api": self.request.api, "index": self.index, "outcome": outcome}
            fields |= {"ttft": self._ttft, **self.meta_info()}
            logs.request_event("finished", self.request.id, **fields)

    def record_wait(self) -> None:
        """Records how long the client has waited for its next token, unless it has some to read."""
        if not (self._backlog or self.generation.num_unread_tokens):
            latency = self._metrics.itl if self.num_output_tokens else self._metrics.ttft
            latency.observe_wait(perf_counter() - self._last_token_time)

    @property
    def num_reasoning_tokens(self) -> int:
        """The part of `num_output_tokens` that is reasoning, without its markers."""
        return tracker.num_tokens if (tracker := self._detokenizer.reasoning) else 0

    @property
    def num_buffered_tokens(self) -> int:
        """The tokens held for the client: unread output tokens, and prompt tokens with logprobs."""
        backlog = len(self._backlog.tokens) if self._backlog else 0
        return backlog + self.generation.num_unread_tokens + len(self.generation.prompt_logprobs)

    @property
    def finish_reason(self) -> str | None:
        """OpenAI's finish reason.

        It is `tool_calls` if the output has tool calls and ended normally, rather than at a length
        limit or a stop string.
        """
        has_tool_calls = self._parser and self._parser.blocks.num_tool_calls
        is_complete = self.finish == "stop" and not isinstance(self.matched_stop, str)
        return "tool_calls" if has_tool_calls and is_complete else self.finish

    def meta_info(self) -> dict[str, Any]:
        """Returns the `meta_info` of `/generate` and gRPC: token counts, workers and timings."""
        stats, timings = self.generation.stats, self.generation.timings()
        transfer = stats.transfer
        dp_ranks = {"prefill_group": stats.prefill_dp_rank, "decode_group": stats.decode_dp_rank}
        return {
            "prompt_tokens": self.num_prompt_tokens,
            "completion_tokens": self.num_output_tokens,
            "cached_tokens": stats.cached_tokens,
            "cached_tokens_details": stats.cached_by_tier,
            "prefill_worker": stats.prefill_worker,
            "decode_worker": stats.decode_worker,
            **{name: rank for name, rank in dp_ranks.items() if rank is not None},
            "kv_transfer": transfer and {name: getattr(transfer, name) for name in _TRANSFER_KEYS},
            "timings": timings._asdict(),
            "migrations": stats.num_failovers,  # the public name of failovers; no KV moves
            "forced_tokens": stats.num_forced_before(self.num_output_tokens),
            "num_retractions": stats.num_preemptions,
            "e2e_latency": perf_counter() - self._tokenized.arrival_time,
            **self.speculation_details(),
        } | feature_meta_info(stats.counters)

    def speculation_details(self) -> dict[str, Any]:
        """Returns the `spec_*` fields of `meta_info`. Workers without a drafter give none."""
        return self.generation.stats.speculation_details(self.num_output_tokens)

    def _make_prompt_deltas(self) -> Iterator[ChoiceDelta]:
        """Yields the echoed text and the prompt logprobs. It first runs once those have arrived."""
        text, start = self._tokenized.echo or "", self.request.logprob_start_len
        tokens = self._tokenized.gen_request.tokens[start:].tolist() if start is not None else []
        logprobs = [None, *self._first_generation.prompt_logprobs] if tokens else []
        for i in range(0, max(1, len(logprobs)), _MAX_DELTA_TOKENS):
            chunk = logprobs[i : i + _MAX_DELTA_TOKENS]
            yield ChoiceDelta(self, text, tokens[i : i + len(chunk)], chunk, is_prompt=True)
            text = ""

    def _detokenize(self, output: GenerationOutput) -> ChoiceDelta:
        """Turns tokens into text, and sets `finish` if the output has ended."""
        tokens, detokenizer = output.tokens, self._detokenizer
        stop_token = tokens[-1] if output.finish == FINISH_STOP and tokens else None
        trim_stop = stop_token is not None and not self.request.options.include_stop_str_in_output
        text, num_tokens = detokenizer.push(tokens[:-1] if trim_stop else tokens)
        if detokenizer.matched_stop is not None:
            self.generation.close()
            self.finish, self.matched_stop = "stop", detokenizer.matched_stop
            return ChoiceDelta(self, text, tokens[:num_tokens], output.logprobs[:num_tokens])
        if output.finish != FINISH_NONE:
            text += detokenizer.flush()
            self.finish = "stop" if output.finish == FINISH_STOP else "length"
            self.matched_stop = stop_token
        return ChoiceDelta(self, text, tokens, output.logprobs)

    def _parse(self, delta: ChoiceDelta) -> ChoiceDelta:
        """Turns a chat's text into blocks."""
        if self._parser:
            is_last = self.finish is not None
            is_cut_off = is_last and self.finish != "stop"
            stop_string = self._detokenizer.matched_stop or ""
            delta.blocks = self._parser.push(
                delta.text, is_last=is_last, is_cut_off=is_cut_off, stop_string=stop_string
            )
            delta.text = ""
        return delta

    def _parse_each_token(self, output: GenerationOutput) -> ChoiceDelta:
        """Returns a chat's delta, with the `parts` that its tokens would have given one by one."""
        parts: list[ChoiceDelta] = []
        for index, token in enumerate(output.tokens):
            finish = output.finish if index == len(output.tokens) - 1 else FINISH_NONE
            single = GenerationOutput([token], output.logprobs[index : index + 1], finish)
            parts.append(self._parse(self._detokenize(single)))
            if self.finish:
                break
        count, blocks = len(parts), [block for part in parts for block in part.blocks]
        tokens, logprobs = output.tokens[:count], output.logprobs[:count]
        return ChoiceDelta(self, "", tokens, logprobs, blocks, parts=parts)

    def _record_tokens(self, num_tokens: int) -> None:
        now, metrics = perf_counter(), self._metrics
        elapsed, self._last_token_time = now - self._last_token_time, now
        if not num_tokens:
            return
        if self.num_output_tokens:
            metrics.itl.observe(elapsed / num_tokens, num_tokens)
            self._delay = self._pacer.delay(elapsed / num_tokens)
        else:
            self._pacer.add(self, self.request.api)
            self._ttft = now - self._tokenized.arrival_time
            metrics.record_first_token(self._ttft, self.generation.timings())
            if not self.sample_index:
                metrics.record_prefill(self.num_prompt_tokens, self.generation.stats)
        self.num_output_tokens += num_tokens
        metrics.generation_tokens.inc(num_tokens)
        self._record_handoffs()

    def _record_handoffs(self) -> None:
        """Records each KV handoff as soon as it is known, since an output may last for minutes."""
        handoffs = self.generation.stats.handoffs
        while self._num_recorded_handoffs < len(handoffs):
            self._metrics.record_handoff(*handoffs[self._num_recorded_handoffs])
            self._num_recorded_handoffs += 1


class ChoiceStreamFactory:
    """Creates each choice's `ChoiceStream`, and holds what all streams share."""

    def __init__(self, tokenizer: ModelTokenizer, metrics: RouterMetrics) -> None:
        self.tokenizer, self.metrics, self.pacer = tokenizer, metrics, EventPacer()

    def create_choices(
        self, tokenized: TokenizedRequest, generations: Sequence[Generation]
    ) -> list[ChoiceStream]:
        """Returns one stream for each of a prompt's samples."""
        return [ChoiceStream(tokenized, generations, i, self) for i in range(len(generations))]

    def create_detokenizer(self, tokenized: TokenizedRequest) -> StopAwareDetokenizer:
        """Returns the `StopAwareDetokenizer` for one choice."""
        tokenizer, options = self.tokenizer, tokenized.parsed.options
        layout, prompt = tokenized.layout, tokenized.parsed.prompt
        # Reasoning and tool-call markers stay in the text even if they are special tokens.
        keep_ids = set(tokenizer.markers.find(layout.markup).values())
        # A completion continues its prompt, and a grammar may require the leading space.
        is_new_turn = isinstance(prompt, ChatPrompt) and not prompt.continue_final_message
        detokenizer = make_detokenizer(
            tokenizer,
            skip_special=options.skip_special_tokens,
            keep_leading_space=not is_new_turn or tokenized.grammar_spec is not None,
            keep_ids=keep_ids,
        )
        skipped: dict[int, str] = {}
        if options.stop_strings and options.skip_special_tokens:
            skipped = tokenizer.special_texts
        if keep_ids:
            skipped = {token: text for token, text in skipped.items() if token not in keep_ids}
        return StopAwareDetokenizer(
            detokenizer,
            options.stop_strings,
            keep_stop=options.include_stop_str_in_output,
            min_tokens=options.min_tokens,
            reasoning=layout.make_tracker(tokenizer.token_bytes) if layout.reasoning else None,
            skipped=skipped,
        )


def _make_parser(tokenized: TokenizedRequest) -> OutputParser | None:
    if not isinstance(tokenized.parsed.prompt, ChatPrompt):
        return None
    return OutputParser(tokenized.layout, separate_reasoning=tokenized.parsed.separate_reasoning)


def _make_schema_check(tokenized: TokenizedRequest) -> SchemaCheck | None:
    if not tokenized.checked_schemas:
        return None
    request, layout = tokenized.parsed, tokenized.layout
    is_separate = isinstance(request.prompt, ChatPrompt) and request.separate_reasoning
    inline_reasoning = None if is_separate else layout.reasoning
    return SchemaCheck(tokenized.checked_schemas, inline_reasoning, layout.state)
