"""A hash of a model's weights that is the same at every TP and EP size.

The hash is a sum over tensor elements, so each rank hashes only the slices that it reads, and the
ranks' results are added.
"""

from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

from baton.models.config import ModelConfig
from baton.models.kv_key import kv_key_json
from baton.models.loading.tensors import Shape, TensorSlice

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class TensorPart:
    """The slice `part` of the tensor with this name and shape, with its values."""

    name: str
    shape: Shape
    part: TensorSlice
    values: Tensor


def hash_tensor_part(name: str, shape: Shape, part: TensorSlice, values: Tensor) -> int:
    """Hashes `values`, which is the slice `part` of the tensor with this name and shape.

    The hash is the sum of each element's bits, multiplied by one random odd number for its index
    along each axis. Modulo 2^64, the hashes of a tensor's slices add up to the hash of the whole.
    """
    seed = xxhash.xxh3_64_intdigest(f"{name} {values.dtype}".encode())
    random = np.random.PCG64(seed)  # numpy keeps raw bits stable, but not its distributions
    total = values.view(_INTEGERS[values.element_size()]).numpy()
    for size, local in reversed(list(zip(shape, part, strict=True))):
        weights = random.random_raw(size).view(np.int64)[local.start : local.stop : local.step] | 1
        total = np.einsum("...i,i->...", total, weights)
    return int(total)


def wrap_int64(total: int) -> int:
    """Wraps an integer into the range of a signed 64-bit integer."""
    return (total + 2**63) % 2**64 - 2**63


def weights_id(config: ModelConfig, weights_sum: int) -> str:
    """Returns the model's part of the storage key of KV, from the sum of all ranks' hashes."""
    return xxhash.xxh3_128_hexdigest(f"{kv_key_json(config)} {weights_sum}".encode())
