"""Model definitions and checkpoint loading.

- `families/`: one file for each supported `model_type`, which assembles layers into a model.
- `layers/`: attention, MLP, MoE and recurrent layers, written against the kernels' `Ops`.
- `loading/`: reads, validates and hashes a rank's part of a checkpoint.
- `quantization/`: quantized checkpoints, `--quantization`, and the scales of a quantized KV cache.
"""
