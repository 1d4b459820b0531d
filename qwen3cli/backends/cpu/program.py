"""A program is a table of kernel calls, recorded once and replayed for every step."""

import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qwen3cli.backends.cpu.library import Library
from qwen3cli.backends.cpu.tables import CALL_FIELDS
from qwen3cli.checkpoint.weights import type_name

Count = NDArray[np.int64]  # one cell, set before each replay


def new_count(value: int = 0) -> Count:
    return np.array([value], np.int64)


@dataclass
class Call:
    kernel: str
    units: Count
    arguments: dict[str, Any] = field(default_factory=dict)


def reader_of(kernel: str, weights: Any) -> str:
    """The variant of a kernel that reads this tensor's type."""
    return f"{kernel}_{type_name(weights)}"


def word(argument: Any) -> int:
    """Arrays and tensors pass their address, None a null pointer, and a float its bits."""
    if argument is None or isinstance(argument, int):
        return argument or 0
    if isinstance(argument, float):
        return int(struct.unpack("q", struct.pack("d", argument))[0])
    return int(argument.ctypes.data if isinstance(argument, np.ndarray) else argument.data_ptr())


class Program:
    def __init__(self, library: Library, calls: list[Call]) -> None:
        self.calls = calls  # keeps alive what the table points to
        self._table = np.zeros((len(calls), CALL_FIELDS), np.int64)
        for row, call in zip(self._table, calls, strict=True):
            arguments = [call.arguments[name] for name in library.signatures[call.kernel]]
            row[: 2 + len(arguments)] = [library.addresses[call.kernel], *map(word, (call.units, *arguments))]
        self._start = self._table.ctypes.data

    def address(self, index: int) -> int:
        return int(self._start + min(index, len(self.calls)) * 8 * CALL_FIELDS)
