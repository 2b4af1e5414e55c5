"""A toy grammar: a hash of the output so far either forces one token or allows half of them."""

import asyncio
import zlib
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future
from dataclasses import replace
from random import Random

import numpy as np

from baton.cache.pool import Ints
from baton.engine.loop import MAX_MASK_WAIT_SECONDS
from baton.scheduler.events import MaskRequest, MaskResult, MasksReady
from baton.scheduler.request import GrammarMatcher, Request
from baton_common.grammar import GrammarError
from baton_proto.v1.worker_pb2 import Grammar
from baton_router.routing.interface import GenerationRequest
from baton_sim.device import STEP_SECONDS, VOCAB_SIZE

LATE_FRACTION = 0.03  # the fraction of masks that may take longer than any step waits


def allowed_tokens(output: Sequence[int]) -> int:
    """Returns a bitmask of the tokens that may follow `output`."""
    choice = zlib.crc32(bytes(output), 7)
    return 1 << (choice >> 8) % VOCAB_SIZE if choice & 1 else 0x5555_5555 << (choice >> 1 & 1)


def maybe_add_grammar(request: GenerationRequest, random: Random) -> GenerationRequest:
    """Gives a quarter of the requests the toy grammar, with its forced prefix as a router would."""
    if not request.max_tokens or random.random() < 0.75:
        return request
    grammar = Grammar(source="toy", jump_forward=random.random() < 0.8)
    matcher = _ToyMatcher(grammar.jump_forward, request.sampling.stop_tokens)
    forced_prefix = matcher.consume_forced(request.max_tokens - 1) if grammar.jump_forward else ()
    return replace(request, grammar=grammar, forced_prefix=tuple(forced_prefix))


class _ToyMatcher:
    """The `GrammarMatcher` of the toy grammar."""

    can_mask_drafts = True

    def __init__(self, jump_forward: bool, stops: Container[int]) -> None:
        self.jump_forward = jump_forward
        self.output: list[int] = []
        self._stops = stops

    def close(self) -> None:
        """Does nothing, so pending masks still arrive, which the scheduler must tolerate."""

    def mask(self) -> Ints:
        return np.array([allowed_tokens(self.output)], np.uint32).view(np.int32)

    def mask_drafts(self, drafts: Sequence[int]) -> Future[Sequence[Ints]]:
        """Sometimes it ends early, as if the masks had been late."""
        output, masks = list(self.output), []
        for token in drafts:
            if not allowed_tokens(output) >> token & 1 or zlib.crc32(bytes(output)) % 8 == 0:
                break
            output.append(token)
            masks.append(np.array([allowed_tokens(output)], np.uint32).view(np.int32))
        future: Future[Sequence[Ints]] = Future()
        future.set_result(masks)
        return future

    def accept_tokens(self, output: Ints) -> None:
        for token in output[len(self.output) :].tolist():
            if not allowed_tokens(self.output) >> token & 1:
                raise GrammarError(f"{token} may not follow {self.output}")
            self.output.append(token)

    def consume_forced(self, max_tokens: int) -> list[int]:
        start = len(self.output)
        while (
            len(self.output) - start < max_tokens
            and (mask := allowed_tokens(self.output)).bit_count() == 1
        ):
            if (token := mask.bit_length() - 1) in self._stops:
                break
            self.output.append(token)
        return self.output[start:]


class ToyGrammarBackend:
    """A `GrammarBackend` whose masks are sometimes slower than a step, and sometimes late."""

    def __init__(self, random: Random) -> None:
        self.late = 0  # how often the engine has stopped waiting for masks
        self.slow_share = LATE_FRACTION  # the fraction of results that are marked `is_slow`
        self._random = random

    async def create_matcher(
        self, request: Request, grammar: Grammar
    ) -> tuple[GrammarMatcher, Ints]:
        matcher = _ToyMatcher(grammar.jump_forward, request.stop_tokens)
        matcher.accept_tokens(request.output_tokens)
        await asyncio.sleep(self._typical_seconds())
        return matcher, matcher.mask()

    def submit(
        self, mask_requests: Sequence[MaskRequest], on_ready: Callable[[MasksReady], None]
    ) -> None:
        def work(mask_request: MaskRequest) -> None:
            matcher = mask_request.request.matcher
            assert isinstance(matcher, _ToyMatcher)
            matcher.accept_tokens(mask_request.output_tokens)
            limit = mask_request.max_forced_tokens
            forced = matcher.consume_forced(limit) if matcher.jump_forward else ()
            is_slow = self._random.random() < self.slow_share
            result = MaskResult(matcher.mask(), forced, is_slow=is_slow)
            on_ready(MasksReady([(mask_request.request, result)]))

        for each in mask_requests:
            asyncio.get_running_loop().call_later(self.seconds(each.request), work, each)

    def stop_waiting(self) -> None:
        """Only counts the event, because each result is delivered as soon as it is ready."""
        self.late += 1

    def seconds(self, request: Request) -> float:
        """Returns how long the request's next mask takes. Tests replace this method."""
        is_late = self._random.random() < LATE_FRACTION
        if is_late:
            return self._random.uniform(0, 2 * MAX_MASK_WAIT_SECONDS)
        return self._typical_seconds()

    def _typical_seconds(self) -> float:
        return STEP_SECONDS / 4 * self._random.lognormvariate(0, 1.2)
