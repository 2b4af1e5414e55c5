"""Turns `ParsedRequest`s into `TokenizedRequest`s, which are ready to be sent to the workers."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from baton_router.errors import ContextLengthError
from baton_router.input import validation
from baton_router.input.chat_template import join_text_parts
from baton_router.input.grammar.compiler import GrammarCompiler
from baton_router.input.grammar.spec import Constraint, GrammarBuilder
from baton_router.input.output_grammar import output_grammar
from baton_router.input.request import ChatPrompt, ParsedRequest, Prompt
from baton_router.input.sampling_defaults import SamplingDefaults
from baton_router.input.template_adapter import ChatTemplateAdapter
from baton_router.input.text_pool import PARSE_SPEEDUP, TextThreadPool
from baton_router.input.tokenized_request import TokenizedRequest
from baton_router.input.tokenizer import ModelTokenizer
from baton_router.output.output_format import OutputLayout
from baton_router.output.reasoning import ReasoningState
from baton_router.output.schema_check import find_checked_schemas
from baton_router.output.thinking_budget import ThinkingBudget
from baton_router.routing.interface import WorkerLimits
from baton_router.sessions.history import Tokens
from baton_router.sessions.manager import SessionTurn
from baton_router.sessions.next_turn import render_next_turn

# Text up to this length is always tokenized whole, so that an error can give its exact length.
_ALWAYS_TOKENIZED_CHARS = 512 << 10
_MIN_PREFIX_CHARS = 32 << 10  # Of longer text, a prefix of at least this length is tried first.
_NUM_TAIL_TOKENS = 32  # enough to hold a marker of the reasoning at the end of a prompt
_COST_PER_PROMPT = 256  # to validate one prompt, in the `TextThreadPool`'s unit of characters

Turns = Sequence[SessionTurn | None]  # each prompt's session turn, if it has one


@dataclass(frozen=True, kw_only=True)
class InputProcessor:
    """Validates requests, renders their chat templates, tokenizes them and compiles grammars."""

    tokenizer: ModelTokenizer
    template_adapter: ChatTemplateAdapter
    grammar_compiler: GrammarCompiler
    sampling_defaults: SamplingDefaults
    jump_forward: bool  # whether tokens that a grammar forces may be appended without sampling
    pool: TextThreadPool = field(default_factory=TextThreadPool)

    async def process(
        self, requests: Sequence[ParsedRequest], turns: Turns, limits: WorkerLimits, caller: str
    ) -> list[TokenizedRequest]:
        """Processes the prompts of one API call."""
        first = requests[0]
        # A prompt of token ids only has to be validated, which is far cheaper than tokenizing.
        cost = first.body_bytes // (PARSE_SPEEDUP if isinstance(first.prompt, list) else 1)

        def tokenize_all() -> list[TokenizedRequest]:
            validation.check_total_grammar_size(requests)
            return [self._tokenize(*pair, limits) for pair in zip(requests, turns, strict=True)]

        prompts = await self.pool.run(cost + _COST_PER_PROMPT * (len(requests) - 1), tokenize_all)
        for count, prompt in enumerate(prompts, 1):
            if spec := prompt.grammar_spec:
                compiled = await self.grammar_compiler.compile(spec, limits, caller=caller)
                prompt.set_grammar(compiled, limits.eos_tokens, jump_forward=self.jump_forward)
                check = partial(self.grammar_compiler.check, limits=limits, caller=caller)
                prompt.checked_schemas = find_checked_schemas(
                    spec, compiled.checked, prompt.layout, check
                )
                if count % 64 == 0:  # `compile` does not yield when its result is cached.
                    await asyncio.sleep(0)
        return prompts

    def render_chat(self, chat: ChatPrompt, history: Tokens | None = None) -> str:
        """Returns a chat's prompt text. In a session, this is the text that follows `history`."""
        validation.check_chat(chat)
        if history is None or not len(history):
            return self.template_adapter.render(chat)
        last_token = self.tokenizer.special_texts.get(int(history[-1]), "")
        return render_next_turn(chat, self.template_adapter.render, last_token)

    async def close(self) -> None:
        self.pool.close()
        await self.grammar_compiler.close()

    def _tokenize(
        self, request: ParsedRequest, turn: SessionTurn | None, limits: WorkerLimits
    ) -> TokenizedRequest:
        """Does all the work for one prompt except compiling its grammar. It may run on a thread."""
        validation.check_options(request, limits)
        tokenizer, prompt, param = self.tokenizer, request.prompt, request.param_name("prompt")
        history = turn.prefix if turn else None
        has_history = history is not None and len(history) > 0
        if isinstance(prompt, ChatPrompt):
            tokens = self._encode(self.render_chat(prompt, history), False, param, limits)
        elif isinstance(prompt, str):
            add_special_tokens = request.add_special_tokens and not has_history
            tokens = self._encode(prompt, add_special_tokens, param, limits)
        else:
            tokens = prompt
        if has_history:
            tokens = tokenizer.without_bos(tokens)
        gen_request = validation.make_generation_request(
            request, tokens, limits, self.sampling_defaults, history
        )

        constraint, spec, echo = validation.get_constraint(request), None, None
        layout = self._output_layout(prompt, gen_request.tokens, constraint)
        if layout.tools or constraint:
            spec = output_grammar(GrammarBuilder(tokenizer.markers), layout, constraint)
        if layout.stop_marker and not (spec or request.options.ignore_eos):
            # Not every checkpoint lists this token among those that end a turn.
            gen_request.sampling.stop_tokens.extend(
                {*tokenizer.markers.find(layout.stop_marker).values()}
                - {*gen_request.sampling.stop_tokens}
            )
        if request.echo and isinstance(prompt, str) and not has_history:
            echo = prompt
        elif request.echo:
            skip_special_tokens = request.options.skip_special_tokens
            echo = tokenizer.decode(gen_request.tokens.tolist(), skip_special_tokens)
        return TokenizedRequest(
            parsed=request,
            gen_request=gen_request,
            turn=turn,
            layout=layout,
            grammar_spec=spec,
            echo=echo,
            make_forcer=self._thinking_budget(prompt, layout),
        )

    def _output_layout(
        self, prompt: Prompt, tokens: Tokens, constraint: Constraint | None
    ) -> OutputLayout:
        """Finds out from the prompt's end whether the output may have reasoning."""
        output_format = self.template_adapter.output_format
        chat = prompt if isinstance(prompt, ChatPrompt) else None
        if tools := chat.tool_config if chat else None:
            output_format.check_tools(tools)
        if not (reasoning := output_format.reasoning) or not (chat or constraint):
            state = ReasoningState.OFF
        elif (
            chat
            and chat.continue_final_message
            and (prefill := join_text_parts(chat.messages[-1]["content"]))
        ):
            state = reasoning.state_inside(prefill)
        else:
            tail = self.tokenizer.decode(tokens[-_NUM_TAIL_TOKENS:].tolist(), False)
            state = reasoning.state_after(tail, is_new_turn=chat is not None)
        return OutputLayout(output_format, state, tools, has_constraint=constraint is not None)

    def _thinking_budget(
        self, prompt: Prompt, layout: OutputLayout
    ) -> Callable[[], ThinkingBudget] | None:
        """Returns what makes each sample's `ThinkingBudget`, if the request has one to enforce."""
        budget = prompt.reasoning.token_budget if isinstance(prompt, ChatPrompt) else None
        if budget is None or not layout.reasoning:
            return None
        closing = self.tokenizer.encode_markup(layout.reasoning_closing)
        return partial(ThinkingBudget, layout, self.tokenizer.token_bytes, budget, closing)

    def _encode(self, text: str, add_special: bool, param: str, limits: WorkerLimits) -> list[int]:
        # Megabytes of text take seconds to tokenize. Try prefixes of doubling length first, and
        # reject the prompt as soon as a prefix is far beyond the context length.
        num_chars = max(_MIN_PREFIX_CHARS, 4 * limits.context_length)
        while len(text) > max(_ALWAYS_TOKENIZED_CHARS, 2 * num_chars):
            count = len(self.tokenizer.encode(text[:num_chars], add_special))
            if count > 1.5 * limits.context_length:
                detail = (
                    f"The first {num_chars} of the prompt's {len(text)} characters are already "
                    f"{count} tokens. Shorten the prompt."
                )
                raise ContextLengthError(param, limits.context_length, count, detail)
            num_chars *= 2
        return self.tokenizer.encode(text, add_special) if text else []
