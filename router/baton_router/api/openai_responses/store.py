"""Keeps finished responses in the router's memory, for `previous_response_id` and for retrieval.

A *turn* is the items that one response added to its conversation. Each turn refers to the one
before it, so a chain of responses holds each item once. A turn stays, and counts against the
limit, while any stored response has it in its history. Everything is kept as encoded JSON.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from time import monotonic

from baton_router.caller import Caller
from baton_router.errors import RequestError
from baton_router.input.request import new_id

MAX_STORE_BYTES = 256 << 20  # for all keys together
MAX_RESPONSE_BYTES = 32 << 20  # A response whose document is larger is not stored.
MAX_IDLE_SECONDS = 24 * 3600
_ENTRY_BYTES, _ITEM_BYTES = 512, 48  # the overhead of a response or a turn, and of an item
_RESPONSE_PREFIX = "resp_"


def new_response_id() -> str:
    return new_id(_RESPONSE_PREFIX)


def item_id(prefix: str, response_id: str, position: int | str) -> str:
    """Returns the id of a response's item. It names the response, so the store needs no index."""
    return f"{prefix}_{response_id.removeprefix(_RESPONSE_PREFIX)}_{position}"


class StoredTurn:
    """The input and output items of one response."""

    def __init__(
        self, previous: "StoredTurn | None", inputs: Sequence[bytes], outputs: Sequence[bytes]
    ) -> None:
        self.previous, self.inputs, self.outputs = previous, inputs, outputs
        self.num_bytes = _ENTRY_BYTES + _size(inputs) + _size(outputs)
        self.history_bytes: int = self.num_bytes + (previous.history_bytes if previous else 0)
        self.num_holders = 0  # its own stored response, and the held turns that follow it

    def lineage(self) -> Iterator["StoredTurn"]:
        """Yields this turn and then each earlier one."""
        turn: StoredTurn | None = self
        while turn:
            yield turn
            turn = turn.previous

    def history(self) -> list[bytes]:
        """Returns the conversation's items in order, up to this turn's output."""
        turns = reversed(list(self.lineage()))
        return [item for turn in turns for item in (*turn.inputs, *turn.outputs)]


@dataclass
class StoredResponse:
    """A response's JSON document, in chunks, and its turn."""

    document: Sequence[bytes]
    turn: StoredTurn
    last_use: float = 0.0

    @property
    def document_bytes(self) -> int:
        return _ENTRY_BYTES + _size(self.document)


@dataclass
class _KeyStore:
    """The responses of one API key, from the least recently used on, and the bytes they hold."""

    responses: OrderedDict[str, StoredResponse] = field(default_factory=OrderedDict)
    num_bytes: int = 0

    def add(self, id: str, response: StoredResponse) -> None:
        self.responses[id] = response
        self.num_bytes += response.document_bytes
        # Earlier turns are counted anew if their responses were removed while this one ran.
        for turn in response.turn.lineage():
            turn.num_holders += 1
            if turn.num_holders > 1:
                break
            self.num_bytes += turn.num_bytes

    def remove(self, id: str) -> None:
        response = self.responses.pop(id)
        self.num_bytes -= response.document_bytes
        for turn in response.turn.lineage():
            turn.num_holders -= 1
            if turn.num_holders:
                break
            self.num_bytes -= turn.num_bytes

    @property
    def oldest_id(self) -> str:
        return next(iter(self.responses))


class ResponseStore:
    """The stored responses of all keys. Use it only on the event loop.

    A full store evicts from the key that holds the most, so a key within its equal share is safe.
    """

    def __init__(
        self, max_bytes: int = MAX_STORE_BYTES, clock: Callable[[], float] = monotonic
    ) -> None:
        self._max_bytes, self._clock = max_bytes, clock
        self._keys = defaultdict[Caller, _KeyStore](_KeyStore)

    @property
    def num_bytes(self) -> int:
        return sum(key.num_bytes for key in self._keys.values())

    def put(self, caller: Caller, id: str, response: StoredResponse) -> None:
        if response.document_bytes > MAX_RESPONSE_BYTES:
            return
        response.last_use = self._clock()
        self._keys[caller].add(id, response)
        for key in self._keys.values():
            self._expire(key)
        while self.num_bytes > self._max_bytes:
            largest = max(self._keys.values(), key=lambda key: key.num_bytes)
            largest.remove(largest.oldest_id)

    def get(self, caller: Caller, id: str, param: str | None = None) -> StoredResponse:
        """Returns one of the caller's responses, or raises a 404 about the field `param`."""
        if (response := self._find(caller, id)) is None:
            code = "previous_response_not_found" if param else "response_not_found"
            raise _not_found_error(f"The response {id[:100]!r}", code, param)
        return response

    def get_item(self, caller: Caller, id: str) -> bytes:
        """Returns an output item of one of the caller's responses, or raises a 404."""
        match id.split("_", 3):
            case [_, response_id, position] if position.isdecimal() and len(position) < 10:
                response = self._find(caller, _RESPONSE_PREFIX + response_id)
                if response and int(position) < len(response.turn.outputs):
                    return response.turn.outputs[int(position)]
        raise _not_found_error(f"The output item {id[:100]!r}", "item_not_found", "input")

    def delete(self, caller: Caller, id: str) -> None:
        self.get(caller, id)
        self._keys[caller].remove(id)

    def _find(self, caller: Caller, id: str) -> StoredResponse | None:
        self._expire(key := self._keys[caller])
        if response := key.responses.get(id):
            key.responses.move_to_end(id)
            response.last_use = self._clock()
        return response

    def _expire(self, key: _KeyStore) -> None:
        earliest = self._clock() - MAX_IDLE_SECONDS
        while key.responses and key.responses[key.oldest_id].last_use < earliest:
            key.remove(key.oldest_id)


def _size(chunks: Sequence[bytes]) -> int:
    return sum(map(len, chunks)) + _ITEM_BYTES * len(chunks)


def _not_found_error(subject: str, code: str, param: str | None) -> RequestError:
    message = (
        f"{subject} was not found. A response is stored for the key that created it, in the "
        "memory of the router that served it, until that router restarts, needs the room, or sees "
        f"no use of it for {MAX_IDLE_SECONDS // 3600} hours. With several routers, send a "
        "conversation to one of them, or send all of its items in `input`."
    )
    return RequestError(404, code, message, param)
