"""The CUDA backend: cuBLAS, FlashInfer and Triton."""
