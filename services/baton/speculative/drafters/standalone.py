"""`STANDALONE`: drafts with a smaller language model that has the same vocabulary.

The draft model computes each prompt along with the target model. While a request decodes without
drafts, the draft model skips it, and catches up when the request next has some.
"""

from collections.abc import Sequence

from torch import Tensor

from baton.models.config import parse_config, read_model_config
from baton.models.families import find_family
from baton.models.layers.decoder import DecoderModel
from baton.runner.draft_model import DraftContext, SampledDrafts
from baton.runner.request_states import InputSpan
from baton.speculative.acceptance import AcceptanceProposer
from baton.speculative.draft_runner import Chain, DraftRunner
from baton.speculative.drafters import DraftModelSpec, TargetCheckpoint, check_vocab_size
from baton.speculative.drafters.eagle3 import is_head
from baton_common.checkpoint import locate_draft_checkpoint
from baton_common.errors import StartupError
from baton_common.settings import WorkerSettings
from baton_common.tokenizer import vocabulary_mismatch

_MAX_CATCH_UP_TOKENS = 256  # in one step
_MAX_VOCABULARY_MISMATCH = 0.01  # Related models may rename their reserved tokens.

create_proposer = AcceptanceProposer


def find_model(settings: WorkerSettings, target: TargetCheckpoint) -> DraftModelSpec[DecoderModel]:
    path = settings.speculative_draft_model_path
    assert path
    folder = locate_draft_checkpoint(settings)
    if is_head(raw_config := read_model_config(folder)):
        raise StartupError("it is a head, not a language model. Use --speculative-algorithm EAGLE3")
    family = find_family(raw_config)
    config = parse_config(raw_config, family.DEFAULTS, settings.kv_cache_dtype)
    check_vocab_size(config, target.config)
    if (share := vocabulary_mismatch(folder, target.folder)) > _MAX_VOCABULARY_MISMATCH:
        raise StartupError(
            f"{share:.0%} of its token ids mean other tokens to the model. Choose a draft model "
            "with the same tokenizer, or --speculative-algorithm NGRAM"
        )
    return DraftModelSpec(
        folder=folder,
        model_path=path,
        config=config,
        build=lambda weights, _: family.build(config, weights),
        create=StandaloneDraftModel,
    )


class StandaloneDraftModel:
    """The `DraftModel` of a whole language model."""

    tap = None

    def __init__(self, model: DecoderModel, context: DraftContext) -> None:
        self._runner = DraftRunner(
            lambda ops: model.forward(ops, context.pools),
            context,
            vocab_size=model.config.vocab_size,
        )
        limits = context.limits
        self._max_catch_up = min(_MAX_CATCH_UP_TOKENS, limits.max_num_tokens - limits.max_num_spans)
        self._ends = [0] * limits.max_num_spans  # by `req_index`: up to where it has KV

    def sample_drafts(self, spans: Sequence[InputSpan]) -> SampledDrafts:
        self._start_new_requests(spans)
        ready, budget = [], self._max_catch_up
        for span in spans:
            if not span.drafts:
                continue
            # The last draft of a fully accepted chain is always missing, and needs no budget.
            num_missing = max(0, span.start - self._ends[span.req_index] - 1)
            if num_missing <= budget:
                ready.append(span)
            elif budget:
                start = self._ends[span.req_index]
                self._runner.run([self._advance(span, start + budget, samples=False)])
            budget = max(0, budget - num_missing)
        return self._runner.sample_chains(ready, self._extend)

    def run_idle(self) -> None:
        self._runner.run_idle()

    def after_step(self, spans: Sequence[InputSpan], first_rows: Sequence[int]) -> None:
        self._runner.after_step()
        self._start_new_requests([span for span in spans if not span.drafts])
        chunks = []
        for span in spans:
            end = self._ends[span.req_index]
            if span.drafts:
                self._ends[span.req_index] = min(end, span.end)
            elif end == span.start and (span.is_first or end < span.output_start):
                chunks.append(self._advance(span, span.end, samples=False))
        if chunks:
            self._runner.run(chunks)

    def _start_new_requests(self, spans: Sequence[InputSpan]) -> None:
        for span in spans:
            if span.is_first:
                self._ends[span.req_index] = span.start

    def _extend(self, chains: Sequence[Chain]) -> Tensor:
        return self._runner.run([self._advance(c.span, c.end, samples=True) for c in chains])

    def _advance(self, span: InputSpan, end: int, *, samples: bool) -> InputSpan:
        """Returns the span that brings the request's KV up to `end`."""
        start, self._ends[span.req_index] = self._ends[span.req_index], end
        return self._runner.own_span(span, start, end, samples=samples)
