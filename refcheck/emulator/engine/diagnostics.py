"""Turns what a launch recorded into findings and warnings."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from refcheck.emulator.engine import async_faults, race_advice, state
from refcheck.emulator.engine.assembler import Executable
from refcheck.emulator.engine.causes import causes
from refcheck.emulator.engine.form import Location, Site
from refcheck.emulator.engine.naming import Names, Target
from refcheck.emulator.engine.plan import Result, Stuck
from refcheck.emulator.engine.worker import FaultRecord
from refcheck.emulator.native.dialect import set_bits
from refcheck.emulator.streams import Use
from refcheck.errors import UnsupportedError
from refcheck.findings import Access, Cause, Finding, Kind
from refcheck.wording import VERBS, count_of, listing

_MOST_PLACES = 4


class Caution(NamedTuple):
    """A warning. Those with one `topic` are said once."""

    topic: tuple[object, ...]
    message: str


Diagnostic = Finding | Caution


def sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def at_line(access: Access, beside: Access | None = None) -> str:
    if access.line is None:
        return "in a library's code"
    is_elsewhere = beside is not None and beside.file != access.file
    return f"at line {access.line}" + f" of {access.file or 'the source'}" * is_elsewhere


def _verb(site: Site | None) -> str:
    return (site.verb or VERBS.get(site.action, "uses")) if site else "uses"


def _is_at_barrier(stuck: Stuck) -> bool:
    action = stuck.site.action if stuck.site else ""
    waits = "cluster barrier", "wgmma.wait_group", "setmaxnreg"
    return stuck.mbarrier is not None or action in waits


class Diagnosis:
    """In the words of CUDA C++. Another language gives its own."""

    BARRIER, WARP_BARRIER, FENCE = "__syncthreads()", "__syncwarp(mask)", "__threadfence()"
    ATOMIC, ALIGNMENT = "an atomic", "__align__({})"
    DEPENDENCY_WAIT = "cudaGridDependencySynchronize() or griddepcontrol.wait"

    def __init__(self, executable: Executable, names: Names, result: Result) -> None:
        self._executable, self.names, self._result = executable, names, result
        self._races = [fault for fault in result.faults if fault.kind == state.RACE]
        self._advice = race_advice.Advice(executable, names, result.faults)
        self._rules: dict[int, Callable[[FaultRecord], Diagnostic | None]] = {
            state.OUT_OF_BOUNDS: self._out_of_bounds,
            state.UNWRITTEN_READ: self._unwritten_read,
            state.UNASSIGNED: self._unassigned,
            state.RACE: self._race,
            state.SAME_VALUE: self._same_value,
            state.STALE_CACHE: self._stale_cache,
            state.MISALIGNED: self._misaligned,
            state.CONSTANT_WRITE: self._constant_write,
            state.DIVERGENT_BARRIER: self._divergent_barrier,
            state.BAD_BARRIER: self._bad_barrier,
            state.BAD_COPY: self._bad_copy,
            **dict.fromkeys(async_faults.TEMPLATES, self._asynchronous),
            state.EARLY_EXIT: self._early_exit,
            state.MISSED_COLLECTIVE: self._went_around,
            state.OUTSIDE_MASK: self._outside_mask,
            state.ABSENT_LANE: self._absent_lane,
            state.TRAP: lambda fault: self._crash(fault, "traps {at}."),
            state.STACK_OVERFLOW: lambda fault: self._crash(
                fault, "overflows its stack in the recursion {at}."
            ),
            state.LOCAL_ATOMIC: lambda fault: self._of_memory(
                "crash",
                fault,
                ", but a GPU traps at an atomic on local memory. No other thread sees that "
                "memory, so a plain update is enough.",
                self.names.target(fault.address_or_value),
            ),
            state.BAD_JUMP: lambda fault: self._crash(
                fault, "calls or jumps through an invalid pointer {at}."
            ),
        }

    def causes(self) -> list[Cause]:
        return causes(self._executable, self.names.shape, self._result)

    def of(self, fault: FaultRecord) -> Diagnostic | None:
        if fault.kind == state.EARLY_EXIT and fault.site.action == "barrier":
            return None  # A named barrier is meant for some threads only.
        if fault.kind == state.MISSED_COLLECTIVE and fault.site.location.path is None:
            return None  # PTX itself lets the others wait for that exit. Source languages do not.
        if fault.kind == state.UNFENCED_PROXY:
            alike = (f for f in self._result.faults if f.kind == fault.kind)
            if fault is not next(f for f in alike if f.site.location == fault.site.location):
                return None  # One fence serves all the writes.
        reserved = self._executable.program.reserved
        if reserved and self.names.target(fault.address_or_value).name == reserved.name:
            return None  # Only CUDA's own code goes there.
        return self._rules[fault.kind](fault)

    def of_the_end(self) -> Iterator[Finding]:
        """Why the launch stopped short, if no fault says."""
        result = self._result
        if result.failure:
            thread, site, problem = result.failure
            access = self.names.access(site._replace(action="call"), thread)
            yield finding_of(
                "crash", f"{self.names.thread(access)} {problem} {at_line(access)}.", access
            )
        if result.is_hang and not any(map(_is_at_barrier, result.stuck)):
            yield self._hang(result.stuck[0])
        elif result.stuck:
            yield self._deadlock(result.stuck)

    def of_early_access(self, fault: FaultRecord, use: Use, is_dependent: bool) -> Finding:
        where = "before it" if is_dependent else "on another stream"
        text = f", but {use.work.name} {where}, which {VERBS[use.action]} there, "
        text += "may not have finished. "
        if is_dependent:
            text += f"A programmatic dependent launch must first wait with {self.DEPENDENCY_WAIT}."
        else:
            text += (
                "A flag orders the two only if the awaited value is set after that access, with "
                f"{self.FENCE} before it is set and after it is seen, and {self.BARRIER} for the "
                "other threads of either block."
            )
        return self._of_memory("race", fault, text, self.names.target(fault.address_or_value))

    def of_discarded(self, read: FaultRecord) -> Caution | None:
        if self.of(read) is None:
            return None
        text = (
            ", but nothing has written it. That is harmless only as long as the value is dropped."
        )
        target = self.names.target(read.address_or_value)
        message = self._of_memory("uninitialized-read", read, text, target).message
        return Caution(("discarded", read.site.location[:2]), message)

    def _own(self, fault: FaultRecord) -> tuple[Access, str]:
        access = self.names.access(fault.site, fault.thread)
        return access, self._actor(fault.site, access)

    def _other(self, fault: FaultRecord) -> tuple[Access, str]:
        access = self.names.access(fault.other_site or Site("exit", Location()), fault.other_thread)
        return access, self._actor(fault.other_site, access)

    def _actor(self, site: Site | None, access: Access) -> str:
        thread = self.names.thread(access)
        return f"the {site.operation[0]} of {thread}" if site and site.operation else thread

    def _of_memory(self, kind: Kind, fault: FaultRecord, text: str, target: Target) -> Finding:
        access, thread = self._own(fault)
        text = f"{thread} {_verb(fault.site)} {target.element} {at_line(access)}{text}"
        return finding_of(kind, text, access, target=target, count=fault.count)

    def _beyond_dynamic_bytes(self) -> str:
        given = self.names.shape.dynamic_bytes
        text = f", but the launch gave {count_of(given, 'byte')} of dynamic shared memory"
        where = "kernel[grid, block, 0, shared_bytes] or <<<grid, block, shared_bytes>>>"
        return text + ("." if given else f"; they go in {where}.")

    def _out_of_bounds(self, fault: FaultRecord) -> Finding:
        target, size = self.names.target(fault.address_or_value), fault.site.size
        array, first = target.array, target
        # A vector may start inside.
        while target.is_inside and target.address + 1 < first.address + size:
            target = self.names.target(target.address + 1)
        if fault.site.axis:
            part, length = fault.site.axis
            text = f", by the index {fault.indexes[0]} into {part}, whose length is {length}."
            target, size = first, 1
        elif array is None:
            text = "."
        elif target.is_dynamic:
            text = self._beyond_dynamic_bytes()
        elif target.is_inside:
            text = ", which is freed."
        elif target.index is None and array.shape:
            text = ", outside its elements."
        elif target.is_untyped:
            text = f", but it has {count_of(array.shape[0], 'byte')}."
        elif len(array.shape) == 1:
            text = f", but its length is {array.shape[0]}."
        else:
            text = f", but its shape is {array.shape}." if array.shape else ", outside it."
        if array is not None and size > array.itemsize > 1 and not fault.site.operation:
            text += f" The access is a vector of {size} bytes."
        kind: Kind = "out-of-bounds-read" if fault.site.action == "read" else "out-of-bounds-write"
        return self._of_memory(kind, fault, text, first if target.is_inside else target)

    def _unwritten_read(self, fault: FaultRecord) -> Finding | None:
        # It only came first by chance, if it races with a write that is no update of its own line.
        if any(race.other_site == fault.site and len(race.lines) > 1 for race in self._races):
            return None
        target = self.names.target(fault.address_or_value)
        # A struct is copied with its padding, and a library reads spare slots of its own storage.
        is_harmless = fault.site.is_copied or fault.site.location.is_in_library
        if is_harmless and target.has_padding and target.space == "shared":
            return None
        text = ", but nothing has written it."
        if fault.site.action == "atomic" and target.space == "global":
            text += (
                " An atomic starts from what is there: fill it first, or pass "
                "refcheck.inout(np.zeros(...)) in place of refcheck.out."
            )
        return self._of_memory("uninitialized-read", fault, text, target)

    def _unassigned(self, fault: FaultRecord) -> Finding:
        access, thread = self._own(fault)
        text = (
            f"{thread} uses a value {at_line(access)} that comes from a variable which was never "
            "assigned."
        )
        return finding_of("uninitialized-read", text, access, count=fault.count)

    def _misaligned(self, fault: FaultRecord) -> Finding:
        size, target = fault.site.size, self.names.target(fault.address_or_value)
        text = (
            f", as an access of {size} bytes. A GPU faults unless its address is a multiple of "
            f"{size}."
        )
        if target.space == "shared" and target.offset % size == 0:
            text += f" Declare the array with {self.ALIGNMENT.format(size)}."
        return self._of_memory("crash", fault, text, target)

    def _constant_write(self, fault: FaultRecord) -> Finding:
        target = self.names.target(fault.address_or_value)
        return self._of_memory("crash", fault, ", but a kernel cannot write there.", target)

    def _remedy(self, race: FaultRecord, target: Target) -> str:
        words = race_advice.Words(self.BARRIER, self.WARP_BARRIER, self.FENCE, self.ATOMIC)
        return sentence(self._advice.remedy(race, target, words))

    def _pair(self, fault: FaultRecord, target: Target, what: str = "it") -> str:
        (access, thread), (other, other_thread) = self._own(fault), self._other(fault)
        return (
            f"{thread} {_verb(fault.site)} {target.element} {at_line(access)}, "
            f"and {other_thread} "
            f"{_verb(fault.other_site)} {what} {at_line(other, access)}"
        )

    def _harmless_if(self, read: Site, atomic: Site, fault: FaultRecord) -> str | None:
        """For a read that only decides an atomic after it, where the language allows that."""
        return None

    def _race(self, fault: FaultRecord) -> Diagnostic:
        assert fault.other_site is not None
        target = self.names.target(fault.address_or_value)
        atomic, read = sorted((fault.site, fault.other_site), key=lambda site: site.action)
        first, second = read.location, atomic.location
        precedes = first.file == second.file and (first.line or 0) <= (second.line or 0)
        is_peek = precedes and (read.action, atomic.action) == ("read", "atomic")
        if is_peek and (condition := self._harmless_if(read, atomic, fault)):
            text = f"{self._pair(fault, target)}, with nothing to order the two. {condition}"
            return Caution(("peek", target.name, frozenset(fault.lines)), sentence(text))
        # A pair from two blocks says more, if the same lines have one.
        wide = (r for r in self._races if r.variant == state.OTHER_BLOCK and r.lines == fault.lines)
        is_global = target.space == "global"
        shown = next(
            (
                r
                for r in wide
                if is_global and self.names.target(r.address_or_value).array == target.array
            ),
            fault,
        )
        target = self.names.target(shown.address_or_value)
        text = (
            f"{self._pair(shown, target)}, with nothing to order the two. "
            f"{self._remedy(shown, target)}"
        )
        accesses = self._own(shown)[0], self._other(shown)[0]
        return finding_of("race", text, *accesses, target=target, count=fault.count)

    def _stale_cache(self, fault: FaultRecord) -> Finding:
        target = self.names.target(fault.address_or_value)
        text = (
            f"{self._pair(fault, target)}. The read goes through the read-only cache, which may "
            "not see the write; drop __ldg, or `const __restrict__`."
        )
        accesses = self._own(fault)[0], self._other(fault)[0]
        return finding_of("race", text, *accesses, target=target, count=fault.count)

    def _asynchronous(self, fault: FaultRecord) -> Diagnostic | None:
        (access, thread), (other, other_thread) = self._own(fault), self._other(fault)
        kind, template = async_faults.TEMPLATES[fault.kind]
        target = self.names.target(fault.address_or_value)
        text = template.format(
            thread=thread,
            verb=_verb(fault.site),
            element=self.names.element(target),
            at=at_line(access),
            other_thread=other_thread,
            other_block=other_thread.rpartition(" of ")[2],
            other_at=at_line(other, access),
            value=fault.address_or_value,
            ending=async_faults.ending_advice(fault.site),
        )
        if kind is None:
            return Caution((fault.kind, self._executable.program.name), sentence(text))
        accesses = (access, other) if fault.other_site else (access,)
        named = target if "{element}" in template else None
        return finding_of(kind, text, *accesses, target=named, count=fault.count)

    def _bad_copy(self, fault: FaultRecord) -> Finding:
        if fault.address_or_value not in async_faults.COPY_PROBLEMS:
            place = at_line(self._own(fault)[0])
            raise UnsupportedError(f"the emulator lacks {async_faults.UNKNOWN_LAYOUT}, as {place}")
        problem = async_faults.COPY_PROBLEMS[fault.address_or_value]
        return self._crash(fault, f"{{at}} {problem}. A GPU faults.")

    def _same_value(self, fault: FaultRecord) -> Caution | None:
        target = self.names.target(fault.address_or_value)
        if fault.site.location.is_in_library:
            return None
        text = f"{self._pair(fault, target, 'the same value there')}, in no order. "
        text += "That is harmless only as long as the values agree."
        return Caution(("same value", target.name, frozenset(fault.lines)), sentence(text))

    def _waiting(self, site: Site, access: Access, beside: Access | None = None) -> str:
        return f"the {access.action} {at_line(access, beside)}"

    def _divergent_barrier(self, fault: FaultRecord) -> Finding:
        (access, thread), (other, other_thread) = self._own(fault), self._other(fault)
        assert fault.other_site is not None
        first = self._waiting(fault.site, access)
        second = self._waiting(fault.other_site, other, access)
        text = (
            f"{thread} waits at {first} while {other_thread} waits at "
            f"{'another call of it' if first == second else second}. They must reach the same one."
        )
        return finding_of("barrier", text, access, other, count=fault.count)

    def _bad_barrier(self, fault: FaultRecord) -> Finding:
        number, threads = divmod(fault.address_or_value % 2**64, 2**32)
        text = f"names barrier {number} for {threads} threads {{at}}. There are {state.BARRIERS} "
        return self._crash(fault, text + "barriers, and each counts whole warps.")

    def _went_around(self, fault: FaultRecord) -> Finding | None:
        if not fault.other_site or not self._executable.is_only_after(fault.other_site, fault.site):
            return None
        (access, thread), (other, other_thread) = self._own(fault), self._other(fault)
        text = (
            f"{thread} waits at {self._waiting(fault.site, access)}, but {other_thread} goes past "
            f"it and writes {at_line(other, access)}. Both must reach it."
        )
        return finding_of("barrier", text, access, other, count=fault.count)

    def _early_exit(self, fault: FaultRecord) -> Diagnostic:
        if finding := self._went_around(fault):
            return finding
        (access, thread), (_, other_thread) = self._own(fault), self._other(fault)
        waits = f"{thread} waits at {self._waiting(fault.site, access)}, but {other_thread}"
        if self._executable.program.marks_returns and not fault.variant:
            text = (
                f"{waits} skips it and comes to the kernel's end. All of a block's threads must "
                "reach it, so take it out of any branch or loop that only some of them run."
            )
            return finding_of("barrier", text, access, count=fault.count)
        text = (
            f"{waits} has already returned. Current GPUs allow an early return before a barrier; "
        )
        return Caution(
            ("exit", access.file, access.line), sentence(text + "CUDA does not promise it.")
        )

    def _outside_mask(self, fault: FaultRecord) -> Finding:
        access, thread = self._own(fault)
        text = f"{thread} calls the {access.action} {at_line(access)} with the mask "
        text += f"{fault.address_or_value:#x}, which leaves it out."
        return finding_of("barrier", text, access, count=fault.count)

    def _absent_lane(self, fault: FaultRecord) -> Caution | None:
        access, thread = self._own(fault)
        text = (
            f"{thread} reads lane {fault.address_or_value} in the {access.action} "
            f"{at_line(access)}, "
            "but that lane takes no part. The value is undefined on a GPU, and huge here."
        )
        topic = "absent", access.file, access.line
        return None if fault.site.location.is_in_library else Caution(topic, sentence(text))

    def _crash(self, fault: FaultRecord, text: str) -> Finding:
        access, thread = self._own(fault)
        return finding_of("crash", f"{thread} {text.format(at=at_line(access))}", access)

    def _access_of(self, stuck: Stuck) -> Access:
        return self.names.access(stuck.site or Site("loop", Location()), stuck.thread)

    def _deadlock(self, stuck: list[Stuck]) -> Finding:
        groups: dict[Site | None, list[Stuck]] = {}
        for each in stuck:
            groups.setdefault(each.site, []).append(each)
        firsts = sorted(
            (group[0] for group in groups.values()),
            key=lambda s: s.members is None and not s.mbarrier,
        )
        accesses, parts = [self._access_of(first) for first in firsts[:_MOST_PLACES]], []
        for first, access in zip(firsts, accesses, strict=False):
            others = sum(each.lanes.bit_count() for each in groups[first.site]) - 1
            who = f"{self.names.thread(access)}" + f" and {count_of(others, 'other')}" * bool(
                others
            )
            part = (
                f"{who} wait{'s' * (not others)} at the {access.action} "
                f"{at_line(access, accesses[0])}"
            )
            if first.members is not None and (missing := set_bits(first.members & ~first.lanes)):
                part += f" for lane{'s' * (len(missing) > 1)} {listing(missing)}"
            if access.action == "setmaxnreg":
                part += f" for registers, of which a block has {state.REGISTER_FILE:,} in all"
            if first.mbarrier:
                address, word = first.mbarrier
                place = self.names.element(self.names.target(address))
                part = (
                    f"{who} wait{'s' * (not others)} {at_line(access, accesses[0])} for the "
                    f"mbarrier in {place}, {async_faults.mbarrier_state(word)}"
                )
            parts.append(part)
        is_alone = (
            len(groups) == 1 and not firsts[0].mbarrier and accesses[0].action != "setmaxnreg"
        )
        text = "; ".join(parts) + ", and no other thread is left to come" * is_alone
        return finding_of("barrier", text + ". A GPU would hang.", *accesses)

    def _hang(self, stuck: Stuck) -> Finding:
        access, unstarted = self._access_of(stuck), self._result.unstarted_blocks
        if access.action == "grid sync":
            text = (
                f"{self.names.thread(access)} waits at the grid sync {at_line(access)} for blocks "
            )
            return finding_of("barrier", text + "that never come. A GPU would hang.", access)
        text = (
            f"{self.names.thread(access)} spins {at_line(access)}, and nothing can end that loop."
        )
        if unstarted and access.action not in ("branch", "loop"):
            text += f" The GPU is full, and the other {unstarted:,} blocks start only as these end."
        return finding_of("barrier", text + " A GPU would hang.", access)


def finding_of(
    kind: Kind, text: str, *accesses: Access, target: Target | None = None, count: int = 1
) -> Finding:
    return Finding(
        kind,
        sentence(text),
        argument=target.name if target else None,
        line=accesses[0].line,
        file=accesses[0].file,
        count=count,
        index=target.index if target else None,
        accesses=accesses,
    )
