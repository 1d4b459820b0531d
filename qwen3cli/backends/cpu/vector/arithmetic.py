"""Arithmetic on tiles that is the same on every instruction set. Every sum has one fixed order."""

from collections.abc import Callable

from llvmlite import ir

from qwen3cli.backends.cpu.vector.staging import staged
from qwen3cli.backends.cpu.vector.values import FLOAT, INT, Tile, as_tile, call, emit, join, shuffle, split

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits
# 2^x on [-0.5, 0.5], highest power first; relative error under 2e-7
EXP2_POLYNOMIAL = (1.3276472e-3, 9.6755413e-3, 5.5507133e-2, 2.4022120e-1, 6.9314697e-1, 1.0)


def _intrinsic(name: str) -> Callable[..., ir.Value]:
    return lambda *rows: call(f"llvm.{name}.v{rows[0].type.count}f32", rows[0].type, *rows)


@staged
def as_floats(integers: Tile) -> Tile:
    return integers.cast("sitofp", FLOAT)


@staged
def full(value: float, width: int, rows: int = 1) -> Tile:
    return Tile([shuffle(as_tile(value).rows[0], [0] * width)] * rows)


@staged
def reshape(tile: Tile, rows: int) -> Tile:
    """Cut rows into pieces, or join neighbouring rows."""
    if rows >= len(tile.rows):
        return Tile([piece for row in tile.rows for piece in split(row, tile.width * len(tile.rows) // rows)])
    joined = len(tile.rows) // rows
    return Tile([join(tile.rows[row * joined : (row + 1) * joined]) for row in range(rows)])


@staged
def fma(a: Tile, b: Tile | float, c: Tile | float) -> Tile:
    """a * b + c"""
    return a.map(_intrinsic("fmuladd"), b, c)


@staged
def maximum(a: Tile, b: Tile | float) -> Tile:
    """`b` where either is NaN."""
    return a.map(lambda x, y: emit().select(emit().fcmp_ordered(">", x, y), x, y), b)


@staged
def minimum(a: Tile, b: Tile | float) -> Tile:
    """`b` where either is NaN."""
    return a.map(lambda x, y: emit().select(emit().fcmp_ordered("<", x, y), x, y), b)


@staged
def keep_first(tile: Tile, count: int, filler: float) -> Tile:
    """Replace the lanes from `count` on."""
    lanes = as_tile(list(range(tile.width)))
    return tile.map(lambda x, i, n, y: emit().select(emit().fcmp_ordered("<", i, n), x, y), lanes, count, filler)


def absolute(tile: Tile) -> Tile:
    return tile.map(_intrinsic("fabs"))


@staged
def sqrt(tile: Tile) -> Tile:
    return tile.map(_intrinsic("sqrt"))


@staged
def nearest_integer(tile: Tile) -> Tile:
    return (tile + ROUNDER).cast("bitcast", INT) - as_tile(ROUNDER).cast("bitcast", INT)


@staged
def exp2(tile: Tile) -> Tile:
    """2^x for x up to 127. It is exactly 1 at 0, and exactly 0 from -127 down."""
    clamped = maximum(as_tile(-127.0), tile)
    shifted = clamped + (ROUNDER + 127)  # its low bits are the exponent field of 2^round(x)
    fraction = clamped - (shifted - (ROUNDER + 127))
    result = as_tile(EXP2_POLYNOMIAL[0])
    for coefficient in EXP2_POLYNOMIAL[1:]:
        result = fma(result, fraction, coefficient)
    return result * (shifted.cast("bitcast", INT) << 23).cast("bitcast", FLOAT)


def swap(tile: Tile, distance: int) -> Tile:
    """Exchange lane i with lane i ^ distance."""
    return Tile([shuffle(row, (lane ^ distance for lane in range(tile.width))) for row in tile.rows])


def fold(tile: Tile, combine: Callable[[Tile, Tile], Tile], width: int = 1) -> Tile:
    """Combine the two halves of each row until `width` lanes are left."""
    while tile.width > width:
        halves = reshape(tile, 2 * len(tile.rows)).rows
        tile = combine(Tile(halves[::2]), Tile(halves[1::2]))
    return tile


@staged
def row_sums(tile: Tile) -> Tile:
    return fold(tile, Tile.__add__)


@staged
def sum_runs(tile: Tile, run: int) -> Tile:
    """Add up each `run` neighbouring lanes."""
    return reshape(row_sums(reshape(tile, len(tile.rows) * tile.width // run)), len(tile.rows))


@staged
def row_maxima(tile: Tile) -> Tile:
    return fold(tile, maximum)


@staged
def hadamard(tile: Tile) -> Tile:
    """Each row times Sylvester's matrix of ones and minus ones."""
    for level in range(tile.width.bit_length() - 1):
        signs = as_tile([-1.0 if lane >> level & 1 else 1.0 for lane in range(tile.width)])
        tile = fma(tile, signs, swap(tile, 1 << level))
    return tile
