"""HiSparse: sparse decoding with the KV in host memory and a small hot buffer on the device.

One KV cache group is *host-resident*: its pool is in host memory, but it has the same pages, leases
and radix tree as any other group. Each running request has a *hot buffer* on the device. For every
decoded token, each layer selects the rows to attend to and swaps in those that the buffer lacks.

If the model has an indexer (DeepSeek-V3.2 or V4), that selects the rows, and the result is exact.
Otherwise whole pages are selected by summaries of their keys, as in Quest, which is lossy.

A span of several tokens needs too many rows for a hot buffer. Its whole context is copied to a
*prefill scratch* on the device instead, one layer at a time.

A draft of speculative decoding is a span of one token, which selects as a decode step does. It
reads its request's hot buffer, but its misses go to a *draft scratch*, so nothing is rolled back.

- `config.py` has the sizes. It is the only module here that the kernels import.
- `buffers.py` maintains the hot buffers and the page summaries between steps.
- `extension.py` makes the config, and connects all of this to the worker's general hooks.
"""
