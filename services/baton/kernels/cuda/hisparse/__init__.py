"""HiSparse on a GPU: a KV pool in pinned host memory, of which a step has a part on the device.

`baton.kernels.hisparse` defines the algorithm and its terms. A decode span is *buffered*: it reads
from its request's hot buffer (`swap`), and so do its drafts. Any other span is *unbuffered*, and
has its context loaded into the prefill scratch, one layer at a time (`prefill_scratch`). `forward`
coordinates the two.
"""
