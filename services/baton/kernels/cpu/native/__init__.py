"""The kernels' source. Only the compiling process imports it, with one target as its constants."""
