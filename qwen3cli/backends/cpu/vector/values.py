"""Tiles and pointers: the two kinds of value that kernels compute with, as LLVM code under construction."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, Any

from llvmlite import ir
from numba.core.cgutils import get_or_insert_function

BYTE, SHORT, INT, LONG, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
ELEMENTS = {"i8": BYTE, "f16": SHORT, "bf16": SHORT, "i32": INT, "f32": FLOAT, "i64": LONG}

current_builder: ContextVar[ir.IRBuilder] = ContextVar("current_builder")
emit = current_builder.get


def call(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return emit().call(get_or_insert_function(emit().module, signature, name), arguments)


def shuffle(vector: ir.Value, lanes: Iterable[int], other: ir.Value | None = None) -> ir.Value:
    """The given lanes of `vector` followed by `other`."""
    mask = list(lanes)
    return emit().shuffle_vector(vector, other or vector, ir.Constant(ir.VectorType(INT, len(mask)), mask))


def split(vector: ir.Value, width: int) -> list[ir.Value]:
    return [shuffle(vector, range(start, start + width)) for start in range(0, vector.type.count, width)]


def join(vectors: list[ir.Value]) -> ir.Value:
    """Concatenate a power of two of equal vectors."""
    if len(vectors) == 1:
        return vectors[0]
    left, right = join(vectors[: len(vectors) // 2]), join(vectors[len(vectors) // 2 :])
    return shuffle(left, range(2 * left.type.count), right)


def view(vector: ir.Value, element: ir.Type) -> ir.Value:
    """The same bits as another element type."""
    size = vector.type.count * _bits(vector.type.element)
    return emit().bitcast(vector, ir.VectorType(element, size // _bits(element)))


def _bits(element: ir.Type) -> int:
    return 32 if element == FLOAT else int(element.width)


def long(value: Any) -> ir.Value:
    return LONG(value) if isinstance(value, int) else value


def times(a: Any, b: Any) -> Any:
    """The product of two integers, each a constant or known at run time."""
    return emit().mul(long(a), long(b))


@dataclass
class Tile:
    """A small matrix of fixed shape that lives in registers. Each row is one LLVM vector, of any width.

    Arithmetic is elementwise. Scalars and single rows broadcast, and a narrower row repeats.
    """

    rows: list[ir.Value]

    @property
    def width(self) -> int:
        return int(self.rows[0].type.count)

    @property
    def element(self) -> ir.Type:
        return self.rows[0].type.element

    def map(self, operation: Callable[..., ir.Value], *others: Tile | float) -> Tile:
        tiles = [self, *(as_tile(other, self.element) for other in others)]
        height, width = max(len(tile.rows) for tile in tiles), max(tile.width for tile in tiles)
        stretched = [[shuffle(row, (i % tile.width for i in range(width))) for row in tile.rows] for tile in tiles]
        return Tile([operation(*(rows[i % len(rows)] for rows in stretched)) for i in range(height)])

    def cast(self, instruction: str, element: ir.Type) -> Tile:
        return Tile([getattr(emit(), instruction)(row, ir.VectorType(element, self.width)) for row in self.rows])

    def __add__(self, other: Tile | float) -> Tile:
        return self.map(emit().fadd if self.element == FLOAT else emit().add, other)

    def __sub__(self, other: Tile | float) -> Tile:
        return self.map(emit().fsub if self.element == FLOAT else emit().sub, other)

    def __mul__(self, other: Tile | float) -> Tile:
        return self.map(emit().fmul if self.element == FLOAT else emit().mul, other)

    def __truediv__(self, other: Tile | float) -> Tile:
        return self.map(emit().fdiv, other)

    def __and__(self, other: Tile | int) -> Tile:
        return self.map(emit().and_, other)

    def __lshift__(self, bits: int) -> Tile:
        return self.map(emit().shl, bits)

    def __rshift__(self, bits: int) -> Tile:
        return self.map(emit().lshr, bits)


def as_tile(value: Any, element: ir.Type = FLOAT) -> Tile:
    """A tile as it is; a list of constants as one row; a constant or a run-time scalar as a 1 x 1 tile."""
    if isinstance(value, Tile):
        return value
    if isinstance(value, ir.Value):
        if value.type != element:
            value = (emit().fptrunc if isinstance(value.type, ir.DoubleType) else emit().sitofp)(value, element)
        return Tile([emit().insert_element(ir.VectorType(element, 1)(None), value, INT(0))])
    constants = value if isinstance(value, list) else [value]
    return Tile([ir.Constant(ir.VectorType(element, len(constants)), [element(each) for each in constants])])


@dataclass
class Pointer:
    """An unchecked address of elements of one kind. Offsets count elements, as in C."""

    address: ir.Value
    kind: str  # a key of ELEMENTS

    def to(self, pointee: ir.Type) -> ir.Value:
        return emit().bitcast(self.address, pointee.as_pointer())

    def __add__(self, offset: Any) -> Pointer:
        return Pointer(emit().gep(self.address, [times(offset, _bits(ELEMENTS[self.kind]) // 8)]), self.kind)

    def __getitem__(self, index: int) -> Any:
        return emit().load((self + index).to(ELEMENTS[self.kind]))

    def __setitem__(self, index: int, value: Any) -> None:
        element = ELEMENTS[self.kind]
        emit().store(element(value) if isinstance(value, int) else value, (self + index).to(element))


Bytes = Annotated[Pointer, "i8"]
Halves = Annotated[Pointer, "f16"]
Words = Annotated[Pointer, "i32"]
Floats = Annotated[Pointer, "f32"]
Longs = Annotated[Pointer, "i64"]
Stored = Annotated[Pointer, "stored"]  # a checkpoint's own type: the kernel is compiled once for each
