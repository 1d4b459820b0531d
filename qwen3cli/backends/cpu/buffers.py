"""Memory that kernels read and write."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from qwen3cli.backends.cpu.tables import CACHE_LINE, LARGEST_RECORD, PLANES, SEGMENT, STRIP
from qwen3cli.model.cache import KVCache
from qwen3cli.model.config import Qwen3Config
from qwen3cli.quant.layout import GROUP, round_up


def zeros(*shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Aligned to a cache line. Pages cost nothing until they are written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def padded_rows(rows: int, width: int) -> NDArray[np.float32]:
    """With room to work in whole panels and groups, and a stride that spreads a column over the cache's sets."""
    return zeros(rows, round_up(width, 64) + 16)[:, :width]


def activation_codes(rows: int, width: int) -> NDArray[np.int32]:
    return zeros(rows, round_up(width, GROUP) // GROUP, LARGEST_RECORD, dtype=np.int32)


class SegmentedCache(KVCache):
    """Laid out as `kernels/attention.py` describes. The used part is contiguous, and only it takes memory."""

    def __init__(self, config: Qwen3Config, capacity: int) -> None:
        super().__init__(capacity)
        segments = round_up(capacity, SEGMENT) // SEGMENT
        self.data = zeros(segments, SEGMENT * config.cache_values_per_token, dtype=np.float16)
        self.address: int = self.data.ctypes.data
        heads, dim = config.num_hidden_layers * config.num_key_value_heads, config.head_dim
        halves = self.data.view(np.uint16).reshape(segments, heads, 2, PLANES, -1)
        self._keys = halves[:, :, 0].reshape(segments, heads, PLANES, SEGMENT // STRIP, dim // PLANES, STRIP)
        self._values = halves[:, :, 1].reshape(segments, heads, PLANES, dim // STRIP, SEGMENT // PLANES, STRIP)

    def _cell(self, cell: int) -> tuple[NDArray[np.uint16], NDArray[np.uint16]]:
        segment, place = divmod(cell, SEGMENT)
        keys = self._keys[segment, :, :, place // STRIP, :, place % STRIP]
        return keys, self._values[segment, :, place % PLANES, :, place // PLANES]

    def _move(self, source_cell: int, cell: int) -> None:
        for source, destination in zip(self._cell(source_cell), self._cell(cell), strict=True):
            destination[...] = source

    def _copy(self, source: KVCache, start: int, end: int) -> None:
        assert isinstance(source, SegmentedCache)
        if start < end:
            segments = slice(start // SEGMENT, round_up(end, SEGMENT) // SEGMENT)
            self.data[segments] = source.data[segments]
