"""Follows values that were never assigned, in registers and through local memory.

Each register that may hold one gets a flag, which is true in the lanes where it is assigned.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from refcheck.emulator.engine.dataflow import ELEMENT_BYTES, STEERING, VALUES, is_copy, ops_of
from refcheck.emulator.engine.flow import Flow
from refcheck.emulator.engine.form import Constant, Op, Register, Site, Value
from refcheck.emulator.engine.lanes import Lanewise
from refcheck.emulator.engine.runtime import collectives, control, language, loads, stores
from refcheck.emulator.engine.state import CARRIES_FLAGS, NativeOp

_SHUFFLED = (collectives.CollectiveOp.OFFSETS["value"] - NativeOp.BYTES) // 8
_TRUE = Constant(1, 1)

Origins = dict[Register, frozenset[Site]]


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


def _may_be_local(op: Op) -> bool:
    """Loads of bytes are left out, since padding and empty structs are copied as such."""
    is_load = op.handler is loads.load and op.operands[ELEMENT_BYTES] != 1
    return (is_load or op.handler is stores.store) and op.space in (None, "local")


def _passes_on(op: Op) -> bool:
    """To mask bits off is no use of the others, as in the first write to a bit field."""
    return (isinstance(op.handler, Lanewise) and not op.handler.is_mask) or _is_shuffle(op)


@cache
def _is_defined(absent_is_too: bool) -> Lanewise:
    """Of a flag that was shuffled. An absent lane gives neither 0 nor 1."""
    handler = Lanewise()
    word = handler.load(1, 32)
    handler.store(0, word.ne(0) if absent_is_too else word.eq(1))
    return handler


@cache
def _selecting() -> Lanewise:
    handler = Lanewise()
    yes, no, test, is_test_defined = (handler.load(n, 1) for n in range(1, 5))
    handler.store(0, is_test_defined & (test & yes | ~test & no))
    return handler


class _Flags:
    """`origins` has the registers that can start out undefined, and the sites that make them so."""

    def __init__(self, flow: Flow, origins: Origins, is_of_lanes: bool = False) -> None:
        self._flow, self._origins, self._is_of_lanes = flow, origins, is_of_lanes
        readers = defaultdict(list)
        for op in filter(_passes_on, ops_of(flow.blocks)):
            for register in op.reads:
                readers[register].append(op)
        todo = list(origins)
        while todo:
            source = todo.pop()
            for register in (r for op in readers[source] for r in op.writes):
                if register not in origins or not origins[source] <= origins[register]:
                    origins[register] = origins.get(register, frozenset()) | origins[source]
                    todo.append(register)
        self._flags = {register: Register(1) for register in origins}

    def _of(self, word: object) -> Value:
        return self._flags.get(word, _TRUE) if isinstance(word, Register) else _TRUE

    def _setting(self, flag: Register, handler: Lanewise, values: list[Any], op: Op | None) -> Op:
        reads = tuple(value for value in values if isinstance(value, Register))
        guard = (op.guard, op.is_negated) if op else (None, False)
        return Op(handler, [flag, *values], reads, (flag,), *guard)

    def _of_shuffle(self, op: Op, flag: Register) -> list[Op]:
        """A flag goes from lane to lane as its value does."""
        results, words = (Register(32), Register(1)), list(op.operands)
        source, controls = self._of(words[_SHUFFLED]), map(self._of, words[_SHUFFLED + 2 :])
        words[_SHUFFLED - 2 : _SHUFFLED + 2] = *results, source, collectives.PREDICATE
        reads = tuple(word for word in words if isinstance(word, Register) and word not in results)
        return [
            replace(op, operands=words, reads=reads, writes=results),
            self._setting(results[1], _is_defined(not self._is_of_lanes), [results[0]], op),
            self._setting(flag, _combining(3, True), [results[1], *controls], op),
        ]

    def _of_results(self, op: Op) -> list[Op]:
        written, ops = [self._flags[r] for r in op.writes if r in self._flags], []
        if written and _is_shuffle(op):
            ops = self._of_shuffle(op, written.pop(0))
        if not (isinstance(op.handler, Lanewise) and _passes_on(op)):
            is_defined = self._is_of_lanes or op.handler is not language.undefined
            handler, values = _combining(1, True), list[Any]([Constant(int(is_defined), 1)])
        elif op.handler.is_select:
            _, yes, no, test = op.operands
            handler, values = _selecting(), [self._of(yes), self._of(no), test, self._of(test)]
        else:
            # A copy may pack several values, and one of them is enough.
            values = [*map(self._of, op.reads)] or [_TRUE]
            handler = _combining(len(values), not is_copy(op))
        return ops + [self._setting(flag, handler, values, op) for flag in written]

    def _needed(self, op: Op, carries: bool) -> tuple[Register, ...]:
        """An access that carries flags sees to its values, since only it knows where they go."""
        if op.handler in STEERING:
            return () if self._is_of_lanes else op.inputs
        accesses = stores.store, stores.atomic, *[loads.load] * (not self._is_of_lanes)
        if op.handler not in accesses or (op.guard and not op.inner):
            return ()
        if carries or (op.space == "shared" and op.handler is stores.store and self._is_of_lanes):
            return tuple(r for r in op.operands[:1] if isinstance(r, Register))
        return op.reads if op.space not in ("local", "parameter") else ()

    def _checks(self, op: Op, carries: bool) -> Iterator[Op]:
        for register in self._needed(op, carries):
            if register in self._flags and op.site:
                origins = tuple(sorted(self._origins[register], key=lambda s: s.location.line or 0))
                site = Site(op.site.action, op.site.location, origins=origins)
                flag = self._flags[register]
                guard = (None, False) if op.handler in STEERING else (op.guard, op.is_negated)
                yield Op(control.unassigned, [flag], (flag,), (), *guard, site)

    def insert(self, starts_defined: bool, carriers: Collection[Op] = ()) -> None:
        start, copy = [Constant(int(starts_defined), 1)], _combining(1, True)
        for block in self._flow.blocks if self._flags else ():
            starting = self._flags.values() if block is self._flow.blocks[0] else ()
            ops = [self._setting(flag, copy, start, None) for flag in starting]
            for op in block.ops:
                ops += [*self._checks(op, op in carriers), *self._of_results(op), op]
                if op in carriers:
                    own = list(map(self._of, op.operands[VALUES:]))
                    op.operands, op.flags = [*op.operands, *own], op.flags | CARRIES_FLAGS
                    op.reads += tuple(flag for flag in own if isinstance(flag, Register))
            block.ops = ops


def check_assignment(flow: Flow, preset: set[Register], has_local_memory: bool) -> None:
    """For a debug build, where a register that nothing wrote is a variable that nothing did."""
    carriers = {op for op in ops_of(flow.blocks) if has_local_memory and _may_be_local(op)}
    loaded = (register for op in carriers for register in op.writes)
    origins: Origins = dict.fromkeys([*_maybe_unassigned(flow, preset), *loaded], frozenset())
    _Flags(flow, origins).insert(False, carriers)


def check_marked(flow: Flow) -> None:
    """For a front end that says where a variable is undefined. Absent lanes are followed too."""
    ops = [op for op in ops_of(flow.blocks) if op.site and op.writes]
    for is_of_lanes in (False, True):
        origins: Origins = defaultdict(frozenset)
        for op in ops:
            if op.site and (_is_shuffle(op) if is_of_lanes else op.handler is language.undefined):
                origins[op.writes[0]] |= {op.site}
        _Flags(flow, dict(origins), is_of_lanes).insert(True)
