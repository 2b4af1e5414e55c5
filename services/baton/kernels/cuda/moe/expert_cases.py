"""The cases on which a kernel for the experts is checked and timed.

They use the layer's own weights. The reference runs only once, on a few hundred distinct tokens,
and each case is a batch of those with repetitions.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.distributed.moe_dispatch import RoutedTokens
from baton.kernels.cuda.launch import num_sms
from baton.kernels.cuda.moe import experts
from baton.kernels.cuda.moe.expert_layer import ExpertKernel, ExpertLayer
from baton.kernels.cuda.moe.routing import assign_local_experts
from baton.kernels.cuda.quantized_weight import unpack_quantized
from baton.kernels.cuda.trials.trial import Case, Noise, matmul_tolerance
from baton.kernels.params import LocalExperts
from baton.kernels.quantized import Element
from baton.kernels.reference import rowwise
from baton.kernels.reference.activation_quantization import ActivationFormat, round_activations

# The second matmul's input is quantized after the first has rounded it, so now and then a value
# gets the neighboring code. A few tokens may therefore be off by half the step between two codes.
_HALF_STEP: dict[Element, float] = {"fp8": 2**-4, "fp4": 2**-2}
# A dead expert's results can be subnormal, and a GPU's atomic additions flush those to zero. A
# token is therefore judged as if its largest value were at least this.
_MIN_SIZE = 1e-8
_REFERENCE_ROWS = 2048  # the reference holds this many rows of a matrix in float32 at a time
# The batches' sizes, in tokens for each SM. On an H100 they are 264 and 2,112 tokens.
_DISTINCT_TOKENS, _PREFILL_TOKENS = 2, 16


def experts_error(
    found: Tensor, expected: Tensor, activations: ActivationFormat | None = None
) -> float:
    """Returns the error as a multiple of the tolerance, relative to each token's largest value.

    Tokens for which the reference overflows are left out.
    """
    if found.shape != expected.shape:
        return float("inf")
    tolerance, limits = matmul_tolerance(found.dtype), torch.finfo(found.dtype)
    sizes = expected.abs().amax(1)
    errors = (found.float() - expected).abs().amax(1) / sizes.clamp(min=max(limits.tiny, _MIN_SIZE))
    errors = errors.nan_to_num(torch.inf).masked_fill(~(sizes < limits.max / 2), 0)
    if activations is None:
        return float(errors.max()) / tolerance
    typical = errors[sizes > 0].median().nan_to_num(0) / tolerance
    return float(typical.maximum(errors.max() / (tolerance + _HALF_STEP[activations.element])))


def expert_cases(layer: ExpertLayer, kernel: ExpertKernel | None, decode: int) -> Iterator[Case]:
    """Yields the cases of a library's kernel, or of Triton's. `decode` is a number of tokens."""
    weight, activations = layer.weight, kernel.activations if kernel else None
    if kernel:
        weight = replace(weight, library_kernel=kernel.prepare(layer))
    if not layer.routing.local_experts:
        everything = LocalExperts(range(layer.num_experts), layer.hidden_size, False)
        layer = replace(layer, routing=replace(layer.routing, local_experts=everything))
    reference, sms = _Reference(layer, activations), num_sms(layer.device)
    tokens = reference.random_tokens(_DISTINCT_TOKENS * sms)
    batches = _Batches(layer, weight, activations, tokens, reference.run(tokens))
    prefill = min(layer.max_num_tokens, _PREFILL_TOKENS * sms)
    yield batches.case(1, is_timed=False)
    for num_tokens in sorted({min(decode, sms // 2, prefill), prefill}):
        yield batches.case(num_tokens, is_timed=True)


@dataclass(frozen=True)
class _Batches:
    """Makes cases from some distinct tokens and the reference's results for them."""

    layer: ExpertLayer
    weight: experts.CudaExpertWeights
    activations: ActivationFormat | None
    tokens: RoutedTokens
    results: Tensor

    def case(self, num_tokens: int, *, is_timed: bool) -> Case:
        layer, noise = self.layer, Noise(self.layer.device)
        rows = noise(num_tokens).argsort() % len(self.results)
        x, real_ids, weights = (each[rows] for each in self.tokens)
        expected, residual = self.results[rows], None
        if is_timed:  # the residual is no larger than the result, so that it hides no error
            sizes = expected.abs().mean(1, keepdim=True).nan_to_num(0, 0)
            residual = (noise(*x.shape) * sizes).to(x.dtype)
            expected += residual
        topk_ids = torch.full_like(real_ids, -1)  # a graph is captured on padding, as in serving
        load = x.new_zeros(layer.num_experts, dtype=torch.int64)

        def run() -> Tensor:
            assigned = assign_local_experts(RoutedTokens(x, topk_ids, weights), layer.routing, load)
            return experts.run_experts(x, assigned, layer.routing, self.weight, layer.glu, residual)

        return Case(
            f"{num_tokens} tokens",
            run,
            lambda found: experts_error(found, expected, self.activations),
            reset=lambda: topk_ids.copy_(real_ids),
            in_graph=True,
            is_timed=is_timed,
        )


@dataclass(frozen=True)
class _Reference:
    """Runs a layer's local experts in float32, and rounds the activations where a kernel does."""

    layer: ExpertLayer
    activations: ActivationFormat | None

    @property
    def _local(self) -> range:
        assert self.layer.routing.local_experts
        return self.layer.routing.local_experts.expert_ids

    def random_tokens(self, count: int) -> RoutedTokens:
        """Every other token has a local expert for certain, and every eighth is padding."""
        layer, noise, local = self.layer, Noise(self.layer.device), self._local
        x = self._quantize(noise(count, layer.hidden_size), 0).to(layer.dtype)
        scores = noise(count, layer.routing.num_experts)
        certain = torch.arange(0, count, 2, device=layer.device)
        scores[certain, local.start + certain // 2 % len(local)] = torch.inf
        topk_ids = scores.topk(layer.routing.top_k).indices.int()
        if layer.routing.token_to_experts is not None:  # such a token may have an expert twice
            topk_ids[::4, -1] = topk_ids[::4, 0].clone()
        weights = noise(*topk_ids.shape).softmax(1)
        x[7::8], topk_ids[7::8], weights[7::8] = torch.nan, -1, torch.nan
        return RoutedTokens(x, topk_ids, weights)

    def run(self, tokens: RoutedTokens) -> Tensor:
        layer, (x, topk_ids, weights) = self.layer, tokens
        x, host_ids = self._quantize(x.nan_to_num(0), 0), topk_ids.cpu()
        out = torch.zeros_like(x)
        for index, expert in enumerate(self._local):
            rows, k = (host_ids == expert).nonzero().to(x.device).unbind(1)
            if not len(rows):
                continue
            up = self._project(x[rows], layer.weight.up, index)
            if len(up) == 2:
                hidden = rowwise.gated(up[0], up[1], layer.glu)
            else:
                hidden = rowwise.ACTIVATIONS[layer.glu.activation](up[0])
            hidden = self._quantize(hidden.to(layer.dtype), 1)
            (results,) = self._project(hidden, layer.weight.down, index)
            out.index_add_(0, rows, results.to(layer.dtype) * weights[rows, k, None])
        return out

    def _quantize(self, x: Tensor, matmul: int) -> Tensor:
        """Quantizes the input of the first or the second matmul, if the kernel does."""
        scales = self.layer.fp4_input_scales
        return round_activations(
            x, self.activations, global_scale=scales[matmul] if scales else None
        )

    def _project(
        self, x: Tensor, projection: experts.CudaExpertProjection, expert: int
    ) -> list[Tensor]:
        """Returns the outputs of the gate, if there is one, and of the projection itself."""
        stacked, outputs = projection.weight, []
        count = 2 if projection.is_gated else 1
        for offset in range(count):
            rows = slice(offset, None, count)
            product = torch.cat([x @ each.T for each in _float32_parts(stacked, expert, rows)], 1)
            if self.activations:  # the libraries round before they add the bias
                product = product.to(self.layer.dtype).float()
            bias = 0 if projection.bias is None else projection.bias[expert, rows]
            outputs.append(product + bias)
        return outputs


def _float32_parts(stacked: experts.StoredWeight, expert: int, rows: slice) -> Iterator[Tensor]:
    if isinstance(stacked, Tensor):
        yield from (each.float() for each in torch.split(stacked[expert, rows], _REFERENCE_ROWS))
        return
    matrix = unpack_quantized(stacked.map_tensors(lambda each: each[expert, rows]))
    for start in range(0, len(matrix), _REFERENCE_ROWS):
        yield matrix.slice_rows(start, min(start + _REFERENCE_ROWS, len(matrix))).dequantize()
