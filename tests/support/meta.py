"""A source of tensors on the meta device, from which a model of any size builds without memory."""

import torch

from baton.models.loading.tensors import RandomTensorSource


class MetaTensors(RandomTensorSource):
    """Gives tensors in every format without values, so the loader's hash must be patched out."""

    def integers(self, name, shape, part):
        assert all(0 <= p.start < p.stop <= size for p, size in zip(part, shape, strict=True))
        return torch.empty(*map(len, part), dtype=torch.int8, device="meta")

    def read(self, name, shape, part):
        return self.integers(name, shape, part).new_empty(*map(len, part), dtype=torch.bfloat16)
