"""Expert parallelism: dispatches tokens to the ranks that hold experts, and combines the results.

A rank's EP group consists of the ranks with the same TP rank in every DP group. The TP ranks of a
DP group all have the same tokens, so together their EP groups reach every expert, and the usual
all-reduce after the layer completes the sum.

A `TokenExchange` moves the tokens. `BroadcastExchange` sends each to every rank of the EP group,
and `RoutedExchange` only to the ranks that hold its experts. Neither has a capacity that an
imbalance between experts could exceed, and both add a token's results in a fixed order.

A draft model may share its experts too, and each DP group decides alone how many passes it makes.
So a group announces each of its forward passes, and says whether it is a draft pass. While any
group announces one, the others take part in it without tokens, and then announce theirs again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

# Newer versions of torch deprecate `all_gather_into_tensor` in favor of `all_gather_single`.
all_gather_into = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
_MAX_SHARED_VALUES = 12  # every announcement has room for this many
# On a CPU, a step with fewer tokens in all groups gains less from the routes than they cost.
MIN_ROUTED_TOKENS = 128

# Keeps a call out of the CUDA graph that is being captured. See `GraphCapturer.run_eagerly`.
RunEagerly = Callable[[Callable[[], object]], None]


def run_now(call: Callable[[], object]) -> None:
    """Is the `RunEagerly` for work that no graph captures."""
    call()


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
    tp_size: int = field(default=1, kw_only=True)  # the distance between its members' global ranks
    spans_nodes: bool = field(default=False, kw_only=True)

    def all_gather(self, values: Sequence[int]) -> list[list[int]]:
        """Returns the `values` of every rank."""
        gathered = torch.empty(self.size * len(values), dtype=torch.int64)
        all_gather_into(gathered, torch.tensor(values), self.cpu_group)
        return gathered.view(self.size, -1).tolist()

    def all_to_all(
        self, x: Tensor, send: Sequence[int], receive: Sequence[int], out: Tensor
    ) -> None:
        """Sends `send[i]` rows of `x` to rank i, and gets `receive[i]` rows of `out` from it."""
        distributed.all_to_all_single(out, x, list(receive), list(send), self.device_group)

    def gather_rows(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        """Concatenates the ranks' `x`, of which rank i's has `counts[i]` rows."""
        out = x.new_empty(sum(counts), x.shape[1])
        self.all_to_all(x.repeat(self.size, 1), [len(x)] * self.size, counts, out)
        return out

    def expert_owners(self, topk_ids: Tensor, local_experts: range) -> Tensor:
        """Returns the rank that holds each expert, or -1 for padding and other EP groups' ones."""
        global_rank = topk_ids // len(local_experts)
        tp_rank = local_experts.start // len(local_experts) % self.tp_size
        return torch.where(global_rank % self.tp_size == tp_rank, global_rank // self.tp_size, -1)

    def is_sparse(self, top_k: int) -> bool:
        """Whether a token's experts are on at most half of the worker's ranks."""
        return 2 * top_k <= self.size * self.tp_size


class Dispatched(NamedTuple):
    """The tokens that a rank has received, and the way back for their results."""

    tokens: RoutedTokens  # they may name other ranks' experts too
    # Takes a result for each of these tokens, and returns the sums for the rank's own tokens.
    combine: Callable[[Tensor], Tensor]


class TokenExchange(Protocol):
    """Moves tokens to the ranks of an EP group that hold their experts, and the results back."""

    def dispatch(
        self, local: RoutedTokens, counts: Sequence[int], run_eagerly: RunEagerly | None = None
    ) -> Dispatched:
        """Sends this rank's tokens. Rank i has `counts[i]` of them, and some rank has at least one.

        With `run_eagerly`, a CUDA graph can capture the exchange. The result then has `sum(counts)`
        rows, and those that are not needed have only ids of -1 and any values.
        """


@dataclass(frozen=True)
class BroadcastExchange:
    """Sends every token to every rank. No size depends on the routes, so the host never waits."""

    group: EPGroup

    def dispatch(
        self, local: RoutedTokens, counts: Sequence[int], run_eagerly: RunEagerly | None = None
    ) -> Dispatched:
        group, (count, width) = self.group, local.x.shape

        def combine(outputs: Tensor) -> Tensor:
            parts = outputs.new_empty(group.size * count, width)
            group.all_to_all(outputs.contiguous(), counts, [count] * group.size, parts)
            return parts.view(group.size, count, width).sum(0)

        received = _unpack(group.gather_rows(_pack(local), counts), like=local)
        return Dispatched(RoutedTokens._make(received), combine)


class RoutedExchange:
    """Sends a token once to each rank that holds any of its experts.

    All ranks first get all routes, which are about a hundredth of a token's size. From them each
    rank works out what it will receive. The host then waits for those counts, and passes them to
    the two all-to-alls that move the hidden states. Only these two calls stay out of a CUDA graph.
    """

    def __init__(self, group: EPGroup, local_experts: range, device: torch.device) -> None:
        self._group, self._local_experts = group, local_experts
        self._ranks = torch.arange(group.size, device=device)
        # The eager calls of all layers share these tensors, which lie outside the graphs' memory.
        self._counts = torch.zeros(2, group.size, dtype=torch.int64, device=device)  # send, receive
        self._buffers: dict[str, Tensor] = {}

    def dispatch(
        self, local: RoutedTokens, counts: Sequence[int], run_eagerly: RunEagerly | None = None
    ) -> Dispatched:
        group, x, total = self._group, local.x, sum(counts)
        routes = self._receive_routes(local, counts)
        slots = self._plan_sends(local.topk_ids)
        sent, received = self._buffer("sent", slots.numel() + 1, x), self._buffer("got", total, x)
        sent[slots] = x
        send: list[int] = []
        receive: list[int] = []

        def send_tokens() -> None:
            send[:], receive[:] = self._counts.tolist()
            group.all_to_all(sent[: sum(send)], send, receive, received[: sum(receive)])

        def return_results() -> None:
            group.all_to_all(received[: sum(receive)], receive, send, sent[: sum(send)])

        def combine(outputs: Tensor) -> Tensor:
            received[: len(outputs)].copy_(outputs)
            run(return_results)
            sent[-1].zero_()
            return sent[slots].sum(0)

        run = run_eagerly or run_now
        run(send_tokens)
        size = total if run_eagerly else sum(receive)
        return Dispatched(RoutedTokens._make(each[:size] for each in (received, *routes)), combine)

    def _receive_routes(self, local: RoutedTokens, counts: Sequence[int]) -> list[Tensor]:
        """Returns the ids and weights of the tokens that will arrive, followed by padding."""
        group, total = self._group, sum(counts)
        ids, weights = local.topk_ids.int(), local.topk_weights
        own = ids.new_full((len(ids), 1), group.rank), ids, weights
        sources, ids, weights = _unpack(group.gather_rows(_pack(own), counts), like=own)
        is_mine = (ids // len(self._local_experts) == self._own_global_rank).any(1)
        self._counts[1].zero_().index_add_(0, sources.flatten(), is_mine.long())
        slots = _compact(is_mine, spare=total)
        own_ids = ids.new_full((total + 1, ids.shape[1]), -1).index_put_([slots], ids)
        own_weights = weights.new_zeros(own_ids.shape).index_put_([slots], weights)
        return [own_ids.to(local.topk_ids.dtype), own_weights]

    def _plan_sends(self, topk_ids: Tensor) -> Tensor:
        """Returns each token's rows in the send buffer, `[copies, tokens]`, in the order of ranks.

        A token that needs fewer copies has the buffer's spare last row for the others.
        """
        owners = self._group.expert_owners(topk_ids, self._local_experts)
        is_sent = (owners == self._ranks[:, None, None]).any(2)  # [ranks, tokens]
        self._counts[0].copy_(is_sent.sum(1))
        copies = min(self._group.size, topk_ids.shape[1])
        return _compact(is_sent, spare=copies * len(topk_ids)).sort(0).values[:copies]

    @property
    def _own_global_rank(self) -> int:
        return self._local_experts.start // len(self._local_experts)

    def _buffer(self, name: str, num_rows: int, like: Tensor) -> Tensor:
        """Returns rows of a buffer that grows as needed.

        A capture never grows it, because the same work has just run. A graph that has captured a
        smaller buffer keeps that one alive through its eager calls.
        """
        size = num_rows * like.shape[1] * like.itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = like.new_empty(size, dtype=torch.uint8)
        return self._buffers[name][:size].view(like.dtype).view(num_rows, like.shape[1])


def _compact(is_kept: Tensor, spare: int) -> Tensor:
    """Numbers the true elements consecutively, and gives all others the number `spare`."""
    return torch.where(is_kept, is_kept.flatten().cumsum(0).view_as(is_kept) - 1, spare)


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    """Puts the tensors' rows side by side as bytes, so that one collective moves them."""
    return torch.cat([each.view(torch.uint8) for each in tensors], 1)


def _unpack(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = torch.split(packed, [each.shape[1] * each.itemsize for each in like], 1)
    return [
        part.clone(memory_format=torch.contiguous_format).view(each.dtype)
        for part, each in zip(parts, like, strict=True)
    ]


class MoEDispatcher:
    """Agrees on each step's sizes with the other DP groups, and sends them each layer's tokens.

    A worker with one DP group has no `ep_group`, and its tokens stay where they are.
    """

    def __init__(
        self, local_experts: range, device: torch.device, ep_group: EPGroup | None = None
    ) -> None:
        self.local_experts = local_experts
        self.ep_group = ep_group
        self.dp_size = ep_group.size if ep_group else 1
        self.broadcast = BroadcastExchange(ep_group) if ep_group else None
        self.routed = RoutedExchange(ep_group, local_experts, device) if ep_group else None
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

    def dispatch(
        self,
        local: RoutedTokens,
        layer: MoELayer,
        exchange: TokenExchange | None = None,
        run_eagerly: RunEagerly | None = None,
    ) -> Dispatched:
        """Returns the tokens for this rank's experts. See `TokenExchange.dispatch`.

        By default, a large step's tokens follow their routes if that saves half of the bytes.
        """
        counts = self._token_counts(layer)
        if not (self.ep_group and any(counts)):
            return Dispatched(local, lambda outputs: outputs)
        assert len(local.x) == counts[self.ep_group.rank], "the batch is not the one announced"
        is_sparse = self.ep_group.is_sparse(top_k=local.topk_ids.shape[1])
        follows_routes = is_sparse and sum(counts) >= MIN_ROUTED_TOKENS
        exchange = exchange or (self.routed if follows_routes else self.broadcast)
        assert exchange
        return exchange.dispatch(local, counts, run_eagerly)

    def to_local_ids(self, topk_ids: Tensor) -> Tensor:
        """Maps global expert ids to local ones, or to -1, and adds them to `expert_load`."""
        local_ids = topk_ids - self.local_experts.start
        is_local = (local_ids >= 0) & (local_ids < len(self.local_experts))
        self.expert_load += torch.bincount(local_ids[is_local], minlength=len(self.local_experts))
        return local_ids.masked_fill(~is_local, -1)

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
