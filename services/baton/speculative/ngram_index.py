"""Finds where a sequence's latest tokens have occurred before, in a time that is constant."""

from array import array
from collections import OrderedDict
from typing import TypeAlias, TypeVar

import numpy as np

from baton.cache.pool import Ints
from baton_common.cache_namespace import in_namespace

Tokens: TypeAlias = "array[int]"  # Python reads single items faster from this than from NumPy.
_Keys = TypeVar("_Keys", int, np.ndarray)

MAX_INDEXED_TOKENS = 2**17  # in one index
MAX_ANSWER_BYTES = 2**26  # for the answers of all salts together
MAX_SALTS = 4096
MAX_MATCH = 16  # a match is compared backward for at most this many tokens
SEPARATOR = -1  # ends an answer; each index also starts with `MAX_MATCH` of these

_NGRAM = 4  # the longest n-gram that is hashed
_SLOTS_PER_TOKEN, _MIN_SLOTS, _MAX_SLOTS = 16, 2**11, 2**19
_CHUNK = 4096  # one search indexes at most this many tokens
_MIN_VECTORIZED = 32  # Fewer tokens than this are indexed faster without NumPy.


class NgramIndex:
    """A sequence of tokens, with the latest occurrence of each of its 1-, 2- and 4-grams.

    A *position* stands for the tokens before it. The hash table has one position in each slot, so a
    collision loses the older n-gram. It never gives a false match, because the tokens are compared.
    """

    __slots__ = ("_end", "_max_tokens", "_start", "_table", "tokens")

    def __init__(self, max_tokens: int = MAX_INDEXED_TOKENS) -> None:
        self.tokens: Tokens = array("i", [SEPARATOR] * MAX_MATCH)
        self._max_tokens = max_tokens
        self._clear_table()

    @property
    def num_bytes(self) -> int:
        return self.tokens.itemsize * len(self.tokens) + self._table.nbytes

    def extend(self, new_tokens: Ints) -> None:
        """Appends tokens, and leaves their indexing to the next searches.

        A full index keeps its latest three quarters in a new array, so that positions in the old
        array stay valid for those who have it.
        """
        self.tokens.frombytes(new_tokens[-self._max_tokens :].tobytes())
        length, num_slots = len(self.tokens) - MAX_MATCH, len(self._table)
        if length > self._max_tokens:
            self.tokens = self.tokens[:MAX_MATCH] + self.tokens[-self._max_tokens * 3 // 4 :]
            self._clear_table()
        elif length * _SLOTS_PER_TOKEN > 2 * num_slots < 2 * _MAX_SLOTS:
            self._clear_table()

    def find(self, text: Tokens) -> tuple[int, int]:
        """Returns the position and the length of a long match with the end of `text`, or zeros."""
        tokens, table = self.tokens, self._table
        if self._end < len(tokens) or self._start > MAX_MATCH + 1:
            self._index_chunk()
        for slot in _slots(text[-4], text[-3], text[-2], text[-1], len(table) - 1):
            if (position := table[slot]) and tokens[position - 1] == text[-1]:
                return position, match_length(tokens, position, text)
        return 0, 0

    def _clear_table(self) -> None:
        wanted = 1 << (len(self.tokens) * _SLOTS_PER_TOKEN).bit_length() - 1
        self._table = np.zeros(min(max(wanted, _MIN_SLOTS), _MAX_SLOTS), np.int32).data
        # The table has the positions in this range. It never has the last, which nothing follows.
        self._start = self._end = max(len(self.tokens), MAX_MATCH + 1)

    def _index_chunk(self) -> None:
        """Indexes the new positions, and then older ones that are missing, the latest first."""
        end = min(len(self.tokens), self._end + _CHUNK)
        start = max(MAX_MATCH + 1, self._start - _CHUNK + end - self._end)
        if end - self._end < _MIN_VECTORIZED:
            tokens, table, mask = self.tokens, self._table, len(self._table) - 1
            for n in range(self._end, end):
                long, medium, short = _slots(
                    tokens[n - 4], tokens[n - 3], tokens[n - 2], tokens[n - 1], mask
                )
                table[long] = table[medium] = table[short] = n
        else:
            self._index_range(self._end, end)
        if start < self._start:
            self._index_range(start, self._start)
        self._start, self._end = start, end

    def _index_range(self, start: int, end: int) -> None:
        tokens = np.asarray(self.tokens[start - _NGRAM : end - 1], np.int64)
        table, positions = np.asarray(self._table), np.arange(start, end, dtype=np.int32)
        for slots in _slots(tokens[:-3], tokens[1:-2], tokens[2:-1], tokens[3:], len(table) - 1):
            np.maximum.at(table, slots, positions)


class AnswerIndexes:
    """The finished answers of each cache salt. Salts share nothing but the limits on memory."""

    def __init__(self) -> None:
        self.num_bytes = 0
        self.by_salt: OrderedDict[str, NgramIndex] = OrderedDict()  # the latest answer's is last

    def add(self, salt: str, tokens: Ints) -> None:
        """Keeps an answer, and forgets the salts that have been idle longest if that is needed."""
        index = self._remove(salt) if salt in self.by_salt else NgramIndex()
        index.extend(np.append(tokens[-MAX_INDEXED_TOKENS:], np.int32(SEPARATOR)))
        self.by_salt[salt] = index
        self.num_bytes += index.num_bytes
        while self.num_bytes > MAX_ANSWER_BYTES or len(self.by_salt) > MAX_SALTS:
            self._remove(next(iter(self.by_salt)))

    def flush(self, namespace: str | None) -> None:
        for salt in [salt for salt in self.by_salt if in_namespace(salt, namespace)]:
            self._remove(salt)

    def _remove(self, salt: str) -> NgramIndex:
        index = self.by_salt.pop(salt)
        self.num_bytes -= index.num_bytes
        return index


def match_length(tokens: Tokens, position: int, text: Tokens) -> int:
    """Returns how many of the tokens before `position` equal the last ones of `text`."""
    length = 1
    while length <= MAX_MATCH and tokens[position - length] == text[-length]:
        length += 1
    return length - 1


def _slots(a: _Keys, b: _Keys, c: _Keys, d: _Keys, mask: int) -> tuple[_Keys, _Keys, _Keys]:
    """Returns the slots of the n-grams `abcd`, `cd` and `d`, for tokens or for arrays of them."""
    short = d * 0x2545F491
    medium = short + c * 0x1B873593 + 0x3C6EF372
    long = medium + b * 0x27D4EB2F + a * 0x165667B1 + 0x3C6EF372
    return long >> 11 & mask, medium >> 11 & mask, short >> 11 & mask
