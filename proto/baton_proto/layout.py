"""How one worker's ranks are arranged: in groups, and on machines."""

from dataclasses import dataclass

MOST_RANKS = 1024


@dataclass(frozen=True)
class Layout:
    """Ranks count through one group after another, and through one machine after another."""

    tp: int = 1
    dp: int = 1
    ep: int = 1
    nodes: int = 1

    @property
    def ranks(self) -> int:
        return self.dp * self.tp

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nodes

    @property
    def steps_together(self) -> bool:
        """Whether a group's step needs the experts of the others."""
        return self.dp > 1 and self.ep > 1

    @property
    def has_collectives(self) -> bool:
        """In a step. A rank whose step fails then leaves the others waiting."""
        return self.tp > 1 or self.steps_together

    def ranks_on(self, node: int) -> range:
        return range(node * self.ranks_per_node, (node + 1) * self.ranks_per_node)

    def fields(self) -> dict[str, int]:
        """As the settings name them."""
        return {"tp_size": self.tp, "dp_size": self.dp, "ep_size": self.ep, "nnodes": self.nodes}

    def check(self, whose: str, *, has_host_tier: bool) -> None:
        ranks = f"{whose} has {self.ranks} rank(s), DP {self.dp} x TP {self.tp}"
        if self.ranks > MOST_RANKS:
            raise ValueError(f"{ranks}, and the most is {MOST_RANKS}")
        if self.ep not in (1, self.ranks):
            raise ValueError(f"{ranks}. Its EP size must be that number or 1, not {self.ep}")
        if self.ranks % self.nodes:
            raise ValueError(f"{ranks}, which {self.nodes} machines cannot share equally")
        if self.ranks_per_node % self.tp and self.dp > 1:
            raise ValueError(
                f"{ranks}. On {self.nodes} machines a group would lie on several, "
                "which only a worker of DP 1 can do"
            )
        if self.ranks_per_node % self.tp and has_host_tier:
            raise ValueError(
                f"--enable-hierarchical-cache needs a group's ranks on one machine, whose memory "
                f"they share, but {whose} has TP {self.tp} on {self.nodes}"
            )

    def __str__(self) -> str:
        sizes = {"DP": self.dp, "EP": self.ep}
        more = "".join(f", {name} {size}" for name, size in sizes.items() if size > 1)
        return f"TP {self.tp}{more}" + f" on {self.nodes} machines" * (self.nodes > 1)
