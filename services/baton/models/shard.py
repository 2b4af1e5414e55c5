"""One rank's part of a model under tensor parallelism, and how the parts are joined again."""

from dataclasses import dataclass

from torch import Tensor

from baton.cache.heads import can_share, heads_of
from baton.kernels.interface import Norm, Packed, Step
from baton.models.config import ModelConfig
from baton_proto.errors import StartupError


@dataclass(frozen=True)
class Cut:
    """This rank's part of one axis of a tensor."""

    whole: int
    part: range
    is_first_copy: bool = True  # no lower rank has the same part


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def check(self, config: ModelConfig) -> None:
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        narrowest = min(config.intermediate_size, config.vocab_size)
        possible = [
            size
            for size in range(1, heads + 1)
            if heads % size == 0
            and can_share(kv_heads, size)
            and Shard(size - 1, size).split(narrowest).part
        ]
        if self.size not in possible:
            raise StartupError(
                f"a TP size of {self.size} cannot divide this model's {heads} attention heads and "
                f"{kv_heads} KV heads; possible sizes: {', '.join(map(str, possible))}"
            )

    def split(self, whole: int) -> Cut:
        """Equal parts, but for a shorter last one."""
        width = -(-whole // self.size)
        return Cut(whole, range(whole)[self.rank * width : (self.rank + 1) * width])

    def heads(self, heads: int, width: int) -> Cut:
        own = heads_of(heads, self.size, self.rank)
        is_first = self.rank % max(1, self.size // heads) == 0
        return Cut(heads * width, range(own.start * width, own.stop * width), is_first)

    def embed(self, step: Step, table: Packed, vocabulary: Cut) -> Tensor:
        if self.size == 1:
            return step.embed(table)
        return step.all_reduce(step.embed(table, first=vocabulary.part.start))

    def add_product(self, step: Step, x: Tensor, weight: Packed, residual: Tensor) -> Tensor:
        """For a matrix cut along its inputs. Like the bias, the residual is added on one rank."""
        partial = step.linear(x, weight, residual=None if self.rank else residual)
        return partial if self.size == 1 else step.all_reduce(partial)

    def logits(self, step: Step, x: Tensor, head: Packed, norm: Norm, vocabulary: Cut) -> Tensor:
        """Every rank gets them all, and so draws the same token for its own next step."""
        own = step.logits(x, head, norm=norm)
        return own if self.size == 1 else step.all_gather(own, vocabulary.whole)
