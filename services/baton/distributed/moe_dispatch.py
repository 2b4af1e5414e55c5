"""Expert parallelism: dispatches tokens to the ranks that hold experts, and combines the results.

A rank's EP group consists of the ranks with the same TP rank in every DP group. The TP ranks of a
DP group all have the same tokens, so together their EP groups reach every expert, and the usual
all-reduce after the layer completes the sum.

Every token is sent to every rank of the EP group, wherever it is routed. The shapes are therefore
known before the step begins, and no imbalance between experts can overflow a buffer.

A draft model may share its experts too, and each DP group decides alone how many passes it makes.
So a group announces each of its forward passes, and says whether it is a draft pass. While any
group announces one, the others take part in it without tokens, and then announce theirs again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

# Newer versions of torch deprecate `all_gather_into_tensor` in favor of `all_gather_single`.
all_gather_into = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
_MAX_SHARED_VALUES = 12  # every announcement has room for this many


class MoELayer(Protocol):
    """What the dispatcher needs to know about the layer that it serves."""

    @property
    def only_logits_rows(self) -> bool:
        """Whether the layer computes only the tokens whose logits are needed."""


class RoutedTokens(NamedTuple):
    """Hidden states, with the experts that the router chose for them."""

    x: Tensor  # [tokens, hidden]
    topk_ids: Tensor  # [tokens, top_k]: global expert ids, or -1 for a padding token
    topk_weights: Tensor  # [tokens, top_k]


@dataclass(frozen=True)
class DPStepShape:
    """The batch sizes of all DP groups in the current forward pass, indexed by DP rank."""

    num_tokens: Sequence[int]
    num_output_tokens: Sequence[int]  # the tokens in the layers that are `only_logits_rows`
    is_decode: bool  # true if every group's batch is a pure decode batch
    is_draft: bool = False  # whether the pass is the draft model's


@dataclass(frozen=True)
class EPGroup:
    """The ranks that exchange tokens. All of them must make the same calls in the same order."""

    rank: int
    size: int
    device_group: ProcessGroup | None
    # Batch sizes are exchanged on the host, so that this need not wait for the previous step.
    cpu_group: ProcessGroup | None

    def all_gather(self, values: Sequence[int]) -> list[list[int]]:
        """Returns the `values` of every rank."""
        gathered = torch.empty(self.size * len(values), dtype=torch.int64)
        all_gather_into(gathered, torch.tensor(values), self.cpu_group)
        return gathered.view(self.size, -1).tolist()

    def all_to_all(self, x: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        """Sends `send[i]` rows of `x` to rank i, and receives `receive[i]` rows from it."""
        received = x.new_empty(sum(receive), x.shape[1])
        distributed.all_to_all_single(received, x, list(receive), list(send), self.device_group)
        return received


class MoEDispatcher:
    """Moves tokens between ranks around a MoE layer: `dispatch` before it, and `combine` after.

    A worker with one DP group has no `ep_group`, and its tokens stay where they are.
    """

    def __init__(
        self, local_experts: range, device: torch.device, ep_group: EPGroup | None = None
    ) -> None:
        self.local_experts = local_experts
        self.ep_group = ep_group
        self.dp_size = ep_group.size if ep_group else 1
        self.step_shape = DPStepShape((), (), False)
        self.shared_values: Sequence[Sequence[int]] = ()  # of each group, in the latest step
        # The number of tokens that were routed to each local expert, summed over all layers.
        self.expert_load = torch.zeros(len(local_experts), dtype=torch.int64, device=device)

    def sync_step_shape(
        self, num_tokens: int, num_outputs: int, is_decode: bool, shared_values: Sequence[int] = ()
    ) -> DPStepShape:
        """Announces a pass of the target model. An idle DP group passes 0 tokens.

        If the result `is_draft`, the caller must run an idle draft pass, and then call this again.
        """
        return self._exchange([False, num_tokens, num_outputs, is_decode], shared_values)

    def sync_draft_shape(self, num_tokens: int, num_outputs: int, is_decode: bool) -> None:
        """Announces a pass of a draft model, all of whose MoE layers are `only_logits_rows`.

        A pass that only writes KV therefore reaches no expert, and needs no other group.
        """
        if num_outputs:
            self._exchange([True, num_tokens, num_outputs, is_decode], ())
        else:
            self.step_shape = DPStepShape([num_tokens] * self.dp_size, [0] * self.dp_size, False)

    def pad_step_shape(self, size: int, num_outputs: int | None = None) -> None:
        """Records that every DP group pads its step to `size` tokens, for a CUDA graph.

        By default, the layers that are `only_logits_rows` have all of these tokens too.
        """
        num_outputs = size if num_outputs is None else num_outputs
        self.step_shape = DPStepShape([size] * self.dp_size, [num_outputs] * self.dp_size, True)

    def dispatch(self, local: RoutedTokens, layer: MoELayer) -> RoutedTokens:
        """Returns the tokens of all DP groups, concatenated in the order of their DP ranks."""
        counts = self._token_counts(layer)
        if not (self.ep_group and any(counts)):
            return local
        assert len(local.x) == counts[self.ep_group.rank], "the batch is not the one announced"
        # The three tensors are packed side by side as bytes, so that one collective moves them.
        as_bytes = [tensor.view(torch.uint8) for tensor in local]
        packed = torch.cat(as_bytes, 1).repeat(self.dp_size, 1)
        received = self.ep_group.all_to_all(packed, [len(local.x)] * self.dp_size, counts)
        parts = torch.split(received, [tensor.shape[1] for tensor in as_bytes], 1)
        return RoutedTokens._make(
            part.clone(memory_format=torch.contiguous_format).view(tensor.dtype)
            for part, tensor in zip(parts, local, strict=True)
        )

    def to_local_ids(self, topk_ids: Tensor) -> Tensor:
        """Maps global expert ids to local ones, or to -1, and adds them to `expert_load`."""
        local_ids = topk_ids - self.local_experts.start
        is_local = (local_ids >= 0) & (local_ids < len(self.local_experts))
        self.expert_load += torch.bincount(local_ids[is_local], minlength=len(self.local_experts))
        return local_ids.masked_fill(~is_local, -1)

    def combine(self, outputs: Tensor, layer: MoELayer, residual: Tensor | None) -> Tensor:
        """Returns `residual` plus the sum of all ranks' expert outputs for this group's tokens.

        `outputs` has a row for each token that `dispatch` returned.
        """
        if self.ep_group and any(counts := self._token_counts(layer)):
            count = counts[self.ep_group.rank]
            parts = self.ep_group.all_to_all(outputs.contiguous(), counts, [count] * self.dp_size)
            outputs = parts.view(self.dp_size, count, parts.shape[1]).sum(0)
        return outputs if residual is None else outputs.add_(residual)

    def _exchange(self, announcement: Sequence[int], shared_values: Sequence[int]) -> DPStepShape:
        assert len(shared_values) <= _MAX_SHARED_VALUES
        padding = [0] * (_MAX_SHARED_VALUES - len(shared_values))
        local = [*announcement, *shared_values, *padding]
        gathered = self.ep_group.all_gather(local) if self.ep_group else [local]
        is_draft = any(row[0] for row in gathered)
        sizes = [row[1:4] if row[0] == is_draft else [0, 0, True] for row in gathered]
        tokens, outputs, decodes = zip(*sizes, strict=True)
        self.step_shape = DPStepShape(tokens, outputs, all(decodes), is_draft)
        if not is_draft:
            self.shared_values = [row[4 : 4 + len(shared_values)] for row in gathered]
        return self.step_shape

    def _token_counts(self, layer: MoELayer) -> Sequence[int]:
        shape = self.step_shape
        return shape.num_output_tokens if layer.only_logits_rows else shape.num_tokens
