"""The comparison kernels for the CPU. Each covers a range of elements and fills one row."""

from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from refcheck.arrays.addressing import inlined, write
from refcheck.compiling import compile_cached
from refcheck.strategies.kernels.intrinsics import (
    absorb,
    assess,
    bits_of,
    from_bits,
    is_calm,
    joined,
    larger,
    load_known,
    screen,
    select,
    store_tally,
    sum_in_any_order,
    with_squares,
)
from refcheck.strategies.kernels.operands import (
    FLOAT64,
    LANES,
    NOWHERE,
    TWO_PARTS,
    Rule,
    item_bytes,
)
from refcheck.strategies.kernels.rule import CAREFUL, COMPLEX, EMPTY_TALLY, HUGE, SPECIAL

_WORD = types.int64
_RULE = numba.typeof(Rule(0.0, 0.0, 0.0))
_OPTIONS = {"nogil": True, "no_cfunc_wrapper": True}

_BLOCK = 512

# The general kernel stages a tile of each operand as float64, in two planes that stay in L1.
_TILE = LANES
_PLANE = 8 * _TILE
_ACTUAL, _EXPECTED, _BOUND, _WHERE, _INDEX = range(5)
_SEVERITY, _SQUARES, _PLANES = 10, 11, 12


@cache
def direct_kernel(actual_format: int, expected_format: int) -> Any:
    """For a plain rule over dense real arrays. It finds no indices."""
    actual_step, expected_step = map(item_bytes, (actual_format, expected_format))
    mode = SPECIAL | (HUGE if actual_format == expected_format == FLOAT64 else 0)

    def direct(actual: int, expected: int, start: int, stop: int, row: int, rule: Rule) -> None:
        tally = EMPTY_TALLY
        for block in range(start, stop, _BLOCK):
            end = select(stop - block < _BLOCK, stop, block + _BLOCK)
            if is_calm(tally):
                routine, squares = 0, 0.0
                for i in range(block, end):
                    a = load_known(actual_format, actual + i * actual_step, 0)
                    e = load_known(expected_format, expected + i * expected_step, 0)
                    is_routine, error = screen(rule, tally, a, e)
                    routine += is_routine
                    squares = sum_in_any_order(squares, error * error)
                if routine == end - block:
                    tally = with_squares(tally, tally[8] + squares)
                    continue
            for i in range(block, end):
                a = load_known(actual_format, actual + i * actual_step, 0)
                e = load_known(expected_format, expected + i * expected_step, 0)
                tally = absorb(mode, rule, tally, assess(mode, rule, a, e, 0.0), False, True)[0]
        store_tally(row, tally, 0, NOWHERE, NOWHERE)

    signature = types.none(*[_WORD] * 5, _RULE)
    return compile_cached(numba.njit, direct, signature, actual_format, expected_format, **_OPTIONS)


@cache
def decoder(code: int) -> Any:
    """A C function that stages `count` elements of one format."""
    step = item_bytes(code)
    two_planes = bool(code & TWO_PARTS)

    def decode(address: int, stride: int, count: int, table: int, plane: int) -> None:
        # The same loop twice: only a constant stride vectorises.
        if stride == step:
            for i in range(count):
                first, second = load_known(code, address + i * step, table)
                write(plane + 8 * i, first)
                if two_planes:
                    write(plane + _PLANE + 8 * i, second)
        else:
            for i in range(count):
                first, second = load_known(code, address + i * stride, table)
                write(plane + 8 * i, first)
                if two_planes:
                    write(plane + _PLANE + 8 * i, second)

    return compile_cached(numba.cfunc, decode, types.none(*[_WORD] * 5), code)


@intrinsic
def _call(typing_context: Any, function: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 5)
        target = builder.inttoptr(values[0], kind.as_pointer())
        builder.call(target, cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    return types.none(_WORD, types.UniTuple(_WORD, 5)), emit


@intrinsic
def _zeroed_stage(typing_context: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stage = cgutils.alloca_once(builder, ir.DoubleType(), size=_PLANES * _TILE)
        stage.align = 64
        cgutils.memset(builder, stage, ir.IntType(64)(_PLANES * _PLANE), 0)
        return stage

    return types.CPointer(types.float64)(), emit


@intrinsic
def _address(typing_context: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(values[0], ir.IntType(64))

    return _WORD(pointer), emit


@intrinsic
def _divide(typing_context: Any, number: Any, divisor: Any) -> Any:
    """`divmod` of positive numbers, which compiles in a fraction of the time."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.pack_array(builder, [builder.udiv(*values), builder.urem(*values)])

    return types.UniTuple(_WORD, 2)(_WORD, _WORD), emit


@inlined
def _stage(operands: Any, axes: Any, k: int, start: int, count: int, stage: Any) -> None:
    """Decode elements of operand `k`, a run along the fastest axis at a time."""
    done = 0
    while done < count:
        rest, address, run = start + done, operands[k, 1], count - done
        for axis in range(axes.shape[0]):
            extent = axes[axis, 0]
            rest, index = _divide(rest, extent)
            address += index * axes[axis, 1 + k]
            run = select((axis == 0) & (extent - index < run), extent - index, run)
        plane = _address(stage) + 2 * k * _PLANE + 8 * done
        _call(operands[k, 0], (address, axes[0, 1 + k], run, operands[k, 2], plane))
        done += run


@cache
def general_kernel(is_complex: bool) -> Any:
    """For any rule, types and layout."""
    mode = CAREFUL | (COMPLEX if is_complex else 0)

    def general(operands: Any, axes: Any, start: int, stop: int, row: int, rule: Rule) -> None:
        """A row of `operands` is a decoder (null if absent), an address and a value table."""
        stage = _zeroed_stage()
        bounded = operands[_BOUND, 0] != 0
        masked = operands[_WHERE, 0] != 0
        # Not literals, for each of which Numba would compile `store_tally` once more.
        skipped, first, worst_index = np.int64(0), np.int64(NOWHERE), np.int64(NOWHERE)
        tally = EMPTY_TALLY
        for tile in range(start, stop, _TILE):
            count = select(stop - tile < _TILE, stop - tile, _TILE)
            for k in range(_INDEX):
                if operands[k, 0]:
                    _stage(operands, axes, k, tile, count, stage)

            part = EMPTY_TALLY
            for i in range(count):
                # An element outside the mask counts as a match that gives no evidence.
                skip = masked & (stage[2 * _WHERE * _TILE + i] == 0)
                a = select(skip, 0.0, stage[i]), select(skip, 0.0, stage[_TILE + i])
                at = 2 * _EXPECTED * _TILE + i
                e = select(skip, 0.0, stage[at]), select(skip, 0.0, stage[at + _TILE])
                bound = select(skip, 0.0, stage[2 * _BOUND * _TILE + i])
                assessed = assess(mode, rule, a, e, bound)
                part = with_squares(part, stage[_SQUARES * _TILE + i])
                part, severity = absorb(mode, rule, part, assessed, bounded, not skip)
                stage[_SQUARES * _TILE + i] = part[8]
                part = with_squares(part, 0.0)
                stage[_SEVERITY * _TILE + i] = from_bits(severity)
                skipped += skip

            before, tally = tally, joined(tally, part)
            if part[0]:
                _stage(operands, axes, np.int64(_INDEX), tile, count, stage)
                # Negated, so that the least index is a maximum.
                earliest = -first
                worst_at = -select(tally[7] > before[7], NOWHERE, worst_index)
                for i in range(count):
                    severity = bits_of(stage[_SEVERITY * _TILE + i])
                    index = -bits_of(stage[2 * _INDEX * _TILE + i])
                    earliest = larger(earliest, select(severity >= 0, index, -NOWHERE))
                    worst_at = larger(worst_at, select(severity == tally[7], index, -NOWHERE))
                first, worst_index = -earliest, -worst_at
        squares = 0.0
        for i in range(_TILE):
            squares += stage[_SQUARES * _TILE + i]
        store_tally(row, with_squares(tally, squares), skipped, first, worst_index)

    signature = types.none(_WORD[:, ::1], _WORD[:, ::1], _WORD, _WORD, _WORD, _RULE)
    return compile_cached(numba.njit, general, signature, int(is_complex), **_OPTIONS)
