"""Times the CUDA sampler on one GPU, against the torch sampler and a read of the logits."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from baton.kernels import sampling
from baton.kernels.select import select_device, select_sampler
from baton.runner.request_states import InputSpan
from baton.runner.sampling import SamplingState
from baton.runner.token_counts import TokenCounts
from baton_proto.v1.worker_pb2 import Sampling
from benchmarks.device_timing import copy_bandwidth, device_seconds
from benchmarks.figures import Figure, benchmark_command, rehearse_option
from benchmarks.ranks import worker_settings

_FILTERED = {"temperature": 0.7, "top_k": 20, "top_p": 0.95}
OPTIONS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature": {"temperature": 1},
    "top-p": {"temperature": 1, "top_p": 0.95},
    "top-k, top-p": _FILTERED,
    "top-k, top-p, penalty": _FILTERED | {"presence_penalty": 1},
}
_CONTEXT = 1024
_LOGIT_SCALE = 4  # with 152K tokens, the most likely one then has a probability of about 0.2


def _metadata(logits: torch.Tensor, options: dict[str, Any]) -> sampling.SamplingMetadata:
    batch, vocab = logits.shape
    state = SamplingState(batch, vocab, TokenCounts(batch, vocab, logits.device))
    tokens, spans = np.random.default_rng(0).integers(vocab, size=_CONTEXT, dtype=np.int32), []
    for index in range(batch):
        state.add_request(index, request := Sampling(seed=index, **options))
        spans.append(InputSpan(index, _CONTEXT - 1, _CONTEXT, tokens, False, 1, (), request))
    return state.build_metadata(spans, partial(logits.new_zeros, batch, dtype=torch.int32))


@benchmark_command
@rehearse_option
def main(rehearse: bool) -> Iterator[Figure]:
    """Measures the device time of sampling from Qwen's vocabulary, with common options."""
    settings = worker_settings(device="cpu" if rehearse else "cuda", kernel_backend="cuda")
    device, sampler = select_device(settings), select_sampler(settings)
    vocab, batches, calls = (100, [1], 1) if rehearse else (151_936, [1, 256], 5)
    bandwidth = copy_bandwidth(device, 2**16 if rehearse else 2**30, calls)
    generator = torch.Generator(device).manual_seed(0)
    for batch in batches:
        logits = _LOGIT_SCALE * torch.randn(batch, vocab, device=device, generator=generator)
        for name, options in OPTIONS.items():
            metadata = _metadata(logits, options)
            seconds, in_torch = (
                device_seconds(device, partial(each, logits, metadata), calls)
                for each in (sampler, sampling.sample)
            )
            detail = (
                f"torch takes {in_torch / seconds:.1f} times as long, "
                f"and reading the logits {1e6 * logits.nbytes / bandwidth:.0f} us"
            )
            yield Figure(f"Sampling, {name}, batch {batch}", 1e6 * seconds, " us", detail)


if __name__ == "__main__":
    main()
