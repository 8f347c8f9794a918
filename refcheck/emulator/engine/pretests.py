"""Finds the plain loads that only spare an atomic: the first test of a test-and-test-and-set.

A stale value there costs a needless atomic and no more, provided that the atomic is to the same
place and tests again, and that nothing else hangs on that value unless the atomic confirms it.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from functools import cached_property, reduce

from refcheck.emulator.engine.dataflow import DISPLACEMENT, STEERING, VALUES, is_copy, ops_of
from refcheck.emulator.engine.flow import BasicBlock, Flow
from refcheck.emulator.engine.form import Constant, Op, Register, Word
from refcheck.emulator.engine.lanes import Lanewise
from refcheck.emulator.engine.runtime import barriers, control, language, loads, stores

_IDEMPOTENT = ("min", "max", "lt", "gt", "and", "or", "exch", "cas")
_DEEPEST = 32
_SILENT = (*STEERING, control.latch, loads.load, language.note_return)
# A number that is not known before the launch, and a constant that is added to it.
_Sum = tuple[Hashable, int]


def _is_arithmetic(op: Op) -> bool:
    return isinstance(op.handler, Lanewise) or op.space == "parameter"


class _Routine:
    def __init__(self, flow: Flow) -> None:
        self.blocks = flow.blocks
        self.homes = {op: block for block in flow.blocks for op in block.ops}
        self.writers = defaultdict[Register, list[Op]](list)
        self.readers = defaultdict[Register, list[Op]](list)
        for op in self.homes:
            for register in op.writes:
                self.writers[register].append(op)
            for register in op.inputs:
                self.readers[register].append(op)
        self._sums: dict[Register, _Sum] = {}
        self._numbers: dict[Hashable, int] = {}

    def _definition(self, register: Register) -> Op | None:
        ops = self.writers[register]
        return ops[0] if len(ops) == 1 and not ops[0].guard and _is_arithmetic(ops[0]) else None

    def value(self, word: Word, depth: int = 0) -> _Sum:
        """Value numbering: equal for two words that are worked out in the same way."""
        if isinstance(word, Constant):
            return None, word.bits
        if not isinstance(word, Register) or depth > _DEEPEST or not (op := self._definition(word)):
            return word, 0
        if word not in self._sums:
            terms = [self.value(each, depth + 1) for each in op.operands if each not in op.writes]
            opcode, is_whole = getattr(op.handler, "opcode", ""), len(op.writes) == 1
            if is_copy(op) and is_whole and len(terms) == 1:
                self._sums[word] = terms[0]
            elif opcode in ("add", "sub") and is_whole and terms[-1][0] is None:
                self._sums[word] = terms[0][0], getattr(operator, opcode)(terms[0][1], terms[1][1])
            else:
                key = op.handler, op.writes.index(word), *terms
                self._sums[word] = self._numbers.setdefault(key, len(self._numbers)), 0
        return self._sums[word]

    def address(self, access: Op) -> _Sum:
        """The low half, which is the same in a space and as a generic address."""
        (base, offset), displacement = self.value(access.operands[0]), access.operands[DISPLACEMENT]
        assert isinstance(displacement, int)
        return base, (offset + displacement) % 2**32

    def variables(self, access: Op) -> set[Register]:
        """What its address is worked out from, besides parameters and constants."""
        seen, found, todo = set(), set(), [access.operands[0]]
        while todo:
            if isinstance(register := todo.pop(), Register) and register not in seen:
                seen.add(register)
                if not (op := self._definition(register)):
                    found.add(register)
                elif op.space != "parameter":
                    todo += op.inputs
        return found

    def derived(self, registers: Iterable[Register]) -> set[Register]:
        """These, and all that is computed from them."""
        found, todo = set(), list(registers)
        while todo:
            if (register := todo.pop()) not in found:
                found.add(register)
                todo += [
                    r for op in self.readers[register] if _is_arithmetic(op) for r in op.writes
                ]
        return found

    @cached_property
    def _bits(self) -> dict[BasicBlock, int]:
        return {block: 1 << number for number, block in enumerate(self.blocks)}

    @cached_property
    def _postdominators(self) -> dict[BasicBlock, int]:
        found, before = dict.fromkeys(self.blocks, -1), None
        while before != found:
            before = dict(found)
            for block in reversed(self.blocks):
                ends = block.ops and block.ops[-1].handler is barriers.exit_
                after = [0] if ends else [found[each] for each in block.successors] or [0]
                found[block] = reduce(operator.and_, after) | self._bits[block]
        return found

    def decided_by(self, op: Op, stops: Collection[BasicBlock] = ()) -> set[Op]:
        """Of a branch: what runs before its ways meet, or come to one of `stops`."""
        if op.handler not in STEERING:
            return set()
        home, found = self.homes[op], set[BasicBlock]()
        meetings, todo = self._postdominators[home] & ~self._bits[home], home.successors
        while todo:
            block = todo.pop()
            if block not in found and block not in stops and not meetings & self._bits[block]:
                found.add(block)
                todo += block.successors
        return set(ops_of(found))


def _is_pretest(routine: _Routine, load: Op, atomics: list[Op]) -> bool:
    fresh = routine.derived(register for atomic in atomics for register in atomic.writes)
    tests = {op for register in fresh for op in routine.readers[register]}
    confirmed = {op for op in tests if op.guard in fresh}.union(*map(routine.decided_by, tests))
    place, stops = routine.variables(load), {routine.homes[atomic] for atomic in atomics}

    def is_mark(op: Op) -> bool:
        """Such as `changed = 1`, which comes out the same whichever thread wins the place."""
        return (
            op.handler is stores.store
            and all(routine.value(word)[0] is None for word in op.operands[VALUES:])
            and routine.variables(op) <= place
            and routine.address(op) != routine.address(load)
        )

    stale, size, is_guard = set(load.writes), 0, False
    while size < len(stale):
        stale = routine.derived(stale)
        size = len(stale)
        for op in {op for register in stale for op in routine.readers[register]}:
            if _is_arithmetic(op):
                continue
            is_operand = op.handler not in STEERING and not stale.isdisjoint(op.reads)
            if is_operand and not (op.update == "cas" and op in atomics):
                return False
            # A loop that waits for the value to change may never see it do so.
            skipping = routine.decided_by(op, stops)
            if op in skipping and not any(place.intersection(each.writes) for each in skipping):
                return False
            decided = routine.decided_by(op) | {op}
            is_guard |= not decided.isdisjoint(atomics)
            for each in decided - confirmed - {*atomics}:
                if not (_is_arithmetic(each) or each.handler in _SILENT or is_mark(each)):
                    return False
                stale |= {
                    register
                    for register in each.writes
                    if register not in fresh and not decided.issuperset(routine.readers[register])
                }
    return is_guard


def mark_pretests(flows: list[Flow]) -> None:
    for flow in flows:
        if not (atomics := [op for op in ops_of(flow.blocks) if op.update in _IDEMPOTENT]):
            continue
        routine, by_base = _Routine(flow), defaultdict(list)
        for atomic in atomics:
            base, offset = routine.address(atomic)
            # An exchange tests nothing, so it must write what any other thread's would.
            operands = (r for r in atomic.reads if r is not atomic.operands[0])
            if atomic.update != "exch" or all(routine.value(r)[0] is None for r in operands):
                by_base[base].append((offset, atomic))
        for op in routine.homes:
            if op.handler is loads.load and (site := op.site) and not site.scope:
                base, start = routine.address(op)
                there = [atomic for at, atomic in by_base[base] if 0 <= at - start < site.size]
                if there and _is_pretest(routine, op, there):
                    op.site = site._replace(is_pretest=True)
