"""The PTX of a Numba kernel, and of the code linked to it, in the engine's form."""

import ctypes
from typing import Any

import numpy as np

from refcheck.emulator.engine import form, state
from refcheck.emulator.engine.form import Allocation, Constant, Location, Register, Site
from refcheck.emulator.engine.runtime import control, language
from refcheck.emulator.engine.runtime.loads import load
from refcheck.emulator.numba.compiler.layout import Layout
from refcheck.emulator.numba.compiler.libdevice import IN_C_LIBRARY
from refcheck.emulator.numba.compiler.origins import Captured, Declaration
from refcheck.emulator.numba.compiler.translation import ENTRY, SHARED_PREFIX
from refcheck.emulator.ptx import memory
from refcheck.emulator.ptx.calls import Passed
from refcheck.emulator.ptx.context import Frame, Place
from refcheck.emulator.ptx.dwarf import DebugInfo
from refcheck.emulator.ptx.instructions.form import Modifiers
from refcheck.emulator.ptx.lowering import Lowering
from refcheck.emulator.ptx.memory import Operands
from refcheck.emulator.ptx.syntax import Function, Group, Instruction, Module, Symbol
from refcheck.emulator.ptx.variables import Linkage, Variables

# Which argument of a C function is an integer.
_INTEGER_ARGUMENTS = {"ldexp": 1, "scalbn": 1, "jn": 0, "yn": 0}
_RENAMED = ("__syncthreads()", "__syncwarp()", "shuffle", "vote", "match")

# For each function of linked code: its files, and whether each is a library's.
LinkedFiles = dict[Function, dict[int, tuple[str | None, bool]]]


def _allocation(array: Declaration, offset: int) -> Allocation:
    return Allocation(array.name, array.space, array.size, offset, array.shape, array.itemsize)


def _constant(captured: Captured) -> Allocation:
    array = captured.array
    shape = array.shape if array.flags.c_contiguous else None
    made = Allocation(captured.name, "constant", array.nbytes, 0, shape, array.itemsize)
    made.initial = np.frombuffer(array.tobytes("A"), np.uint8)
    return made


class NumbaLowering(Lowering):
    def __init__(self, module: Module, layout: Layout, linked: LinkedFiles, name: str) -> None:
        self._layout, self._linked = layout, linked
        self._constants = list(map(_constant, layout.constants))
        self._locals: list[tuple[Allocation, int]] = []
        self._is_inline_ptx = self._is_users_access = False
        # In the linker's order, which decides what is aligned.
        own = [v for v in module.variables if v.name.startswith(SHARED_PREFIX)]
        for rank, variable in enumerate(sorted(own, key=lambda v: (-v.alignment, v.size))):
            variable.position = rank
        variables = Variables(module, DebugInfo(module), Linkage())
        super().__init__(
            variables, module.functions[ENTRY], name, lambda path: (path, False), None, {}
        )
        program = self.program
        program.parameter_memory.size = 8 * (layout.argument_words + len(layout.device_arrays))
        program.required_cluster = layout.cluster
        program.marks_returns = program.marks_undefined = True
        program.lines.update(line for _, lines in layout.blocks for line in lines)
        for n, array in enumerate(program.shared):
            if (number := (array.name or "").removeprefix(SHARED_PREFIX)).isdigit():
                program.shared[n] = _allocation(layout.shared[int(number)], array.offset)

    def _body(self, frame: Frame) -> None:
        if frame.function.is_entry:
            for declaration in self._layout.local:
                offset = self._reserve(declaration.size, declaration.alignment).displacement
                array = _allocation(declaration, offset)
                self._locals.append((array, state.LOCAL_WINDOW + self._tag(array) + offset))
        outer, self._files = self._files, self._linked.get(frame.function, {})
        super()._body(frame)
        self._files = outer

    def _routine(self, function: Function, label: form.Label) -> None:
        """A stack overflow needs a line."""
        items = function.body or ()
        first = next((i for i in items if isinstance(i, Instruction) and i.opcode == "call"), None)
        self.frame = Frame(function, None, Location())
        self.location = self._locate(first) if first else self.location
        super()._routine(function, label)

    @property
    def _is_numbas(self) -> bool:
        """Whether the instruction at hand was made by LLVM."""
        return self.frame.function not in self._linked and not self._is_inline_ptx

    def _locate(self, instruction: Instruction) -> Location:
        if self.frame.function in self._linked:
            if not self._files:
                return self.frame.call._replace(path=(self.frame.call.path, instruction.position))
            return super()._locate(instruction)
        if instruction.source is None:
            return self.location
        _, number, self._is_inline_ptx, _ = instruction.source  # type: ignore[assignment]
        place = self._layout.places[number]
        return Location(place.file, place.line, False, number)

    def _mark(self, instruction: Instruction) -> None:
        if self._files:
            super()._mark(instruction)

    def _instruction(self, instruction: Instruction) -> None:
        self._is_users_access = "volatile" in instruction.modifiers
        self._locate(instruction)
        if self._is_users_access and self._is_numbas:
            words = tuple(word for word in instruction.modifiers if word != "volatile")
            instruction = instruction._replace(modifiers=words)
        super()._instruction(instruction)

    def access(
        self,
        handler: Any,
        place: Place,
        kind: str,
        values: Any,
        site: Site,
        *rest: Any,
        **details: Any,
    ) -> form.Op:
        """The compiler's own memory, and a record's padding, may be read though unwritten."""
        if self._is_numbas and handler is load and site.action == "read":
            details["is_checked"] = self._is_users_access and self._what() != "copy"
            details["flags"] |= state.NEEDS_ALL_BYTES
            site = site._replace(may_be_hoisted=False)
        return super().access(handler, place, kind, values, site, *rest, **details)

    def _what(self) -> str:
        number = self.location.path
        return self._layout.places[number].what if isinstance(number, int) else ""

    def site(self, action: str, **details: Any) -> Site:
        """A barrier or a collective has Numba's name for it."""
        return super().site((action in _RENAMED and self._what()) or action, **details)

    def _lower_call(self, m: Modifiers, operands: Operands) -> None:
        """Numba expects a result even of a C function that has none, and the linker lets it."""
        first, target = (*operands, None)[:2]
        callee = target.target if isinstance(target, Symbol) else None
        is_void = isinstance(callee, Function) and callee.body is not None and not callee.results
        super()._lower_call(m, operands[1:] if is_void and isinstance(first, Group) else operands)

    def _serve(self, name: str, results: list[Passed], arguments: list[Passed]) -> None:
        if name not in IN_C_LIBRARY.split():
            super()._serve(name, results, arguments)
            return
        result, *given = (Register(64) for _ in range(len(arguments) + 1))
        for register, argument in zip(given, arguments, strict=True):
            self._pass([register], argument)
        zero = Constant(0, 64)
        integer = given.pop(_INTEGER_ARGUMENTS[name]) if name in _INTEGER_ARGUMENTS else zero
        address = ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value or 0
        x, y = given[0], given[-1]
        self.emit(language.mathematics, [result, address, x, y, integer], [result])
        self._pass(results[0], [result])

    def _lower_refcheck(self, m: Modifiers, operands: Operands) -> None:
        name = m.unread.pop(0)
        given: Any = operands
        if name == "lines":
            copy, lines = self._layout.blocks[given[0]]
            self.routine += [form.LineMark(file, line, copy, given[0]) for file, line in lines]
        elif name == "argument":
            word, place = self.result(given[0], "b64"), self.parameters().moved(8 * given[1])
            super().access(load, place, "b64", [word], self.site("read"), is_checked=False)
        elif name == "constant":
            self.assign("mov.b64", given[0], self.preset_place(self._constants[given[1]]).base)
        elif name == "local":
            array, address = self._locals[given[1]]
            words: list[Any] = [Constant(0, 32), array.offset, array.size, 0, 0]
            self.emit(control.enter, words, site=self.site("call"))
            self.assign("mov.b64", given[0], address)
        elif name == "odd_index":
            result, (pointer, data, *pairs) = (
                self.result(given[0], "b64"),
                map(self.value, given[3:]),
            )
            words = [result, *given[1:3], pointer, data, len(pairs) // 2, *pairs]
            self.emit(language.odd_index, words, [result], site=self.site("index"))
        elif name == "extreme":
            site, place = self.site("atomic", scope=state.GPU_SCOPE), self.place(given[1], None)
            flags, update = state.ACQUIRES_AFTER_FENCE, m.one_of("max", "min", "lt", "gt")
            memory.atomic(
                self, update, m.type, place, site, flags, [given[0]], [self.resolved(given[2])]
            )
        elif name == "undefined":
            result = self.result(given[0], "b64")
            self.emit(language.undefined, [result, given[1]], [result], site=self.site(name))
        else:
            handler = language.raise_ if name == "raise" else language.note_return
            self.emit(handler, site=self.site(name))
