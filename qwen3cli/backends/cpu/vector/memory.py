"""Moving tiles between memory and registers. 16-bit floats widen to float32 on the way in."""

from llvmlite import ir

from qwen3cli.backends.cpu.tables import CACHE_LINE
from qwen3cli.backends.cpu.vector.arithmetic import maximum, minimum
from qwen3cli.backends.cpu.vector.staging import staged
from qwen3cli.backends.cpu.vector.target import ISA
from qwen3cli.backends.cpu.vector.values import (
    BYTE,
    ELEMENTS,
    FLOAT,
    INT,
    SHORT,
    Pointer,
    Tile,
    as_tile,
    call,
    emit,
    times,
)

LARGEST_HALF = 65504.0
HALF_EXPONENT_GAP = 2.0**112  # between the exponent biases of float32 and float16


def _row_starts(pointer: Pointer, rows: int, stride: int) -> list[Pointer]:
    return [pointer + times(row, stride) for row in range(rows)]


@staged
def load(pointer: Pointer, width: int, rows: int = 1, stride: int = 0) -> Tile:
    """A [rows, width] tile whose rows start `stride` elements apart."""
    vector = ir.VectorType(ELEMENTS[pointer.kind], width)
    tile = Tile([emit().load(start.to(vector), align=1) for start in _row_starts(pointer, rows, stride)])
    if pointer.kind == "bf16":
        return (tile.cast("zext", INT) << 16).cast("bitcast", FLOAT)
    return _from_half(tile) if pointer.kind == "f16" else tile


@staged
def store(pointer: Pointer, tile: Tile, stride: int = 0) -> None:
    tile = _to_half(tile) if pointer.kind == "f16" else tile
    for start, row in zip(_row_starts(pointer, len(tile.rows), stride), tile.rows, strict=True):
        emit().store(row, start.to(row.type), align=1)


@staged
def scatter(pointer: Pointer, tile: Tile, planes: int, plane_stride: int, stride: int) -> None:
    """Deal one row's elements out to `planes` columns in turn."""
    (row,) = (_to_half(tile) if pointer.kind == "f16" else tile).rows
    for plane, column in enumerate(_row_starts(pointer, planes, plane_stride)):
        for index, place in enumerate(_row_starts(column, tile.width // planes, stride)):
            place[0] = emit().extract_element(row, INT(index * planes + plane))


@staged
def cast(source: Pointer | int, kind: str) -> Pointer:
    """A pointer, or an address held in an integer, as a pointer to another kind of element."""
    address = source.address if isinstance(source, Pointer) else emit().inttoptr(source, BYTE.as_pointer())
    return Pointer(address, kind)


@staged
def cast_like(address: int, example: Pointer) -> Pointer:
    return cast(address, example.kind)


@staged
def is_null(pointer: Pointer) -> bool:
    return emit().icmp_unsigned("==", pointer.address, pointer.address.type(None))


@staged
def prefetch(pointer: Pointer, size: int = CACHE_LINE) -> None:
    """Ask for `size` bytes that will be read soon. Any address is safe."""
    for offset in range(0, size, CACHE_LINE):
        call("llvm.prefetch.p0", ir.VoidType(), (cast(pointer, "i8") + offset).address, INT(0), INT(3), INT(1))


def _from_half(bits: Tile) -> Tile:
    if ISA.features:
        return bits.cast("bitcast", ir.HalfType()).cast("fpext", FLOAT)
    # With no instruction for it, LLVM would call a C runtime that may not be there.
    signed = bits.cast("sext", INT) << 13
    return (signed & 0x8FFFFFFF).cast("bitcast", FLOAT) * HALF_EXPONENT_GAP


def _to_half(tile: Tile) -> Tile:
    tile = minimum(as_tile(LARGEST_HALF), maximum(as_tile(-LARGEST_HALF), tile))  # in this order, NaN stays NaN
    if ISA.features:
        return tile.cast("fptrunc", ir.HalfType()).cast("bitcast", SHORT)
    bits = (tile / HALF_EXPONENT_GAP).cast("bitcast", INT) + 0x1000
    return (((bits >> 13) & 0x7FFF) + ((bits >> 16) & 0x8000)).cast("trunc", SHORT)
