"""The binary interface between Python and the compiled kernels.

Arguments travel in structs. One `Struct` subclass is the definition for both sides: Python fills
it by keyword and packs it, and a kernel reads the same fields from the packed memory. Each field
is one 64-bit word, except that a field whose type is another struct embeds that struct.

Python fills a pointer field with an address, or with 0 for null. The field's annotation says what
the kernel finds at that address. Strides count elements unless their name says bytes.

The compiler's process imports this module and every `args.py`, so none of them may import torch.
"""

import dataclasses
import struct
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, TypeVar, dataclass_transform, get_args

import numpy as np
from numpy.typing import NDArray

# The size of one operation in a program: its kernel's address, followed by its arguments.
OP_WORDS = 32

F32Ptr = Annotated[Any, "float32"]
StoredPtr = Annotated[Any, "stored"]  # the dtype of weights and KV
OperandPtr = Annotated[Any, "operand"]  # the dtype in which activations are multiplied
BytePtr = Annotated[Any, "uint8"]
I32Ptr = Annotated[Any, "int32"]
I64Ptr = Annotated[Any, "int64"]

T = TypeVar("T")
StructPtr = Annotated[T | Any, "struct"]  # a kernel reads `op.pool.width` through it
StructArray = Annotated[Sequence[T] | Any, "struct"]  # a kernel reads `op.workspaces[thread]`


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Struct:
    """The base of all argument structs. Each subclass becomes a frozen, keyword-only dataclass."""

    word_format: ClassVar[str]  # one format character of the `struct` module for each word
    word_offsets: ClassVar[dict[str, int]]  # the first word of each field

    def __init_subclass__(cls) -> None:
        cls.word_format, cls.word_offsets = "", {}
        definition: Any = dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        for field in dataclasses.fields(definition):
            cls.word_offsets[field.name] = len(cls.word_format)
            inner = embedded_struct(field.type)
            cls.word_format += inner.word_format if inner else "d" if field.type is float else "q"

    def pack(self) -> bytes:
        """Returns the struct's bytes, as a kernel reads them."""
        return struct.pack(self.word_format, *self._words())

    def _words(self) -> Iterator[float]:
        for value in vars(self).values():
            yield from value._words() if isinstance(value, Struct) else (value,)


def embedded_struct(annotation: Any) -> type[Struct] | None:
    """Returns the struct that a field of this type embeds, or None for a number or a pointer."""
    base = (*get_args(annotation), annotation)[0]
    return base if isinstance(base, type) and issubclass(base, Struct) else None


def pack_array(*structs: Struct) -> NDArray[np.int64]:
    """Packs structs of one type into a writable array, which must outlive its use by kernels."""
    return np.frombuffer(bytearray().join(each.pack() for each in structs), np.int64)


class OpArgs(Struct):
    """The arguments of one operation. The subclass's name is also the name of its entry point."""

    unit: ClassVar[str]  # the key in `units.UNITS` of the object file that has the entry point


class Rows(Struct):
    """A matrix whose row i starts at `data + i * stride`. The aliases below give it a dtype."""

    data: Annotated[Any, "element"]
    stride: int

    @staticmethod
    def of(tensor: Any) -> "Rows":
        """Describes a two-dimensional torch tensor."""
        return Rows(data=tensor.data_ptr(), stride=tensor.stride(0))


F32Rows = Annotated[Rows, "float32"]
OperandRows = Annotated[Rows, "operand"]
ByteRows = Annotated[Rows, "uint8"]
I32Rows = Annotated[Rows, "int32"]
NO_ROWS = Rows(data=0, stride=0)
