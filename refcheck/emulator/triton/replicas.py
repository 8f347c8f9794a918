"""Takes out the loads that Triton repeats in threads which then drop the value.

Where a tensor has fewer elements than the program has threads, several threads hold each element.
All of them load it, and one stores it. So an update in place races in the PTX, though the stale
value goes nowhere. If it does go somewhere, the load stays and the race is real.

Layouts are linear in the bits of a thread's index, so a set of threads is a mask of those bits.
In a program of several blocks, the block's rank gives the index its high bits.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from refcheck.emulator.ptx.syntax import (
    TYPE_BITS,
    Address,
    Function,
    Group,
    Instruction,
    Negated,
    PtxLabel,
    PtxRegister,
    Selected,
    SourceLine,
    Special,
    Sum,
)
from refcheck.emulator.triton.control_flow import ControlFlow

_TID, _RANK, _LANE_BITS = Special("%tid.x"), Special("%cluster_ctarank"), 31
# Their operands matter wherever they run, whatever becomes of a result.
_EFFECTS = {
    *("ld", "st", "atom", "red", "cp", "ldmatrix", "stmatrix", "wgmma", "tensormap", "mbarrier"),
    *("bra", "brx", "call", "trap", "bar", "barrier"),
}
_ACROSS_LANES = {"shfl", "vote", "redux", "match", "elect", "mma", "movmatrix"}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mov", "cvt"), operator.pos),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "bfe": lambda a, start, length: a >> start & (1 << length) - 1,
    "selp": lambda a, b, test: np.where(test, a, b),
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _registers(operand: Any) -> Iterator[Any]:
    if isinstance(operand, PtxRegister | Special):
        yield operand
    elif isinstance(operand, Group):
        for part in operand.parts:
            yield from _registers(part)
    elif isinstance(operand, Address | Sum | Selected | Negated):
        for part in (operand[0], *getattr(operand, "more", ())):
            yield from _registers(part)


def _is_load(step: Instruction) -> bool:
    return step.opcode == "ld" and "global" in step.modifiers


class _Analysis:
    def __init__(self, body: list[Instruction | PtxLabel], threads: int, blocks: int) -> None:
        self._flow = ControlFlow(body)
        steps = self._flow.steps
        self._steps, self._tid = steps, np.arange(threads * blocks)
        self._all = threads * blocks - 1
        self._reads: list[list[Any]] = []
        self._writes: list[list[Any]] = []
        self._writers: dict[Any, list[int]] = defaultdict(list)
        for at, step in enumerate(steps):
            has_result = bool(step.operands) and isinstance(step.operands[0], PtxRegister | Group)
            self._writes.append([*_registers(step.operands[0])] if has_result else [])
            read = (*step.operands[has_result:], step.guard)
            self._reads.append([each for operand in read for each in _registers(operand)])
            for register in self._writes[-1]:
                self._writers[register].append(at)
        # Of a register that follows from the thread's index alone: its value in each thread.
        self._values: dict[Any, Any] = {Special("%laneid"): self._tid & _LANE_BITS}
        self._values[_RANK], self._values[_TID] = divmod(self._tid, threads)
        # Of others: the threads in which it is sure to be zero, and in which it is sure not to be.
        self._zero: dict[Any, Any] = {}
        self._nonzero: dict[Any, Any] = {}
        # A register's last assignment may stand after its uses.
        count = 0
        while count < (count := len(self._values)):
            self._propagate()

    def _propagate(self) -> None:
        assigned: dict[Any, list[Any]] = defaultdict(list)
        for step, written in zip(self._steps, self._writes, strict=True):
            if step.guard is not None or len(written) != 1 or written[0] in self._values:
                continue
            # Each arm of a branch may work out the same value.
            (values := assigned[written[0]]).append(value := self._evaluate(step))
            if len(values) == len(self._writers[written[0]]):
                if value is not None and all(np.array_equal(each, value) for each in values):
                    self._values[written[0]] = value
                elif len(values) == 1:
                    self._note_zeros(step, written[0])

    def _value(self, operand: Any) -> Any:
        return np.int64(operand % 2**63) if type(operand) is int else self._values.get(operand)

    def _is_sure(self, operand: Any, *, zero: bool) -> Any:
        if (value := self._value(operand)) is not None:
            return (value == 0) == zero
        return (self._zero if zero else self._nonzero).get(operand, False)

    def _evaluate(self, step: Instruction) -> Any:
        opcode, words = step.opcode, step.modifiers
        values = [self._value(operand) for operand in step.operands[1:]]
        if not words or any(v is None for v in values) or any(w[0] in "fh" for w in words):
            return None
        # Indexes of threads are small, so signs do not come into it.
        values = [value & (1 << min(TYPE_BITS.get(words[-1], 32), 62)) - 1 for value in values]
        if opcode == "setp" and words[0] in _COMPARISONS and len(values) == 2:
            return 1 * getattr(operator, words[0])(*values)
        if opcode == "shfl" and words[1] == "idx" and np.ndim(values[0]):
            return values[0][self._tid & ~_LANE_BITS | values[1] & _LANE_BITS]
        return _ARITHMETIC[opcode](*values) if opcode in _ARITHMETIC else None

    def _note_zeros(self, step: Instruction, result: PtxRegister) -> None:
        operands = step.operands[1:]
        if step.opcode == "and":
            self._zero[result] = np.logical_or(*(self._is_sure(o, zero=True) for o in operands))
        elif step.opcode == "or":
            self._nonzero[result] = np.logical_or(*(self._is_sure(o, zero=False) for o in operands))
        elif step.opcode == "setp" and step.modifiers[0] == "eq" and operands[1:] == (0,):
            self._zero[result] = self._is_sure(operands[0], zero=False)

    def bits_that_run(self, step: Instruction) -> int:
        """Those that are set in some thread which its guard may let through."""
        if not isinstance(step.guard, PtxRegister):
            return self._all
        may_run = ~np.broadcast_to(self._is_sure(step.guard, zero=True), self._tid.shape)
        return int(np.bitwise_or.reduce(self._tid[may_run]))

    def has_replicated_store(self) -> bool:
        writes = (s for s in self._steps if s.opcode in ("st", "atom", "red"))
        return any("global" in s.modifiers and self.bits_that_run(s) != self._all for s in writes)

    def _bits_that_change(self, value: Any) -> int:
        value, tid = np.broadcast_to(value, self._tid.shape), self._tid
        bits = (1 << n for n in range(self._all.bit_length()))
        return sum(bit for bit in bits if (value != value[tid ^ bit]).any())

    def _dependences(self, sources: list[list[int]]) -> list[int]:
        """For each instruction, the bits on which its operands depend."""
        known = {register: self._bits_that_change(v) for register, v in self._values.items()}
        found = [self._all * (s.opcode in _ACROSS_LANES | _EFFECTS - {"ld"}) for s in self._steps]
        readers = defaultdict(list)
        for at, registers in enumerate(self._reads):
            for register in registers:
                found[at] |= known.get(register, 0)
            for source in sources[at]:
                if self._writes[source][0] not in known:
                    readers[source].append(at)
        todo = [at for at, bits in enumerate(found) if bits]
        while todo:
            for reader in readers[at := todo.pop()]:
                if found[at] & ~found[reader]:
                    found[reader] |= found[at]
                    todo.append(reader)
        return found

    def loads(self) -> Iterator[tuple[Instruction, int, int]]:
        """Each load, the bits across which it repeats, and those of the repeats that are used."""
        sources = self._flow.reaching_definitions(self._reads, self._writes)
        dependences, used = self._dependences(sources), [0] * len(self._steps)
        # Such a branch matters only to the threads in which something that it decides does.
        decided, branches = self._flow.decided_by_branches(), defaultdict(list)
        for branch, places in decided.items():
            for at in places:
                branches[at].append(branch)
        todo = [
            at for at, s in enumerate(self._steps) if s.opcode in _EFFECTS and at not in decided
        ]
        for at in todo:
            step = self._steps[at]
            used[at] = dependences[at] if _is_load(step) else self.bits_that_run(step)
        reached = set(todo)
        while todo:
            at = todo.pop()
            bits = used[at] | _LANE_BITS * (self._steps[at].opcode in _ACROSS_LANES)
            for writer in (*sources[at], *branches[at]):
                if bits & ~used[writer] or writer not in reached:
                    used[writer] |= bits
                    reached.add(writer)
                    todo.append(writer)
        for at, step in enumerate(self._steps):
            if _is_load(step) and (repeats := self._all & ~dependences[at]):
                yield step, repeats, repeats & used[at]


def _rewritten(load: Instruction, repeats: int, used: int, threads: int) -> Iterator[Instruction]:
    def step(name: str, *operands: Any) -> Instruction:
        opcode, *modifiers = name.split(".")
        return load._replace(opcode=opcode, modifiers=(*modifiers,), operands=operands, guard=None)

    word, guard = PtxRegister("%replica", "b32"), load.guard
    if dropped := repeats & ~used:
        guard = PtxRegister("%is_first", "pred")
        yield step("mad.lo.u32", word, _RANK, threads, _TID)
        yield step("and.b32", word, word, dropped)
        yield step("setp.eq.b32", guard, word, 0)
        if load.guard is not None:
            yield step("and.pred", guard, guard, load.guard)
    # Triton counts on a warp's lanes going in step, when one stores what all of them load.
    in_step = [step("activemask.b32", word), step("bar.warp.sync", word)]
    in_step = in_step if used & _LANE_BITS else []
    yield from (*in_step, load._replace(guard=guard), *in_step[1:])


def drop_unused_replicas(function: Function, threads: int, blocks: int) -> None:
    body, threads = function.body or [], 1 << (threads - 1).bit_length()
    analysis = _Analysis(body, threads, blocks)
    if analysis.has_replicated_store():
        new = {
            id(load): [*_rewritten(load, repeats, used, threads)]
            for load, repeats, used in analysis.loads()
        }
        steps: Iterator[Instruction | PtxLabel]
        steps = (each for step in body for each in new.get(id(step), [step]))
        function.body = list(steps)


def only_tested(function: Function) -> set[SourceLine | None]:
    """The places of the loads whose values go into comparisons and nothing else."""
    steps = [step for step in function.body or () if isinstance(step, Instruction)]
    operands = (operand for s in steps if s.opcode != "setp" for operand in s.operands[1:])
    used = {register for operand in operands for register in _registers(operand)}
    loads = filter(_is_load, steps)
    return {load.source for load in loads if used.isdisjoint(_registers(load.operands[0]))}
