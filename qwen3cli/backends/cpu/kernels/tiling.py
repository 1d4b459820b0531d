"""Tile heights are fixed at compile time, while the rows left to do are known only at run time."""

from collections.abc import Callable, Sequence
from typing import Any

from qwen3cli.backends.cpu.vector.staging import constant, jit


def any_height(tiles: Sequence[Callable[..., None]]) -> Callable[..., None]:
    """Compile `tiles[height - 1](height, ...)` for each height. The result runs the tallest that `rows` allows."""
    tile, height = tiles[-1], len(tiles)
    if height == 1:
        return jit(lambda _rows, *arguments: tile(constant(1), *arguments))
    shorter = any_height(tiles[:-1])

    @jit
    def choose(rows: int, *arguments: Any) -> None:
        if rows >= height:
            tile(constant(height), *arguments)
        else:
            shorter(rows, *arguments)

    return choose
