"""Expert parallelism: rows go to the ranks that hold their experts, and the results come back.

A rank's peers are the ranks of its TP index in every group. TP ranks have the same rows, so between
them they reach all experts, and their usual all-reduce completes the sum.

Each peer has room for every row of a step, whatever the routes. So the shapes are known before the
step, and no skew can overflow them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from baton.kernels.operands import Held

# Later versions of torch have the first name, and warn of the second.
gather_into = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


class Routed(NamedTuple):
    x: Tensor  # [rows, hidden]
    chosen: Tensor  # [rows, top_k]: among all of the model's experts, or -1 in a row of padding
    weights: Tensor  # [rows, top_k]


@dataclass(frozen=True)
class Round:
    """One step of every group."""

    rows: Sequence[int]
    outputs: Sequence[int]
    is_decode: bool  # in all of them


@dataclass(frozen=True)
class Peers:
    """Every one of them must make the same calls in the same order."""

    rank: int
    size: int
    devices: ProcessGroup | None
    hosts: ProcessGroup | None  # so that agreeing on a step does not wait for the last one

    def all_gather(self, values: Sequence[int]) -> list[list[int]]:
        found = torch.empty(self.size * len(values), dtype=torch.int64)
        gather_into(found, torch.tensor(values), self.hosts)
        return found.view(self.size, -1).tolist()

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """So many rows go to each peer, and come from each."""
        arrived = rows.new_empty(sum(received), rows.shape[1])
        distributed.all_to_all_single(arrived, rows, list(received), list(sent), self.devices)
        return arrived


class Dispatch:
    """A worker of one group has no `peers`, and its rows stay where they are."""

    def __init__(self, experts: range, device: torch.device, peers: Peers | None = None) -> None:
        self.experts = experts
        self.peers = peers
        self.groups = peers.size if peers else 1
        self.round = Round((), (), False)
        self.load = torch.zeros(len(experts), dtype=torch.int64, device=device)  # in all layers

    def agree(self, rows: int, outputs: int, is_decode: bool) -> Round:
        """Begins a step. A group with nothing to do has no rows."""
        own = [rows, outputs, int(is_decode)]
        *counts, decodes = zip(*self.peers.all_gather(own) if self.peers else [own], strict=True)
        self.round = Round(counts[0], counts[1], all(decodes))
        return self.round

    def pad(self, rows: int) -> None:
        """Every group pads this decode step to so many rows, as a graph needs."""
        self.round = Round([rows] * self.groups, [rows] * self.groups, True)

    def send(self, own: Routed, held: Held) -> Routed:
        """Returns the rows of all groups, one group after another."""
        counts = self._counts(held)
        if not (self.peers and any(counts)):
            return own
        assert len(own.x) == counts[self.peers.rank], "the groups agreed on another step"
        parts = [part.view(torch.uint8) for part in own]
        rows = torch.cat(parts, 1).repeat(self.groups, 1)
        arrived = self.peers.all_to_all(rows, [len(own.x)] * self.groups, counts)
        pieces = torch.split(arrived, [part.shape[1] for part in parts], 1)
        return Routed(
            *(
                piece.clone(memory_format=torch.contiguous_format).view(part.dtype)
                for piece, part in zip(pieces, own, strict=True)
            )
        )

    def claim(self, chosen: Tensor) -> Tensor:
        """Counts the choices of this rank's experts, and numbers them from 0. Others become -1."""
        own = chosen - self.experts.start
        is_own = (own >= 0) & (own < len(self.experts))
        self.load += torch.bincount(own[is_own], minlength=len(self.experts))
        return own.masked_fill(~is_own, -1)

    def collect(self, results: Tensor, held: Held, residual: Tensor | None) -> Tensor:
        """Takes a result for each row that `send` returned, and sums those of this group's rows."""
        if self.peers and any(counts := self._counts(held)):
            own = counts[self.peers.rank]
            parts = self.peers.all_to_all(results.contiguous(), counts, [own] * self.groups)
            results = parts.view(self.groups, own, held.hidden).sum(0)
        return results if residual is None else results.add_(residual)

    def _counts(self, held: Held) -> Sequence[int]:
        return self.round.outputs if held.has_output_rows else self.round.rows
