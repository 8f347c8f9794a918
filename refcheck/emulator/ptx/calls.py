"""Lowers calls, and lays out the stack.

A call is inlined, so that each access knows the user's line that led to it. Only recursive and
indirect calls, and those in a program that has grown large, go to a routine.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from refcheck.emulator.engine import form
from refcheck.emulator.engine.form import Allocation, Constant, Location, Op, Program
from refcheck.emulator.engine.limits import MAX_LOCAL_BYTES
from refcheck.emulator.engine.runtime import control
from refcheck.emulator.engine.runtime.loads import load
from refcheck.emulator.engine.runtime.stores import store
from refcheck.emulator.engine.services import SERVICES
from refcheck.emulator.engine.state import LOCAL_ARRAY_SHIFT, MAX_LOCAL_ARRAYS
from refcheck.emulator.ptx import syntax
from refcheck.emulator.ptx.context import Frame, LoweringContext, Place, Source
from refcheck.emulator.ptx.instructions.form import Malformed, Modifiers, slot_width
from refcheck.emulator.ptx.memory import Operands, counted
from refcheck.emulator.ptx.syntax import Function, Group, Instruction, Named, Symbol, Variable
from refcheck.emulator.ptx.variables import Reach, Variables, described, symbols_in
from refcheck.errors import UnsupportedError

_MOST_INLINED_OPS, _DEEPEST_INLINING = 200_000, 64
_scalar_parameters: "weakref.WeakKeyDictionary[Function, set[Variable]]" = (
    weakref.WeakKeyDictionary()
)

# An argument or a result: bytes in local memory, or values in registers.
Passed = tuple[Place, int] | list[Source]


def aligned(size: int, alignment: int = 16) -> int:
    return size + -size % alignment


def scalar_parameters(function: Function) -> set[Variable]:
    """Its own and those of its calls that are only ever moved whole, and so need no memory."""
    if function not in _scalar_parameters:
        own = [] if function.is_entry else [*function.results, *function.parameters]
        variables = (each for each in (*own, *function.variables) if isinstance(each, Variable))
        found = {v for v in variables if v.space == "param" and not v.shape and v.size <= 8}
        for item in function.body or ():
            if isinstance(item, Instruction) and item.opcode != "call":
                is_whole = item.opcode in ("ld", "st") and len(item.modifiers) == 2
                for operand in item.operands:
                    is_plain = is_whole and type(operand) is syntax.Address and not operand.offset
                    if not is_plain:
                        found.difference_update(symbol.target for symbol in symbols_in([operand]))
        _scalar_parameters[function] = found
    return _scalar_parameters[function]


class Calls(LoweringContext):
    def __init__(
        self, program: Program, variables: Variables, shared: dict[Variable, int], reach: Reach
    ) -> None:
        super().__init__(program, variables, shared)
        self._reach, self._module = reach, variables.module
        self._routines: dict[Function, form.Label] = {}
        self._pointer, self._way_back = form.Register(32, True), form.Register(64, True)
        # What the frame at hand counts from, its present end, and the furthest that it came.
        self._base: form.Value = Constant(0, 32)
        self._top = self._highest = 0
        self._arrays: dict[tuple[object, ...], int] = {}

    def _body(self, frame: Frame) -> None:
        raise NotImplementedError

    def _reserve(self, size: int, alignment: int) -> Place:
        offset = aligned(self._top, max(alignment, 16))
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
        if variable in scalar_parameters(frame.function):
            frame.scalars[variable] = form.Register(slot_width(variable.type))
            return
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
            whole.offset = place.displacement
            whole.name = None if "depot" in variable.name else whole.name
            frame.places[variable] = place.moved(tag := self._tag(whole))
            for offset, name, kind in self.variables.debug.variables_in(variable.name):
                if (
                    self.program.checks_assignment
                    and kind.has_array
                    and offset + kind.size <= variable.size
                ):
                    array = Allocation(name, "local", kind.size, place.displacement + offset)
                    own = self._tag(described(array, name, kind)) - tag
                    frame.array_tags.append((range(offset, offset + kind.size), own))

    def _unsupported(self, what: str, instruction: Instruction | None = None) -> UnsupportedError:
        file, line = self.location[:2]
        where = f", at line {line}{f' of {file}' if file else ''}" if line else ""
        if instruction and instruction.source:
            where += f" (line {self._module.line_of(instruction.position)} of the PTX)"
        return UnsupportedError(f"the emulator lacks {what}{where}; check this kernel on a GPU")

    def _passed(self, operand: Source | Variable) -> Passed:
        variable = operand.target if isinstance(operand, Symbol) else operand
        if isinstance(variable, Variable) and variable in self.frame.scalars:
            return [self.frame.scalars[variable]]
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
                width = min(getattr(result, "width", 32), getattr(part, "width", 64))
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
        rest: list[Any] = [
            operand for operand in operands if not isinstance(operand, syntax.PtxLabel)
        ]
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
        if isinstance(formal, Variable) and formal in scalar_parameters(frame.function):
            return [frame.scalars.setdefault(formal, form.Register(slot_width(formal.type)))]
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
            end += aligned(size, 32)
        return slots, end

    def _call(
        self, number: form.Value, candidates: list[Function], given: list[Passed], results: int
    ) -> None:
        start = aligned(self._top, 32)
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
        """Its frame has the arguments, the caller's values of its registers, and its variables."""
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
        below = aligned(spills + 4 * len(kept), 32)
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
