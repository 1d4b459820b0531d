"""A mixture of experts. Each (token, expert) pair gets a row, and an expert's rows lie together from the start of a
tile, so that the ordinary products can take them. Only the experts that were chosen are read."""

import math
from collections.abc import Callable

from qwen3cli.backends.cpu.kernels.dense import dense_product
from qwen3cli.backends.cpu.kernels.packed import TILE_RECORDS, TOKENS, first_record
from qwen3cli.backends.cpu.kernels.rowwise import LOG2_E, RUN, swiglu
from qwen3cli.backends.cpu.tables import (
    EXPERT_FIELDS,
    EXPERT_GROUP_SCALES,
    EXPERT_ROW_SCALES,
    EXPERT_SMOOTHING,
    EXPERT_WEIGHTS,
    PAIR_EXPERT,
    PAIR_FIELDS,
    PAIR_ROW,
    SHARE_EXPERT,
    SHARE_FIELDS,
    SHARE_ROW,
    SHARE_TOKENS,
)
from qwen3cli.backends.cpu.vector.arithmetic import exp2, fma, full
from qwen3cli.backends.cpu.vector.integer import RECORD
from qwen3cli.backends.cpu.vector.memory import cast, cast_like, is_null, load, store
from qwen3cli.backends.cpu.vector.staging import jit
from qwen3cli.backends.cpu.vector.values import Floats, Longs, Stored, Words
from qwen3cli.quant.layout import GROUP


@jit
def route(
    first: int,
    last: int,
    worker: int,
    scores: Floats,
    stride: int,
    experts: int,
    per_token: int,
    renormalize: int,
    pairs: Longs,
    weights: Floats,
) -> None:
    """Choose each token's best experts, and weigh them by softmax. A unit is a token."""
    for token in range(first, last):
        row, own_weights = scores + token * stride, weights + token * per_token
        for rank in range(per_token):
            best = 0
            for expert in range(1, experts):
                if row[expert] > row[best]:
                    best = expert
            pairs[(token * per_token + rank) * PAIR_FIELDS + PAIR_EXPERT], own_weights[rank] = best, row[best]
            store(row + best, full(-math.inf, 1))
        peak, total = load(own_weights, 1), full(0.0, 1)
        for rank in range(per_token):
            store(own_weights + rank, exp2((load(own_weights + rank, 1) - peak) * LOG2_E))
            total = total + load(own_weights + rank, 1)
        for expert in range(0 if renormalize else experts):
            total = total + exp2((load(row + expert, 1) - peak) * LOG2_E)
        for rank in range(per_token):
            store(own_weights + rank, load(own_weights + rank, 1) / total)


@jit
def group_by_expert(
    first: int,
    last: int,
    worker: int,
    token_count: Longs,
    experts: int,
    per_token: int,
    pairs: Longs,
    next_rows: Longs,
    shares: Longs,
    units_per_share: Longs,
    unit_counts: Longs,
) -> None:
    """A counting sort, in one unit. It sets the sizes of the calls that follow: the pairs, and the two products."""
    pair_count = token_count[0] * per_token
    for expert in range(experts):
        next_rows[expert] = 0
    for pair in range(pair_count):
        next_rows[pairs[pair * PAIR_FIELDS + PAIR_EXPERT]] += 1
    row = share_count = 0
    for expert in range(experts):
        tokens = next_rows[expert]
        if tokens:
            share = shares + share_count * SHARE_FIELDS
            share[SHARE_EXPERT], share[SHARE_ROW], share[SHARE_TOKENS], next_rows[expert] = expert, row, tokens, row
            row, share_count = row + (tokens + TOKENS - 1) // TOKENS * TOKENS, share_count + 1
    for pair in range(pair_count):
        expert = pairs[pair * PAIR_FIELDS + PAIR_EXPERT]
        pairs[pair * PAIR_FIELDS + PAIR_ROW] = next_rows[expert]
        next_rows[expert] += 1
    unit_counts[0], unit_counts[1], unit_counts[2] = (
        pair_count,
        share_count * units_per_share[0],
        share_count * units_per_share[1],
    )


@jit
def gather_inputs(
    first: int,
    last: int,
    worker: int,
    pairs: Longs,
    per_token: int,
    width: int,
    x: Floats,
    stride: int,
    codes: Words,
    out: Floats,
    out_codes: Words,
) -> None:
    """Copy each pair's token to its row: as int8 if there are `codes`, else as floats. A unit is a pair."""
    for pair in range(first, last):
        token, row = pair // per_token, pairs[pair * PAIR_FIELDS + PAIR_ROW]
        if is_null(codes):
            for start in range(0, width, RUN):
                store(out + row * stride + start, load(x + token * stride + start, RUN))
        else:
            source, target = first_record(codes, width, token), first_record(out_codes, width, row)
            for group in range((width + GROUP - 1) // GROUP):
                store(target + group * TILE_RECORDS, load(source + group * TILE_RECORDS, RECORD))


def packed_experts(product: Callable[..., None]) -> Callable[..., None]:
    @jit
    def kernel(
        first: int,
        last: int,
        worker: int,
        shares: Longs,
        units: int,
        table: Longs,
        codes: Words,
        groups: int,
        plane_bytes: int,
        nothing: Floats,
        out: Floats,
        out_stride: int,
    ) -> None:
        """Each chosen expert has `units` units."""
        for index in range(first // units, (last - 1) // units + 1):
            share = shares + index * SHARE_FIELDS
            expert, row = table + share[SHARE_EXPERT] * EXPERT_FIELDS, share[SHARE_ROW]
            product(
                max(first - index * units, 0),
                min(last - index * units, units),
                worker,
                share + SHARE_TOKENS,
                codes + row * groups * RECORD,
                groups,
                cast(expert[EXPERT_WEIGHTS], "i8"),
                plane_bytes,
                cast(expert[EXPERT_GROUP_SCALES], "f16"),
                cast(expert[EXPERT_ROW_SCALES], "f32"),
                nothing,
                nothing,
                0,
                out + row * out_stride,
                out_stride,
            )

    return kernel


@jit
def dense_experts(
    first: int,
    last: int,
    worker: int,
    shares: Longs,
    units: int,
    table: Longs,
    x: Floats,
    x_stride: int,
    example: Stored,
    rows: int,
    width: int,
    nothing: Floats,
    out: Floats,
    out_stride: int,
) -> None:
    """Each chosen expert has `units` units. Their weights are of the same type as `example`."""
    for index in range(first // units, (last - 1) // units + 1):
        share = shares + index * SHARE_FIELDS
        weights, row = cast_like(table[share[SHARE_EXPERT] * EXPERT_FIELDS + EXPERT_WEIGHTS], example), share[SHARE_ROW]
        dense_product(
            max(first - index * units, 0),
            min(last - index * units, units),
            worker,
            share + SHARE_TOKENS,
            x + row * x_stride,
            x_stride,
            weights,
            rows,
            width,
            nothing,
            nothing,
            0,
            out + row * out_stride,
            out_stride,
        )


@jit
def swiglu_pairs(
    first: int,
    last: int,
    worker: int,
    pairs: Longs,
    table: Longs,
    gates: Floats,
    ups: Floats,
    in_stride: int,
    width: int,
    out: Floats,
    out_stride: int,
    codes: Words,
) -> None:
    """Each expert's down projection has a smoothing of its own. A unit is a pair."""
    for pair in range(first, last):
        expert, row = pairs[pair * PAIR_FIELDS + PAIR_EXPERT], pairs[pair * PAIR_FIELDS + PAIR_ROW]
        smoothing = cast(table[expert * EXPERT_FIELDS + EXPERT_SMOOTHING], "f32")
        swiglu(row, row + 1, worker, gates, ups, in_stride, width, out, out_stride, smoothing, codes)


@jit
def add_experts(
    first: int,
    last: int,
    worker: int,
    pairs: Longs,
    per_token: int,
    weights: Floats,
    results: Floats,
    width: int,
    out: Floats,
    stride: int,
) -> None:
    """Add a token's weighted results to the residual stream, best expert first. A unit is a token."""
    for token in range(first, last):
        for start in range(0, width, RUN):
            total = load(out + token * stride + start, RUN)
            for pair in range(token * per_token, (token + 1) * per_token):
                result = results + pairs[pair * PAIR_FIELDS + PAIR_ROW] * stride
                total = fma(load(result + start, RUN), load(weights + pair, 1), total)
            store(out + token * stride + start, total)
