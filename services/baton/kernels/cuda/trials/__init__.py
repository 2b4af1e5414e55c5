"""Kernel trials: each kernel has to prove itself on a GPU before it serves there.

An operation describes its candidates and test cases in a `Trial` (`trial`). The `KernelSelector`
(`selector`) has them checked and timed (`measure`), caches the results (`results`), and returns the
fastest candidate that is correct on every rank.
"""
