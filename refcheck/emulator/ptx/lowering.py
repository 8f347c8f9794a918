"""A kernel and all that it calls, from the syntax tree to the engine's form.

A call is inlined, so that each access knows the user's line that led to it. Only recursive and
indirect calls, and those in a program that has grown large, go to a routine.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from refcheck.emulator.engine import form
from refcheck.emulator.engine.form import Allocation, Constant, Location, Op, Parameter, Program
from refcheck.emulator.engine.limits import MAX_LOCAL_BYTES
from refcheck.emulator.engine.runtime import barriers, control
from refcheck.emulator.engine.runtime.memory import load, store
from refcheck.emulator.engine.services import SERVICES
from refcheck.emulator.engine.state import LOCAL_ARRAY_SHIFT, MAX_LOCAL_ARRAYS
from refcheck.emulator.ptx import asynchronous, matrices, memory, synchronization, syntax
from refcheck.emulator.ptx.context import Context, Frame, Place, Source
from refcheck.emulator.ptx.instructions.form import Malformed, Modifiers, NotEmulated
from refcheck.emulator.ptx.memory import Operands, counted
from refcheck.emulator.ptx.syntax import Function, Group, Instruction, Named, Symbol, Variable
from refcheck.emulator.ptx.variables import Reach, Variables, described, lay_out_shared
from refcheck.errors import UnsupportedError

MAX_PARAMETER_BYTES = 32764
# What recursion may use, beyond the kernel's own frame. Registers are kept there too.
_STACK_BYTES = 64 * 1024
_MOST_INLINED_OPS, _DEEPEST_INLINING = 200_000, 64
_LOWERINGS: dict[str, Callable[..., None]] = {
    **asynchronous.LOWERINGS,
    **matrices.LOWERINGS,
    **memory.LOWERINGS,
    **synchronization.LOWERINGS,
}

# An argument or a result: bytes in local memory, or values in registers.
Passed = tuple[Place, int] | list[Source]
# The path that findings give a file of the PTX, and whether it is a library's.
FileNamer = Callable[[str], tuple[str | None, bool]]


def lower(
    variables: Variables, entry: Function, name: str, name_file: FileNamer, own_file: str | None
) -> Program:
    """Where the PTX has no lines of a source, findings get its own, in `own_file`."""
    return _Lowering(variables, entry, name, name_file, own_file).program


def parameters_of(entry: Function) -> list[Parameter]:
    parameters, end = [], 0
    for variable in entry.parameters:
        assert isinstance(variable, Variable)
        parameters.append(Parameter(end + -end % variable.alignment, variable.size))
        end = sum(parameters[-1])
    return parameters


def _aligned(size: int, alignment: int = 16) -> int:
    return size + -size % alignment


class _Lowering(Context):
    def __init__(
        self,
        variables: Variables,
        entry: Function,
        name: str,
        name_file: FileNamer,
        own_file: str | None,
    ) -> None:
        program, self._reach, self._module = (
            Program(name),
            Reach(variables.module, entry),
            variables.module,
        )
        is_debug = "debug" in self._module.options
        # An optimiser may raise an array's alignment, which a debug build then lacks.
        shared = lay_out_shared(program, variables, self._reach, 16 if is_debug else 1)
        super().__init__(program, variables, shared)
        self._files = {number: name_file(path) for number, path in self._module.files.items()}
        self._own_file = own_file
        self._routines: dict[Function, form.Label] = {}
        self._pointer, self._way_back = form.Register(32, True), form.Register(64, True)
        self._base: form.Value = Constant(0, 32)
        self._top = self._highest = 0
        self._arrays: dict[tuple[object, ...], int] = {}
        program.checks_assignment = is_debug
        program.local = [Allocation(None, "local", 0)]
        if "maxntid" in entry.directives:
            program.max_threads = math.prod(entry.directives["maxntid"])
        program.required_block = entry.directives.get("reqntid")
        if any(size != 1 for size in entry.directives.get("reqnctapercluster", ())):
            raise UnsupportedError(f"the emulator does not run clusters, as {name} has")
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
        program.local[0].size = _aligned(self._highest, 32) + _STACK_BYTES * bool(self._routines)

    def _reserve(self, size: int, alignment: int) -> Place:
        offset = _aligned(self._top, max(alignment, 16))
        self._top = offset + size
        self._highest = max(self._highest, self._top)
        if self._top > MAX_LOCAL_BYTES:
            raise Malformed(f"a thread has {MAX_LOCAL_BYTES:,} bytes of local memory at most")
        return Place(self._base, offset, "local")

    def _tag(self, array: Allocation) -> int:
        """What an address has above its offset, to name this array."""
        key, arrays = (array.name, array.offset, array.size), self.program.local
        if key not in self._arrays and len(arrays) < MAX_LOCAL_ARRAYS:
            self._arrays[key] = len(arrays)
            arrays.append(array)
        return self._arrays.get(key, 0) << LOCAL_ARRAY_SHIFT

    def _declare(self, frame: Frame, variable: Variable) -> None:
        place = frame.places[variable] = self._reserve(variable.size, variable.alignment)
        if variable.space != "local":
            return
        self.emit(
            control.enter,
            [self._base, place.displacement, variable.size, 0, 0],
            site=self.site("call"),
        )
        if isinstance(self._base, Constant):
            whole = self.variables.allocation(variable, "local")
            whole.offset, whole.name = (
                place.displacement,
                None if "depot" in variable.name else whole.name,
            )
            frame.places[variable] = place.moved(tag := self._tag(whole))
            for offset, name, kind in self.variables.debug.variables_in(variable.name):
                if self.program.checks_assignment and offset + kind.size <= variable.size:
                    array = Allocation(name, "local", kind.size, place.displacement + offset)
                    frame.array_tags[offset] = self._tag(described(array, name, kind)) - tag

    def _body(self, frame: Frame) -> None:
        saved = self.frame, self.location, self.guard, self._top
        self.frame, self.guard = frame, (None, False)
        position = frame.function.position
        try:
            for variable in frame.function.variables:
                if variable.space in ("local", "param"):
                    position = variable.position
                    self._declare(frame, variable)
            for item in frame.function.body or ():
                if isinstance(item, syntax.Label):
                    self.routine.append(frame.labels.setdefault(item, form.Label()))
                else:
                    position = item.position
                    self._instruction(item)
        except Malformed as problem:
            raise self._module.error(str(problem), position) from None
        self.routine.append(frame.end)
        self.frame, self.location, self.guard, self._top = saved

    def _locate(self, instruction: Instruction) -> Location:
        call, source = self.frame.call, instruction.source
        if source is None:
            if call.line is not None and self._files:
                return call._replace(is_in_library=True)
            return Location(self._own_file, self._module.line_of(instruction.position), False, None)
        path, is_in_library = (call.path, source), False
        while source is not None:
            file, is_library = self._files.get(source.file, (None, True))
            if not is_library and source.line:
                return Location(file, source.line, is_in_library, path)
            is_in_library, source = is_in_library or is_library, source.caller
        # The optimiser gives line 0 to what it made of several lines.
        near = call if is_in_library and call.line else self.location
        return Location(near.file, near.line, is_in_library, path)

    def _instruction(self, instruction: Instruction) -> None:
        opcode, words, operands, guard = instruction[:4]
        self.guard = None, False
        self.location = self._locate(instruction)
        try:
            if guard is not None:
                register, is_negated = self.predicate(guard)
                if not isinstance(register, form.Register):
                    raise Malformed("a guard is a register")
                self.guard = register, is_negated
            if lowering := _LOWERINGS.get(opcode) or getattr(_Lowering, f"_lower_{opcode}", None):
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

    def _unsupported(self, what: str, instruction: Instruction | None = None) -> UnsupportedError:
        file, line = self.location[:2]
        where = f", at line {line}{f' of {file}' if file else ''}" if line else ""
        if instruction and instruction.source:
            where += f" (line {self._module.line_of(instruction.position)} of the PTX)"
        return UnsupportedError(f"the emulator lacks {what}{where}; check this kernel on a GPU")

    def _with_array_tag(self, opcode: str, operands: Operands) -> Operands:
        """A debug build takes a local array's address as `add %rd, %SP, offset`."""
        if opcode == "add" and self.frame.array_tags and len(operands) == 3:
            result, base, offset = operands
            if getattr(base, "name", "") in ("%SP", "%SPL") and isinstance(offset, int):
                return result, base, offset + self.frame.array_tags.get(offset, 0)
        return operands

    def _lower_bra(self, m: Modifiers, operands: Operands) -> None:
        m.has("uni")
        self.emit(control.branch, [self.label(*counted(operands, 1))], site=self.site("branch"))

    def _lower_brx(self, m: Modifiers, operands: Operands) -> None:
        m.ignore("idx", "uni")
        index, table = counted(operands, 2)
        if not isinstance(table, syntax.Label) or not table.targets[0].targets:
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

    def _passed(self, operand: Source | Variable) -> Passed:
        variable = operand.target if isinstance(operand, Symbol) else operand
        if isinstance(variable, Variable) and variable.space == "param":
            return self.place_of(Symbol(variable)), variable.size
        assert not isinstance(operand, Variable)
        return self.scalars(operand)

    def _pass(self, target: Passed, source: Passed) -> None:
        def move(handler: Callable[..., Any], place: Place, size: int, value: form.Value) -> None:
            self.access(
                handler, place, f"b{8 * size}", [value], self.site("call"), is_checked=False
            )

        if isinstance(target, tuple) and isinstance(source, tuple):
            size = min(target[1], source[1])
            step = math.gcd(size, 8)
            for at in range(0, size, step):
                value = form.Register(max(32, 8 * step))
                move(load, source[0].moved(at), step, value)
                move(store, target[0].moved(at), step, value)
        elif isinstance(target, list) and isinstance(source, list):
            if len(target) != len(source):
                raise Malformed("its arguments do not fit the function")
            for result, part in zip(target, source, strict=True):
                width = getattr(result, "width", 32)
                self.assign("mov.pred" if width == 1 else f"mov.b{width}", result, part)
        else:
            is_load = isinstance(source, tuple)
            memory_side: Any = source if is_load else target
            parts: Any = target if is_load else source
            place, size = memory_side[0], max(memory_side[1] // max(len(parts), 1), 1)
            for n, part in enumerate(parts):
                value = self.value(part, "u64")  # type: ignore[assignment]
                step = min(1 << size.bit_length() - 1, value.width // 8)
                move(load if is_load else store, place.moved(n * size), step, value)

    def _lower_call(self, m: Modifiers, operands: Operands) -> None:
        m.has("uni")
        rest = [operand for operand in operands if not isinstance(operand, syntax.Label)]
        results = rest.pop(0).parts if rest and type(rest[0]) is Group else ()
        arguments = rest.pop().parts if rest and type(rest[-1]) is Group else ()
        (target,) = counted(tuple(rest), 1)
        skip = form.Label()
        if self.guard[0] is not None:
            self.guard = self.guard[0], not self.guard[1]
            self.emit(control.branch, [skip])
            self.guard = None, False
        given = [self._passed(operand) for operand in (*results, *arguments)]
        callee = target.target if isinstance(target, Symbol) else None
        if not isinstance(callee, Function):
            candidates = [f for f in self._reach.pointed_at if self._fits(f, results, arguments)]
            self._call(self.compute("cvt.u32.u64", target), candidates, given, len(results))
        elif callee.body is None:
            self._serve(callee.name, given[: len(results)], given[len(results) :])
        elif not self._fits(callee, results, arguments):
            raise Malformed("its arguments do not fit the function")
        elif self._can_inline(callee):
            self._inline(callee, given)
        else:
            number = Constant(self.variables.number_of(callee), 32)
            self._call(number, [callee], given, len(results))
        self.routine.append(skip)

    def _fits(
        self, function: Function, results: Sequence[object], arguments: Sequence[object]
    ) -> bool:
        counts = len(function.results), len(function.parameters)
        return (
            function.body is not None
            and not function.is_entry
            and counts == (len(results), len(arguments))
        )

    def _can_inline(self, callee: Function) -> bool:
        frame: Frame | None = self.frame
        for _ in range(_DEEPEST_INLINING):
            if frame is None or frame.function is callee:
                return frame is None and self.count < _MOST_INLINED_OPS
            frame = frame.caller
        return False

    def _bind(self, frame: Frame, formal: Named, actual: Passed | None = None) -> Passed:
        """A function's own view of a parameter. One in memory is the caller's, if it can be."""
        if isinstance(formal, Variable):
            is_shared = isinstance(actual, tuple) and actual[1] >= formal.size
            place = actual[0] if is_shared and isinstance(actual, tuple) else None
            frame.places[formal] = place or self._reserve(formal.size, formal.alignment)
            return frame.places[formal], formal.size
        outer, self.frame = self.frame, frame
        scalars, self.frame = self.scalars(formal), outer
        return scalars

    def _inline(self, callee: Function, given: list[Passed]) -> None:
        frame, top = Frame(callee, self.frame, self.location), self._top
        formals = [*callee.results, *callee.parameters]
        own = [self._bind(frame, *pair) for pair in zip(formals, given, strict=True)]
        pairs = [
            (n < len(callee.results), a, b) for n, (a, b) in enumerate(zip(own, given, strict=True))
        ]
        pairs = [
            pair for pair in pairs if not (isinstance(pair[1], tuple) and pair[1][0] is pair[2][0])
        ]
        for is_result, formal, actual in pairs:
            if not is_result:
                self._pass(formal, actual)
        self._body(frame)
        for is_result, formal, actual in pairs:
            if is_result:
                self._pass(actual, formal)
        self._top = top

    def _argument_area(self, start: Place, passed: list[Passed]) -> tuple[list[Passed], int]:
        """Where each argument and result of a routine lies, and the bytes of all."""
        slots: list[Passed] = []
        end = 0
        for each in passed:
            size = each[1] if isinstance(each, tuple) else 8 * len(each)
            slots.append((start.moved(end), size))
            end += _aligned(size, 32)
        return slots, end

    def _call(
        self, number: form.Value, candidates: list[Function], given: list[Passed], results: int
    ) -> None:
        start = _aligned(self._top, 32)
        slots, size = self._argument_area(Place(self._base, start, "local"), given)
        self._highest = max(self._highest, start + size)
        for slot, actual in list(zip(slots, given, strict=True))[results:]:
            self._pass(slot, actual)
        table: list[form.Word] = [0] * (
            1 + max(map(self.variables.number_of, candidates), default=0)
        )
        for function in candidates:
            label = self._routines.setdefault(function, form.Label())
            table[self.variables.number_of(function)] = label
        self.assign("add.u32", self._pointer, self._pointer, start)
        words = [number, len(table), *table, self._way_back]
        self.emit(control.call, words, [self._way_back], site=self.site("call"))
        self.assign("sub.u32", self._pointer, self._pointer, start)
        for slot, actual in list(zip(slots, given, strict=True))[:results]:
            self._pass(actual, slot)

    def _routine(self, function: Function, label: form.Label) -> None:
        """Its frame has the arguments, then the registers of the call before, then its variables."""
        self.frame = frame = Frame(function, None, Location())
        self.routine, self._base, self._top, self._highest = [], self._pointer, 0, 0
        own = [self._bind(frame, formal) for formal in (*function.results, *function.parameters)]
        way_back, results = form.Register(64), len(function.results)
        self._body(frame)
        body, self.routine = self.routine, []
        written = {r for op in body if isinstance(op, Op) for r in op.writes if not r.is_pinned}
        written |= {
            r
            for each in own
            if isinstance(each, list)
            for r in each
            if isinstance(r, form.Register)
        }
        kept = [word for r in (*written, way_back) for word in (r, r.width // 8)]
        spills = self._argument_area(Place(self._pointer, 0, "local"), own)[1]
        below = _aligned(spills + 4 * len(kept), 32)
        slots = self._argument_area(Place(self._pointer, -below, "local"), own)[0]
        frame_words = [self._pointer, below, self._highest, spills, len(kept) // 2, *kept]
        self.emit(control.enter, frame_words, site=self.site("call"))
        self.assign("mov.b64", way_back, self._way_back)
        self.assign("add.u32", self._pointer, self._pointer, below)
        try:
            for formal, slot in list(zip(own, slots, strict=True))[results:]:
                self._pass(formal, slot)
            self.routine += body
            for formal, slot in list(zip(own, slots, strict=True))[:results]:
                self._pass(slot, formal)
        except Malformed as problem:
            raise self._module.error(str(problem), function.position) from None
        self.assign("sub.u32", self._pointer, self._pointer, below)
        self.assign("mov.b64", self._way_back, way_back)
        self.emit(control.leave, frame_words)
        self.emit(control.come_back, [self._way_back])
        self.program.routines.append([label, *self.routine])

    def _serve(self, name: str, results: list[Passed], arguments: list[Passed]) -> None:
        if SERVICES.get(name) != len(arguments):
            raise self._unsupported(f"the function {name}, which this module does not define")
        result, *registers = (form.Register(64) for _ in range(len(arguments) + 1))
        for register, argument in zip(registers, arguments, strict=True):
            self._pass([register], argument)
        self.emit(control.service, [result, *registers], [result], site=self.site(name))
        for target in results:
            self._pass(target, [result])
