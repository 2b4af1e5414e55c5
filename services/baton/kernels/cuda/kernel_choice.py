"""Runs the trials of all operations that a model uses, and holds the kernels that won them."""

from dataclasses import dataclass, field

from baton.kernels.cuda.attention.indexer import IndexerKernels
from baton.kernels.cuda.attention.indexer_trial import choose_indexers
from baton.kernels.cuda.attention.kv_write_trial import check_kv_writes
from baton.kernels.cuda.attention.latent_trial import LatentKernels, choose_latent_attention
from baton.kernels.cuda.attention.paged_choice import ChosenAttention, choose_attention
from baton.kernels.cuda.attention.unabsorbed_mla import UnabsorbedMLA
from baton.kernels.cuda.attention.unabsorbed_trial import choose_unabsorbed_mla
from baton.kernels.cuda.comm.all_reduce import FusedAllReduce, choose_all_reduce
from baton.kernels.cuda.comm.token_exchange import ExchangeBySize, choose_token_exchange
from baton.kernels.cuda.hisparse.trials import check_swap_in
from baton.kernels.cuda.kv_cache.pool_trials import check_pools
from baton.kernels.cuda.kv_cache.write_trials import check_cache_writes
from baton.kernels.cuda.linear_choice import choose_linear
from baton.kernels.cuda.moe.expert_trial import choose_experts
from baton.kernels.cuda.moe.routing_trial import check_routing
from baton.kernels.cuda.recurrent.trials import (
    ScanKernel,
    check_recurrent_layers,
    choose_gated_delta,
)
from baton.kernels.cuda.rowwise_trials import check_rowwise_kernels
from baton.kernels.cuda.trials.context import TrialContext


@dataclass(frozen=True)
class ChosenKernels:
    """The kernels that `CudaOps` calls. A matmul's kernel is kept with its weight instead."""

    attention: ChosenAttention = field(default_factory=ChosenAttention)
    gated_delta: dict[int, ScanKernel] = field(default_factory=dict)  # by KV group
    indexers: dict[int, IndexerKernels] = field(default_factory=dict)  # by KV group
    all_reduce: FusedAllReduce | None = None  # None means NCCL's
    token_exchange: ExchangeBySize | None = None
    latent_attention: LatentKernels = field(default_factory=LatentKernels)
    unabsorbed_mla: dict[int, UnabsorbedMLA] = field(default_factory=dict)  # by KV group


def choose_kernels(context: TrialContext) -> ChosenKernels:
    """Runs the trials in a fixed order. All ranks of a worker must call it together."""
    check_rowwise_kernels(context)
    choose_linear(context)
    check_routing(context)
    choose_experts(context)
    check_kv_writes(context)
    check_cache_writes(context)
    check_pools(context)
    check_swap_in(context)
    check_recurrent_layers(context)
    attention = choose_attention(context)
    return ChosenKernels(
        attention=attention,
        gated_delta=choose_gated_delta(context),
        all_reduce=choose_all_reduce(context),
        token_exchange=choose_token_exchange(context),
        indexers=choose_indexers(context),
        latent_attention=choose_latent_attention(context),
        unabsorbed_mla=choose_unabsorbed_mla(context, attention.backends),
    )
