"""Memory that kernels read and write."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from qwen3cli.backends.cpu.tables import SEGMENT
from qwen3cli.model.cache import KVCache
from qwen3cli.model.config import Qwen3Config
from qwen3cli.quant.layout import round_up

CACHE_LINE = 64


def zeros(*shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Aligned to a cache line. Pages cost nothing until they are written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def padded_rows(rows: int, width: int) -> NDArray[np.float32]:
    """With room to work in whole panels and groups, and a stride that spreads a column over the cache's sets."""
    return zeros(rows, round_up(width, 64) + 16)[:, :width]


class SegmentedCache(KVCache):
    """Laid out as `kernels/attention.py` describes. The used part is contiguous, and only it takes memory."""

    def __init__(self, config: Qwen3Config, capacity: int) -> None:
        super().__init__(capacity)
        segments = round_up(capacity, SEGMENT) // SEGMENT
        self.data = zeros(segments, SEGMENT * config.cache_values_per_token, dtype=np.float16)
        self.address: int = self.data.ctypes.data

    def _copy(self, source: KVCache, start: int, end: int) -> None:
        assert isinstance(source, SegmentedCache)
        if start < end:
            segments = slice(start // SEGMENT, round_up(end, SEGMENT) // SEGMENT)
            self.data[segments] = source.data[segments]
