"""`TokenizedRequest`: one validated and tokenized prompt that is ready for the workers."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace

from baton_proto.v1.worker_pb2 import Grammar
from baton_router.input.grammar.compile_worker import CompileResult
from baton_router.input.grammar.spec import GrammarSpec
from baton_router.input.request import ParsedRequest
from baton_router.output.output_format import OutputLayout
from baton_router.output.schema_check import CheckedSchemas
from baton_router.routing.interface import GenerationRequest, OutputForcer
from baton_router.sessions.manager import SessionTurn

_LIST_TOKEN_BYTES = 32  # the least that a Python integer and its entry in a list take


@dataclass(kw_only=True)
class TokenizedRequest:
    """One prompt's `GenerationRequest`, with what the router needs to process its outputs."""

    parsed: ParsedRequest
    gen_request: GenerationRequest  # shared by all samples; see `sample_requests`
    turn: SessionTurn | None
    layout: OutputLayout
    grammar_spec: GrammarSpec | None
    echo: str | None  # the prompt's text, if the response is to repeat it
    make_forcer: Callable[[], OutputForcer] | None = None  # for a thinking budget
    checked_schemas: CheckedSchemas | None = None
    # The pipeline sets these three, which depend on the whole API call.
    first_choice_index: int = 0  # the index of its first sample among all choices of the call
    arrival_time: float = 0.0  # by `perf_counter`
    system_fingerprint: str = ""
    # `set_grammar` sets these two.
    compiled_grammar: CompileResult | None = None
    jump_forward: bool = False

    def set_grammar(
        self, compiled: CompileResult, eos_tokens: tuple[int, ...], *, jump_forward: bool
    ) -> None:
        """Attaches the compiled grammar, and the tokens that it forces at the output's start."""
        gen_request = self.gen_request
        if not gen_request.max_tokens:
            return
        self.compiled_grammar = compiled
        # Forced tokens are not sampled and have no logprobs, so logprobs turn jump-forward off.
        self.jump_forward = jump_forward and self.parsed.top_logprobs is None
        # The `Grammar` message carries `min_tokens` and `ignore_eos` instead, because an output
        # must be able to end when its grammar allows nothing more.
        sampling = deepcopy(gen_request.sampling)
        stop_tokens = {*sampling.stop_tokens, *eos_tokens}
        sampling.min_tokens, sampling.stop_tokens[:] = 0, sorted(stop_tokens)
        # The last token of an output is always sampled, so the prefix ends before it.
        prefix = compiled.forced_prefix[: gen_request.max_tokens - 1] if self.jump_forward else ()
        length = next((i for i, token in enumerate(prefix) if token in stop_tokens), len(prefix))
        self.gen_request = replace(gen_request, sampling=sampling, forced_prefix=prefix[:length])

    def drop_token_list(self) -> int:
        """Frees a prompt's list of ids, which `gen_request` has as an array. Returns the bytes."""
        if not isinstance(tokens := self.parsed.prompt, list):
            return 0
        num_tokens = len(tokens)
        tokens.clear()
        return num_tokens * _LIST_TOKEN_BYTES

    def sample_requests(self) -> list[GenerationRequest]:
        """Returns one `GenerationRequest` for each of the `n` samples.

        The logit bias and the grammar are copied in only here, when the prompt starts. The prompts
        that still wait in a large batch therefore share one copy of each.
        """
        first, options = self.gen_request, self.parsed.options
        if options.logit_bias:
            first = replace(first, sampling=deepcopy(first.sampling))
            first.sampling.logit_bias.update(options.logit_bias)
        if self.compiled_grammar:
            grammar = Grammar(
                source=self.compiled_grammar.source,
                compile_seconds=self.compiled_grammar.compile_seconds,
                jump_forward=self.jump_forward,
                min_tokens=options.min_tokens,
                ignore_eos=options.ignore_eos,
            )
            first = replace(first, grammar=grammar)
        samples = [self.turn.reserve(first) if self.turn else first]
        for index in range(1, options.n):
            sampling = deepcopy(first.sampling)
            sampling.sample_index = index
            samples.append(replace(samples[0], sampling=sampling, prompt_logprobs_start=0))
        if make_forcer := self.make_forcer:
            return [replace(sample, forcer=make_forcer()) for sample in samples]
        return samples
