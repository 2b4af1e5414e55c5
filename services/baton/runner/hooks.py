"""The interface through which an optional feature takes part in the model runner's steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from baton.cache.pool import Ints
from baton.cache.spec import KVCacheGroup
from baton.kernels.interface import ForwardBatch, KernelBackend, KVPool
from baton.runner.request_states import InputSpan
from baton.runner.verification import ChainLayout

# Returns a hook's part of `StepResult.stats`. It is called once the step has finished.
PendingStats = Callable[[], Mapping[str, Sequence[int]]]


class RunnerHook(Protocol):
    """A feature's work around each forward pass. A hook belongs to one `ModelRunner`.

    Except for `on_pages_written`, its methods are called on the stream of the steps. They should
    queue their work there and not wait for the device.
    """

    def create_pool(
        self, backend: KernelBackend, index: int, kv_group: KVCacheGroup, num_pages: int
    ) -> KVPool | None:
        """Returns the hook's own pool for KV cache group `index`, or None for the usual one."""

    def chain_layout(self) -> ChainLayout:
        """Returns how the hook needs drafts to be laid out in the spans that it is given."""

    def on_pages_written(self, index: int, pages: Ints) -> None:
        """Is told of pages that a transfer or a host load fills. Any thread may call it."""

    def before_forward(self, batch: ForwardBatch, spans: Sequence[InputSpan]) -> ForwardBatch:
        """Returns the batch to run. It may read any layer of the spans' KV."""

    def after_forward(self, spans: Sequence[InputSpan]) -> PendingStats:
        """Is called once the forward pass and the sampling have been queued."""
