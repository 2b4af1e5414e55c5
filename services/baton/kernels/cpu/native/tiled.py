"""Attention's two products on AMX. Both take the registers as `shape` leaves them."""

from baton.kernels.cpu.native import amx
from baton.kernels.cpu.native.bridge import Fields, emitted
from baton.kernels.cpu.native.target import LANES, LINE, PAIR, PANEL
from baton.kernels.cpu.native.vector import INTS, Code, Pointer, Value
from baton.kernels.cpu.records import BLOCK, CHUNK


@emitted
def shape(code: Code, queries: Value) -> None:
    amx.Tiles(code).shape([queries] * 5 + [amx.ROWS] * 3)


@emitted
def stay_awake(code: Code) -> None:
    amx.Tiles(code).stay_awake()


@emitted
def score(
    code: Code,
    space: Fields,
    queries: Pointer,
    width: Value,
    count: Value,
    is_new: Value,
) -> None:
    """Registers 0 to 3 have four blocks' scores, 4 the queries, and the rest keys in turn."""
    tiles = amx.Tiles(code)
    for index in code.range(count, 4):
        blocks = [(space.blocks + index + each).follow(space.staged) for each in range(4)]
        for each in range(4):
            tiles.zero(each)
        for d in code.range(width, amx.DEPTH):
            tiles.load(4, queries + d, width)
            for each, keys in enumerate(blocks):
                with code.when(is_new > 0):
                    for line in range(0, amx.DEPTH * BLOCK, LINE):
                        (keys + (width + d) * BLOCK + line).prefetch()
                tiles.load(5 + each % 3, keys + d * BLOCK, BLOCK * PAIR)
                tiles.multiply(each, 4, 5 + each % 3)
        for each in range(4):
            tiles.store(each, space.scores + (index + each) * BLOCK, CHUNK)


@emitted
def join_values(code: Code, space: Fields, width: Value, count: Value) -> None:
    """Lays the blocks' values end to end, since a product on AMX takes two blocks' at once."""
    for index in code.range(count):
        values = (space.blocks + index).follow(space.staged) + width * BLOCK
        next_keys = (space.upcoming + index).follow(space.staged)
        for start in code.range(width * BLOCK, 4 * LINE):
            for offset in (start + line * LINE for line in range(4)):
                (next_keys + offset).prefetch()
                (space.values + index * width * BLOCK + offset).write((values + offset).read(INTS))


@emitted
def mix(code: Code, space: Fields, sums: Pointer, width: Value, count: Value) -> None:
    """Registers 0 to 3 have sums, 4 weights, and the rest values in turn."""
    tiles = amx.Tiles(code)
    for d in code.range(width, 2 * PANEL):
        for panels in code.cases(((width - d) // PANEL).at_most(2), 2):
            vectors = range(2 * panels)
            for each in vectors:
                tiles.load(each, sums + d + each * LANES, width)
            for slot in code.range(count * BLOCK, amx.DEPTH):
                values = space.values + slot * width + d * PAIR
                tiles.load(4, space.weights + slot, CHUNK)
                for each in vectors:
                    tiles.load(5 + each % 3, values + each * LANES * PAIR, width * PAIR)
                    tiles.multiply(each, 4, 5 + each % 3)
            for each in vectors:
                tiles.store(each, sums + d + each * LANES, width)
