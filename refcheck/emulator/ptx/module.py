"""A parsed PTX module, whose kernels are lowered when they are first launched."""

import threading
from functools import cached_property

from refcheck.emulator.engine.assembler import Executable
from refcheck.emulator.engine.form import Program
from refcheck.emulator.ptx.dwarf import DebugInfo
from refcheck.emulator.ptx.lowering import Bounds, FileNamer, Lowering
from refcheck.emulator.ptx.parser import parse
from refcheck.emulator.ptx.syntax import Function, Instruction, Special
from refcheck.emulator.ptx.variables import Linkage, Reach, Variables


class PtxModule:
    """`names` is a debug build of the same source, which knows what its variables are called."""

    def __init__(
        self,
        text: str,
        *,
        file: str | None = None,
        name_file: FileNamer = lambda path: (path, False),
        names: "PtxModule | None" = None,
        linkage: Linkage | None = None,
    ) -> None:
        self.syntax = parse(text)
        self._file, self._name_file, self._linkage = file, name_file, linkage or Linkage()
        self.debug: DebugInfo = names.debug if names else DebugInfo(self.syntax)
        self._executables: dict[str, Executable] = {}
        self._lock = threading.Lock()

    @cached_property
    def entries(self) -> dict[str, Function]:
        return {entry.name: entry for entry in self.syntax.entries}

    @cached_property
    def variables(self) -> Variables:
        return Variables(self.syntax, self.debug, self._linkage)

    def program(self, symbol: str, name: str, bounds: Bounds | None = None) -> Program:
        files = self._name_file, self._file
        return Lowering(self.variables, self.entries[symbol], name, *files, bounds or {}).program

    def executable(self, symbol: str, name: str) -> Executable:
        with self._lock:
            if symbol not in self._executables:
                self._executables[symbol] = Executable(self.program(symbol, name))
            return self._executables[symbol]

    def is_cooperative(self, symbol: str) -> bool:
        """Whether a kernel asks for the grid's barrier, which only a cooperative launch has."""
        if "%envreg1" not in self.syntax.text:
            return False
        named = Reach(self.syntax, self.entries[symbol]).named
        bodies = (each.body or () for each in named if isinstance(each, Function))
        instructions = (item for body in bodies for item in body if isinstance(item, Instruction))
        return any(Special("%envreg1") in instruction.operands for instruction in instructions)
