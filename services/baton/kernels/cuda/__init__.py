"""The kernel backend for NVIDIA GPUs, built on cuBLAS, FlashInfer and Triton.

Start with `backend`, which builds a model's `CudaForward` (`compiled`). In each step, that uploads
the batch's metadata (`batch_metadata`), and then runs the model eagerly on `CudaOps` (`ops`) or
replays a CUDA graph. The kernels are grouped by subject in `attention`, `moe`, `recurrent`,
`kv_cache` and `hisparse`, and in the remaining modules here.
"""

import os

# FlashInfer would fetch a kernel that is not installed, and retry for minutes on an offline host.
# It takes any value but an empty one as true.
os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")
