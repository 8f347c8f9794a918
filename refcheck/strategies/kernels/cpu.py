"""A scan on the CPU: a process's first small ones in NumPy, the rest compiled and on threads."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refcheck.arrays.view import Array, View, axis_table
from refcheck.compiling import jit_enabled
from refcheck.cores import available_cores
from refcheck.dtypes import part_type
from refcheck.strategies.kernels import operands as op
from refcheck.strategies.kernels.operands import Operands, Rule, Walk
from refcheck.strategies.kernels.rule import CAREFUL, COMPLEX, EMPTY_TALLY, absorb, assess

# Fixed, so that a sum does not depend on the number of threads.
CHUNK = 2**18
# Below this size the direct kernel saves less than it takes to load.
DIRECT_FROM = 2**21
# Memory, not arithmetic, limits more threads than this.
_MOST_THREADS = 16
# The kernels take seconds to compile, and half a second to load. NumPy stands in for them, with the
# same bits, until it has scanned this many elements. A scan counts as at least `_LEAST_CHARGED`.
_numpy_allowance = 2**21
_LEAST_CHARGED = 2**14


def _loaded(view: View, code: int, walk: Walk, operand: int) -> tuple[Array, Array]:
    """The elements in the order of the walk, as the compiled kernels load them."""
    shape = tuple(axis.extent for axis in reversed(walk.axes))
    strides = tuple(axis.strides[operand] for axis in reversed(walk.axes))
    size, zeros = op.part_bytes(code), np.zeros(walk.size)

    def part(offset: int) -> Array:
        bits = replace(view, address=view.address + offset, shape=shape, strides=strides)
        raw = bits.as_type(np.dtype(f"u{size}")).numpy().ravel()
        if code == op.TABLE:
            return op.value_table(view.dtype)[raw]
        return (raw.byteswap() if code & op.SWAPPED else raw).view(part_type(view.dtype))

    first = part(0)
    if code & op.WITH_REMAINDER:
        high, low = (first >> 32) * 2.0**32, (first & 0xFFFFFFFF).astype(np.float64)
        return high + low, low - ((high + low) - high)
    second = part(size) if code & op.COMPLEX_FORMAT else zeros
    return first.astype(np.float64), second.astype(np.float64)


def _scan_in_numpy(operands: Operands, walk: Walk, rule: Rule) -> bytes:
    actual, expected, bound, where = (
        (0.0, 0.0) if view is None or code is None else _loaded(view, code, walk, k)
        for k, (view, code) in enumerate(zip(operands, walk.formats, strict=True))
    )
    counts: Any = True
    if operands.where is not None:
        # An element outside the mask counts as a match that gives no evidence.
        counts = where[0] != 0
        actual, expected, bound = (
            (np.where(counts, x, 0.0), np.where(counts, y, 0.0))
            for x, y in (actual, expected, bound)
        )
    mode = CAREFUL | (COMPLEX if walk.is_complex else 0)
    assessed = assess(mode, rule, actual, expected, bound[0])
    tallies, severity = absorb(
        mode, rule, EMPTY_TALLY, assessed, operands.bound is not None, counts
    )

    row = np.full(op.COLUMNS, op.NOWHERE)
    row[op.MISMATCHES] = tallies[0].sum()
    row[op.SKIPPED] = 0 if operands.where is None else walk.size - counts.sum()
    row[op.MAX_ERROR : op.SQUARES] = [column.max() for column in tallies[1:8]]
    lanes = np.append(tallies[8], np.zeros(-walk.size % op.LANES)).reshape(-1, op.LANES)
    row.view(np.float64)[op.SQUARES] = lanes.cumsum(0)[-1].cumsum()[-1]
    if row[op.MISMATCHES]:
        steps = [np.arange(axis.extent) * axis.strides[-1] for axis in reversed(walk.axes)]
        indices = np.ravel(sum(np.ix_(*steps)))
        row[op.FIRST_INDEX] = indices[severity >= 0].min()
        row[op.WORST_INDEX] = indices[severity == row[op.WORST]].min()
    return row.tobytes()


def _for_each(work: Callable[[int], None], chunks: Sequence[int]) -> None:
    """The threads last for this call only, so neither a fork nor another caller can meet them."""
    pending = iter(chunks)
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            for chunk in pending:
                if errors:
                    return
                work(chunk)
        except BaseException as error:
            errors.append(error)

    wanted = min(available_cores(), _MOST_THREADS, len(chunks) // 2)
    helpers = [threading.Thread(target=drain) for _ in range(wanted - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]


def _run(loop: Any, head: tuple[Any, ...], rule: Rule, size: int, rows: Array, chunks: Any) -> None:
    address, stride = rows.ctypes.data, rows.strides[0]

    def work(chunk: int) -> None:
        start = chunk * CHUNK
        loop(*head, start, min(start + CHUNK, size), address + chunk * stride, rule)

    _for_each(work, chunks)


def _run_general(
    operands: Operands, walk: Walk, rule: Rule, rows: Array, chunks: Sequence[int]
) -> None:
    global _numpy_allowance
    with jit_enabled():
        from refcheck.strategies.kernels.cpu_kernels import decoder, general_kernel

        table = np.zeros((5, 3), np.int64)
        for entry, view, code in zip(table, operands, walk.formats, strict=False):
            if view is not None and code is not None:
                values = op.value_table(view.dtype).ctypes.data if code == op.TABLE else 0
                entry[:] = decoder(code).address, view.address, values
        table[4, 0] = decoder(op.POSITION).address
        loop = general_kernel(walk.is_complex)
    # Now that it is loaded, it is the faster at any size.
    _numpy_allowance = 0
    axes = np.array(axis_table(walk.axes), np.int64).reshape(len(walk.axes), -1)
    _run(loop, (table, axes), rule, walk.size, rows, chunks)


def _merged(rows: Array) -> Array:
    if len(rows) == 1:
        return rows[0]
    # The maxima are of non-negative floats, whose bits order as they do.
    row = rows.max(0)
    sums = [op.MISMATCHES, op.SKIPPED]
    row[sums] = rows[:, sums].sum(0)
    with np.errstate(all="ignore"):
        row.view(np.float64)[op.SQUARES] = rows.view(np.float64)[:, op.SQUARES].sum()
    row[op.FIRST_INDEX] = rows[:, op.FIRST_INDEX].min()
    is_worst = rows[:, op.WORST] == row[op.WORST]
    row[op.WORST_INDEX] = rows[is_worst, op.WORST_INDEX].min()
    return row


def is_for_numpy(size: int) -> bool:
    return size <= min(CHUNK, _numpy_allowance)


def scan(operands: Operands, walk: Walk, rule: Rule) -> bytes:
    global _numpy_allowance
    if is_for_numpy(walk.size):
        _numpy_allowance -= max(walk.size, _LEAST_CHARGED)
        with np.errstate(all="ignore"):
            return _scan_in_numpy(operands, walk, rule)
    rows = np.empty((-(-walk.size // CHUNK), op.COLUMNS), np.int64)
    chunks: Sequence[int] = range(len(rows))
    if walk.direct and walk.size >= DIRECT_FROM:
        with jit_enabled():
            from refcheck.strategies.kernels.cpu_kernels import direct_kernel

            loop = direct_kernel(*walk.direct)
        head = (operands.actual.address, operands.expected.address)
        _run(loop, head, rule, walk.size, rows, chunks)
        # Only the chunks that may hold the first or the worst mismatch need their indices.
        chunks = np.flatnonzero(rows[:, op.MISMATCHES]).tolist()
        if chunks and walk.is_in_c_order:
            chunks = sorted({chunks[0], int(rows[:, op.WORST].argmax())})
    if chunks:
        _run_general(operands, walk, rule, rows, chunks)
    return _merged(rows).tobytes()
