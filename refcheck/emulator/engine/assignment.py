"""Follows values that were never assigned, in registers and through local memory.

Each register that may hold one gets a flag, which is true in the lanes where it is assigned.
"""

from collections import defaultdict
from dataclasses import replace
from functools import cache

from refcheck.emulator.engine.dataflow import ELEMENT_BYTES, STEERING, VALUES, is_copy, ops_of
from refcheck.emulator.engine.flow import Flow
from refcheck.emulator.engine.form import Constant, Op, Register, Site, Value
from refcheck.emulator.engine.lanes import Lanewise
from refcheck.emulator.engine.runtime import collectives, control, loads, stores
from refcheck.emulator.engine.state import CARRIES_FLAGS
from refcheck.emulator.engine.state import Op as NativeOp

_SHUFFLED = (collectives.CollectiveOp.OFFSETS["value"] - NativeOp.BYTES) // 8
_TRUE = Constant(1, 1)


@cache
def _combining(count: int, needs_all: bool) -> Lanewise:
    handler = Lanewise()
    result = handler.load(1, 1)
    for number in range(2, count + 1):
        result = result & handler.load(number, 1) if needs_all else result | handler.load(number, 1)
    handler.store(0, result)
    return handler


def _maybe_unassigned(flow: Flow, preset: set[Register]) -> set[Register]:
    """Registers that some path reads before any write."""
    exposed, killed, bits = {}, {}, dict[Register, int]()
    for block in flow.blocks:
        written: set[Register] = set()
        exposed[block] = 0
        for op in block.ops:
            for register in op.inputs:
                if register not in written and register not in preset and not register.is_pinned:
                    exposed[block] |= bits.setdefault(register, 1 << len(bits))
            written.update(op.writes)
        killed[block] = written
    masks = {block: sum(bits.get(r, 0) for r in written) for block, written in killed.items()}
    live, has_changed = dict(exposed), True
    while has_changed:
        has_changed = False
        for block in reversed(flow.blocks):
            for successor in block.successors:
                if added := live[successor] & ~masks[block] & ~live[block]:
                    live[block], has_changed = live[block] | added, True
    return {register for register, bit in bits.items() if live[flow.blocks[0]] & bit}


def _is_shuffle(op: Op) -> bool:
    modes = range(collectives.UP, collectives.INDEX + 1)
    return op.handler is collectives.collective and op.operands[0] in modes


@cache
def _is_nonzero() -> Lanewise:
    handler = Lanewise()
    handler.store(0, handler.load(1, 32).ne(0))
    return handler


def _shuffling_flag(op: Op, source: Register, target: Register) -> list[Op]:
    """A flag goes from lane to lane as its value does."""
    results, words = (Register(32), Register(1)), list(op.operands)
    words[_SHUFFLED - 2 : _SHUFFLED + 2] = *results, source, collectives.PREDICATE
    return [
        replace(op, operands=words, reads=(*op.reads, source), writes=results),
        Op(_is_nonzero(), [target, results[0]], results[:1], (target,), op.guard, op.is_negated),
    ]


def _may_be_local(op: Op) -> bool:
    """Bytes are left out, since a struct's padding is copied as such."""
    is_access = op.handler in (loads.load, stores.store) and op.space in (None, "local")
    return is_access and op.operands[ELEMENT_BYTES] != 1


def _passes_on(op: Op) -> bool:
    """To mask bits off is no use of the others, as in the first write to a bit field."""
    return (isinstance(op.handler, Lanewise) and not op.handler.is_mask) or _is_shuffle(op)


def check_assignment(flow: Flow, preset: set[Register], has_local_memory: bool) -> None:
    """Follows unassigned variables through arithmetic, to a branch, an address or an output."""
    tainted, readers = _maybe_unassigned(flow, preset), defaultdict(list)
    carriers = {op for op in ops_of(flow.blocks) if has_local_memory and _may_be_local(op)}
    tainted.update(register for op in carriers for register in op.writes)
    for op in ops_of(flow.blocks):
        for register in op.reads if _passes_on(op) else ():
            readers[register].append(op)
    todo = list(tainted)
    while todo:
        added = {r for op in readers[todo.pop()] for r in op.writes} - tainted
        tainted |= added
        todo += added
    flags = {register: Register(1) for register in tainted}

    def assign(flag: Register, values: list[Value], op: Op | None = None) -> Op:
        handler = _combining(len(values), op is None or not is_copy(op))
        reads = tuple(value for value in values if isinstance(value, Register))
        guard = (op.guard, op.is_negated) if op else (None, False)
        return Op(handler, [flag, *values], reads, (flag,), *guard)

    for block in flow.blocks if tainted else ():
        ops = [assign(f, [Constant(0, 1)]) for f in flags.values() if block is flow.blocks[0]]
        for op in block.ops:
            carried = op.operands[VALUES:] if op in carriers else []
            for register in _needed(op, len(carried)) if op.site else ():
                if register in flags and op.site:
                    site = Site(op.site.action, op.site.location)
                    ops.append(Op(control.unassigned, [], (), (), flags[register], True, site))
            values: list[Value] = [flags.get(r, _TRUE) for r in op.reads if r.width > 1]
            if not is_copy(op) or not values:
                values = [flags[r] for r in op.reads if r in flags]
            if not (isinstance(op.handler, Lanewise) and _passes_on(op) and values):
                values = [_TRUE]
            written = [flags[register] for register in op.writes if register in flags]
            value = op.operands[_SHUFFLED] if _is_shuffle(op) else None
            if isinstance(value, Register) and value in flags:
                ops += _shuffling_flag(op, flags[value], written.pop(0))
            ops += [assign(flag, values, op) for flag in written]
            if carried:
                own: list[Value] = [flags.get(word, _TRUE) for word in carried]  # type: ignore[arg-type]
                op.operands, op.flags = [*op.operands, *own], op.flags | CARRIES_FLAGS
                op.reads += tuple(flag for flag in own if isinstance(flag, Register))
            ops.append(op)
        block.ops = ops


def _needed(op: Op, carried: int) -> tuple[Register, ...]:
    """An access that carries flags sees to its own values, since only it knows where they go."""
    if op.handler in STEERING:
        return op.inputs
    is_output = op.handler in (loads.load, stores.store, stores.atomic) and op.guard is None
    if not is_output or op.space not in (None, "global"):
        return ()
    return tuple(r for r in op.operands[:1] if isinstance(r, Register)) if carried else op.reads
