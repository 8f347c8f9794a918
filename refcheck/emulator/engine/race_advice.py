"""What would give an order to the two accesses of a race."""

from typing import NamedTuple

from refcheck.emulator.engine import state
from refcheck.emulator.engine.assembler import Executable
from refcheck.emulator.engine.naming import Names, Target
from refcheck.emulator.engine.worker import FaultRecord


class Words(NamedTuple):
    """As the kernel's language has them."""

    barrier: str
    warp_barrier: str
    fence: str
    atomic: str


def for_asynchronous(race: FaultRecord, space: str) -> str | None:
    earlier, later = race.other_site, race.site
    # Two blocks that store to one place lack no wait.
    if earlier is None or (space, race.variant, earlier) == ("global", state.OTHER_BLOCK, later):
        return None
    if earlier.operation:
        name, wait = earlier.operation
        return (
            f"That {name} owns the memory until a thread has waited for it with {wait}. Others "
            "need a barrier after that wait."
        )
    if earlier.is_asynchronous:
        return (
            "That copy is asynchronous: the thread that issued it must wait for its group, "
            "and others then need a barrier."
        )
    if later.operation:
        name, wait = later.operation
        return (
            f"The {name} may be under way from its issue until a wait with {wait}, so the other "
            "access needs a barrier before that, or must come after the wait."
        )
    return None


class Advice:
    """It looks at all of a launch's faults, since one mistake makes several races."""

    def __init__(self, executable: Executable, names: Names, faults: list[FaultRecord]) -> None:
        self._executable, self._names, self._faults = executable, names, faults

    def remedy(self, race: FaultRecord, target: Target, words: Words) -> str:
        assert race.other_site is not None
        sites = race.site, race.other_site
        if advice := for_asynchronous(race, target.space):
            return advice
        if all(site.is_volatile for site in sites) and race.thread >> 5 == race.other_thread >> 5:
            return "`volatile` does not keep a warp's lanes in step; put __syncwarp() between them."
        if all(site.scope for site in sites) and not any(site.is_volatile for site in sites):
            return "An atomic of block scope is atomic only within its block; use device scope."
        alike = [
            each for each in self._faults if each.kind == state.RACE and each.lines == race.lines
        ]
        early, late = sorted(sites, key=lambda site: site.location.line or 0)
        if target.space == "global" and any(each.variant == state.OTHER_BLOCK for each in alike):
            order = (
                "between blocks, order takes a new launch, a grid sync, or an atomic flag that is "
                f"released and acquired at device scope, as with a {words.fence} on each side."
            )
        elif race.variant == state.OTHER_BLOCK:
            order = "between the blocks of a cluster, its barrier or an mbarrier gives an order."
        elif barrier := self._executable.barrier_in_round(early, late):
            return (
                f"The {barrier.action} at line {barrier.location.line} does not part them, since "
                f"the {early.action} at line {early.location.line} is from the loop's next round. "
                f"Add a second {words.barrier} at the end of that loop's body."
            )
        elif all(each.variant == state.SAME_WARP for each in alike):
            order = (
                f"within a warp, a {words.warp_barrier} of the lanes that take part gives an "
                f"order. So does a {words.barrier}, but only where all the block's threads "
                "reach it."
            )
        else:
            order = (
                f"within a block, a {words.barrier} between them gives an order; all the block's "
                "threads must reach it."
            )
        if self.is_shared_update(race, target):
            return f"An update that threads share needs {words.atomic}. If they take turns: {order}"
        if len(race.lines) == 1 and all(site.action == "write" for site in sites):
            return f"Give each thread an element of its own. If they take turns: {order}"
        return order

    def is_shared_update(self, race: FaultRecord, target: Target) -> bool:
        """Whether this is part of a read and a later write that several threads do to one place."""
        conflicts = [
            sorted((fault.site, fault.other_site), key=lambda site: site.action)
            for fault in self._faults
            if fault.kind in (state.RACE, state.SAME_VALUE) and fault.other_site
            if self._names.target(fault.address_or_value).array == target.array
        ]
        contested = {a.location[:2] for a, b in conflicts if a.action == b.action == "write"}
        return any(
            (read.action, write.action) == ("read", "write")
            and write.location[:2] in contested
            and (read.location.line or 0) <= (write.location.line or 0)
            and race.lines <= {read.location[:2], write.location[:2]}
            for read, write in conflicts
        )
