"""Rewrites a module of NVVM IR for this processor: every access checked, arithmetic as on a GPU.

The module itself is left alone, since other kernels may call the same device function.
"""

import re
from typing import Any

from llvmlite import ir

from refcheck.emulator.compiler import arithmetic, markers, memory_access
from refcheck.emulator.compiler.gpu_calls import rewrite_assembly, rewrite_external
from refcheck.emulator.compiler.layout import READ, Layout, size_of
from refcheck.emulator.compiler.origins import Origin, facts_of, origin_of
from refcheck.emulator.compiler.rewriter import Rewriter, size_of_type
from refcheck.emulator.native.emitter import Unit
from refcheck.emulator.runtime import inlined, regions, scheduler
from refcheck.emulator.runtime.library import ENTRIES

_METADATA = re.compile(r"(, ![\w.]+ !\d+)+\s*$")


def _plain(instruction: Any) -> str:
    return _METADATA.sub("", str(instruction).rstrip())


def _successors(block: Any) -> list[Any]:
    end = block.terminator
    if isinstance(end, ir.SwitchInstr):
        return [end.default, *(target for _, target in end.cases)]
    return [operand for operand in end.operands if isinstance(operand, ir.Block)]


def _loop_ends(function: Any) -> set[Any]:
    """The blocks that jump back; every cycle has one."""
    ends = set()
    entry = function.blocks[0]
    seen, path = {entry}, {entry: iter(_successors(entry))}
    while path:
        block = next(reversed(path))
        following = next(path[block], None)
        if following is None:
            del path[block]
        elif following in path:
            ends.add(block)
        elif following not in seen:
            seen.add(following)
            path[following] = iter(_successors(following))
    return ends


class Translation:
    """The functions that a kernel can reach, in one module."""

    def __init__(self, kernel: Any, modules: list[Any], linked_source: str) -> None:
        self.layout = Layout()
        self._linked_source = linked_source
        self._unit = Unit(compiled=ENTRIES)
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
        self._data_bounds: list[str] = []
        self._callers: list[str] = []
        self._recursive: set[str] = set()
        self._deeds: dict[str, set[str]] = {}
        self._function(kernel, Origin())
        self._entry(kernel)

    @property
    def data_count(self) -> int:
        """How many pairs of an address and a size `refcheck_data` points to."""
        return len(self._data_bounds)

    def __str__(self) -> str:
        parts = [*self._types.values(), *self._data, *self._texts.values(), str(self._unit)]
        return "\n".join(parts)

    def origin_of_text(self, text: str) -> Origin | None:
        """Where an instruction comes from, if the front end wrote it just so."""
        for function in self._defined.values():
            for block in function.blocks:
                for instruction in block.instructions:
                    if _plain(instruction) == text:
                        return origin_of(instruction)
        return None

    def _entry(self, kernel: Any) -> None:
        """`refcheck_kernel` calls the kernel with arguments from consecutive words."""
        lines = ["%result = alloca i64", "%words = inttoptr i64 %address to ptr"]
        passed = ["ptr %result"]
        for position, parameter in enumerate(kernel.args[1:]):
            lines += [
                f"%at.{position} = getelementptr i64, ptr %words, i64 {position}",
                f"%word.{position} = load {parameter.type}, ptr %at.{position}",
            ]
            passed.append(f"{parameter.type} %word.{position}")
        table = ", ".join(self._data_bounds)
        self._texts["refcheck_kernel"] = "\n".join([
            "define i64 @refcheck_kernel(i64 %address) nounwind {",
            *lines,
            f"%status = call i32 {kernel.get_reference()}({', '.join(passed)})",
            "%wide = sext i32 %status to i64\nret i64 %wide\n}",
            f"@refcheck.data = internal constant [{2 * self.data_count} x i64] [{table}]",
            "define i64 @refcheck_data() {\nret i64 ptrtoint (ptr @refcheck.data to i64)\n}",
        ])  # fmt: skip

    def _renaming(self, module: Any) -> dict[str, str]:
        """Takes in a module's data, under names that no other module uses."""
        if module not in self._globals:
            names = self._globals[module] = {}
            variables = [v for v in module.global_values if isinstance(v, ir.GlobalVariable)]
            for variable in variables:
                names[variable.get_reference()] = f"@data.{len(self._globals)}.{len(names)}"
            for variable in variables:
                name, kind = names[variable.get_reference()], variable.value_type
                value = variable.initializer
                text = _rename(value.get_reference(), names) if value else "zeroinitializer"
                space = f"addrspace({variable.addrspace})"
                self._data.append(f"{name} = internal {space} global {kind} {text}, align 16")
                if variable.global_constant:
                    start = f"i64 ptrtoint (ptr {space} {name} to i64)"
                    self._data_bounds.append(f"{start}, {size_of_type(kind)}")
            for name, kind in module.get_identified_types().items():
                self._types[name] = kind.get_declaration()
            self.layout.constants += facts_of(module).constants
            self.layout.device_arrays += facts_of(module).device_arrays
        return self._globals[module]

    def _function(self, function: Any, caller: Origin) -> None:
        if function.name in self._callers:
            self._recursive.update(self._callers[self._callers.index(function.name) :])
        if function.name in self._texts:
            return
        self._texts[function.name] = ""
        self._callers.append(function.name)
        rewriter = Rewriter(self._unit, self.layout, caller)
        loop_ends = _loop_ends(function)
        local_array = None
        for block in function.blocks:
            rewriter.lines.append(f"{block.get_reference()[1:]}:")
            for instruction in block.instructions:
                rewriter.instruction = instruction
                if instruction is block.terminator and block in loop_ends:
                    rewriter.call(inlined.loop_again)
                if not self._instruction(rewriter, instruction):
                    rewriter.lines.append(_plain(instruction))
                if getattr(instruction, "refcheck_declaration", None) in self.layout.local:
                    local_array = instruction
        self._callers.pop()
        self._deeds[function.name] = rewriter.deeds
        if local_array and function.name in self._recursive:
            rewriter.instruction = local_array
            raise rewriter.unsupported("a local array in a recursive function")
        parameters = ", ".join(f"{a.type} {a.get_reference()}" for a in function.args)
        head = f"define {function.ftype.return_type} {function.get_reference()}({parameters})"
        first, *rest = rewriter.lines
        body = "\n".join([first, *rewriter.allocas, *rest])
        body = _rename(body, self._renaming(function.module))
        small = len(rest) < _INLINE_LIMIT and function.name not in self._recursive
        self._texts[function.name] = f"{head} nounwind {'alwaysinline' * small} {{\n{body}\n}}"

    def _instruction(self, rewriter: Rewriter, instruction: Any) -> bool:
        """Emits a replacement, if the instruction needs one."""
        if isinstance(instruction, ir.CallInstr):
            self._call(rewriter, instruction)
            return True
        if isinstance(instruction, ir.Ret):
            self._note_exception(rewriter, instruction)
            return False
        return memory_access.rewrite(rewriter) or arithmetic.rewrite(rewriter)

    def _note_exception(self, rewriter: Rewriter, instruction: Any) -> None:
        code = getattr(instruction.return_value, "constant", None)
        if isinstance(code, int) and code in facts_of(instruction.module).exceptions:
            kind, arguments, _ = facts_of(instruction.module).exceptions[code]
            what = getattr(kind, "__name__", "an exception")
            what += f": {arguments[0]}" if arguments else ""
            rewriter.call(inlined.note_raise, rewriter.site(what=what))

    def _call(self, rewriter: Rewriter, call: Any) -> None:
        if isinstance(call.callee, ir.InlineAsm):
            rewrite_assembly(rewriter, call.callee.asm)
            return
        if not isinstance(call.callee, ir.Function):
            raise rewriter.unsupported("a call through a function pointer")
        name = call.callee.name
        if name == markers.ODD_INDEX:
            words = [rewriter.widen(argument) for argument in call.args]
            rewriter.result(rewriter.call(regions.odd_index, *words, rewriter.site()))
        elif name in (markers.SHUFFLED, markers.USES_SHUFFLED):
            note = inlined.note_shuffled if name == markers.SHUFFLED else inlined.use_shuffled
            rewriter.call(note, call.args[0].constant)
        elif name == markers.DECLARE:
            self._declare(rewriter, call.refcheck_declaration)
        elif name in self._defined:
            self._call_defined(rewriter, call)
        else:
            rewrite_external(rewriter, name, self._linked_source)

    def _declare(self, rewriter: Rewriter, declaration: Any) -> None:
        if declaration.space == "shared":
            address = rewriter.call(inlined.shared_array, self.layout.shared_slot(declaration))
        else:
            offset = self.layout.local_offset(declaration)
            address = rewriter.call(regions.declare_local, offset, size_of(declaration))
        rewriter.result(address)

    def _call_defined(self, rewriter: Rewriter, call: Any) -> None:
        origin = origin_of(call)
        self._function(self._defined[call.callee.name], origin if origin.file else rewriter.caller)
        if call.callee.name in self._callers:
            rewriter.call(scheduler.check_stack, rewriter.site())
        deeds = self._deeds.get(call.callee.name, set())
        if origin.file is None:
            rewriter.deeds |= deeds
            rewriter.lines.append(_plain(call))
            return
        what = next(iter(deeds)) if len(deeds) == 1 else ""
        path = rewriter.call(inlined.enter, rewriter.site(READ, what))
        rewriter.lines.append(_plain(call))
        rewriter.call(inlined.leave, path)


_INLINE_LIMIT = 80


def _rename(text: str, names: dict[str, str]) -> str:
    for old, new in names.items():
        text = text.replace(old, new)
    return text
