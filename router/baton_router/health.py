"""Whether the cluster can serve, as both HTTP's and gRPC's probes report it."""

from baton_router.fleet.fleet import Fleet


class Health:
    def __init__(self, fleet: Fleet, expected_workers: int) -> None:
        self._fleet = fleet
        self._awaited = expected_workers  # 0 once they have all been seen

    def ok(self) -> bool:
        if self._awaited and len(self._fleet.describe()) >= self._awaited:
            self._awaited = 0
        return not self._awaited and self._fleet.can_serve()
