"""Rewrites NVVM IR so that LLVM can make PTX of it, and so that nothing to be checked is lost.

The modules themselves are left alone, since other kernels may call the same device function.
"""

from typing import Any

from llvmlite import ir

from refcheck.emulator.engine.state import STRAY_SLOTS
from refcheck.emulator.native.emitter import Unit
from refcheck.emulator.numba.compiler import arithmetic, markers, memory_access
from refcheck.emulator.numba.compiler.gpu_calls import rewrite_assembly, rewrite_external
from refcheck.emulator.numba.compiler.layout import Layout, number_in
from refcheck.emulator.numba.compiler.origins import (
    Captured,
    Declaration,
    Origin,
    exceptions_of,
    origin_of,
)
from refcheck.emulator.numba.compiler.rewriter import Rewriter, as_written, typed

ENTRY, SHARED_PREFIX = "kernel", "numba_shared_"
# Beyond this, calls of a function share a copy, and so its places.
_MOST_COPIES = 2000


class Translation:
    """The functions that a kernel can reach, in one module. Each call has a copy of its own."""

    def __init__(self, kernel: Any, modules: list[Any], linked_source: str, layout: Layout) -> None:
        self.layout, self._linked_source, self._unit = layout, linked_source, Unit()
        self._defined = {
            function.name: function
            for module in modules
            for function in module.functions
            if not function.is_declaration
        }
        self._texts: dict[str, str] = {}
        self._types: dict[str, str] = {}
        self._globals: dict[Any, dict[str, str]] = {}
        self._data: list[str] = []
        # By the function's name: the copies that are being made, and those that serve any call.
        self._open: dict[str, str] = {}
        self._shared_copies: dict[str, str] = {}
        self._recursive: set[str] = set()
        self._subscripts = 0
        layout.argument_words = len(kernel.args) - 1
        layout.cluster = _annotated_cluster(modules)
        self._entry(kernel)

    def __str__(self) -> str:
        parts = [*self._types.values(), *self._data, *self._shared_arrays(), *self._texts.values()]
        flushes = '"denormal-fp-math-f32"="preserve-sign"' * self.layout.flushes
        return "\n".join([*parts, str(self._unit), f"attributes #0 = {{ nounwind {flushes} }}"])

    def origin_of_text(self, text: str) -> Origin | None:
        """Where an instruction comes from, if the front end wrote it just so."""
        for function in self._defined.values():
            for block in function.blocks:
                for instruction in block.instructions:
                    if as_written(instruction) == text:
                        return origin_of(instruction)
        return None

    def _shared_arrays(self) -> list[str]:
        return [
            f"@{SHARED_PREFIX}{number} = {'external' * (not array.size)} addrspace(3) global "
            f"[{array.size} x i8] {'undef' * bool(array.size)}, align {array.alignment}"
            for number, array in enumerate(self.layout.shared)
        ]

    def _entry(self, kernel: Any) -> None:
        """It calls the kernel with arguments from consecutive words."""
        rewriter = Rewriter(self._unit, self.layout, [])
        passed = [f"ptr {rewriter.emit('alloca i64')}"]
        for position, parameter in enumerate(kernel.args[1:]):
            word, slot = _argument(rewriter, position), rewriter.emit("alloca i64")
            rewriter.lines.append(f"store i64 {word}, ptr {slot}")
            passed.append(f"{parameter.type} {rewriter.emit(f'load {parameter.type}, ptr {slot}')}")
        rewriter.emit(f"call i32 {self._function(kernel, [])}({', '.join(passed)})")
        body = "\n".join(rewriter.lines)
        self._texts[ENTRY] = f"define ptx_kernel void @{ENTRY}() #0 {{\n{body}\nret void\n}}"

    def _renaming(self, module: Any) -> dict[str, str]:
        """Takes in a module's data, under names that no other module uses."""
        if module not in self._globals:
            names = self._globals[module] = {}
            variables = [v for v in module.global_values if isinstance(v, ir.GlobalVariable)]
            for variable in variables:
                names[variable.get_reference()] = f"@data_{len(self._globals)}_{len(names)}"
            for variable in variables:
                name, kind = names[variable.get_reference()], variable.value_type
                value = variable.initializer
                text = _rename(value.get_reference(), names) if value else "undef"
                form = "constant" if variable.global_constant else "global"
                space = f"addrspace({variable.addrspace})"
                self._data.append(f"{name} = internal {space} {form} {kind} {text}, align 16")
            for name, kind in module.get_identified_types().items():
                self._types[name] = kind.get_declaration()
        return self._globals[module]

    def _function(self, function: Any, callers: list[Origin]) -> str:
        """Returns the name of a copy."""
        if function.name in self._open:
            self._recursive.update(list(self._open)[list(self._open).index(function.name) :])
        if known := self._open.get(function.name) or self._shared_copies.get(function.name):
            return known
        name = self._open[function.name] = f"@function_{len(self._texts)}"
        self._texts[name] = ""
        rewriter, places = Rewriter(self._unit, self.layout, callers), len(self.layout.places)
        local_array = None
        for block in function.blocks:
            rewriter.lines.append(f"{block.get_reference()[1:]}:")
            for instruction in block.instructions:
                rewriter.instruction = instruction
                if not self._instruction(rewriter, instruction):
                    rewriter.lines.append(as_written(instruction))
                if getattr(getattr(instruction, "refcheck_about", None), "space", None) == "local":
                    local_array = instruction
        del self._open[function.name]
        if local_array and function.name in self._recursive:
            rewriter.instruction = local_array
            raise rewriter.unsupported("a local array in a recursive function")
        if places == len(self.layout.places) or len(self._texts) > _MOST_COPIES:
            self._shared_copies[function.name] = name
        head = f"{function.ftype.return_type} {name}({', '.join(map(typed, function.args))})"
        first, *rest = rewriter.lines
        body = _rename(
            "\n".join([first, *rewriter.allocas, *rest]), self._renaming(function.module)
        )
        inlines = "alwaysinline" * (function.name not in self._recursive)
        self._texts[name] = f"define internal {head} #0 {inlines} {{\n{body}\n}}"
        return name

    def _instruction(self, rewriter: Rewriter, instruction: Any) -> bool:
        """Emits a replacement, if the instruction needs one."""
        if isinstance(instruction, ir.CallInstr):
            self._call(rewriter, instruction)
            return True
        if isinstance(instruction, ir.Ret):
            _note_exception(rewriter, instruction)
            return False
        return memory_access.rewrite(rewriter) or arithmetic.rewrite(rewriter)

    def _call(self, rewriter: Rewriter, call: Any) -> None:
        if isinstance(call.callee, ir.InlineAsm):
            rewrite_assembly(rewriter)
        elif not isinstance(call.callee, ir.Function):
            raise rewriter.unsupported("a call through a function pointer")
        elif (name := call.callee.name).startswith(markers.PREFIX):
            self._marker(rewriter, name.removeprefix(markers.PREFIX), call.refcheck_about)
        elif name in self._defined:
            own = origin_of(call)
            copy = self._function(self._defined[name], rewriter.callers + [own] * bool(own.file))
            if name in self._open:
                rewriter.assembly(rewriter.place(), None)
            rewriter.lines.append(as_written(call).replace(call.callee.get_reference(), copy))
        else:
            rewrite_external(rewriter, name, self._linked_source)

    def _marker(self, rewriter: Rewriter, name: str, about: Any) -> None:
        words = list(map(typed, rewriter.instruction.args))
        if name == "address":
            self._address(rewriter, about)
        elif name == "lines":
            self.layout.blocks.append((list(self._open.values())[-1], about))
            text = f"{rewriter.place()}refcheck.lines {len(self.layout.blocks) - 1};"
            rewriter.directive(text)
        elif name == "odd_index":
            self._subscripts += 1
            operands = ", ".join(f"${n + 1}" for n in range(len(words)))
            text = (
                f"refcheck.odd_index $0, {self._subscripts % STRAY_SLOTS}, {about:d}, {operands};"
            )
            rewriter.alias(rewriter.located(text, "i64", *words))
        elif name == "undefined":
            variable, is_number = about
            text = f"refcheck.undefined $0, {is_number:d};"
            rewriter.alias(rewriter.located(text, "i64", what=variable))
        elif name == "branch":
            rewriter.directive(rewriter.place())
        elif len(self._open) == 1:
            rewriter.assembly("refcheck.note_return;", None)

    def _address(self, rewriter: Rewriter, memory: Declaration | Captured) -> None:
        layout = self.layout
        if isinstance(memory, Declaration) and memory.space == "shared":
            name = f"@{SHARED_PREFIX}{number_in(layout.shared, memory)}"
            rewriter.define(f"addrspacecast ptr addrspace(3) {name} to ptr")
            return
        if isinstance(memory, Declaration):
            word = rewriter.located(f"refcheck.local $0, {number_in(layout.local, memory)};", "i64")
        elif memory.is_constant:
            text = f"refcheck.constant $0, {number_in(layout.constants, memory)};"
            word = rewriter.assembly(text, "i64", is_pure=True)
        else:
            word = _argument(
                rewriter, layout.argument_words + number_in(layout.device_arrays, memory)
            )
        rewriter.define(f"inttoptr i64 {word} to ptr")


def _annotated_cluster(modules: list[Any]) -> tuple[int, ...] | None:
    lists = (module.namedmetadata.get("nvvm.annotations") for module in modules)
    notes = (note.operands for each in lists if each for note in each.operands)
    values = {getattr(note[1], "string", None): note[2] for note in notes if len(note) == 3}
    sizes = [values.get(f"cluster_dim_{axis}") for axis in "xyz"]
    return tuple(size.constant if size else 1 for size in sizes) if any(sizes) else None


def _argument(rewriter: Rewriter, position: int) -> str:
    return rewriter.assembly(f"refcheck.argument $0, {position};", "i64", is_pure=True)


def _note_exception(rewriter: Rewriter, instruction: Any) -> None:
    code = getattr(instruction.return_value, "constant", None)
    if isinstance(code, int) and code in exceptions_of(instruction.module):
        kind, arguments, _ = exceptions_of(instruction.module)[code]
        what = getattr(kind, "__name__", "an exception")
        what += f": {arguments[0]}" if arguments else ""
        rewriter.located("refcheck.raise;", None, what=what)


def _rename(text: str, names: dict[str, str]) -> str:
    for old, new in names.items():
        text = text.replace(old, new)
    return text
