"""`Weights`, the interface through which a model family asks for its weights.

A model is built twice: first on a `DryRunLoader`, which only validates and measures the tensors,
and then on a `WeightLoader`, which reads them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from torch import Tensor

from baton.kernels.interface import PackedWeight
from baton.kernels.params import NormParams
from baton.models.layers.rope import RopeConfig
from baton.models.loading.tensors import Shape, TensorSlice
from baton.models.shard import Axis, OutAxis, Shard, ShardRange

Bias = bool | Collection[str]  # whether all stacked matrices have a bias, or the names that do
ArrangeHeads = Callable[[Tensor], Tensor]  # reshapes a matrix to `[heads, outputs, inputs]`
ReadTensor = Callable[[str, Shape, TensorSlice], Tensor]  # reads a slice of a tensor, dequantized


class Weights(Protocol):
    """Gives a model this rank's part of each weight, in the form that the kernels take.

    Methods take the checkpoint's module names, without `.weight` or `.bias`, unless they say that
    they take a tensor's full name. A module may be in any format. `q_proj`, `k_proj` and `v_proj`
    are also found in a fused `qkv_proj`, and `gate_proj` and `up_proj` in a `gate_up_proj`.
    """

    shard: Shard

    def linear(
        self, outputs: Mapping[str, OutAxis], inputs: Axis, *, bias: Bias = False
    ) -> PackedWeight:
        """Loads the matrices that `outputs` names, stacked into one in that order.

        If `inputs` is sharded, the ranks' results will be summed, so only rank 0 gets the bias.
        A stack of several matrices may be returned as a `MixedPrecisionWeight`, which only a
        `FusedProjection` can apply.
        """

    def gate_up(
        self, gate: str, up: str, outputs: Axis, inputs: int, *, bias: bool
    ) -> PackedWeight:
        """Loads the gate and up projections of a gated MLP, for `Ops.gate_up_glu`."""

    def per_head(
        self, name: str, outputs: Axis, inputs: Axis, *views: ArrangeHeads
    ) -> Sequence[PackedWeight]:
        """Loads a matrix once, and returns each of its `views` for `Ops.per_head_linear`.

        A view cuts across the groups of a quantized matrix, so such a matrix is dequantized.
        """

    def experts(
        self,
        name: str,
        count: int,
        inner: ShardRange,
        hidden: int,
        *,
        top_k: int,
        gated: bool = True,
        bias: bool = False,
        interleaved: bool = False,
    ) -> PackedWeight:
        """Loads this rank's share of a layer's `count` experts, of which a token uses `top_k`.

        An expert that is not `gated` has no `gate_proj`. `interleaved` says that a fused
        `gate_up_proj` alternates the rows of gate and up.
        """

    def norm(self, name: str, size: int) -> NormParams:
        """Loads an RMS norm, with the config's epsilon."""

    def parameter(self, name: str, rows: OutAxis, *axes: Axis) -> Tensor:
        """Loads a small tensor by its full name, as float32 on the device."""

    def indices(self, name: str, shape: Shape, bound: int) -> Tensor:
        """Loads an int32 table by its full name. Its values must lie in `range(bound)`."""

    def rope(self, rope: RopeConfig | None = None, head_dim: int | None = None) -> Tensor:
        """Returns a cos/sin cache, which all layers share. The defaults are the config's."""

    def has_distinct_weight(self, name: str, original: str) -> bool:
        """Whether the checkpoint has a matrix `name` that is not a copy of `original`."""

    def optional_values(self, name: str) -> tuple[float, ...]:
        """Reads a small tensor by its full name, or returns () if the checkpoint lacks it."""

    def derived_parameter(
        self, label: str, shape: Shape, compute: Callable[[ReadTensor], Tensor]
    ) -> Tensor:
        """Returns a float32 tensor that `compute` derives from other tensors of the model.

        `compute` may read any rank's slice. Its reads are not hashed, so it must read only tensors
        that the model also loads. `label` identifies the result in the weight cache.
        """
