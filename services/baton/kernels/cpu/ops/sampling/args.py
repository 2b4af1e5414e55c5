"""The arguments of the sampler that depend only on a batch's shape."""

from baton.kernels.cpu.abi import F32Ptr, I32Ptr, Struct


class SamplerArgs(Struct):
    """The shape of a batch of logits, with the scratch memory and the outputs for that shape."""

    num_rows: int
    vocab_size: int
    max_top_logprobs: int
    max_drafts: int  # the width of `SamplingMetadata.drafts`
    scratch: F32Ptr  # [3, vocab_size]
    tokens: I32Ptr  # [num_rows]
    logprobs: F32Ptr  # [num_rows]
    top_tokens: I32Ptr  # [num_rows, max_top_logprobs]
    top_logprobs: F32Ptr  # [num_rows, max_top_logprobs]
