"""A kernel and all that it calls, from the syntax tree to the engine's form."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from refcheck.emulator.engine import form
from refcheck.emulator.engine.form import Allocation, Location, ParameterSlot, Program
from refcheck.emulator.engine.runtime import barriers, control, language
from refcheck.emulator.ptx import (
    asynchronous,
    bulk_copies,
    matrices,
    memory,
    synchronization,
    syntax,
    wgmma,
    wmma,
)
from refcheck.emulator.ptx.calls import Calls, aligned
from refcheck.emulator.ptx.context import Frame
from refcheck.emulator.ptx.instructions.form import Malformed, Modifiers, NotEmulated
from refcheck.emulator.ptx.memory import Operands, counted
from refcheck.emulator.ptx.returns import early_returns
from refcheck.emulator.ptx.subscripts import SubscriptBound
from refcheck.emulator.ptx.syntax import Function, Instruction, Variable
from refcheck.emulator.ptx.variables import Reach, Variables, lay_out_shared

MAX_PARAMETER_BYTES = 32764
# What recursion may use, beyond the kernel's own frame. Registers are kept there too.
_STACK_BYTES = 64 * 1024
_LOWERINGS: dict[Any, Callable[..., None]] = {
    **asynchronous.LOWERINGS,
    **bulk_copies.LOWERINGS,
    **matrices.LOWERINGS,
    **memory.LOWERINGS,
    **synchronization.LOWERINGS,
    **wgmma.LOWERINGS,
    **wmma.LOWERINGS,
}

# The path that findings give a file of the PTX, and whether it is a library's.
FileNamer = Callable[[str], tuple[str | None, bool]]
# Of loads and stores, by their positions.
Bounds = Mapping[int, Sequence[SubscriptBound]]


def parameters_of(entry: Function) -> list[ParameterSlot]:
    parameters, end = [], 0
    for variable in entry.parameters:
        assert isinstance(variable, Variable)
        parameters.append(ParameterSlot(end + -end % variable.alignment, variable.size))
        end = sum(parameters[-1])
    return parameters


def _has_barrier(routine: form.Routine) -> bool:
    handlers = (item.handler for item in routine if isinstance(item, form.Op))
    return any(handler in (barriers.barrier, control.call) for handler in handlers)


class Lowering(Calls):
    """Makes `program`. Where the PTX has no lines of a source, findings get those of `own_file`."""

    def __init__(
        self,
        variables: Variables,
        entry: Function,
        name: str,
        name_file: FileNamer,
        own_file: str | None,
        bounds: Bounds,
    ) -> None:
        program, reach, self._module = (
            Program(name),
            Reach(variables.module, entry),
            variables.module,
        )
        is_debug = "debug" in self._module.options
        # An optimiser may raise an array's alignment, which a debug build then lacks.
        shared = lay_out_shared(program, variables, reach, 16 if is_debug else 1)
        super().__init__(program, variables, shared, reach)
        self._files = {number: name_file(path) for number, path in self._module.files.items()}
        self._own_file, self._bounds = own_file, bounds
        self._marked: tuple[str | None, int] | None = None
        program.checks_assignment = program.marks_returns = is_debug
        program.local = [Allocation(None, "local", 0)]
        if "maxntid" in entry.directives:
            program.max_threads = math.prod(entry.directives["maxntid"])
        program.required_block = entry.directives.get("reqntid")
        program.required_cluster = entry.directives.get("reqnctapercluster")
        self._kernel(entry)
        lowered = 0
        while lowered < len(self._routines):
            self._routine(*list(self._routines.items())[lowered])
            lowered += 1

    def _kernel(self, entry: Function) -> None:
        program, frame = self.program, Frame(entry, None, Location())
        if not all(isinstance(parameter, Variable) for parameter in entry.parameters):
            raise self._module.error("a kernel's parameters are in `.param`", entry.position)
        program.parameters = parameters_of(entry)
        program.parameter_memory.size = sum(program.parameters[-1]) if program.parameters else 0
        if program.parameter_memory.size > MAX_PARAMETER_BYTES:
            problem = f"a kernel's parameters take {MAX_PARAMETER_BYTES:,} bytes at most"
            raise self._module.error(problem, entry.position)
        for variable, parameter in zip(entry.parameters, program.parameters, strict=True):
            assert isinstance(variable, Variable)
            frame.places[variable] = self.parameters().moved(parameter.offset)
        program.routines.append(self.routine)
        self.frame = frame
        self.assign("mov.b32", self._pointer, 0)
        self._body(frame)
        self.emit(barriers.exit_)
        program.local[0].size = aligned(self._highest, 32) + _STACK_BYTES * bool(self._routines)

    def _body(self, frame: Frame) -> None:
        saved = self.frame, self.location, self.guard, self._top
        self.frame, self.guard = frame, (None, False)
        position, start, notes = frame.function.position, len(self.routine), list[form.Op]()
        returns = early_returns(frame.function) if self.program.checks_assignment else set()
        try:
            for variable in frame.function.variables:
                if variable.space in ("local", "param"):
                    position = variable.position
                    self._declare(frame, variable)
            for item in frame.function.body or ():
                if isinstance(item, syntax.PtxLabel):
                    self.routine.append(frame.labels.setdefault(item, form.Label()))
                else:
                    position = item.position
                    if position in returns:
                        self._set_guard(item.guard)
                        notes.append(self.emit(language.note_return))
                    self._instruction(item)
        except Malformed as problem:
            raise self._module.error(str(problem), position) from None
        # A helper's `return` excuses a thread only from the helper's own barriers.
        if notes and not frame.function.is_entry and not _has_barrier(self.routine[start:]):
            self.routine[start:] = [each for each in self.routine[start:] if each not in notes]
        self.routine.append(frame.end)
        self.frame, self.location, self.guard, self._top = saved

    def _locate(self, instruction: Instruction) -> Location:
        call, source = self.frame.call, instruction.source
        if source is None:
            if call.line is not None and self._files:
                return call._replace(is_in_library=True)
            return Location(self._own_file, self._module.line_of(instruction.position), False, None)
        # A debug build copies no instruction, but gives all of a line one `.loc`.
        is_itself = self.program.checks_assignment and instruction.opcode in ("bar", "call")
        path, is_in_library = (call.path, source, instruction.position * is_itself), False
        while source is not None:
            file, is_library = self._files.get(source.file, (None, True))
            if not is_library and source.line:
                return Location(file, source.line, is_in_library, path)
            is_in_library, source = is_in_library or is_library, source.caller
        # The optimiser gives line 0 to what it made of several lines.
        near = call if is_in_library and call.line else self.location
        return Location(near.file, near.line, is_in_library, path)

    def _mark(self, instruction: Instruction) -> None:
        """An optimiser spreads a line thinly, so each stretch of it stands for the whole."""
        file, line, is_in_library, _ = self.location
        if line is None or is_in_library or (self._files and not instruction.source):
            return
        last = self.routine[-1] if self.routine else None
        is_new_block = not isinstance(last, form.Op) or last.labels
        if (is_new_block or self._marked != (file, line)) and instruction.opcode != "ret":
            copy = self.frame, instruction.source and instruction.source.caller
            self.routine.append(form.LineMark(file, line, copy, instruction.position))
            self.program.lines.add((file, line))
            self._marked = file, line

    def _set_guard(self, guard: syntax.Operand) -> None:
        self.guard = None, False
        if guard is not None:
            register, is_negated = self.predicate(guard)
            if not isinstance(register, form.Register):
                raise Malformed("a guard is a register")
            self.guard = register, is_negated

    def _instruction(self, instruction: Instruction) -> None:
        opcode, words, operands, guard = instruction[:4]
        self.location = self._locate(instruction)
        self._mark(instruction)
        try:
            self._set_guard(guard)
            for bound in self._bounds.get(instruction.position, ()):
                self._check_index(instruction, bound)
            if (
                lowering := _LOWERINGS.get((opcode, *words[:1]))
                or _LOWERINGS.get(opcode)
                or getattr(type(self), f"_lower_{opcode}", None)
            ):
                modifiers = Modifiers(words)
                lowering(self, modifiers, operands)
                modifiers.require_all_read()
            else:
                self.add(self.lanewise(opcode, words, self._with_array_tag(opcode, operands)))
        except Malformed as problem:
            raise Malformed(f"{instruction.name[:80]}: {problem}") from None
        except NotEmulated:
            raise self._unsupported(
                f"the instruction {instruction.name[:80]}", instruction
            ) from None

    def _check_index(self, access: Instruction, bound: SubscriptBound) -> None:
        is_load, (scaled, stride) = access.opcode == "ld", bound.step
        site = self.site("read" if is_load else "write", axis=(bound.what, bound.length))
        address = self.generic(self.place(access.operands[is_load], None))
        with self.only_if(self.compute("setp.ge.u64", scaled, stride * bound.length)):
            index = self.compute("div.s64", scaled, stride)
            self.emit(language.outside_axis, [address, index], site=site)

    def _with_array_tag(self, opcode: str, operands: Operands) -> Operands:
        if opcode == "add" and len(operands) == 3 and isinstance(operands[2], int):
            return (*operands[:2], self.frame.tagged(operands[1], operands[2]))
        return operands

    def _lower_bra(self, m: Modifiers, operands: Operands) -> None:
        m.has("uni")
        self.emit(control.branch, [self.label(*counted(operands, 1))], site=self.site("branch"))

    def _lower_brx(self, m: Modifiers, operands: Operands) -> None:
        m.ignore("idx", "uni")
        index, table = counted(operands, 2)
        if not isinstance(table, syntax.PtxLabel) or not table.targets[0].targets:
            raise Malformed("it needs a list of targets")
        labels = [self.label(target) for target in table.targets[0].targets]
        words = [self.exactly(index, "u32"), len(labels), *labels]
        self.emit(control.switch, words, site=self.site("branch"))

    def _lower_ret(self, m: Modifiers, operands: Operands) -> None:
        m.has("uni")
        if self.frame.function.is_entry:
            self._lower_exit(m, operands)
        else:
            self.emit(control.branch, [self.frame.end])

    def _lower_exit(self, m: Modifiers, operands: Operands) -> None:
        self.emit(barriers.exit_, site=self.site("branch"))

    def _lower_trap(self, m: Modifiers, operands: Operands) -> None:
        self.emit(control.trap, site=self.site("trap"))

    _lower_brkpt = _lower_trap
