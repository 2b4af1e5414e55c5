"""The unit for products with FP8 weights. Those of experts are in the experts' unit."""

from baton.kernels.cpu.native.bridge import entry
from baton.kernels.cpu.native.fp8 import products
from baton.kernels.cpu.records.fp8 import NarrowLinear

ENTRIES = (entry(NarrowLinear, products.count, products.run),)
