"""The collectives of a forward pass on GPUs, each chosen by a trial that all ranks run together.

`all_reduce` chooses between FlashInfer and NCCL, and `token_exchange` between DeepEP (`deep_ep`)
and NCCL. `choice` has what these trials share.
"""
