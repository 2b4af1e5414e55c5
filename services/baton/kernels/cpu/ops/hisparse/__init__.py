"""HiSparse: selecting the KV that a decode step needs, and swapping it into hot buffers.

`baton.kernels.hisparse` defines both operations. On the CPU, the host pool and the hot buffers are
in the same memory, but items are still copied between them. Only a draft reads its misses in
place, so the CPU has no draft scratch.
"""
