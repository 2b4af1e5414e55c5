"""Measures what FP8 activations, as a GPU's FP8 matmuls take them, add to the loss of FP8 weights.

It runs the reference backend in float32 on the CPU, so that nothing else is rounded.
"""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import click
import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from baton.kernels.interface import ForwardBatch
from baton.kernels.params import NormParams
from baton.kernels.quantized import QuantizedWeight
from baton.kernels.reference import ReferenceBackend, rowwise
from baton.kernels.reference.activation_quantization import (
    FP8_PER_GROUP,
    FP8_PER_TOKEN,
    ActivationFormat,
    round_activations,
)
from baton.kernels.reference.ops import ReferenceLinearWeight, ReferenceOps
from baton.models.config import read_json, with_quantization
from baton.models.families import find_family
from baton.models.loading.loader import WeightLoader
from baton.models.loading.tensors import SafetensorsSource
from baton.models.shard import Shard
from baton_common.checkpoint import locate_checkpoint
from benchmarks.figures import Figure, benchmark_command
from benchmarks.model_loading import config_of

_PAGE = 16
_ACTIVATIONS = {
    "FP8 weights": None,
    "and FP8 activations by 128": FP8_PER_GROUP,
    "and FP8 activations by token": FP8_PER_TOKEN,
}


class _RoundingOps(ReferenceOps):
    """Rounds the input of each dense layer that has a quantized weight."""

    def __init__(self, batch: ForwardBatch, activations: ActivationFormat | None) -> None:
        super().__init__(batch, torch.float32, None)
        self._activations = activations

    def linear(
        self,
        x: Tensor,
        weight: ReferenceLinearWeight,
        *,
        norm: NormParams | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = rowwise.rms_norm(x, norm)
        if isinstance(weight.weight, QuantizedWeight):
            x = round_activations(x, self._activations)
        return super().linear(x, weight, residual=residual)


def logprobs(
    folder: Path, contexts: Tensor, quantization: str | None, activations: ActivationFormat | None
) -> Tensor:
    """Returns `[tokens, vocabulary]` for the second half of each context."""
    raw, (count, length) = read_json(folder / "config.json"), contexts.shape
    config = with_quantization(config_of(raw), quantization, "--quantization")
    backend = ReferenceBackend(torch.device("cpu"), torch.float32)
    tensors = SafetensorsSource(folder, config.tensor_renames)
    loader = WeightLoader(tensors, config, Shard(), backend, length, lambda count: None)
    model = find_family(raw).build(config, loader)
    table = np.arange(count * -(-length // _PAGE), dtype=np.int32).reshape(count, -1)
    pools = [backend.create_pool(group, table.size) for group in model.kv_groups("float32", _PAGE)]
    rows = np.arange(count * length, dtype=np.int32)
    batch = ForwardBatch(
        input_ids=contexts.flatten().int(),
        query_start_loc=length * np.arange(count + 1, dtype=np.int32),
        seq_lens=np.full(count, length, np.int32),
        block_tables=[table] * len(pools),
        logits_indices=rows[rows % length >= length // 2],
    )
    return model.forward(_RoundingOps(batch, activations), pools).log_softmax(1)


@benchmark_command
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A dense model.")
@click.option("--contexts", default=4, help="The number of passages of Python's manual.")
@click.option("--length", default=256, help="The tokens in each. The second half is judged.")
def main(model: str, contexts: int, length: int) -> Iterator[Figure]:
    """Prints the mean KL divergence from the unquantized model."""
    folder = locate_checkpoint(model, weights=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    passages = sorted(topics.values(), key=len, reverse=True)[:contexts]
    tokens = torch.tensor([tokenizer.encode(each).ids[:length] for each in passages])
    exact = logprobs(folder, tokens, None, None)
    for name, activations in _ACTIVATIONS.items():
        found = logprobs(folder, tokens, "fp8", activations)
        millinats = 1000 * (exact.exp() * (exact - found)).sum(1)
        error = millinats.std() / len(millinats) ** 0.5
        agreement = (found.argmax(1) == exact.argmax(1)).float().mean()
        detail = f"standard error {error:.2f}, the same top token {agreement:.1%} of {len(found)}"
        yield Figure(name, float(millinats.mean()), " millinats", detail)


if __name__ == "__main__":
    main()
