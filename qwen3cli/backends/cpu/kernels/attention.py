"""Grouped-query attention over a float16 cache.

Cache: [segment][layer][KV head][keys, values]
  keys:   [dim % PLANES][strip of positions][dim / PLANES][STRIP]
  values: [position % PLANES][strip of dims][position / PLANES][STRIP]
Both products then use one tile, which reads PLANES streams at once: memory serves that faster than one.

Queries: [KV head][token][head in group][dim], so the rows that read a KV head lie together.
States:  [part][KV head][token][head in group][weighted values, peak score, total weight]
"""

import math
from collections.abc import Callable

from qwen3cli.backends.cpu.kernels.packed import quantize_row
from qwen3cli.backends.cpu.kernels.tiling import any_height
from qwen3cli.backends.cpu.tables import (
    PLANES,
    SEGMENT,
    STATE_EXTRA,
    STRIP,
    TOKEN_CACHE,
    TOKEN_CELL,
    TOKEN_FIELDS,
    TOKEN_HIDDEN,
)
from qwen3cli.backends.cpu.vector.arithmetic import (
    as_floats,
    exp2,
    fma,
    full,
    keep_first,
    maximum,
    nearest_integer,
    row_maxima,
    row_sums,
)
from qwen3cli.backends.cpu.vector.memory import cast, load, prefetch, store
from qwen3cli.backends.cpu.vector.staging import jit, staged
from qwen3cli.backends.cpu.vector.target import ISA
from qwen3cli.backends.cpu.vector.values import Floats, Halves, Longs, Tile, Words, times

ROWS = ISA.tile_tokens
PLANE_STRIP, PLANE_SEGMENT = STRIP // PLANES, SEGMENT // PLANES
FIXED_POINT = 2.0**22  # weights are added up as integers, so that their places do not matter
NO_SCORE = -1e30
SCORE_STRIDE = SEGMENT + STATE_EXTRA


def _strip_product(width: int) -> Callable[..., None]:
    @jit
    def tile(
        rows: int,
        x: Floats,
        x_stride: int,
        strip: Halves,
        ahead: int,
        plane: int,
        length: int,
        out: Floats,
        out_stride: int,
    ) -> None:
        """out [rows, STRIP] = x [rows, length] @ strip [length, STRIP], with `length` rounded up to whole planes."""
        for column in range(0, STRIP, width):
            sums = full(0.0, width, rows)
            for i in range(0, length, PLANES):
                sums = _add_planes(sums, x + i, x_stride, strip + i * PLANE_STRIP + column, ahead, plane)
            store(out + column, sums, out_stride)

    return tile


@staged
def _add_planes(sums: Tile, x: Floats, x_stride: int, strip: Halves, ahead: int, plane: int) -> Tile:
    for index in range(PLANES):
        row = strip + times(index, plane)
        prefetch(row + ahead)
        sums = fma(load(x + index, 1, len(sums.rows), x_stride), load(row, sums.width), sums)
    return sums


# A short tile takes the strip's whole width. A tall one has registers for part of it at a time.
_short_tile, _tall_tile = _strip_product(STRIP), _strip_product(min(STRIP, ISA.float_width))
_tiles = any_height([_short_tile] * 2 + [_tall_tile] * (ROWS - 2))


@jit
def _hide(own_score: Floats, hidden: int) -> None:
    """Blind a token of a tree to the other branches."""
    while hidden:
        if hidden & 1:
            store(own_score, full(-math.inf, 1))
        own_score, hidden = own_score + -1, hidden >> 1


@jit
def _softmax(scores: Floats, visible: int, length: int, summary: Floats) -> None:
    """Turn the first `visible` scores into weights and zero the rest. `summary` gets their peak and total."""
    peaks = full(NO_SCORE, STRIP)
    for i in range(0, length, STRIP):
        if visible - i < STRIP:
            store(scores + i, keep_first(load(scores + i, STRIP), visible - i, -math.inf))
        peaks = maximum(peaks, load(scores + i, STRIP))
    peak, totals = row_maxima(peaks), nearest_integer(full(0.0, STRIP))
    for i in range(0, length, STRIP):
        weights = exp2(load(scores + i, STRIP) - peak)
        store(scores + i, weights)
        totals = totals + nearest_integer(weights * FIXED_POINT)
    store(summary, peak)
    store(summary + 1, as_floats(row_sums(totals)) * (1 / FIXED_POINT))


@jit
def _clear(state: Floats, dim: int) -> None:
    for i in range(0, dim, STRIP):
        store(state + i, full(0.0, STRIP))
    store(state + dim, full(NO_SCORE, 1))
    store(state + dim + 1, full(0.0, 1))


@jit
def _absorb(state: Floats, other: Floats, dim: int) -> None:
    """Add later keys to a running softmax. Where either side is clear, the result is exactly the other."""
    peak, other_peak = load(state + dim, 1), load(other + dim, 1)
    new_peak = maximum(peak, other_peak)
    keep, take = exp2(peak - new_peak), exp2(other_peak - new_peak)
    for i in range(0, dim, STRIP):
        store(state + i, fma(load(other + i, STRIP), take, load(state + i, STRIP) * keep))
    store(state + dim, new_peak)
    store(state + dim + 1, fma(load(other + dim + 1, 1), take, load(state + dim + 1, 1) * keep))


@jit
def _attend_segment(
    step: Longs,
    queries: Floats,
    tokens: int,
    group: int,
    dim: int,
    keys: Halves,
    next_keys: int,
    visible: int,
    scratch: Floats,
    states: Floats,
) -> None:
    """Absorb one segment. The first token sees `visible` of its keys, and each later token one more.

    While it reads the keys it prefetches the values, and then the keys that lie `next_keys` further on.
    """
    rows, state_size = tokens * group, dim + STATE_EXTRA
    length, plane = min(visible + tokens - 1, SEGMENT), dim * PLANE_SEGMENT
    scores, partial = scratch, scratch + rows * SCORE_STRIDE
    for i in range(0, length, STRIP):
        for row in range(0, rows, ROWS):
            _tiles(
                rows - row,
                queries + row * dim,
                dim,
                keys + i * dim // PLANES,
                dim * SEGMENT,
                plane,
                dim,
                scores + row * SCORE_STRIDE + i,
                SCORE_STRIDE,
            )
    for token in range(tokens):
        hidden = step[token * TOKEN_FIELDS + TOKEN_HIDDEN] if visible <= SEGMENT else 0
        for row in range(token * group, (token + 1) * group):
            _hide(scores + row * SCORE_STRIDE + (visible + token - 1), hidden)
            _softmax(scores + row * SCORE_STRIDE, visible + token, length, partial + row * state_size + dim)
    for i in range(0, dim, STRIP):
        values = keys + dim * SEGMENT + i * PLANE_SEGMENT
        for row in range(0, rows, ROWS):
            _tiles(
                rows - row,
                scores + row * SCORE_STRIDE,
                SCORE_STRIDE,
                values,
                next_keys - dim * SEGMENT,
                plane,
                length,
                partial + row * state_size + i,
                state_size,
            )
    for row in range(rows):
        _absorb(states + row * state_size, partial + row * state_size, dim)


@jit
def attend(
    first: int,
    last: int,
    worker: int,
    token_count: Longs,
    step: Longs,
    run_count: Longs,
    run_starts: Longs,
    part_count: Longs,
    queries: Floats,
    kv_heads: int,
    group: int,
    dim: int,
    layer_offset: int,
    segment_stride: int,
    scratch: Floats,
    scratch_stride: int,
    states: Floats,
) -> None:
    """A unit is a KV head, a run of consecutive tokens, and a part: all of their keys, or one segment."""
    runs, parts, state_size = run_count[0], part_count[0], dim + STATE_EXTRA
    for unit in range(first, last):
        head, run, part = unit // (runs * parts), unit // parts % runs, unit % parts
        token, tokens = run_starts[run], run_starts[run + 1] - run_starts[run]
        cell = step[token * TOKEN_FIELDS + TOKEN_CELL]
        cache = cast(step[token * TOKEN_FIELDS + TOKEN_CACHE], "f16") + layer_offset + head * 2 * SEGMENT * dim
        own_queries = queries + (head * token_count[0] + token) * group * dim
        own_states = states + ((part * kv_heads + head) * token_count[0] + token) * group * state_size
        for row in range(tokens * group):
            _clear(own_states + row * state_size, dim)
        segments = (cell + tokens - 1) // SEGMENT + 1
        for segment in range(part, segments if parts == 1 else min(part + 1, segments)):
            _attend_segment(
                step + token * TOKEN_FIELDS,
                own_queries,
                tokens,
                group,
                dim,
                cache + segment * segment_stride,
                segment_stride if segment + 1 < segments else (2 * SEGMENT * dim - segment * segment_stride),
                cell + 1 - segment * SEGMENT,
                scratch + worker * scratch_stride,
                own_states,
            )


@jit
def merge_heads(
    first: int,
    last: int,
    worker: int,
    token_count: Longs,
    part_count: Longs,
    states: Floats,
    kv_heads: int,
    group: int,
    dim: int,
    out: Floats,
    out_stride: int,
    smoothing: Floats,
    codes: Words,
) -> None:
    """Join the parts in order, finish the softmax and quantise. A unit is a token."""
    state_size = dim + STATE_EXTRA
    part_size = kv_heads * token_count[0] * group * state_size
    for token in range(first, last):
        row = out + token * out_stride
        for head in range(kv_heads * group):
            state = states + ((head // group * token_count[0] + token) * group + head % group) * state_size
            for part in range(1, part_count[0]):
                _absorb(state, state + part * part_size, dim)
            scale = full(1.0, 1) / load(state + dim + 1, 1)
            for i in range(0, dim, STRIP):
                store(row + head * dim + i, load(state + i, STRIP) * scale)
        quantize_row(row, kv_heads * group * dim, smoothing, codes, token)
