"""Turns the runtime's faults into findings and warnings."""

from collections.abc import Callable
from dataclasses import replace

from refcheck.emulator.compiler.layout import ACTIONS, ATOMIC, READ, WRITE
from refcheck.emulator.compiler.markers import UNCHECKED_LENGTH
from refcheck.emulator.engine.diagnostics import Caution
from refcheck.emulator.launcher import FaultRecord
from refcheck.emulator.naming import Names, Target
from refcheck.emulator.runtime import state
from refcheck.findings import Access, Finding, Kind

_VERBS = {"read": "reads", "write": "writes", "atomic": "atomically updates"}
_SELF_CORRECTING = ("cas", "max", "min", "umax", "umin")


Verdict = Finding | Caution


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def _at(access: Access, beside: Access | None = None) -> str:
    elsewhere = f" of {access.file}" if beside and beside.file != access.file else ""
    return f"at line {access.line}{elsewhere}"


def _spans_blocks(fault: FaultRecord) -> bool:
    return fault.who ^ fault.other_who >= state.BLOCK_SPAN


class Judge:
    def __init__(self, names: Names) -> None:
        self.names, self.layout = names, names.layout
        self._faults: list[FaultRecord] = []
        self._rules: dict[int, Callable[[FaultRecord], Verdict]] = {
            state.STRAY_INDEX: self._stray_index,
            state.STRAY_ADDRESS: self._stray_address,
            state.NEGATIVE_INDEX: self._negative_index,
            state.UNWRITTEN_READ: self._unwritten_read,
            state.CONSTANT_WRITE: self._constant_write,
            state.RACE: self._race,
            state.SAME_VALUE: self._same_value,
            state.STALE_READ: self._stale_read,
            state.APART: self._apart,
            state.LEFT_EARLY: self._left_early,
            state.DEADLOCK: self._deadlock,
            state.OUTSIDE_MASK: self._outside_mask,
            state.ABSENT_LANE: self._absent_lane,
            state.ABSENT_LANE_USED: self._absent_lane_used,
            state.RAISED: self._raised,
            state.STACK_OVERFLOW: self._stack_overflow,
            state.MISALIGNED: self._misaligned,
        }

    def verdicts(self, faults: list[FaultRecord]) -> list[Verdict]:
        self._faults = faults
        return [
            self._rules[fault.kind](self._widest(fault))
            for fault in faults
            if not (fault.kind == state.UNWRITTEN_READ and self._came_early(fault, faults))
        ]

    def fails(self, faults: list[FaultRecord]) -> bool:
        return any(isinstance(verdict, Finding) for verdict in self.verdicts(faults))

    def _came_early(self, read: FaultRecord, faults: list[FaultRecord]) -> bool:
        """Whether a read races with the write meant for it, and came first only by chance."""
        # In `out[i] += x` the racing write is no such write: it has the same fault.
        return any(
            self.layout.place(race.site)[:2] != self.layout.place(race.other_site)[:2]
            for race in faults
            if (race.kind, race.key, race.other_site) == (state.RACE, read.key, read.site)
        )

    def _lines(self, fault: FaultRecord) -> set[tuple[object, ...]]:
        return {self.layout.place(site)[:2] for site in (fault.site, fault.other_site)}

    def _widest(self, fault: FaultRecord) -> FaultRecord:
        """A race's pair from two blocks, if the same lines have one."""
        if fault.kind == state.RACE and not _spans_blocks(fault):
            for other in filter(_spans_blocks, self._faults):
                is_alike = (other.kind, other.key) == (fault.kind, fault.key)
                if is_alike and self._lines(other) == self._lines(fault):
                    return replace(other, count=fault.count)
        return fault

    def _own(self, fault: FaultRecord) -> tuple[Access, str]:
        access = self.names.access(fault.site, fault.who)
        return access, self.names.thread(access)

    def _other(self, fault: FaultRecord) -> tuple[Access, str]:
        access = self.names.access(fault.other_site, fault.other_who)
        return access, self.names.thread(access)

    def _finding(
        self,
        kind: Kind,
        fault: FaultRecord,
        text: str,
        *accesses: Access,
        target: Target | None = None,
    ) -> Finding:
        target = target or Target()
        return Finding(
            kind,
            _sentence(text),
            argument=target.name,
            line=accesses[0].line,
            file=accesses[0].file,
            count=fault.count,
            index=target.index,
            accesses=accesses,
        )

    def _out_of_bounds(self, fault: FaultRecord, target: Target, text: str) -> Finding:
        access, thread = self._own(fault)
        kind: Kind = "out-of-bounds-read" if access.action == "read" else "out-of-bounds-write"
        text = f"{thread} {_VERBS[access.action]} {text.format(at=_at(access))}"
        return self._finding(kind, fault, text, access, target=target)

    def _subscript(self, fault: FaultRecord) -> tuple[Target, str]:
        """The indexed array, and the subscript as it was written."""
        target = self.names.target(fault)
        pairs = list(zip(fault.indexes, fault.lengths, strict=True))
        text = ", ".join(":" if n == UNCHECKED_LENGTH else str(index) for index, n in pairs)
        shape = target.shape or ()
        whole = len(pairs) <= len(shape) and all(
            n in (UNCHECKED_LENGTH, length) for (_, n), length in zip(pairs, shape, strict=False)
        )
        target = replace(target, index=fault.indexes)
        if whole and target.name:
            return target, f"{target.array}[{text}]"
        return target, f"element [{text}] of {'' if whole else 'a view of '}{target.array}"

    def _stray_index(self, fault: FaultRecord) -> Verdict:
        target, element = self._subscript(fault)
        axes = list(enumerate(zip(fault.indexes, fault.lengths, strict=True)))
        bad = [(axis, n) for axis, (i, n) in axes if n != UNCHECKED_LENGTH and not -n <= i < n]
        if not bad:
            return self._out_of_bounds(fault, target, f"{element} {{at}}, outside the array.")
        axis, length = bad[0]
        extent = "its length is" if len(axes) == 1 else f"axis {axis} has length"
        return self._out_of_bounds(fault, target, f"{element} {{at}}, but {extent} {length}.")

    def _stray_address(self, fault: FaultRecord) -> Verdict:
        target = self.names.target(fault)
        where = f"outside the elements of {target.array}" if fault.key else "outside every array"
        return self._out_of_bounds(fault, target, f"memory {where} {{at}}.")

    def _negative_index(self, fault: FaultRecord) -> Verdict:
        access, thread = self._own(fault)
        target, element = self._subscript(fault)
        return Caution(
            ("negative", access.file, access.line, target.name),
            _sentence(f"{thread} uses {element} {_at(access)}. Numba wraps a negative index ")
            + "around to the end of the axis; check that this is meant.",
        )

    def _unwritten_read(self, fault: FaultRecord) -> Verdict:
        access, thread = self._own(fault)
        target = self.names.target(fault)
        text = f"{thread} {_VERBS[access.action]} {target.element} {_at(access)}, "
        text += "but nothing has written it."
        return self._finding("uninitialized-read", fault, text, access, target=target)

    def _constant_write(self, fault: FaultRecord) -> Verdict:
        access, thread = self._own(fault)
        target = self.names.target(fault)
        text = f"{thread} {_VERBS[access.action]} {target.element} {_at(access)}, "
        text += "but a GPU cannot write to constant memory."
        return self._finding("crash", fault, text, access, target=target)

    def _misaligned(self, fault: FaultRecord) -> Verdict:
        access, thread = self._own(fault)
        target = self.names.target(fault)
        # The fault keeps the alignment where a race keeps the other thread.
        text = f"{thread} {_VERBS[access.action]} {fault.other_who} bytes starting at "
        text += f"{target.element} {_at(access)}, but a GPU faults unless they are aligned to that."
        return self._finding("crash", fault, text, access, target=target)

    def _is_peek(self, read_site: int, atomic_site: int) -> bool:
        """A read whose only job is to guess at, or to skip, the atomic that follows it."""
        if (read_site % ACTIONS, atomic_site % ACTIONS) != (READ, ATOMIC):
            return False
        read, atomic = self.layout.place(read_site), self.layout.place(atomic_site)
        precedes = read.file == atomic.file and (read.line or 0) <= (atomic.line or 0)
        return read.tested and precedes and atomic.what in _SELF_CORRECTING

    def _is_shared_update(self, race: FaultRecord) -> bool:
        """Whether this is part of a read and a later write that several threads do to one place."""
        conflicts = [
            fault
            for fault in self._faults
            if fault.kind in (state.RACE, state.SAME_VALUE) and fault.key == race.key
        ]
        contested = {fault.site for fault in conflicts if fault.site == fault.other_site}
        for fault in conflicts:
            read, write = sorted((fault.site, fault.other_site), key=lambda site: site % ACTIONS)
            if (read % ACTIONS, write % ACTIONS) == (READ, WRITE) and write in contested:
                first, second = self.layout.place(read), self.layout.place(write)
                in_turn = first.file == second.file and (first.line or 0) <= (second.line or 0)
                if in_turn and {race.site, race.other_site} <= {read, write}:
                    return True
        return False

    def _remedy(self, race: FaultRecord) -> str:
        if _spans_blocks(race):
            order = "between blocks, order takes a new launch, a grid sync, "
            order += "or a fence and an atomic."
        else:
            order = "within a block, a cuda.syncthreads() between them gives an order."
        if self._is_shared_update(race):
            return f"An update that threads share needs a cuda.atomic. If they take turns: {order}"
        if race.site == race.other_site:
            return f"Give each thread an element of its own. If they take turns: {order}"
        return _sentence(order)

    def _race(self, fault: FaultRecord) -> Verdict:
        (access, thread), (other, other_thread) = self._own(fault), self._other(fault)
        target = self.names.target(fault)
        text = (
            f"{thread} {_VERBS[access.action]} {target.element} {_at(access)}, and {other_thread} "
            f"{_VERBS[other.action]} it {_at(other, access)}, with nothing to order the two. "
        )
        if self._is_peek(fault.site, fault.other_site) or self._is_peek(
            fault.other_site, fault.site
        ):
            topic = ("peek", target.name, frozenset((access.line, other.line)))
            return Caution(
                topic, _sentence(text) + "That is safe only if a stale value is harmless."
            )
        text += self._remedy(fault)
        return self._finding("race", fault, text, access, other, target=target)

    def _same_value(self, fault: FaultRecord) -> Verdict:
        (access, thread), (other, other_thread) = self._own(fault), self._other(fault)
        target = self.names.target(fault)
        return Caution(
            ("same value", target.name, frozenset((access.line, other.line))),
            _sentence(f"{thread} writes {target.element} {_at(access)}, and {other_thread} ")
            + f"writes the same value there {_at(other, access)}, in no order. "
            "That is harmless only as long as the values agree.",
        )

    def _stale_read(self, fault: FaultRecord) -> Verdict:
        (access, thread), (other, other_thread) = self._own(fault), self._other(fault)
        target = self.names.target(fault)
        return Caution(
            ("stale", target.name, access.file, access.line),
            _sentence(f"{thread} reads {target.element} {_at(access)}, which {other_thread} ")
            + f"wrote {_at(other, access)}. An earlier read may have left a stale value in the "
            "cache: add a cuda.threadfence() after the atomic that waits for the write.",
        )

    def _waiting(self, access: Access, root: int, beside: Access | None = None) -> str:
        """Where a thread waits, with the kernel's line if that is inside a device function."""
        call = self.layout.place(root)
        if access.action == "index":  # Library code that waits in more than one way.
            return f"the call {_at(access, beside)}"
        through = f" (called from line {call.line})" if root and call.line != access.line else ""
        return f"the {access.action} {_at(access, beside)}{through}"

    def _two_waiting(self, fault: FaultRecord, joint: str, end: str) -> Finding:
        (access, thread), (other, other_thread) = self._own(fault), self._other(fault)
        text = (
            f"{thread} waits at {self._waiting(access, fault.root)}{joint} {other_thread}"
            f"{end.format(self._waiting(other, fault.other_root, access))}"
        )
        return self._finding("barrier", fault, text, access, other)

    def _apart(self, fault: FaultRecord) -> Verdict:
        return self._two_waiting(fault, " while", " waits at {}. They must reach the same one.")

    def _deadlock(self, fault: FaultRecord) -> Verdict:
        if fault.other_site:
            return self._two_waiting(fault, " for", ", which its mask names but which waits at {}.")
        access, thread = self._own(fault)
        text = f"{thread} waits at {self._waiting(access, fault.root)} for threads that have "
        return self._finding("barrier", fault, text + "already ended. A GPU would hang.", access)

    def _went_around(self, fault: FaultRecord) -> bool:
        """Whether the thread that ended did work further down than the barrier it missed."""
        same_call = fault.root == fault.other_root
        barrier, write = (
            self.layout.place(site if same_call or not root else root)
            for site, root in ((fault.site, fault.root), (fault.other_site, fault.other_root))
        )
        if write.file != barrier.file or (write.line or 0) <= (barrier.line or 0):
            return False
        # Within a loop, it may have passed the barrier and returned before the next round.
        passed = self.layout.place(fault.other_passed)
        outer = self.layout.place(fault.root or fault.site)
        has_passed = (passed.line or 0) >= (outer.line or 0)
        return not (has_passed and (write.line or 0) <= barrier.loop_end)

    def _left_early(self, fault: FaultRecord) -> Verdict:
        (access, thread), (other, other_thread) = self._own(fault), self._other(fault)
        waits = f"{thread} waits at {self._waiting(access, fault.root)}"
        if self._went_around(fault):
            text = f"{waits}, but {other_thread} goes past it and writes {_at(other, access)}. "
            return self._finding("barrier", fault, text + "Both must reach it.", access, other)
        return Caution(
            ("left", access.file, access.line),
            _sentence(f"{waits}, but {other_thread} has already returned. Current GPUs ")
            + "allow an early return before a barrier; CUDA does not promise it.",
        )

    def _outside_mask(self, fault: FaultRecord) -> Verdict:
        access, thread = self._own(fault)
        text = f"{thread} calls {self._waiting(access, fault.root)} with a mask that leaves it out."
        return self._finding("barrier", fault, text, access)

    def _lane(self, fault: FaultRecord) -> int:
        return fault.other_who % state.WARP

    def _absent_lane(self, fault: FaultRecord) -> Verdict:
        access, thread = self._own(fault)
        return Caution(
            ("absent", access.file, access.line),
            _sentence(f"{thread} reads lane {self._lane(fault)} in the {access.action} ")
            + f"{_at(access)}, but that lane takes no part. The value is undefined on a GPU, "
            "and huge here.",
        )

    def _absent_lane_used(self, fault: FaultRecord) -> Verdict:
        access, thread = self._own(fault)
        write = self.names.access(fault.other_site, fault.who)
        text = (
            f"the mask of the {access.action} {_at(access)} names lane {self._lane(fault)}, which "
            f"has returned. Its undefined value reaches {thread}, "
            f"which writes {_at(write, access)}."
        )
        return self._finding("barrier", fault, text, access, write)

    def _raised(self, fault: FaultRecord) -> Verdict:
        access, thread = self._own(fault)
        what = self.layout.place(fault.site).what or "an exception"
        text = f"{thread} raises {what.partition(':')[0]} {_at(access)}"
        text += f": {what.partition(': ')[2].rstrip('.')}." if ":" in what else "."
        if self.names.launch.dispatcher.targetoptions.get("debug"):
            return self._finding("crash", fault, text, replace(access, action="raise"))
        return Caution(
            ("raised", access.file, access.line),
            _sentence(text) + " Without debug=True, a GPU ends that thread and says nothing.",
        )

    def _stack_overflow(self, fault: FaultRecord) -> Verdict:
        access, thread = self._own(fault)
        text = f"{thread} overflows its stack in the recursion {_at(access)}."
        return self._finding("crash", fault, text, replace(access, action="call"))
