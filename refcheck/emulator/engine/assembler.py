"""Lays a program out in memory: a record for each operation, and a slot for each register."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import cached_property
from itertools import takewhile

import numpy as np

from refcheck.emulator.engine import dataflow
from refcheck.emulator.engine.assignment import check_assignment, check_marked
from refcheck.emulator.engine.flow import BasicBlock, arrange, reachable
from refcheck.emulator.engine.form import (
    Constant,
    Label,
    LineMark,
    Location,
    Op,
    Program,
    Register,
    Site,
    Value,
    Word,
)
from refcheck.emulator.engine.lanes import Lanewise
from refcheck.emulator.engine.library import Runtime, load_handlers
from refcheck.emulator.engine.ownership import check_ownership
from refcheck.emulator.engine.runtime import barriers, control
from refcheck.emulator.engine.state import (
    ALL_LANES,
    LANES,
    NEEDS_NO_FENCE,
    OBSERVES,
    PENDING,
    POLLS,
    REGISTERS_START,
    ROLE_SHIFT,
    SCOPE_SHIFT,
    SITE_SHIFT,
    SIZE_SHIFT,
    VOLATILE,
    WRITES,
)
from refcheck.errors import UnsupportedError

# The runtime fills these in, in this order.
THREAD_REGISTERS = ("%tid.x", "%tid.y", "%tid.z", "%warpid")
BLOCK_REGISTERS = (
    *(f"{name}.{axis}" for name in ("%ctaid", "%clusterid") for axis in "xyz"),
    "%cluster_ctarank",
)
_HEADER_WORDS = 4
_TRUE = Constant(1, 1)


def bytes_of(width: int) -> int:
    return LANES * width // 8


class Executable:
    """A program that can be launched, any number of times and from any thread."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.used_registers = {key for key in program.presets if isinstance(key, str)}
        for name in (*THREAD_REGISTERS, *BLOCK_REGISTERS):
            program.presets.setdefault(name, Register(32))
        named: dict[Label, BasicBlock] = {}
        flows = [arrange(routine, named) for routine in program.routines]
        dataflow.classify_loads(flows)
        if program.checks_assignment:
            check_assignment(flows[0], set(program.presets.values()), program.local[0].size > 0)
        else:
            check_ownership(flows[0], program.local[0].size > 0)
        if program.marks_undefined:
            check_marked(flows[0])
        dataflow.choose_quick_loads(flows)
        # Routines that are called come first, so that lanes in a call finish before others go on.
        self._blocks = [block for flow in reversed(flows) for block in flow.blocks]
        self._called = [block for flow in flows[1:] for block in flow.blocks]
        self.counted = [block for block in self._blocks if block.marks]
        for number, block in enumerate(self.counted):
            block.ops.insert(0, Op(control.count, [number]))
        self.loops = {latch: body for flow in flows for latch, body in flow.loops.items()}
        self.slots: dict[Value, int] = {}
        self._end = REGISTERS_START
        self._allocate()
        self.sites: list[Site | None] = [None]
        self.addresses: dict[Op, int] = {}
        self._encode()
        self._linked: Runtime | None = None
        self.entry = self._address_of(flows[0].blocks[0])

    def _slot(self, width: int) -> int:
        size = bytes_of(width)
        start = -(-self._end // min(size, 64)) * min(size, 64)
        self._end = start + size
        return start

    def _allocate(self) -> None:
        """A register that lives within one block gives its slot back after its last use."""
        homes: dict[Register, BasicBlock | None] = dict.fromkeys(self.program.presets.values())
        last_use: dict[Register, Op] = {}
        constants = {_TRUE: None}
        for block in self._blocks:
            for op in (each for outer in block.ops for each in (outer, *outer.inner)):
                for word in (*op.operands, op.guard):
                    if isinstance(word, Constant):
                        constants[word] = None
                    elif isinstance(word, Register):
                        if word not in homes:
                            is_fresh = word in op.writes and word not in op.inputs
                            is_whole = op.guard is None and not word.is_pinned
                            homes[word] = block if is_fresh and is_whole else None
                        elif homes[word] is not block:
                            homes[word] = None
                        last_use[word] = op
        fixed: list[Value] = [*constants, *self.program.presets.values()]
        self.slots.update({value: self._slot(value.width) for value in fixed})
        self.poisoned_start = self._end
        lasting = [r for r, home in homes.items() if home is None and r not in self.slots]
        self.slots.update({r: self._slot(r.width) for r in sorted(lasting, key=lambda r: r.width)})
        self.poisoned_bytes = self._end - self.poisoned_start
        free, freed_by = defaultdict[int, list[int]](list), defaultdict(list)
        for register, home in homes.items():
            if home is not None:
                freed_by[last_use[register]].append(register)
        for op in dataflow.ops_of(self._blocks):
            for register in op.writes:
                if register not in self.slots:
                    pool = free[register.width]
                    self.slots[register] = pool.pop() if pool else self._slot(register.width)
            for register in (r for each in (op, *op.inner) for r in freed_by.get(each, ())):
                free[register.width].append(self.slots[register])
        self.template = np.zeros(self._end - REGISTERS_START, np.uint8)
        for constant in constants:
            self.put(
                self.template, constant, -constant.bits if constant.width == 1 else constant.bits
            )

    def put(self, template: np.ndarray, register: Value, values: int | np.ndarray) -> None:
        start = self.slots[register] - REGISTERS_START
        lanes = template[start : start + bytes_of(register.width)]
        bits = max(register.width, 32)
        lanes.view(f"u{bits // 8}")[:] = values % 2**bits if isinstance(values, int) else values

    def _address_of(self, block: BasicBlock | None) -> int:
        while block is not None and not block.ops:
            block = block.next
        return 0 if block is None else self.addresses[block.ops[0]]

    def _encode(self) -> None:
        ops = [each for op in dataflow.ops_of(self._blocks) for each in (op, *op.inner)]
        load_handlers(op.handler for op in ops if isinstance(op.handler, Lanewise))
        self.code = np.empty(sum(_HEADER_WORDS + len(op.operands) for op in ops), np.uint64)
        address = self.code.ctypes.data
        for op in ops:
            self.addresses[op] = address
            address += 8 * (_HEADER_WORDS + len(op.operands))
        numbers: dict[Site, int] = {}
        words: list[int] = []
        for block in self._blocks:
            after = [*(self.addresses[op] for op in block.ops[1:]), self._address_of(block.next)]
            for op, following in zip(block.ops, after, strict=False):
                chain = [*(self.addresses[inner] for inner in op.inner[1:]), following]
                for each, then in [(op, following), *zip(op.inner, chain, strict=False)]:
                    words += self._words(each, then, numbers)
        self.code[:] = words
        self.sites += numbers
        if len(self.sites) >> 32 - SITE_SHIFT:
            raise UnsupportedError(f"{self.program.name} has too many accesses for the emulator")

    def link(self, runtime: Runtime) -> None:
        """Points the operations at a build of the runtime, even while another thread runs them."""
        if runtime is not self._linked:
            start = self.code.ctypes.data
            for op, address in self.addresses.items():
                if not isinstance(op.handler, Lanewise):
                    self.code[(address - start) // 8] = runtime.addresses[op.handler]
            self._linked = runtime

    def _words(self, op: Op, following: int, numbers: dict[Site, int]) -> list[int]:
        handler = op.handler
        return [
            handler.address if isinstance(handler, Lanewise) else 0,
            following,
            self.slots[op.guard or _TRUE] | ALL_LANES * op.is_negated << 32,
            self._word(op.site or 0, numbers) | op.flags << 32,
            *(self._word(word, numbers) for word in op.operands),
        ]

    def _word(self, word: Word, numbers: dict[Site, int]) -> int:
        if isinstance(word, Label):
            assert isinstance(word, BasicBlock)
            return self._address_of(word)
        if isinstance(word, Site):
            return _site_word(word, numbers.setdefault(word, len(numbers) + 1))
        return word % 2**64 if isinstance(word, int) else self.slots[word]

    @cached_property
    def ops(self) -> dict[int, Op]:
        return {address: op for op, address in self.addresses.items()}

    @cached_property
    def polls(self) -> bool:
        """Whether a loop waits for a value in global memory."""
        memory = (op for op in self.addresses if op.site and op.site.scope and op.space != "shared")
        return any(op.flags & POLLS for op in memory)

    def loop_state(self, latch: Op) -> set[Register]:
        ops = list(dataflow.ops_of(self.loops[latch]))
        if any(op.handler is control.call for op in ops):
            ops += dataflow.ops_of(self._called)
        return dataflow.loop_state(ops)

    def steers(self, site: Site) -> bool:
        """Whether what a load gives can decide a branch, by way of registers."""
        return site in self._steering_sites

    @cached_property
    def _steering_sites(self) -> set[Site | None]:
        ops = list(dataflow.ops_of(self._blocks))
        tests = (r for op in ops if op.handler in dataflow.STEERING for r in op.inputs)
        steering = dataflow.sources(tests, ops)
        return {op.site for op in ops if steering.intersection(op.writes)}

    def telling_site(self, loop: list[BasicBlock]) -> Site | None:
        """What a loop polls; or else its test, or anything in it that has a line."""
        ops = sorted(dataflow.ops_of(loop), key=self.addresses.__getitem__)
        ranked = sorted(
            ops, key=lambda op: (not op.flags & POLLS, op.handler is not control.branch)
        )
        marked = (Site("loop", Location(*mark[:2])) for block in loop for mark in block.marks)
        return next((op.site for op in ranked if op.site), None) or next(marked, None)

    def lines_run(self, counts: np.ndarray) -> dict[tuple[str | None, int], int]:
        """From the threads that ran each of the `counted` blocks."""
        by_mark, by_copy = Counter[LineMark](), Counter[tuple[str | None, int, Hashable]]()
        for block, count in zip(self.counted, counts.tolist(), strict=True):
            for mark in block.marks:
                by_mark[mark] += count
        for mark, count in by_mark.items():
            by_copy[mark[:3]] = max(by_copy[mark[:3]], count)
        lines = dict.fromkeys(self.program.lines, 0)
        for (file, line, _), count in by_copy.items():
            lines[file, line] += count
        return lines

    def barrier_in_round(self, early: Site, late: Site) -> Site | None:
        """A barrier between two lines, where the earlier one can come again with no barrier."""
        (file, first), (other_file, last) = early.location[:2], late.location[:2]
        between = (
            op.site
            for op in dataflow.ops_of(self._blocks)
            if op.handler is barriers.barrier and op.site and op.site.location.file == file
            if file == other_file and (first or 0) < (op.site.location.line or 0) < (last or 0)
        )
        todo = [
            (block, n + 1)
            for block in self._blocks
            for n, op in enumerate(block.ops)
            if op.site == late
        ]
        seen: set[BasicBlock] = set()
        while todo:
            block, start = todo.pop()
            ops = list(takewhile(lambda op: op.handler is not barriers.barrier, block.ops[start:]))
            if any(op.site == early for op in ops):
                return next(between, None)
            if start + len(ops) == len(block.ops):
                todo += [(each, 0) for each in block.successors if each not in seen]
                seen.update(block.successors)
        return None

    def is_only_after(self, later: Site, earlier: Site) -> bool:
        """Whether one site can follow another, and never come before it."""

        def can_follow(first: Site, second: Site) -> bool:
            for block in self._blocks:
                sites = [op.site for op in block.ops]
                if first in sites:
                    after = (op.site for op in dataflow.ops_of(reachable(block)))
                    if second in sites[sites.index(first) :] or second in after:
                        return True
            return False

        return can_follow(earlier, later) and not can_follow(later, earlier)


def _site_word(site: Site, number: int) -> int:
    role = WRITES * (site.action in ("write", "atomic")) | site.scope << SCOPE_SHIFT
    role |= VOLATILE * site.is_volatile
    word = role << ROLE_SHIFT | OBSERVES * site.observes | PENDING * site.is_asynchronous
    word |= NEEDS_NO_FENCE * site.needs_no_fence
    return number << SITE_SHIFT | (site.size.bit_length() - 1) << SIZE_SHIFT | word
