"""The yardstick for decode: how fast the team reads memory when it does nothing else."""

from qwen3cli.backends.cpu.tables import PROBE_FLOATS
from qwen3cli.backends.cpu.vector.arithmetic import full, reshape, row_sums
from qwen3cli.backends.cpu.vector.memory import load, store
from qwen3cli.backends.cpu.vector.staging import jit
from qwen3cli.backends.cpu.vector.values import Floats

STREAMS = 4  # several at once read faster than one
STREAM_FLOATS = PROBE_FLOATS // STREAMS
LINE = 16


@jit
def read_memory(first: int, last: int, worker: int, memory: Floats) -> None:
    for unit in range(first, last):
        start = memory + unit * PROBE_FLOATS
        sums = full(0.0, LINE, STREAMS)
        for i in range(0, STREAM_FLOATS, LINE):
            sums = sums + load(start + i, LINE, STREAMS, STREAM_FLOATS)
        store(start, row_sums(reshape(sums, 1)) * (1 / PROBE_FLOATS))  # so that the reads cannot be optimised away
