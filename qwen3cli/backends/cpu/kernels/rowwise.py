"""RMSNorm and SwiGLU. Each also quantises its result for the product that follows. A unit is a token."""

import math

from qwen3cli.backends.cpu.kernels.packed import quantize_row
from qwen3cli.backends.cpu.vector.arithmetic import exp2, fma, full, minimum, row_sums, sqrt
from qwen3cli.backends.cpu.vector.memory import load, store
from qwen3cli.backends.cpu.vector.staging import jit
from qwen3cli.backends.cpu.vector.values import Floats, Longs, Words

RUN = 32  # floats handled at once
LOG2_E = math.log2(math.e)


@jit
def normalize(x: Floats, width: int, gains: Floats, eps: float, out: Floats) -> None:
    squares = full(0.0, RUN)
    for start in range(0, width, RUN):
        values = load(x + start, RUN)
        squares = fma(values, values, squares)
    scale = full(1.0, 1) / sqrt(row_sums(squares) / width + eps)
    for start in range(0, width, RUN):
        store(out + start, load(x + start, RUN) * scale * load(gains + start, RUN))


@jit
def rms_norm(
    first: int,
    last: int,
    worker: int,
    sources: Longs,
    x: Floats,
    width: int,
    gains: Floats,
    eps: float,
    out: Floats,
    out_stride: int,
    smoothing: Floats,
    codes: Words,
) -> None:
    """Row i of `out` comes from row `sources[i]` of `x`. Both have the same stride."""
    for token in range(first, last):
        normalize(x + sources[token] * out_stride, width, gains, eps, out + token * out_stride)
        quantize_row(out + token * out_stride, width, smoothing, codes, token)


@jit
def swiglu(
    first: int,
    last: int,
    worker: int,
    gates: Floats,
    ups: Floats,
    in_stride: int,
    width: int,
    out: Floats,
    out_stride: int,
    smoothing: Floats,
    codes: Words,
) -> None:
    for token in range(first, last):
        row = out + token * out_stride
        for start in range(0, width, RUN):
            gate, up = load(gates + token * in_stride + start, RUN), load(ups + token * in_stride + start, RUN)
            store(row + start, gate * up / (exp2(minimum(gate * -LOG2_E, 126.0)) + 1.0))
        quantize_row(row, width, smoothing, codes, token)
