"""KV transfer: copies a prefix's KV cache from one worker's pages to another's.

- `agent` is a worker's entry point. The worker that needs the KV pulls it from the one that has it.
- `protocol` describes a pull, whose two sides are in `reader` and `source`.
- `chunk_sizer` cuts a prompt so that its handoff overlaps its prefill.
- `wire` lays out a chunk of KV in staging memory, which `staging` divides into buffers.
- A `transport` reads bytes from another rank's staging memory, over `ucx` or `tcp`.
"""
