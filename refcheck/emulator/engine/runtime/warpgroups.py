"""`wgmma`: four warps' asynchronous product of matrices in shared memory.

Each warp computes its 16 rows at once, as `mma` would, eight columns at a time. The operation is
the warpgroup's, so one warp's wait ends the reads of all four. It waits until all have issued it.
"""

from typing import Annotated

from refcheck.emulator.engine.faults import crash, report, report_pair
from refcheck.emulator.engine.runtime.collectives import set_predicate
from refcheck.emulator.engine.runtime.control import poll
from refcheck.emulator.engine.sanitizer.async_proxy import CHUNK, operation, own_range
from refcheck.emulator.engine.sanitizer.clocks import (
    PRODUCTS,
    learn,
    synchronize_lanes,
    unfenced_part,
)
from refcheck.emulator.engine.state import (
    ALL_LANES,
    CHECKED_MATRICES,
    LANES,
    MAX_SHARED_ARRAYS,
    OWNED_REGISTER,
    PARTIAL_WARPGROUP,
    REGISTER_FILE,
    SHARED_ARRAY_SHIFT,
    SHARED_WINDOW,
    UNFENCED_REGISTER,
    WARPGROUP,
    CheckedMatrix,
    Launch,
    NativeOp,
    PlainOp,
    Trailing,
    Warp,
)
from refcheck.emulator.engine.vectors import executing, put32, thread_of
from refcheck.emulator.native.dialect import (
    Array,
    below,
    call_with_two,
    copy,
    fill,
    load16,
    load32,
    load64,
    set_bits,
    store16,
    trailing_zeros,
)

_NEVER_FENCED, _FENCED, _WAITED = range(3)
_REGISTER = 4 * LANES
_FIELD = 2**14 - 1


class MultiplyOp(NativeOp):
    """Its inner operations decode A, and then multiply eight columns. They use staged registers."""

    # Whether the thread itself may have used its registers since the last wait.
    needs_fence: int
    # The register that gets the number of its group.
    group: int
    adds: int
    element_bytes: int
    # A has either a descriptor or four registers.
    a_descriptor: int
    a_is_transposed: int
    a: Annotated[Array[int], 4]
    b_descriptor: int
    b_is_transposed: int
    staged_a: Annotated[Array[int], 4]
    staged_b: Annotated[Array[int], 2]
    staged_sums: Annotated[Array[int], 4]
    staged_results: Annotated[Array[int], 4]
    # The accumulators of eight columns, and of all.
    width: int
    count: int
    sums: Trailing


def _window(launch: Launch, descriptor: int) -> int:
    """A descriptor has no room for an array's number, so its start decides."""
    start = (descriptor & _FIELD) << 4
    for number in range(MAX_SHARED_ARRAYS):
        extent = launch.shared_arrays[number]
        if below(start - extent.offset, extent.size):
            return SHARED_WINDOW + (number << SHARED_ARRAY_SHIFT)
    return SHARED_WINDOW


def _fetch(warp: Warp, op: MultiplyOp, own: int, is_b: bool, window: int, eighth: int) -> int:
    """Eight rows of A or columns of B, into the registers of a fragment.

    With no `own` they were checked before, and `window` leads to the host's addresses. Returns
    such a window, unless some lie outside their array.
    """
    host, is_inside = 0, True
    descriptor = load64(warp.address + (op.b_descriptor if is_b else op.a_descriptor))
    is_transposed = op.b_is_transposed if is_b else op.a_is_transposed
    leading, stride = (descriptor >> 16 & _FIELD) << 4, (descriptor >> 32 & _FIELD) << 4
    # The chunks that are swizzled among themselves.
    span = 16 >> (descriptor >> 62) if descriptor >> 62 else 1
    start, step = ((descriptor & _FIELD) << 4) + eighth * stride, leading if span == 1 else CHUNK
    if is_transposed and span > 1:
        start += eighth % span * CHUNK + eighth // span * leading - eighth * stride
        step = stride
    for half in range(2):
        slot = op.staged_b[half] if is_b else op.staged_a[2 * half + eighth % 2]
        register = warp.address + slot
        for row in range(8):
            at = start + half * step + row * span * CHUNK
            at ^= ((at >> 7) - (descriptor >> 49) & span - 1) << 4
            source = window + at
            if own:
                source = own_range(warp, op, 0, own, source, CHUNK, op.element_bytes)
                source = source if warp.launch.owned_bytes == CHUNK else 0
                host, is_inside = source - at, is_inside and source != 0
            if is_transposed:
                for n in range(8):
                    store16(register + n * CHUNK + 2 * row, load16(source + 2 * n) if source else 0)
            elif source:
                copy(register + row * CHUNK, source, CHUNK)
            else:
                fill(register + row * CHUNK, 0, CHUNK)
    return host if is_inside else 0


def _is_whole(warp: Warp, op: NativeOp) -> bool:
    """If so, its lanes are in step. Lanes that skip the instruction do not count as a fault."""
    lanes = executing(warp, op)
    if lanes == ALL_LANES and (warp.index | WARPGROUP - 1) < warp.launch.threads // LANES:
        synchronize_lanes(warp, lanes)
        return True
    if lanes:
        crash(warp, op, trailing_zeros(lanes), PARTIAL_WARPGROUP, 0)
    return False


def multiply(warp: Warp, op: MultiplyOp) -> NativeOp:
    if not _is_whole(warp, op):
        return op.next
    if warp.product_fence == _NEVER_FENCED or (warp.product_fence == _WAITED and op.needs_fence):
        report(warp, op, 0, UNFENCED_REGISTER, 0)
    base, site, actor = warp.address, op.site | warp.index & -WARPGROUP, warp.index // WARPGROUP
    own = operation(warp, 0, site, warp.block.number, PRODUCTS + actor, warp.product_groups)
    put32(base + op.group, ALL_LANES, warp.product_groups + 1)
    if op.a_descriptor:
        window = _window(warp.launch, load64(base + op.a_descriptor))
        for half in range(2):
            _fetch(warp, op, own, False, window, warp.index % WARPGROUP * 2 + half)
    else:
        for n in range(4):
            copy(base + op.staged_a[n], base + op.a[n], _REGISTER)
    first = op.address + MultiplyOp.BYTES + 8 * op.count
    first = call_with_two(NativeOp.at(first).handler, base, first)
    # All four warps read all of B. One that knows just what another did would find the same.
    descriptor = load64(base + op.b_descriptor)
    reader = own | unfenced_part(warp.launch, warp.clocks[0]) << 32
    matrices = Array[CheckedMatrix].at(warp.launch.checked_matrices.address)
    checked = matrices[(descriptor & _FIELD) % CHECKED_MATRICES]
    is_same = checked.op == op.address and checked.descriptor == descriptor
    is_checked, host = is_same and checked.reader == reader, -1
    window = checked.host if is_checked else _window(warp.launch, descriptor)
    for eighth in range(op.count // op.width):
        found = _fetch(warp, op, 0 if is_checked else own, True, window, eighth)
        host = found if host else 0
        for n in range(op.width):
            copy(base + op.staged_sums[n], base + op.sums[eighth * op.width + n], _REGISTER)
            put32(base + op.staged_sums[n], ~load32(base + op.adds), 0)
        inner = first
        while inner != op.next.address:
            inner = call_with_two(NativeOp.at(inner).handler, base, inner)
        for n in range(op.width):
            copy(base + op.sums[eighth * op.width + n], base + op.staged_results[n], _REGISTER)
    if host and not warp.launch.depends_on_warp:
        checked.op, checked.descriptor = op.address, descriptor
        checked.reader, checked.host = reader, host
    return op.next


def fence(warp: Warp, op: NativeOp) -> NativeOp:
    if _is_whole(warp, op):
        warp.product_fence = _FENCED
    return op.next


def commit_group(warp: Warp, op: NativeOp) -> NativeOp:
    if _is_whole(warp, op):
        warp.product_groups, warp.launch.has_progressed = warp.product_groups + 1, True
    return op.next


def try_wait(warp: Warp, op: PlainOp) -> NativeOp:
    """Its words: the predicate that says who must try again, and the groups that may go on."""
    if not _is_whole(warp, op):
        return op.next
    finished, is_early = warp.product_groups - op.operands[1], False
    for n in range(WARPGROUP):
        other = Warp.at(warp.block.warps[warp.index & -WARPGROUP | n])
        is_early = is_early or other.product_groups < finished
    set_predicate(warp, op.operands[0], ALL_LANES, is_early)
    if is_early:
        poll(warp)
    elif finished > warp.finished_products:
        warp.finished_products = finished
        learn(warp, 0, PRODUCTS + warp.index // WARPGROUP, finished)
        put32(warp.clocks.address, ALL_LANES, warp.clocks[0])
        if finished == warp.product_groups and warp.product_fence == _FENCED:
            warp.product_fence = _WAITED
    return op.next


def check_owner(warp: Warp, op: PlainOp) -> NativeOp:
    """Before a use of registers that a product may own. Its words: that one's group, and site."""
    group = load32(warp.address + op.operands[0])
    # For a use before the commit, the assembler itself adds a wait. Triton leans on that.
    is_owned = group > warp.finished_products and group <= warp.product_groups
    for lane in set_bits(executing(warp, op) if is_owned else 0):
        thread = thread_of(warp, lane)
        report_pair(warp.launch, OWNED_REGISTER, op.site, thread, op.operands[1], thread, 0)
    return op.next


def try_resize(warp: Warp, op: PlainOp) -> NativeOp:
    """`setmaxnreg`. Its words: the predicate that says who must try again, and the count."""
    wanted, taken = op.operands[1], 0
    for index in range((warp.launch.threads + LANES - 1) // LANES):
        other = Warp.at(warp.block.warps[index])
        taken += other.registers if other.live and index != warp.index else 0
    is_short = wanted > warp.registers and (taken + wanted) * LANES > REGISTER_FILE
    set_predicate(warp, op.operands[0], executing(warp, op), is_short)
    if is_short:
        poll(warp)
    elif executing(warp, op):
        warp.registers, warp.launch.has_progressed = wanted, True
    return op.next
