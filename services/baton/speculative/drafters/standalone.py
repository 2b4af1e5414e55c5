"""`STANDALONE`: drafts with a smaller language model that has the same vocabulary.

The draft model has KV of its own, and `catch_up.py` decides when it computes which positions.
"""

from collections.abc import Sequence

from torch import Tensor

from baton.models.config import parse_config, read_model_config
from baton.models.families import find_family
from baton.models.layers.decoder import DecoderModel
from baton.runner.draft_model import DraftContext, SampledDrafts
from baton.runner.request_states import InputSpan
from baton.speculative.acceptance import AcceptanceProposer
from baton.speculative.catch_up import CatchUpTracker, DraftChunk
from baton.speculative.draft_runner import Chain, DraftRunner
from baton.speculative.drafters import DraftModelSpec, TargetCheckpoint, check_vocab_size
from baton.speculative.drafters.eagle3 import is_head
from baton_common.checkpoint import locate_draft_checkpoint
from baton_common.errors import StartupError
from baton_common.settings import WorkerSettings
from baton_common.tokenizer import vocabulary_mismatch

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
        self._tracker = CatchUpTracker(context.limits.max_num_tokens, context.limits.max_num_spans)

    def sample_drafts(self, spans: Sequence[InputSpan]) -> SampledDrafts:
        chunks, ready = self._tracker.before_drafts(spans)
        self._compute(chunks)
        return self._runner.sample_chains(ready, self._extend)

    def run_idle(self) -> None:
        self._runner.run_idle()

    def after_step(self, spans: Sequence[InputSpan], first_rows: Sequence[int]) -> list[range]:
        self._runner.after_step()
        self._compute(self._tracker.after_step(spans))
        return self._tracker.computed(spans)

    def _compute(self, chunks: Sequence[DraftChunk]) -> None:
        for batch in self._tracker.split_into_passes(chunks):
            self._runner.run([self._own_span(*chunk, samples=False) for chunk in batch])

    def _extend(self, chains: Sequence[Chain]) -> Tensor:
        chunks = [(chain.span, self._tracker.advance(chain.span, chain.end)) for chain in chains]
        return self._runner.run([self._own_span(*chunk, samples=True) for chunk in chunks])

    def _own_span(self, span: InputSpan, positions: range, *, samples: bool) -> InputSpan:
        return self._runner.own_span(span, positions.start, positions.stop, samples=samples)
