"""One rank's part of a model under tensor and expert parallelism, and how the parts are joined."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from torch import Tensor

from baton.cache.heads import can_share, heads_of
from baton.kernels.interface import Norm, Packed, Step
from baton.models.config import ModelConfig
from baton_proto.errors import StartupError
from baton_proto.layout import Layout


@dataclass(frozen=True)
class Cut:
    """This rank's part of one axis of a tensor."""

    whole: int
    part: range
    is_first_copy: bool = True  # no lower rank has the same part


Runs = tuple[Cut, ...]  # several parts of one axis, in the order in which they are wanted


def stacked(*cuts: Cut) -> Runs:
    """For an axis that holds these axes end to end."""
    *starts, whole = accumulate((cut.whole for cut in cuts), initial=0)
    return tuple(
        Cut(whole, range(start + cut.part.start, start + cut.part.stop), cut.is_first_copy)
        for start, cut in zip(starts, cuts, strict=True)
    )


def unzipped(cut: Cut, widths: Sequence[int]) -> list[Runs]:
    """Where each head has parts of these widths: for each part, its run in every head."""
    *offsets, stride = accumulate(widths, initial=0)
    return [
        tuple(replace(cut, part=range(start, start + width)) for start in cut.part[offset::stride])
        for offset, width in zip(offsets, widths, strict=True)
    ]


@dataclass(frozen=True)
class Shard:
    rank: int = 0  # within its group
    size: int = 1
    holder: int = 0  # among the ranks that divide the experts, group after group
    holders: int = 1

    @classmethod
    def of(cls, layout: Layout, rank: int) -> "Shard":
        return cls(rank % layout.tp, layout.tp, rank % layout.ep, layout.ep)

    @property
    def is_in_first_group(self) -> bool:
        """Of those that share their experts. The others have copies of all else."""
        return self.holder < self.size

    def check(self, config: ModelConfig) -> None:
        divided = config.divided()
        widths = [width for width in (config.vocab_size, *divided.widths) if width]
        possible = [
            size
            for size in range(1, min(divided.heads.values()) + 1)
            if all(count % size == 0 for count in divided.heads.values())
            and all(can_share(count, size) for count in divided.shared.values())
            and all(Shard(size - 1, size).split(width).part for width in widths)
        ]
        if self.size not in possible:
            counts = [f"{count} {name}" for name, count in (divided.heads | divided.shared).items()]
            raise StartupError(
                f"a TP size of {self.size} cannot divide this model's {' and '.join(counts)}; "
                f"possible sizes: {', '.join(map(str, possible))}"
            )

    def split(self, whole: int) -> Cut:
        """Equal parts, but for a shorter last one."""
        width = -(-whole // self.size)
        return Cut(whole, range(whole)[self.rank * width : (self.rank + 1) * width])

    def experts(self, count: int) -> range:
        if count % self.holders:
            possible = ", ".join(str(size) for size in range(1, count + 1) if count % size == 0)
            raise StartupError(
                f"an EP size of {self.holders} cannot divide this model's {count} experts; "
                f"possible sizes: {possible}"
            )
        each = count // self.holders
        return range(self.holder * each, (self.holder + 1) * each)

    def heads(self, heads: int, width: int) -> Cut:
        own = heads_of(heads, self.size, self.rank)
        is_first = self.rank % max(1, self.size // heads) == 0
        return Cut(heads * width, range(own.start * width, own.stop * width), is_first)

    def embed(self, step: Step, table: Packed, vocabulary: Cut) -> Tensor:
        if self.size == 1:
            return step.embed(table)
        return step.all_reduce(step.embed(table, first=vocabulary.part.start))

    def add_product(
        self,
        step: Step,
        x: Tensor,
        weight: Packed,
        residual: Tensor | None,
        *,
        norm: Norm | None = None,
        post_norm: Norm | None = None,
    ) -> Tensor:
        """`residual + post_norm(norm(x) @ weight.T)`, for a matrix cut along its inputs."""
        if post_norm:
            product = self.total(step, step.linear(x, weight, norm=norm))
            return step.normalise(product, post_norm, residual=residual)
        return self.total(step, step.linear(x, weight, norm=norm, residual=self.once(residual)))

    def once(self, residual: Tensor | None) -> Tensor | None:
        """Like a bias, what is added before `total` is added on one rank."""
        return None if self.rank else residual

    def total(self, step: Step, partial: Tensor) -> Tensor:
        return partial if self.size == 1 else step.all_reduce(partial)

    def logits(self, step: Step, x: Tensor, head: Packed, norm: Norm, vocabulary: Cut) -> Tensor:
        """Every rank gets them all, and so draws the same token for its own next step."""
        own = step.logits(x, head, norm=norm)
        return own if self.size == 1 else step.all_gather(own, vocabulary.whole)
