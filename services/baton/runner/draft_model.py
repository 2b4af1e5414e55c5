"""The interface through which a draft model takes part in the model runner's steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.distributed.collectives import Collectives
from baton.kernels.interface import BatchLimits, KernelBackend, KVPool
from baton.kernels.sampling import Sampler
from baton.models.layers.decoder import HiddenStateTap
from baton.runner.request_states import InputSpan
from baton.runner.sampling import SamplingState


@dataclass(frozen=True, kw_only=True)
class DraftContext:
    """The parts of a `ModelRunner` that its draft model uses."""

    backend: KernelBackend
    limits: BatchLimits
    collectives: Collectives | None
    vocab_size: int  # of the target model
    groups: Sequence[KVCacheGroup]  # the drafter's own, which come after the target model's
    pools: Sequence[KVPool]  # one for each of `groups`
    sampling_state: SamplingState
    sampler: Sampler
    # By `req_index`: the latest token that the target model has sampled. `sample_drafts` may
    # overwrite those of its spans, because the step samples them anew.
    last_sampled: Tensor


@dataclass(frozen=True)
class SampledDrafts:
    """The drafts of one step."""

    tokens: Mapping[int, Sequence[int]]  # by `req_index`; a request may be left out
    num_passes: int = 0  # the draft model's forward passes


class DraftModel(Protocol):
    """The part of a drafter that runs on the device. Every TP rank must arrive at the same drafts.

    Its methods are called on the stream of the steps. It must not read the rows of a request's
    `missing_draft_kv` before it has written them.
    """

    @property
    def tap(self) -> HiddenStateTap | None:
        """What it takes from each forward pass of the target model, if anything."""

    def sample_drafts(self, spans: Sequence[InputSpan]) -> SampledDrafts:
        """Samples up to `drafts.max_tokens` tokens after each span that has `drafts`.

        It is called before the target model's forward pass, with all of the step's spans, whose
        tokens are all on the host. It may overwrite their `tokens` from their ends on.
        """

    def run_idle(self) -> None:
        """Runs this rank's experts for a draft pass of other DP groups, if it shares any."""

    def after_step(self, spans: Sequence[InputSpan], first_rows: Sequence[int]) -> list[range]:
        """Is called once any step has queued its sampling, and should not wait for the device.

        Each span includes its accepted drafts, and starts at its row in the target model's batch.
        The result is `StepResult.draft_kv`.
        """


DraftModelFactory = Callable[[DraftContext], DraftModel]
