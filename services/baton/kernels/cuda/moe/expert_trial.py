"""Chooses the kernel for the experts of each MoE layer."""

from functools import partial
from typing import Any

from torch import Tensor

from baton.kernels.cuda.moe import flashinfer_experts, sorted_experts
from baton.kernels.cuda.moe.expert_cases import expert_cases
from baton.kernels.cuda.moe.expert_layer import ExpertKernel, ExpertLayer
from baton.kernels.cuda.moe.experts import MAX_RECEIVED_TOKENS, CudaExpertProjection
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.selector import release_memory
from baton.kernels.cuda.trials.trial import Candidate, Trial


def choose_experts(context: TrialContext) -> None:
    """Runs each layer's trial, and converts its weights if a library's kernel wins."""
    for call in context.trace.calls["moe"]:
        if call.weight.library_kernel:  # an earlier `compile` has chosen it, on every rank
            continue
        max_tokens, decode = context.limits.max_num_tokens, context.limits.max_num_spans
        if call.routing.local_experts:
            dispatcher = context.collectives.moe_dispatcher if context.collectives else None
            dp_size = dispatcher.dp_size if dispatcher else 1
            max_tokens, decode = min(dp_size * max_tokens, MAX_RECEIVED_TOKENS), dp_size * decode
        where = context.dtype, context.device
        layer = ExpertLayer(
            call.weight, call.routing, call.glu, *where, max_tokens, context.has_shared_weights
        )
        cases = partial(expert_cases, layer, decode=decode)
        candidates = expert_candidates(layer, context.capability)
        kernel = context.choose(Trial("moe", _describe(layer), candidates, cases))
        if kernel:
            layer.weight.replace_with(kernel.prepare(layer))
            release_memory(context.device)


def expert_candidates(layer: ExpertLayer, capability: int) -> list[Candidate[ExpertKernel | None]]:
    """Returns all kernels in order of preference. Triton's needs no `ExpertKernel`."""
    libraries: list[Any] = [
        *flashinfer_experts.candidates(layer, capability),
        *sorted_experts.candidates(layer, capability),
    ]
    return [*libraries, Candidate("triton", None)]


def _describe(layer: ExpertLayer) -> str:
    routing, glu, up, down = layer.routing, layer.glu, layer.weight.up, layer.weight.down
    options = {
        f"gate {glu.alpha:g}/{glu.limit:g}/{glu.up_offset:g}": up.is_gated,
        "biases": up.bias is not None,
        "calibrated": layer.fp4_input_scales is not None,
        "by token id": routing.token_to_experts is not None,
    }
    parts = [
        f"{layer.num_experts} x {layer.hidden_size} x {layer.intermediate_size}",
        f"top {routing.top_k} of {routing.num_experts}",
        glu.activation,
        *(name for name, applies in options.items() if applies),
        *dict.fromkeys(map(_describe_format, (up, down))),
        str(layer.dtype).removeprefix("torch."),
        f"up to {layer.max_num_tokens} tokens",
    ]
    return ", ".join(parts)


def _describe_format(projection: CudaExpertProjection) -> str:
    if isinstance(weight := projection.weight, Tensor):
        return "unquantized"
    layout = weight.layout
    scale_dtype = layout.byte_scales or str(weight.scales.dtype).removeprefix("torch.")
    columns = layout.group_size if layout.num_groups > 1 else layout.in_features
    options = {
        f" at offset {layout.column_offset}": layout.column_offset,
        " with zeros": weight.zeros is not None,
        " with row scales": weight.row_scales is not None,
    }
    name = f"{layout.element} with {scale_dtype} scales per {layout.block_rows} x {columns}"
    return name + "".join(text for text, applies in options.items() if applies)
