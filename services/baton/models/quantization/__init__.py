"""Quantization: checkpoint formats, quantizing at load, and the scales of a quantized KV cache."""
