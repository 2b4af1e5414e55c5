"""Records a forward pass once, and replays it for each batch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from baton.kernels.cpu.ops import collectives as collective_ops
from baton.kernels.cpu.ops.attention import record as attention_ops
from baton.kernels.cpu.ops.latent import record as latent_ops
from baton.kernels.cpu.ops.linear import record as linear_ops
from baton.kernels.cpu.ops.moe import record as moe_ops
from baton.kernels.cpu.ops.recurrent import record as recurrent_ops
from baton.kernels.cpu.ops.rowwise import record as rowwise_ops
from baton.kernels.cpu.runtime.tape import Tape
from baton.kernels.cpu.runtime.threads.pool import CpuThreadPool
from baton.kernels.interface import ForwardBatch, Ops
from baton.kernels.mla import absorbed_mla


class CpuOps(Tape):
    """The CPU's `Ops`. Its methods compute nothing: each appends operations to the tape."""

    embed = linear_ops.embed
    linear = linear_ops.linear
    linear_float32 = linear_ops.linear  # activations are always float32 here
    gate_up_glu = linear_ops.gate_up_glu
    per_head_linear = linear_ops.per_head_linear
    keep_logits_rows = linear_ops.keep_logits_rows
    write_rows = rowwise_ops.write_rows
    read_rows = rowwise_ops.read_rows
    split = rowwise_ops.split
    concat = rowwise_ops.concat
    rms_norm = rowwise_ops.rms_norm
    layer_norm = rowwise_ops.layer_norm
    scale = rowwise_ops.scale
    activate = rowwise_ops.activate
    gate = rowwise_ops.gate
    soft_cap = rowwise_ops.soft_cap
    apply_rope = rowwise_ops.apply_rope
    hyper_read = rowwise_ops.hyper_read
    hyper_write = rowwise_ops.hyper_write
    moe = moe_ops.moe
    attention = attention_ops.attention
    causal_conv1d = recurrent_ops.causal_conv1d
    mamba = recurrent_ops.scan
    gated_delta = recurrent_ops.gated_delta
    write_cache = latent_ops.write_cache
    compress_kv = latent_ops.compress_kv
    indexer_topk = latent_ops.indexer_topk
    latent_attention = latent_ops.latent_attention
    mla = absorbed_mla
    all_reduce = collective_ops.all_reduce
    all_gather = collective_ops.all_gather


class Program:
    """A recorded forward pass. Calling it runs one batch and returns the logits.

    On a single rank, that is one native call. With several ranks, the program is divided into
    stages, and Python runs a collective after each.
    """

    def __init__(
        self, threads: CpuThreadPool, tape: CpuOps, forward: Callable[[Ops], Tensor]
    ) -> None:
        self._threads = threads
        self._tape = tape
        self._logits = forward(tape)
        self._num_logits_rows = tape.row_count(self._logits)
        threads.library.load(tape.ops)
        self._stages: list[tuple[Any, Callable[[], object]]] = []
        start = 0
        for end, collective in [*tape.stage_ends, (len(tape.ops), lambda: None)]:
            self._stages.append((threads.library.assemble(tape.ops[start:end]), collective))
            start = end

    def __call__(self, batch: ForwardBatch) -> Tensor:
        if len(batch.seq_lens):
            self._tape.inputs.load(batch)
            for stage, collective in self._stages:
                self._threads.run(stage)
                collective()
        else:
            self._run_experts_only()
        return self._logits[: self._num_logits_rows.value].contiguous()

    def _run_experts_only(self) -> None:
        """Runs an idle DP group's step, in which its experts serve only other groups' rows."""
        self._tape.inputs.num_rows.value = self._tape.inputs.num_logits_rows.value = 0
        for index in self._tape.expert_stages:
            (_, dispatch), (stage, combine) = self._stages[index - 1 : index + 1]
            dispatch()
            self._threads.run(stage)
            combine()
