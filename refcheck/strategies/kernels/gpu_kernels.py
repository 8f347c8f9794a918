"""The comparison kernels for the GPU, in Numba. Each block fills one row."""

from typing import Any

import numba
from numba import cuda, types

from refcheck.arrays.addressing import read_byte, read_word
from refcheck.strategies.kernels.gpu import THREADS, UNROLL
from refcheck.strategies.kernels.intrinsics import (
    absorb,
    assess,
    is_calm,
    joined,
    larger,
    load_any,
    load_tally,
    screen,
    select,
    store_tally,
    with_squares,
)
from refcheck.strategies.kernels.operands import COLUMNS, FLOAT64, NOWHERE, Rule, item_bytes
from refcheck.strategies.kernels.rule import (
    CAREFUL,
    COMPLEX,
    EMPTY_TALLY,
    FEW_DIVISIONS,
    HUGE,
    SPECIAL,
)

_RULE = numba.typeof(Rule(0.0, 0.0, 0.0))
_ALL_LANES = 0xFFFFFFFF
_TILE = UNROLL * THREADS
_WARPS = THREADS // 32
_device = cuda.jit(device=True, forceinline=True)


@_device
def _least(x: int, y: int) -> Any:
    return select(x < y, x, y)


@_device
def _located(state: Any, tally: Any, severity: int, index: int) -> Any:
    """`state` is a tally, the count of skipped elements, and the first and the worst index."""
    before, skipped, first, worst_index = state
    if severity >= 0:
        first = _least(first, index)
        if severity > before[7] or (severity == before[7] and index < worst_index):
            worst_index = index
    return tally, skipped, first, worst_index


@_device
def _merged(left: Any, right: Any) -> Any:
    a, b = left[0], right[0]
    tally = joined(a, b)
    worst_index = _least(
        select(a[7] == tally[7], left[3], NOWHERE), select(b[7] == tally[7], right[3], NOWHERE)
    )
    return tally, left[1] + right[1], _least(left[2], right[2]), worst_index


@_device
def _across(value: Any, lanes: int) -> Any:
    return cuda.shfl_xor_sync(_ALL_LANES, value, lanes)


@_device
def _warp_total(state: Any) -> Any:
    lanes = 16
    while lanes:
        t = state[0]
        tally = (
            _across(t[0], lanes),
            _across(t[1], lanes),
            _across(t[2], lanes),
            _across(t[3], lanes),
            _across(t[4], lanes),
            _across(t[5], lanes),
            _across(t[6], lanes),
            _across(t[7], lanes),
            _across(t[8], lanes),
        )
        rest = _across(state[1], lanes), _across(state[2], lanes), _across(state[3], lanes)
        state = _merged(state, (tally, rest[0], rest[1], rest[2]))
        lanes >>= 1
    return state


@_device
def _with_the_warp_s_records(t: Any) -> Any:
    """Lanes that share their maxima set far fewer new ones."""
    max_error, max_relative, lanes = t[1], t[2], 16
    while lanes:
        max_error = larger(max_error, _across(max_error, lanes))
        max_relative = larger(max_relative, _across(max_relative, lanes))
        lanes >>= 1
    return t[0], max_error, max_relative, t[3], t[4], t[5], t[6], t[7], t[8]


@_device
def _publish(state: Any, rows: int) -> None:
    words = cuda.shared.array((_WARPS, COLUMNS), types.int64)
    squares = cuda.shared.array(_WARPS, types.float64)
    thread = cuda.threadIdx.x
    state = _warp_total(state)
    if thread % 32 == 0:
        w = words[thread // 32]
        w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], squares[thread // 32] = state[0]
        w[8], w[9], w[10] = state[1], state[2], state[3]
    cuda.syncthreads()
    if thread < 32:
        state = (EMPTY_TALLY, 0, NOWHERE, NOWHERE)
        if thread < _WARPS:
            w = words[thread]
            tally = (w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], squares[thread])
            state = (tally, w[8], w[9], w[10])
        state = _warp_total(state)
        if thread == 0:
            row = rows + 8 * COLUMNS * cuda.blockIdx.x
            store_tally(row, state[0], state[1], state[2], state[3])


def direct_kernel(actual_format: int, expected_format: int) -> tuple[Any, tuple[Any, ...]]:
    """For a plain rule over dense real arrays. It reads each array once, and nothing else."""
    actual_step, expected_step = map(item_bytes, (actual_format, expected_format))
    mode = SPECIAL | FEW_DIVISIONS
    if actual_format == expected_format == FLOAT64:
        mode |= HUGE

    @_device
    def step(state: Any, rule: Rule, actual: int, expected: int, index: int) -> Any:
        a = load_any(actual_format, actual + index * actual_step, 0)
        e = load_any(expected_format, expected + index * expected_step, 0)
        tally, severity = absorb(mode, rule, state[0], assess(mode, rule, a, e, 0.0), False, True)
        return _located(state, tally, severity, index)

    def direct(actual: int, expected: int, size: int, rows: int, rule: Rule) -> None:
        state = (EMPTY_TALLY, 0, NOWHERE, NOWHERE)
        whole = size - size % _TILE
        for tile in range(cuda.blockIdx.x * _TILE, whole, cuda.gridDim.x * _TILE):
            i = tile + cuda.threadIdx.x
            # With no branch among them, all these loads are in flight together.
            routine, squares = is_calm(state[0]), 0.0
            for k in range(UNROLL):
                a = load_any(actual_format, actual + (i + k * THREADS) * actual_step, 0)
                e = load_any(expected_format, expected + (i + k * THREADS) * expected_step, 0)
                is_routine, error = screen(rule, state[0], a, e)
                routine &= is_routine
                squares += error * error
            if cuda.all_sync(_ALL_LANES, routine):
                tally = with_squares(state[0], state[0][8] + squares)
                state = (tally, state[1], state[2], state[3])
            else:
                for k in range(UNROLL):
                    state = step(state, rule, actual, expected, i + k * THREADS)
                state = (_with_the_warp_s_records(state[0]), state[1], state[2], state[3])
        for j in range(whole + cuda.grid(1), size, cuda.gridsize(1)):
            state = step(state, rule, actual, expected, j)
        _publish(state, rows)

    return direct, (*[types.int64] * 4, _RULE)


def general_kernel(is_complex: int) -> tuple[Any, tuple[Any, ...]]:
    """For any rule, types and layout. An operand is its format, address and value table."""
    mode = CAREFUL | FEW_DIVISIONS | (COMPLEX if is_complex else 0)

    def general(
        actual: Any,
        expected: Any,
        bound: Any,
        where: Any,
        axes: int,
        rank: int,
        size: int,
        rows: int,
        rule: Rule,
    ) -> None:
        state = (EMPTY_TALLY, 0, NOWHERE, NOWHERE)
        for position in range(cuda.grid(1), size, cuda.gridsize(1)):
            rest, index = position, 0
            at_actual, at_expected, at_bound, at_where = actual[1], expected[1], bound[1], where[1]
            for axis in range(rank):
                row = axes + 48 * axis
                i = rest
                if axis < rank - 1:
                    rest, i = divmod(rest, read_word(row))
                at_actual += i * read_word(row + 8)
                at_expected += i * read_word(row + 16)
                at_bound += i * read_word(row + 24)
                at_where += i * read_word(row + 32)
                index += i * read_word(row + 40)
            if where[1] and not read_byte(at_where):
                state = (state[0], state[1] + 1, state[2], state[3])
                continue
            a = load_any(actual[0], at_actual, actual[2])
            e = load_any(expected[0], at_expected, expected[2])
            extra = load_any(bound[0], at_bound, bound[2])[0] if bound[1] else 0.0
            assessed = assess(mode, rule, a, e, extra)
            tally, severity = absorb(mode, rule, state[0], assessed, bound[1] != 0, True)
            state = _located(state, tally, severity, index)
        _publish(state, rows)

    return general, (*[types.UniTuple(types.int64, 3)] * 4, *[types.int64] * 4, _RULE)


def merge_kernel() -> tuple[Any, tuple[Any, ...]]:
    """One block, which merges the rows of all the others."""

    def merge(rows: int, count: int, result: int) -> None:
        state = (EMPTY_TALLY, 0, NOWHERE, NOWHERE)
        for block in range(cuda.threadIdx.x, count, THREADS):
            state = _merged(state, load_tally(rows + 8 * COLUMNS * block))
        _publish(state, result)

    return merge, (types.int64,) * 3
