"""Records a mixture of experts, including the exchange of rows under expert parallelism."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from baton.distributed.collectives import get_moe_dispatcher
from baton.distributed.moe_dispatch import RoutedTokens
from baton.kernels.cpu.abi import Rows
from baton.kernels.cpu.ops.linear.record import panel_format, prepare_blocks, prepare_input
from baton.kernels.cpu.ops.moe import args
from baton.kernels.cpu.ops.rowwise.record import glu_args
from baton.kernels.cpu.runtime.tape import Tape
from baton.kernels.cpu.weights import PackedExpert, PackedMatrix
from baton.kernels.params import SWIGLU, GluParams, LocalExperts, MoERouting

_BLOCK_BYTES = 256 * 1024  # of a block's input rows, which should stay in the L2 cache
_DOWN_TASK_BYTES = 256 * 1024  # of one expert's weights that a down task reads in sequence


def moe(
    tape: Tape,
    x: Tensor,
    logits: Tensor,
    routing: MoERouting,
    weight: Sequence[PackedExpert],
    *,
    glu: GluParams = SWIGLU,
    residual: Tensor | None = None,
) -> Tensor:
    """Implements `Ops.moe`."""
    count, local, (up, down) = tape.row_count(x), routing.local_experts, weight[0]
    num_local = len(local.expert_ids) if local else routing.num_experts
    shapes = {(u.in_features, u.out_features, d.out_features, d.in_features) for u, d in weight}
    formats = {(u.format, d.format) for u, d in weight}
    expected_shapes = {(up.in_features, up.out_features) * 2}
    kinds = {(u.is_gated, u.bias is None, d.bias is None) for u, d in weight}
    if len(weight) != num_local or len(formats) > 1 or len(kinds) > 1 or shapes != expected_shapes:
        raise ValueError(f"expected {num_local} experts with the same shape and format")
    tape.check_shape(x if residual is None else residual, down.out_features, count)
    tape.check_shape(logits, routing.num_experts, count)

    base = _allocate(tape, routing, count.address, _hidden_stride(tape, down))
    tape.append(_route_args(tape, base, logits, routing))
    if not local:
        return _run_experts(tape, base, x, weight, glu, residual)
    out = tape.activation_like(x) if residual is None else residual
    received, combine = _dispatch(tape, base, x, local)
    base = replace(base, num_rows=tape.row_count(received).address, num_experts=num_local)
    results = _run_experts(tape, base, received, weight, glu, residual=None)
    _combine(tape, results, combine, out, accumulate=residual is not None)
    return out


def _allocate(tape: Tape, routing: MoERouting, num_rows: int, hidden_stride: int) -> args.MoEArgs:
    """Allocates the buffers and workspaces, and returns the fields that all operations share."""
    inputs, target, experts, top_k = tape.inputs, tape.target, routing.num_experts, routing.top_k
    counts = inputs.num_rows, inputs.num_logits_rows, inputs.num_dispatched_rows
    max_assignments = max(count.capacity for count in counts) * top_k
    buffers = tape.workspaces(
        args.MoEBuffers,
        count=1,
        topk_ids=max_assignments,
        topk_weights=max_assignments,
        cursors=experts,
        sorted_ids=max_assignments,
        num_blocks=1,
        block_experts=max_assignments,
        block_starts=max_assignments + 1,
        hidden=max_assignments * hidden_stride,
    )
    workspaces = tape.workspaces(
        args.MoEWorkspace,
        scores=experts + target.panel_width,
        biased_scores=experts,
        group_scores=routing.num_expert_groups,
        row_offsets=target.isa.tile_rows,
        tile=target.isa.tile_rows * target.panel_width,
    )
    return args.MoEArgs(
        num_rows=num_rows, num_experts=experts, top_k=top_k, buffers=buffers, workspaces=workspaces
    )


def _hidden_stride(tape: Tape, down: PackedMatrix) -> int:
    """Returns the row stride of `MoEBuffers.hidden`, padded as `prepare_input` pads its rows."""
    return down.depth + tape.target.panel_width


def _route_args(
    tape: Tape, base: args.MoEArgs, logits: Tensor, routing: MoERouting
) -> args.RouteArgs:
    table, num_experts, top_k = routing.token_to_experts, routing.num_experts, routing.top_k
    num_groups = routing.num_expert_groups
    if table is not None:
        tape.check_shape(logits, num_experts)
        if table.shape[1] != top_k or table.min() < 0 or table.max() >= num_experts:
            raise ValueError(f"each token must name {top_k} of the {num_experts} experts")
        tape.inputs.vocab_size = min(tape.inputs.vocab_size, len(table))
    elif not 1 <= top_k <= num_experts:
        raise ValueError(f"cannot choose {top_k} of {num_experts} experts")
    if routing.topk_groups < num_groups and num_experts % num_groups:
        raise ValueError(f"{num_experts} experts cannot be divided into {num_groups} groups")
    return args.RouteArgs(
        **vars(base),
        logits=Rows.of(logits),
        scoring_func=args.SCORING_FUNCS.index(routing.scoring_func),
        renormalize=routing.renormalize,
        scale=routing.routed_scaling_factor,
        correction_bias=tape.parameter(routing.correction_bias, num_experts),
        expert_scales=tape.parameter(routing.expert_scales, num_experts),
        num_expert_groups=num_groups,
        topk_groups=routing.topk_groups,
        token_to_experts=0 if table is None else tape.address(table.int().contiguous()),
        input_ids=tape.inputs.input_ids.ctypes.data,
    )


def _run_experts(
    tape: Tape,
    base: args.MoEArgs,
    x: Tensor,
    weight: Sequence[PackedExpert],
    glu: GluParams,
    residual: Tensor | None,
) -> Tensor:
    """Records the sort and both grouped matmuls, for rows that have been routed."""
    (up, down), out = weight[0], tape.activation_like(x) if residual is None else residual

    def addresses(tensors: Sequence[Tensor]) -> int:
        return tape.address(torch.tensor(list(map(tape.address, tensors)))) if tensors else 0

    def matmul_fields(matrices: Sequence[PackedMatrix], rows: Rows) -> dict[str, Any]:
        fields = args.GroupedMatmulArgs(
            **vars(base),
            weights=addresses([each.data for each in matrices]),
            biases=addresses([each.bias for each in matrices if each.bias is not None]),
            num_panels=matrices[0].num_panels,
            depth=matrices[0].depth,
            format=panel_format(tape, matrices[0]),
            x=rows,
        )
        return vars(fields)

    max_block_rows = max(_BLOCK_BYTES // (up.depth * tape.operand_dtype.itemsize), 32)
    tape.append(args.SortAssignmentsArgs(**vars(base), max_block_rows=max_block_rows))
    operands = prepare_input(tape, x, up)
    ups, stride = (
        matmul_fields([u for u, _ in weight], Rows.of(operands)),
        _hidden_stride(tape, down),
    )
    tape.append(
        args.GateUpArgs(**ups, hidden_stride=stride, glu=glu_args(glu), is_gated=up.is_gated)
    )
    hidden = Rows(data=tape.workspace_tensors[base.buffers]["hidden"].data_ptr(), stride=stride)
    if down.int_format:
        blocks = prepare_blocks(tape, tape.row_count(x), hidden, down, repeats=base.top_k)
        hidden = Rows(data=blocks.data_ptr(), stride=down.int_format.row_bytes)
    downs = matmul_fields([d for _, d in weight], hidden)
    # Down tasks are kept small enough that each thread gets at least eight.
    limits = _DOWN_TASK_BYTES // down.data[0].nbytes, down.num_panels // (8 * tape.num_threads)
    size, accumulate = max(1, min(limits)), residual is not None
    op = args.DownArgs(**downs, panels_per_task=size, accumulate=accumulate, out=Rows.of(out))
    tape.append(op)
    return out


def _dispatch(
    tape: Tape, base: args.MoEArgs, x: Tensor, local: LocalExperts
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Records the collective that sends rows to their experts' ranks.

    Returns the received rows, and a function that calls the current step's `Dispatched.combine`.
    The received rows' routing replaces this rank's own in `MoEBuffers`.
    """
    dispatcher, count = get_moe_dispatcher(tape.collectives), tape.row_count(x)
    num_received, buffers = tape.inputs.num_dispatched_rows, tape.workspace_tensors[base.buffers]
    out = tape.activation(num_received, x.shape[1])
    routes = [buffers[name].view(-1, base.top_k) for name in ("topk_ids", "topk_weights")]
    sources, targets = (x.detach(), *routes), (out.detach(), *routes)  # see `Tape.activation`
    pending: list[Callable[[Tensor], Tensor]] = []

    def dispatch() -> None:
        own = RoutedTokens(*(each[: count.value] for each in sources))
        rows, combine = dispatcher.dispatch(own, local)
        pending[:] = [combine]
        num_received.value = len(rows.x)
        rows = rows._replace(topk_ids=dispatcher.to_local_ids(rows.topk_ids))
        for target, values in zip(targets, rows, strict=True):
            target[: len(values)].copy_(values)

    tape.append_collective(dispatch)
    return out, lambda results: pending.pop()(results)


def _combine(
    tape: Tape,
    results: Tensor,
    combine: Callable[[Tensor], Tensor],
    out: Tensor,
    *,
    accumulate: bool,
) -> None:
    """Records the collective that returns the experts' results to the ranks that sent the rows."""
    source, num_received = results.detach(), tape.row_count(results)
    target, count = out.detach(), tape.row_count(out)
    store = Tensor.add_ if accumulate else Tensor.copy_
    tape.expert_stages.append(len(tape.stage_ends))
    tape.append_collective(
        lambda: store(target[: count.value], combine(source[: num_received.value]))
    )
