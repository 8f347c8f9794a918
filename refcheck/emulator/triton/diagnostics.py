"""Findings in Triton's words: programs and parameters, with threads only where they matter."""

import re
from dataclasses import replace
from typing import Any

from refcheck.emulator.engine import race_advice, state
from refcheck.emulator.engine.assembler import Executable
from refcheck.emulator.engine.diagnostics import (
    Caution,
    Diagnosis,
    Diagnostic,
    at_line,
    finding_of,
)
from refcheck.emulator.engine.form import Site
from refcheck.emulator.engine.naming import Names, Target
from refcheck.emulator.engine.plan import Result
from refcheck.emulator.engine.worker import FaultRecord
from refcheck.emulator.memory import ArrayExtent, Tracked
from refcheck.emulator.ptx.syntax import Function
from refcheck.emulator.triton.replicas import only_tested
from refcheck.emulator.triton.run import Trial
from refcheck.findings import Access, Cause, Finding, Kind
from refcheck.wording import VERBS

_VECTOR = re.compile(r" The access is a vector of \d+ bytes\.")
_IN_GLUON = {
    "wgmma.wait_group": "warpgroup_mma_wait",
    "cp.async.bulk.wait_group": "tma.store_wait",
    "fence.proxy.async": "fence_async_shared()",
}
_PTX_NAME = re.compile("|".join(map(re.escape, _IN_GLUON)))


def naming_trial(diagnostic: Diagnostic, trial: Trial | None) -> Diagnostic:
    if trial is None or not isinstance(diagnostic, Finding):
        return diagnostic
    return replace(diagnostic, message=f"{diagnostic.message} This is {trial.name}.")


def _operation(site: Site | None) -> str | None:
    if site is None or not site.is_asynchronous:
        return None
    return site.operation[0] if site.operation else "asynchronous copy"


class _Names(Names):
    """A program is a cluster of `num_ctas` blocks."""

    def __init__(self, names: Names, num_ctas: int) -> None:
        vars(self).update(vars(names))
        self.num_ctas = num_ctas

    def access(self, site: Site, thread: int) -> Access:
        access = super().access(site, thread)
        return replace(access, block=(access.block[0] // self.num_ctas, *access.block[1:]))

    def program_of(self, access: Access) -> str:
        return f"program {super().thread(access).partition(' of block ')[2]}"

    def thread(self, access: Access) -> str:
        return f"thread {access.thread[0]} of {self.program_of(access)}"

    def _passed_in(self, span: ArrayExtent, host: int) -> Tracked | None:
        """Of parameters that share a storage, a stray address is the last's that starts before."""
        passed = [array for array in self._arguments if span.start <= array.address <= span.end]
        return min(
            passed,
            key=lambda array: (array.index_of(host) is None, (host - array.address) % 2**64),
            default=None,
        )

    def _in_span(
        self, address: int, span: ArrayExtent, host: int, lengths: tuple[int, ...]
    ) -> Target:
        target = super()._in_span(address, span, host, lengths)
        if target.name is None and (passed := self._passed_in(span, host)):
            return replace(target, array=passed, offset=host - passed.address)
        return target

    def element(self, target: Target) -> str:
        """An argument of the check has the launcher's name for it, so the kernel's is added."""
        if target.space == "shared":
            return f"byte {target.offset} of shared memory"
        if target.array and (span := self._space.span_at(target.address)):
            passed = self._passed_in(span, target.array.address + target.offset)
            if passed and passed.name != target.name:
                return f"{target.element} through {passed.name}"
        return target.element


class TritonDiagnosis(Diagnosis):
    BARRIER = WARP_BARRIER = "tl.debug_barrier()"
    DEPENDENCY_WAIT = "tl.extra.cuda.gdc_wait()"
    names: _Names

    def __init__(
        self, entry: Function, num_ctas: int, executable: Executable, names: Names, result: Result
    ) -> None:
        super().__init__(executable, _Names(names, num_ctas), result)
        self._entry = entry

    def _of_memory(self, kind: Kind, fault: FaultRecord, text: str, target: Target) -> Finding:
        access, _ = self._own(fault)
        text = _VECTOR.sub("", text).partition(" An atomic starts")[0]
        if kind == "uninitialized-read" and access.action == "atomic":
            text += (
                " An atomic starts from what is there: make it with torch.zeros, or mark it with "
                "refcheck.inout in place of refcheck.out."
            )
        message = (
            f"{self.names.program_of(access).capitalize()} of {self.names.program.name} "
            f"{VERBS.get(access.action, 'uses')} {self.names.element(target)} "
            f"{at_line(access)}{text}"
        )
        return replace(super()._of_memory(kind, fault, text, target), message=message)

    def causes(self) -> list[Cause]:
        used, name = self._executable.used_registers, self.names.program.name
        takes_tickets = any(site and site.observes for site in self._executable.sites)
        x, y, z = self.names.shape.grid
        return [
            Cause(
                "launch",
                f"the grid has {length} programs along axis {axis}, but {name} never uses "
                f"tl.program_id({axis}), so they all do the same work",
            )
            for axis, (letter, length) in enumerate(
                zip("xyz", (x // self.names.num_ctas, y, z), strict=True)
            )
            if length > 1
            and not takes_tickets
            and not {f"%ctaid.{letter}", f"%clusterid.{letter}"} & set(used)
        ]

    def _beyond_dynamic_bytes(self) -> str:
        return f", but the kernel has {self.names.shape.dynamic_bytes} bytes of it."

    def _is_one_program(self, fault: FaultRecord) -> bool:
        return self._own(fault)[0].block == self._other(fault)[0].block

    def _pair(self, fault: FaultRecord, target: Target, what: str = "it") -> str:
        (access, _), (other, _) = self._own(fault), self._other(fault)
        first, second = map(self.names.program_of, (access, other))
        sites = fault.site, fault.other_site
        if self._is_one_program(fault) and any(map(_operation, sites)):
            own, its = map(_operation, sites)
            first, second = (
                f"the {own} of {first}" if own else first,
                f"its {its}" if its else "the program",
            )
        elif fault.thread == fault.other_thread:
            second = "also"
        elif self._is_one_program(fault):
            first, second = self.names.thread(access), f"its thread {other.thread[0]}"
        return (
            f"in {self.names.program.name}, {first} {VERBS[access.action]} "
            f"{self.names.element(target)} {at_line(access)}, and {second} "
            f"{VERBS[other.action]} {what} {at_line(other, access)}"
        )

    def _remedy(self, race: FaultRecord, target: Target) -> str:
        assert race.other_site is not None
        sites = race.site, race.other_site
        if advice := race_advice.for_asynchronous(race, target.space):
            return advice
        if target.space != "global":
            return "A barrier or an mbarrier between them gives an order."
        if all(site.scope and not site.is_volatile for site in sites):
            return 'An atomic with scope="cta" is atomic only within its program.'
        if self._is_one_program(race):
            order = (
                "A program's elements are spread over its threads, so a load and a store, or two "
                f"stores, need a {self.BARRIER} between them."
            )
        else:
            order = (
                "Programs run in any order; only a new launch orders them, or a lock or a flag "
                f"made of atomics, with a {self.BARRIER} before it is released. With "
                'sem="relaxed" or scope="cta" an atomic gives no such order.'
            )
        if self._advice.is_shared_update(race, target):
            return f"An update that is shared needs tl.atomic_add or its like. {order}"
        if race.site.location[:2] == race.other_site.location[:2] and all(
            site.action == "write" for site in sites
        ):
            return "Two stores go to one element: check the offsets and the mask."
        return order

    def _harmless_if(self, read: Site, atomic: Site, fault: FaultRecord) -> str | None:
        """As in Triton's own tutorial: `if tl.load(count) == 0: tl.atomic_xchg(count, 1)`."""
        path: Any = read.location.path
        if not (path and self._is_one_program(fault) and path[1] in only_tested(self._entry)):
            return None
        return (
            "So the program's warps may take different branches; unless both give the same "
            f"result, put a {self.BARRIER} after the load."
        )

    def _is_replicated_store(self, fault: FaultRecord) -> bool:
        """The threads' values may differ in the last bit, where a reduction was fused."""
        is_shared = fault.address_or_value >> state.TAG_SHIFT == state.SHARED_TAG
        site, is_one = fault.site, fault.site == fault.other_site and self._is_one_program(fault)
        return is_shared and is_one and site.action == "write" and not site.is_asynchronous

    def of(self, fault: FaultRecord) -> Diagnostic | None:
        is_excused = fault.kind == state.RACE and self._is_replicated_store(fault)
        return None if is_excused else super().of(fault)

    def _asynchronous(self, fault: FaultRecord) -> Diagnostic | None:
        # Triton's source names no register, and its PTX leaves their reuse to the assembler.
        is_excused = fault.kind in (state.OWNED_REGISTER, state.UNFENCED_REGISTER)
        return None if is_excused else super()._asynchronous(fault)

    def _same_value(self, fault: FaultRecord) -> Caution | None:
        # Triton itself has several threads of a program store one element.
        is_shared = fault.address_or_value >> state.TAG_SHIFT == state.SHARED_TAG
        return None if is_shared or self._is_one_program(fault) else super()._same_value(fault)


class GluonDiagnosis(TritonDiagnosis):
    """The author places the waits for a product's results. Registers are still the compiler's."""

    def of(self, fault: FaultRecord) -> Diagnostic | None:
        if not isinstance(found := super().of(fault), Finding):
            return found
        return replace(found, message=_PTX_NAME.sub(lambda m: _IN_GLUON[m[0]], found.message))

    def _asynchronous(self, fault: FaultRecord) -> Diagnostic | None:
        if fault.kind != state.OWNED_REGISTER or fault.site.action != "use":
            return super()._asynchronous(fault)
        (access, _), (product, _) = self._own(fault), self._other(fault)
        text = (
            f"in {self.names.program.name}, {self.names.program_of(access)} uses a result "
            f"{at_line(access)} of the warpgroup_mma {at_line(product, access)}, which may still "
            "be running. Its warpgroup_mma_wait must leave fewer products outstanding."
        )
        return finding_of("race", text, access, product, count=fault.count)
