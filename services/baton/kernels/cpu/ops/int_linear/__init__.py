"""The dense matmul and the embedding lookup with int8, int4 or FP4 weights.

`linear/record.py` records them, and `moe` has the experts of those formats.
"""
