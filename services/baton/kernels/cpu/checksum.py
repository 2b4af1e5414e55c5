"""`baton.kernels.checksum` in one pass over the memory, and off the GIL."""

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.checksum import SCRAMBLE, WEIGHT_MASK


def checksums(rows: Tensor) -> Tensor:
    words = rows.flatten(1).view(torch.int32).numpy()
    return torch.from_numpy(_sums(words, SCRAMBLE, WEIGHT_MASK))


# The constants are arguments because the cache would not notice a change in another file.
@numba.njit(nogil=True, cache=True)
def _sums(words: NDArray[np.int32], scramble: int, mask: int) -> NDArray[np.int64]:
    sums = np.zeros(len(words), np.int64)
    for head in range(len(words)):
        row, total = words[head], np.int64(0)
        for place in range(len(row)):
            total += np.int64(row[place]) * np.int64(np.int32(place * scramble & mask | 1))
        sums[head] = total
    return sums
