"""Findings in Numba's words, and those that only its front end makes possible."""

from dataclasses import replace

from refcheck.emulator.engine import state
from refcheck.emulator.engine.assembler import Executable
from refcheck.emulator.engine.diagnostics import (
    Caution,
    Diagnosis,
    Diagnostic,
    at_line,
    finding_of,
    sentence,
)
from refcheck.emulator.engine.form import Site
from refcheck.emulator.engine.naming import Names, Target
from refcheck.emulator.engine.plan import Result, Stuck
from refcheck.emulator.engine.runtime.language import SLICED
from refcheck.emulator.engine.worker import FaultRecord
from refcheck.emulator.numba.compiler.layout import Layout, SourceOperation
from refcheck.emulator.numba.internals import is_library_file
from refcheck.findings import Access, Finding, Kind
from refcheck.gpu.numba_target import NumbaLaunch
from refcheck.wording import VERBS

_SELF_CORRECTING = ("cas", "max", "min")


class NumbaDiagnosis(Diagnosis):
    BARRIER, WARP_BARRIER, FENCE = "cuda.syncthreads()", "cuda.syncwarp(mask)", "cuda.threadfence()"
    ATOMIC, ALIGNMENT = "a cuda.atomic", "alignment={}"

    def __init__(
        self,
        launch: NumbaLaunch,
        layout: Layout,
        executable: Executable,
        names: Names,
        result: Result,
    ) -> None:
        super().__init__(executable, names, result)
        self._launch, self._layout = launch, layout
        self._rules |= {
            state.NEGATIVE_INDEX: self._negative_index,
            state.RAISED: self._raised,
        }

    def of(self, fault: FaultRecord) -> Diagnostic | None:
        # The user cannot act on a warning about Numba's own kernels, such as `cuda.reduce`.
        found, file = super().of(fault), self._launch.function.__code__.co_filename
        return None if isinstance(found, Caution) and is_library_file(file) else found

    def _place(self, site: Site) -> SourceOperation:
        number = site.location.path
        return self._layout.places[number if isinstance(number, int) else 0]

    def _waiting(self, site: Site, access: Access, beside: Access | None = None) -> str:
        root = self._place(site).root_line
        return super()._waiting(site, access, beside) + f" (called from line {root})" * bool(root)

    def _subscript(self, fault: FaultRecord) -> tuple[Target, str]:
        """The indexed array, and the subscript as it was written."""
        target = self.names.target(fault.address_or_value, fault.lengths)
        pairs = list(zip(fault.indexes, fault.lengths, strict=True))
        text = ", ".join(":" if n == SLICED else str(index) for index, n in pairs)
        shape = target.array.shape if target.array else ()
        is_whole = len(pairs) <= len(shape) and all(
            n in (SLICED, length) for n, length in zip(fault.lengths, shape, strict=False)
        )
        if is_whole and target.name:
            return target, f"{target.whole}[{text}]"
        whole = target.whole if target.array else "an array"
        return target, f"element [{text}] of {'' if is_whole else 'a view of '}{whole}"

    def _out_of_bounds(self, fault: FaultRecord) -> Finding:
        if not fault.indexes:
            return super()._out_of_bounds(fault)
        (access, thread), (target, element) = self._own(fault), self._subscript(fault)
        axes = list(enumerate(zip(fault.indexes, fault.lengths, strict=True)))
        bad = [(axis, n) for axis, (i, n) in axes if n != SLICED and not -n <= i < n]
        why = ", outside the array."
        if bad:
            extent = "its length is" if len(axes) == 1 else f"axis {bad[0][0]} has length"
            why = f", but {extent} {bad[0][1]}."
        if target.is_dynamic and target.name:
            why += " " + sentence(self._beyond_dynamic_bytes().removeprefix(", but "))
        kind: Kind = "out-of-bounds-read" if access.action == "read" else "out-of-bounds-write"
        text = f"{thread} {VERBS[access.action]} {element} {at_line(access)}{why}"
        finding = finding_of(kind, text, access, target=target, count=fault.count)
        return replace(finding, index=fault.indexes)

    def _negative_index(self, fault: FaultRecord) -> Caution | None:
        (access, thread), (target, element) = self._own(fault), self._subscript(fault)
        if target.space == "local" and not target.name:
            return None  # Numba's own code, on a shape.
        return Caution(
            ("negative", access.file, access.line, target.name),
            sentence(f"{thread} uses {element} {at_line(access)}. Numba wraps a negative index ")
            + "around to the end of the axis; check that this is meant.",
        )

    def _unassigned(self, fault: FaultRecord) -> Finding:
        (access, thread), origins = self._own(fault), fault.site.origins
        verb = "writes" if access.action in ("write", "atomic") else "uses"
        text = f"{thread} {verb} an undefined value {at_line(access)}. It comes from "
        if origins[0].action != "undefined":
            absent = [f.site for f in self._result.faults if f.kind == state.ABSENT_LANE]
            site = next((each for each in origins if each in absent), origins[0])
            shuffle = self.names.access(site, fault.thread)
            text += f"a lane that takes no part in the {site.action} {at_line(shuffle, access)}."
            return finding_of("barrier", text, shuffle, access, count=fault.count)
        names = sorted({self._place(site).what for site in origins} - {""})
        text += f"the variable {' or '.join(names)}, which" if names else "a variable that"
        text += " no branch has assigned. Give it a value before the branches."
        return finding_of("uninitialized-read", text, access, count=fault.count)

    def _harmless_if(self, read: Site, atomic: Site, fault: FaultRecord) -> str | None:
        is_peek = self._place(read).is_tested and self._place(atomic).what in _SELF_CORRECTING
        return "That is safe only if a stale value is harmless." if is_peek else None

    def _raised(self, fault: FaultRecord) -> Diagnostic:
        access, thread = self._own(fault)
        kind, _, reason = self._place(fault.site).what.partition(": ")
        text = f"{thread} raises {kind} {at_line(access)}" + f": {reason.rstrip('.')}" * bool(
            reason
        )
        access, silently = (
            replace(access, action="raise"),
            "a GPU ends that thread and says nothing",
        )
        if self._launch.dispatcher.targetoptions.get("debug"):
            return finding_of("crash", text + ".", access, count=fault.count)
        if reason == "tuple index out of range":
            return finding_of(
                "out-of-bounds-read", f"{text}; {silently}.", access, count=fault.count
            )
        topic = "raised", access.file, access.line
        return Caution(topic, sentence(f"{text}. Without debug=True, {silently}."))

    def _early_exit(self, fault: FaultRecord) -> Diagnostic:
        """Numba's own example has a grid sync in a branch. It works while thread 0 takes that."""
        found = super()._early_exit(fault)
        if (
            fault.site.action != "grid sync"
            or isinstance(found, Caution)
            or self._went_around(fault)
        ):
            return found
        return Caution(("exit", found.file, found.line), found.message)

    def _access_of(self, stuck: Stuck) -> Access:
        access = super()._access_of(stuck)
        is_grid = stuck.site and self._place(stuck.site).what == "grid sync"
        return replace(access, action="grid sync") if is_grid else access
