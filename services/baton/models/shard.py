"""Tensor and expert parallelism: a rank's part of each weight, and how the results are combined."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from torch import Tensor

from baton.cache.head_sharding import can_shard, rank_heads
from baton.kernels.interface import Ops, PackedWeight
from baton.kernels.params import NormParams
from baton.models.config import ModelConfig
from baton.models.loading.tensors import Shape, TensorSlice
from baton_common.errors import StartupError
from baton_common.parallel_config import ParallelConfig


@dataclass(frozen=True)
class ShardRange:
    """This rank's range of one axis of a tensor."""

    full_size: int
    local: range
    is_first_copy: bool = True  # False if a lower rank holds the same range


# Several ranges of one axis, in the order in which they are concatenated after loading.
ShardRanges = tuple[ShardRange, ...]
Axis = int | ShardRange  # an int is the size of an axis that is not sharded
OutAxis = Axis | ShardRanges  # a weight's first (output) axis, which alone may have several ranges


def local_size(rows: OutAxis) -> int:
    """Returns the length of an axis on this rank."""
    if isinstance(rows, tuple):
        return sum(map(local_size, rows))
    return len(rows.local) if isinstance(rows, ShardRange) else rows


def full_size(rows: OutAxis) -> int:
    """Returns the length of an axis in the checkpoint."""
    axis = rows[0] if isinstance(rows, tuple) else rows
    return axis.full_size if isinstance(axis, ShardRange) else axis


def local_range(axis: Axis) -> range:
    """Returns this rank's range of an axis."""
    return axis.local if isinstance(axis, ShardRange) else range(axis)


def shape_and_slice(axes: tuple[Axis, ...]) -> tuple[Shape, TensorSlice]:
    """Returns a tensor's shape in the checkpoint, and the slice of it that this rank reads."""
    return tuple(map(full_size, axes)), tuple(map(local_range, axes))


def concat_ranges(*axes: ShardRange) -> ShardRanges:
    """Returns this rank's ranges of a fused axis, which stores `axes` one after another."""
    *starts, size = accumulate((axis.full_size for axis in axes), initial=0)
    return tuple(
        replace(axis, full_size=size, local=range(start, size)[axis.local.start : axis.local.stop])
        for start, axis in zip(starts, axes, strict=True)
    )


def split_head_ranges(axis: ShardRange, widths: Sequence[int]) -> list[ShardRanges]:
    """De-interleaves an axis in which every head consists of parts of the given widths.

    Returns, for each part, its range within each of this rank's heads.
    """
    *offsets, step = accumulate(widths, initial=0)
    return [
        tuple(replace(axis, local=range(start, start + n)) for start in axis.local[offset::step])
        for offset, n in zip(offsets, widths, strict=True)
    ]


@dataclass(frozen=True)
class Shard:
    """A rank's position under tensor parallelism (TP) and expert parallelism (EP)."""

    tp_rank: int = 0  # within its DP group
    tp_size: int = 1
    ep_rank: int = 0  # among the ranks that divide the experts, which may span several DP groups
    ep_size: int = 1

    @classmethod
    def for_rank(cls, parallel: ParallelConfig, rank: int) -> "Shard":
        tp_size, ep_size = parallel.tp_size, parallel.ep_size
        return cls(rank % tp_size, tp_size, rank % ep_size, ep_size)

    @property
    def is_in_first_dp_group(self) -> bool:
        """Whether this rank's DP group is the first of those that divide the experts.

        The other groups hold copies of all weights except the experts.
        """
        return self.ep_rank < self.tp_size

    def check_tp_size(self, config: ModelConfig) -> None:
        """Raises a `StartupError` that lists the valid TP sizes, unless this is one of them."""
        dims = config.sharded_dims()
        widths = [width for width in (config.vocab_size, *dims.mlp_widths) if width]
        possible = [
            size
            for size in range(1, min(dims.heads.values()) + 1)
            if all(count % size == 0 for count in dims.heads.values())
            and all(can_shard(count, size) for count in dims.replicable_heads.values())
            and all(Shard(size - 1, size).split(width).local for width in widths)
        ]
        if self.tp_size not in possible:
            counts = [f"{n} {name}" for name, n in (dims.heads | dims.replicable_heads).items()]
            raise StartupError(
                f"a TP size of {self.tp_size} cannot divide this model's {' and '.join(counts)}; "
                f"possible sizes: {', '.join(map(str, possible))}"
            )

    def split(self, size: int) -> ShardRange:
        """Shards an axis into equal ranges, of which the last may be shorter."""
        width = -(-size // self.tp_size)
        return ShardRange(size, range(size)[self.tp_rank * width : (self.tp_rank + 1) * width])

    def split_heads(self, num_heads: int, head_dim: int) -> ShardRange:
        """Shards an axis by whole heads, which are replicated if there are fewer than ranks."""
        heads = rank_heads(num_heads, self.tp_size, self.tp_rank)
        is_first_copy = self.tp_rank % max(1, self.tp_size // num_heads) == 0
        local = range(heads.start * head_dim, heads.stop * head_dim)
        return ShardRange(num_heads * head_dim, local, is_first_copy)

    def local_experts(self, count: int) -> range:
        """Returns the ids of the experts that this rank holds, out of a layer's `count`."""
        if count % self.ep_size:
            possible = ", ".join(str(size) for size in range(1, count + 1) if count % size == 0)
            raise StartupError(
                f"an EP size of {self.ep_size} cannot divide this model's {count} experts; "
                f"possible sizes: {possible}"
            )
        per_rank = count // self.ep_size
        return range(self.ep_rank * per_rank, (self.ep_rank + 1) * per_rank)

    def biased_names(
        self, names: Collection[str], inputs: Axis, bias: bool | Collection[str]
    ) -> Collection[str]:
        """Returns the matrices among `names` whose bias this rank loads. See `Weights.linear`."""
        if not bias or (self.tp_rank and isinstance(inputs, ShardRange)):
            return ()
        return names if bias is True else bias

    def embed(self, ops: Ops, table: PackedWeight, vocab: ShardRange) -> Tensor:
        """Looks up the batch's tokens in an embedding table that is sharded by vocabulary."""
        if self.tp_size == 1:
            return ops.embed(table)
        return ops.all_reduce(ops.embed(table, first=vocab.local.start))

    def row_parallel_linear(
        self,
        ops: Ops,
        x: Tensor,
        weight: PackedWeight,
        residual: Tensor | None,
        *,
        norm: NormParams | None = None,
        post_norm: NormParams | None = None,
    ) -> Tensor:
        """Returns `residual + post_norm(norm(x) @ weight.T)` for a weight with sharded inputs."""
        if post_norm:
            y = self.all_reduce(ops, ops.linear(x, weight, norm=norm))
            return ops.rms_norm(y, post_norm, residual=residual)
        partial = ops.linear(x, weight, norm=norm, residual=self.on_first_rank(residual))
        return self.all_reduce(ops, partial)

    def on_first_rank(self, residual: Tensor | None) -> Tensor | None:
        """Returns `residual` on rank 0 only, so that a following all-reduce counts it once."""
        return None if self.tp_rank else residual

    def all_reduce(self, ops: Ops, partial: Tensor) -> Tensor:
        return partial if self.tp_size == 1 else ops.all_reduce(partial)

    def logits(
        self, ops: Ops, x: Tensor, lm_head: PackedWeight, norm: NormParams, vocab: ShardRange
    ) -> Tensor:
        """Computes the logits and gathers them on every rank, so that all sample the same token."""
        local = ops.linear_float32(x, lm_head, norm=norm)
        return local if self.tp_size == 1 else ops.all_gather(local, vocab.full_size)
