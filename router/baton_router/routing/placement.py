"""Chooses a request's prefill worker, its decode worker, and a peer to fetch its prefix from.

`Placer` decides which workers are candidates, and a `RoutingPolicy` chooses among them. Workers can
exchange KV only if they have the same fingerprint, which covers weights, KV format and transport.
"""

import logging
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from baton_common.settings import FrontendSettings
from baton_proto.prefix import HASH_INTERVAL
from baton_proto.v1.worker_pb2 import TransferStats
from baton_router.errors import RequestError
from baton_router.routing.cost_model import RoutingCosts
from baton_router.routing.disaggregation import choose_sole_worker, fastest_spare_worker
from baton_router.routing.interface import GenerationRequest
from baton_router.routing.policies import ROUTING_POLICIES
from baton_router.routing.prefix_index import HashedPrompt
from baton_router.routing.worker_handle import WorkerHandle
from baton_router.routing.worker_model import ClusterModel

log = logging.getLogger(__name__)

MODEL_SECONDS = 0.25  # how long one `ClusterModel` is used before the costs are read again
MAX_REMEMBERED_PROMPTS = 16_384

MAX_FAILED_PULLS = 3  # consecutive failed KV transfers after which a pair of workers is avoided
PAIR_RETRY_SECONDS = 30


@dataclass(frozen=True)
class Placement:
    """The workers that were chosen for one attempt of a request.

    There is a handoff only if `decode` is neither None nor `prefill`.
    """

    prompt: HashedPrompt
    prefill: WorkerHandle  # the worker that computes the prompt, whatever its role
    decode: WorkerHandle | None  # `prefill` itself if that decodes; None if no decoding is needed
    num_uncached_tokens: int  # the expected prefill work, in tokens
    prefix_source: WorkerHandle | None  # a peer from which `prefill` first fetches a cached prefix

    @property
    def uncached_span(self) -> tuple[int, int]:
        """The start and end of the positions that `prefill` is expected to compute."""
        return self.prompt.length - self.num_uncached_tokens, self.prompt.length


class SessionAffinity:
    """Tracks which workers hold one session's KV, and tells each when it may release that KV.

    Workers are remembered by id, so a worker that reconnects gets its sessions back.
    """

    def __init__(self, key: str, release: Callable[[str, str], None]) -> None:
        """`release(dp_group_id, key)` tells a worker to close the session."""
        # The session's name on the workers. It is unique across routers and reopened sessions.
        self.key = key
        self._release = release
        self._prefill_id: str | None = None
        self._decode_id: str | None = None
        self._holders: set[str] = set()  # the current workers, and earlier ones not yet released
        self._num_running = 0
        self._is_closed = False

    def preferred_worker(self, candidates: Sequence[WorkerHandle]) -> WorkerHandle | None:
        """Returns the candidate that served the session's last turn in the same role, if any."""
        for w in candidates:
            if w.dp_group_id == (self._decode_id if w.info.role == "decode" else self._prefill_id):
                return w
        return None

    def begin_attempt(self, prefill: WorkerHandle, decode: WorkerHandle | None) -> None:
        """Records a turn's workers. A turn without a decode worker keeps the previous one."""
        if not self._is_closed:  # A turn can still fail over after its session has been closed.
            self._prefill_id = prefill.dp_group_id
            self._decode_id = decode.dp_group_id if decode else self._decode_id
        self._release_stale_holders()
        self._holders.update(worker.dp_group_id for worker in (prefill, decode) if worker)
        self._num_running += 1

    def end_attempt(self) -> None:
        """Records that a turn has left its workers."""
        self._num_running -= 1
        self._release_stale_holders()

    def close(self) -> None:
        """Releases the session on all its workers, as soon as no turn is running."""
        self._is_closed = True
        self._prefill_id = self._decode_id = None
        self._release_stale_holders()

    def _release_stale_holders(self) -> None:
        # A worker pins a turn's KV for its session when the turn ends. If the session were released
        # while a turn is running, that pin would come afterwards, and nothing would remove it.
        if self._num_running:
            return
        for dp_group_id in sorted(self._holders - {self._prefill_id, self._decode_id}):
            self._holders.remove(dp_group_id)
            self._release(dp_group_id, self.key)


class Placer:
    """Places requests on the connected workers."""

    def __init__(self, settings: FrontendSettings, clock: Callable[[], float]) -> None:
        self.pair_health = PairHealth(clock)
        # The workers that may compute a prompt. They can have any role, and not only prefill.
        self.prefill_candidates: list[WorkerHandle] = []
        # Prefill and decode have a policy each, because round robin has state.
        self._policies = [ROUTING_POLICIES[settings.router_policy]() for _ in range(2)]
        self.is_auto = settings.disaggregate == "auto"
        self._settings, self._clock = settings, clock
        self._models: ClusterModel | None = None
        self._models_time = 0.0
        # The flag's "peer pulls" are prefix fetches. It does not affect the pulls of handoffs.
        self._prefix_fetch = not settings.disable_peer_pulls
        self.workers: Sequence[WorkerHandle] = ()
        self.decode_workers: dict[str, list[WorkerHandle]] = {}  # by fingerprint
        self._had_decode_worker: set[str] = set()  # fingerprints that have ever had one
        self._warned: set[str] = set()  # the ids already logged as serving both roles
        # Which worker decoded each recent prompt, as a map from the prompt's hash to `dp_group_id`,
        # the id of a worker or of one of its data-parallel replicas.
        # A chat's next turn starts with that prompt and its output, so it fetches its prefix from
        # there. The prefix index has only every 16th length, so it can miss a short output.
        self._decoded_on: OrderedDict[int, str] = OrderedDict()

    def set_workers(self, workers: Sequence[WorkerHandle]) -> None:
        """Updates the candidates after a worker has joined, left or begun to drain.

        A prefill or decode worker can fall back to acting as a unified worker, which the log calls
        *serving both roles*. Decode workers do so while there is no prefill worker. Prefill workers
        do so only if they have lost their decode workers and there is no unified worker. They do
        not at start-up, while the first decode worker is still loading.
        """
        self.workers, self._warned, self._models = workers, set(), None
        self.prefill_candidates, self.decode_workers = [], {}
        self.pair_health.keep_only(workers)
        pools: dict[str, dict[str, list[WorkerHandle]]] = defaultdict(lambda: defaultdict(list))
        for worker in workers:
            if not worker.is_draining:
                pools[worker.info.fingerprint][worker.info.role].append(worker)
        for fingerprint, by_role in pools.items():
            self.decode_workers[fingerprint] = decode = by_role["decode"]
            if decode:
                self._had_decode_worker.add(fingerprint)
            may_serve_alone = fingerprint in self._had_decode_worker and not by_role["unified"]
            usable_prefill = by_role["prefill"] if decode or may_serve_alone else []
            self.prefill_candidates += by_role["unified"] + (usable_prefill or decode)

    def models(self) -> ClusterModel:
        """Returns the workers' cost models, which many placements share."""
        if not self._models or self._clock() - self._models_time > MODEL_SECONDS:
            self._models = ClusterModel(self.workers, self._settings)
            self._models_time = self._clock()
        return self._models

    def check_capacity(self, call_size: int) -> None:
        """Raises a 429 if no worker can queue an API call of `call_size` generations."""
        if not any(self._has_capacity(worker, call_size) for worker in self.prefill_candidates):
            # If a candidate has room itself, it is its decode workers that are full.
            are_all_full = all(worker.is_full(call_size) for worker in self.prefill_candidates)
            role = self.prefill_candidates[0].info.role if are_all_full else "decode"
            raise RequestError(429, "overloaded", f"The {role} queues are full. Try again later.")

    def place(self, request: GenerationRequest, affinity: SessionAffinity | None) -> Placement:
        """Places a new request on workers whose queues have room, or raises a 429."""
        self.check_capacity(size := request.call_size)
        workers = [worker for worker in self.prefill_candidates if self._has_capacity(worker, size)]
        return self._place(request, affinity, workers, lambda worker: not worker.is_full(size))

    def try_place(
        self,
        request: GenerationRequest,
        affinity: SessionAffinity | None,
        fingerprint: str | None,
        avoid: Collection[str],
    ) -> Placement | None:
        """Places a request regardless of queue limits. Returns None if no worker fits.

        This is for a failover, and for a request that was started with `never_reject`.

        If `fingerprint` is given, the workers must have it, so that the output continues with the
        same weights. A worker whose `worker_id` is in `avoid` is used only if there is no other.
        """

        def candidates(workers: Sequence[WorkerHandle]) -> list[WorkerHandle]:
            compatible = (w for w in workers if fingerprint in (None, w.info.fingerprint))
            length = len(request.tokens) + request.max_tokens
            fitting = [worker for worker in compatible if length <= worker.max_length]
            return [worker for worker in fitting if worker.worker_id not in avoid] or fitting

        workers = candidates(self.prefill_candidates)
        decoders = [worker for pool in self.decode_workers.values() for worker in candidates(pool)]
        return self._place(request, affinity, workers, decoders.__contains__) if workers else None

    def try_take_over(
        self,
        queued: Placement,
        max_tokens: int,
        affinity: SessionAffinity | None,
        *,
        num_samples: int,
        offered: WorkerHandle,
        max_seconds: float,
    ) -> Placement | None:
        """Places a queued prompt on a decode worker, if that gives a token within `max_seconds`.

        The candidates are its own decode worker and, outside a session, the `offered` one.
        """
        prefill, decode, prompt = queued.prefill, queued.decode, queued.prompt
        involved = dict.fromkeys((prefill, decode, queued.prefix_source, offered))
        workers = [worker for worker in involved if worker and worker in self.workers]
        costs = RoutingCosts(prompt, max_tokens, workers, self._prefix_fetch, {}, self.models())
        # The prefill worker computes a prefix that other prompts share, with or without this one.
        shared = prefill.computed_prefixes.match(prompt, ignore=num_samples)
        hit = max(queued.uncached_span[0], costs.tier_discounted_hit(prefill), shared)
        own = decode if decode and not decode.is_draining else None
        worker, seconds = fastest_spare_worker(costs, own, [] if affinity else [offered], hit)
        return self._placement(costs, worker, worker) if worker and seconds < max_seconds else None

    def remember_decode_worker(self, placement: Placement) -> None:
        """Remembers which decode worker has an output, for the chat's next turn to fetch."""
        if self._prefix_fetch and (decode := placement.decode) and decode is not placement.prefill:
            self._decoded_on[int(placement.prompt.all_hashes[-1])] = decode.dp_group_id
            if len(self._decoded_on) > MAX_REMEMBERED_PROMPTS:
                self._decoded_on.popitem(last=False)

    def _has_capacity(self, worker: WorkerHandle, call_size: int) -> bool:
        """Whether this worker and, if it needs one, some decode worker have room for the call."""
        info = worker.info
        partners = self.decode_workers[info.fingerprint] if info.role == "prefill" else []
        can_decode = not partners or not all(partner.is_full(call_size) for partner in partners)
        return can_decode and not worker.is_full(call_size)

    def _place(
        self,
        request: GenerationRequest,
        affinity: SessionAffinity | None,
        workers: Sequence[WorkerHandle],
        may_decode: Callable[[WorkerHandle], bool],
    ) -> Placement:
        """Chooses one of `workers` for the prompt, and a decode worker that passes `may_decode`."""
        prompt, max_tokens = HashedPrompt.from_request(request), request.max_tokens
        costs = RoutingCosts(
            prompt, max_tokens, self.workers, self._prefix_fetch, self.decode_workers, self.models()
        )

        def choose(among: Sequence[WorkerHandle], *, for_decode: bool) -> WorkerHandle:
            sticky = affinity and affinity.preferred_worker(among)
            return sticky or self._policies[for_decode].choose(among, costs, for_decode)

        def partners_of(prefill: WorkerHandle) -> list[WorkerHandle]:
            return list(filter(may_decode, self.decode_workers[prefill.info.fingerprint]))

        def healthy_partners_of(prefill: WorkerHandle) -> list[WorkerHandle]:
            return [w for w in partners_of(prefill) if self.pair_health.is_healthy(prefill, w)]

        if self.pair_health.has_failures:
            healthy = [w for w in workers if healthy_partners_of(w) or not partners_of(w)]
            workers = healthy or workers
        prefill = choose(workers, for_decode=False)
        decode: WorkerHandle | None = prefill
        partners = healthy_partners_of(prefill) or partners_of(prefill)
        if prefill.info.role == "prefill" and max_tokens <= 1:
            decode = None
        elif prefill.info.role == "prefill" and partners:
            decode = choose(partners, for_decode=True)
        elif prefill.info.role != "unified" and (name := prefill.dp_group_id) not in self._warned:
            self._warned.add(name)
            missing = "decode" if prefill.info.role == "prefill" else "prefill"
            log.warning("%s serves both roles: no compatible %s worker is left", name, missing)

        # A request without output only fills the cache, which is the prefill worker's job.
        may_skip_handoff = self.is_auto and max_tokens > 0 and not request.force_handoff
        if may_skip_handoff and prefill.info.role == "prefill" and partners:
            # A session stays on the workers that have its KV.
            sole_worker = choose_sole_worker(
                costs,
                prefill,
                decode,
                decode_workers=[] if affinity else partners,
            )
            if sole_worker:
                prefill = decode = sole_worker
        return self._placement(costs, prefill, decode)

    def _placement(
        self, costs: RoutingCosts, prefill: WorkerHandle, decode: WorkerHandle | None
    ) -> Placement:
        source, expected_hit = self._prefix_source(costs, prefill), costs.hit_with_inflight(prefill)
        if source:
            expected_hit = max(expected_hit, costs.in_memory_len[source])
        return Placement(costs.prompt, prefill, decode, costs.prompt.length - expected_hit, source)

    def _prefix_source(self, costs: RoutingCosts, prefill: WorkerHandle) -> WorkerHandle | None:
        """Returns the peer from which `prefill` should fetch a prefix, or None to compute it."""
        if not self._prefix_fetch or len(self.workers) == 1:
            return None
        holder = costs.longest_prefix_holders[prefill.info.fingerprint]
        lengths = costs.in_memory_len
        # In a chat, `prefill` has cached the previous turn's prompt, but only the worker that
        # decoded that turn has its output. `_decoded_on` finds that worker by the hash of the whole
        # previous prompt. That prompt's length is `prefill`'s match, which the index has rounded
        # down to a multiple of `HASH_INTERVAL`, so try that many lengths from the match on.
        # `all_hashes[n - 1]` is the hash of n tokens, and `[:-1]` leaves out this whole prompt.
        hashes = costs.prompt.all_hashes[:-1][max(0, lengths[prefill] - 1) :][:HASH_INTERVAL]
        for key in reversed(hashes.tolist()):
            if (decoder := self._decoded_on.get(key)) and decoder != prefill.dp_group_id:
                for worker in costs.workers:
                    if worker.dp_group_id == decoder and lengths[worker] >= lengths[holder]:
                        return worker
        return holder if costs.fetch_saving(prefill) else None


class PairHealth:
    """Tracks the pairs of a prefill and a decode worker whose KV transfers keep failing.

    Placement avoids such a pair, and tries it again every `PAIR_RETRY_SECONDS`.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        # For each pair, the number of consecutive failures and the time of the last one.
        self._failures: dict[tuple[WorkerHandle, WorkerHandle], tuple[int, float]] = {}

    @property
    def has_failures(self) -> bool:
        return bool(self._failures)

    def record(self, prefill: WorkerHandle, decode: WorkerHandle, transfer: TransferStats) -> None:
        """Records the outcome of a handoff. One that had nothing to transfer is ignored."""
        if transfer.recomputed_tokens:
            count = self._failures.get((prefill, decode), (0, 0))[0] + 1
            self._failures[prefill, decode] = count, self._clock()
            if count == MAX_FAILED_PULLS:
                log.warning(
                    "%s has failed %d times in a row to pull KV from %s; other pairs are preferred",
                    *(decode.dp_group_id, count, prefill.dp_group_id),
                )
        elif transfer.tokens:
            self._failures.pop((prefill, decode), None)

    def is_healthy(self, prefill: WorkerHandle, decode: WorkerHandle) -> bool:
        """Whether the pair's transfers work, or it is time to try the pair again."""
        count, last_time = self._failures.get((prefill, decode), (0, 0))
        return count < MAX_FAILED_PULLS or self._clock() - last_time >= PAIR_RETRY_SECONDS

    def keep_only(self, workers: Collection[WorkerHandle]) -> None:
        """Forgets every pair with a worker that is not in `workers`."""
        self._failures = {p: f for p, f in self._failures.items() if all(w in workers for w in p)}
