"""Counts the bytes that expert parallelism exchanges, with DeepSeek V3's routing.

The ranks are threads, and the router's logits are random.
"""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import click
import torch
from torch import Tensor

from baton.distributed.moe_dispatch import EPGroup, MoEDispatcher, RoutedTokens
from baton.kernels.params import LocalExperts, MoERouting
from baton.kernels.reference.rowwise import route
from benchmarks.figures import Figure, benchmark_command

DEEPSEEK = MoERouting(256, top_k=8, scoring_func="sigmoid", num_expert_groups=8, topk_groups=4)
_TARGETS = {32: 3}  # by the number of DP groups


@dataclass(frozen=True)
class _CountingGroup(EPGroup):
    """An EP group of threads, which counts the bytes that each rank gets from the others."""

    barrier: threading.Barrier
    outboxes: list[Sequence[Tensor]]
    received_bytes: list[int]

    def all_to_all(
        self, x: Tensor, send: Sequence[int], receive: Sequence[int], out: Tensor
    ) -> None:
        self.outboxes[self.rank] = torch.split(x, list(send))
        self.barrier.wait()
        parts = [outbox[self.rank] for outbox in self.outboxes]
        out.copy_(torch.cat(parts))
        self.received_bytes[self.rank] += out.nbytes - parts[self.rank].nbytes
        self.barrier.wait()


def bytes_per_token(
    num_groups: int, num_tokens: int, hidden_size: int, *, broadcast: bool
) -> float:
    """Returns all that one layer sends between ranks in both directions, for each token.

    Without `broadcast`, the dispatcher chooses the exchange.
    """
    barrier, received_bytes = threading.Barrier(num_groups, timeout=120), [0] * num_groups
    outboxes: list[Sequence[Tensor]] = [()] * num_groups
    per_rank = DEEPSEEK.num_experts // num_groups

    def run(rank: int) -> None:
        group = _CountingGroup(rank, num_groups, None, None, barrier, outboxes, received_bytes)
        experts = range(rank * per_rank, (rank + 1) * per_rank)
        dispatcher = MoEDispatcher(experts, torch.device("cpu"), group)
        dispatcher.pad_step_shape(num_tokens)
        generator = torch.Generator().manual_seed(rank)
        logits = torch.randn(num_tokens, DEEPSEEK.num_experts, generator=generator)
        ids, weights = route(logits, torch.empty(0), DEEPSEEK)
        x = torch.zeros(num_tokens, hidden_size, dtype=torch.bfloat16)
        received, combine = dispatcher.dispatch(
            RoutedTokens(x, ids.int(), weights),
            LocalExperts(experts, hidden_size, only_logits_rows=False),
            dispatcher.broadcast if broadcast else None,
        )
        combine(received.x)

    with ThreadPoolExecutor(num_groups) as threads:
        list(threads.map(run, range(num_groups)))
    return sum(received_bytes) / (num_groups * num_tokens)


@benchmark_command
@click.option("--groups", default=(8, 16, 32, 64), multiple=True, help="The numbers of DP groups.")
@click.option("--tokens", default=256, help="The tokens of all groups together.")
def main(groups: Sequence[int], tokens: int) -> Iterator[Figure]:
    """Compares the bytes of one MoE layer with those of sending every token to every rank."""
    for size in groups:
        before, after = (
            bytes_per_token(size, -(-tokens // size), 7168, broadcast=each)
            for each in (True, False)
        )
        detail = f"{after / 1000:,.0f} kB for each token, against {before / 1000:,.0f}"
        yield Figure(f"fewer bytes at DEP {size}", before / after, "x", detail, _TARGETS.get(size))


if __name__ == "__main__":
    main()
