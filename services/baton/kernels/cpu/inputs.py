"""The fixed buffers from which a recorded program reads each batch."""

import numpy as np

from baton.kernels.cpu.pool import CpuPool, outside
from baton.kernels.cpu.records import PIECE
from baton.kernels.interface import Batch, Ints, Limits


class Inputs:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._counts = np.zeros(3, np.int64)
        self.row_count, self.output_count, self.piece_count = (
            self._counts[i:].ctypes.data for i in range(3)
        )
        self.tokens = np.zeros(limits.rows, np.int32)
        self.output_rows = np.zeros(limits.spans, np.int32)
        self.pieces = np.zeros((limits.spans + limits.rows // PIECE, 4), np.int64)
        self.vocabulary = np.iinfo(np.int32).max
        self.context_length = limits.context_length
        self._pools: dict[int, CpuPool] = {}
        self._headers: dict[int, np.ndarray] = {}
        self._tables: dict[int, Ints] = {}

    def page_table(self, group: int, pool: CpuPool) -> int:
        """Where each batch will leave the address and stride of a group's page table."""
        self._pools[group] = pool
        return int(self._headers.setdefault(group, np.zeros(2, np.int64)).ctypes.data)

    def load(self, batch: Batch) -> None:
        """Checks everything that becomes an address, since the kernels do not."""
        tokens, outputs = batch.tokens.numpy(), batch.output_rows
        starts, lengths = batch.row_starts.tolist(), batch.lengths.tolist()
        if len(tokens) > self._limits.rows or max(len(lengths), len(outputs)) > self._limits.spans:
            raise ValueError(f"the batch exceeds {self._limits}")
        if starts[0] != 0 or starts[-1] != len(tokens):
            raise ValueError("the spans do not cover the batch's rows")
        self.tokens[: len(tokens)] = tokens
        self.output_rows[: len(outputs)] = outputs
        if outside(self.tokens[: len(tokens)], self.vocabulary):
            raise ValueError(f"a token is outside the vocabulary of {self.vocabulary}")
        if outside(self.output_rows[: len(outputs)], len(tokens)):
            raise ValueError("an output row is outside the batch")

        order = list(range(len(lengths)))
        for group, pool in self._pools.items():
            table = self._tables[group] = np.ascontiguousarray(batch.page_tables[group], np.int32)
            if len(table) < len(lengths) or table.shape[1] < pool.group.pages_for(max(lengths)):
                raise ValueError("a page table is too small for its contexts")
            pool.check(table)
            self._headers[group][:] = table.ctypes.data, table.shape[1]
            # Spans that share a prefix run back to back, so only the first reads it from memory.
            order.sort(key=table[:, 0].tolist().__getitem__)

        pieces = []
        for span in order:
            start, end, length = starts[span], starts[span + 1], lengths[span]
            if not 0 <= end - start <= length <= self.context_length:
                raise ValueError(f"{end - start} rows cannot end a context of {length}")
            for row in range(start, end, PIECE):
                pieces += [span, row, min(PIECE, end - row), length - end + row]
        self.pieces.reshape(-1)[: len(pieces)] = pieces
        self._counts[:] = len(tokens), len(outputs), len(pieces) // 4
