"""The kernels and the variables of one compiled source, as host code launches them."""

import contextlib
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np

from refcheck.emulator.engine.assembler import Executable
from refcheck.emulator.engine.form import Allocation
from refcheck.emulator.engine.library import optimised_runtime
from refcheck.emulator.ptx.cpp_source import (
    debug_executable,
    describe_shared_arrays,
    has_no_return,
    qualified_name,
)
from refcheck.emulator.ptx.dwarf import CType
from refcheck.emulator.ptx.module import PtxModule
from refcheck.emulator.ptx.syntax import PtxError
from refcheck.emulator.ptx.variables import Linkage
from refcheck.errors import UnsupportedError
from refcheck.toolchain import logs, toolkit
from refcheck.toolchain.host_code import TranslationUnit
from refcheck.toolchain.source import ModuleSource

# A library's inline namespace, as `cub::_V_300305_SM_900::`.
_VERSION = re.compile(r"\b(_V_|THRUST_|CUB_)\d\w+::")


class DeviceCode:
    """`debug_ptx` compiles another text as this one was."""

    def __init__(
        self, unit: TranslationUnit, linkage: Linkage, debug_ptx: Callable[[ModuleSource], str]
    ) -> None:
        self.unit, self.debug_ptx, self.linkage = unit, debug_ptx, linkage
        self._kernels: dict[str, RegisteredKernel] = {}

    def _parsed(self, ptx: str, names: PtxModule | None) -> PtxModule:
        name_file = partial(toolkit.file_of, source=self.unit.source)
        return PtxModule(ptx, name_file=name_file, names=names, linkage=self.linkage)

    @cached_property
    def debug(self) -> PtxModule | None:
        with contextlib.suppress(PtxError, UnsupportedError):
            return self._parsed(self.unit.debug_ptx, None) if self.unit.debug_ptx else None
        return None

    @cached_property
    def module(self) -> PtxModule:
        with _explained():
            return self._parsed(self.unit.ptx, self.debug)

    def kernel(self, symbol: str) -> "RegisteredKernel":
        if symbol not in self._kernels:
            self._kernels[symbol] = RegisteredKernel(self, symbol)
        return self._kernels[symbol]

    def variable(self, symbol: str) -> Allocation | None:
        known = (each for each in self.module.syntax.variables if each.name == symbol)
        return next(map(self.module.variables.in_global_memory, known), None)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except PtxError as error:
        raise UnsupportedError(f"the emulator cannot read {error}") from None


def _pointers_in(name: str, offset: int, kind: CType) -> Iterator[tuple[str, int, CType]]:
    if kind.kind == "pointer":
        yield name, offset, kind
    # An accessor or an iterator goes by its own name, not its one pointer's.
    inner = [
        found for n, at, t in kind.members for found in _pointers_in(f"{name}.{n}", offset + at, t)
    ]
    yield from [(name, *inner[0][1:])] if len(inner) == 1 else inner


def padding_of(kind: CType) -> np.ndarray:
    """True for each byte of a type that belongs to none of its members."""
    if kind.kind == "array" and kind.target and kind.target.size:
        return np.resize(padding_of(kind.target), kind.size)
    padding = np.full(kind.size, bool(kind.members))
    for _, offset, member in kind.members:
        part = padding[offset : offset + member.size]
        part &= padding_of(member)[: part.size]
    return padding


class RegisteredKernel:
    def __init__(self, code: DeviceCode, symbol: str) -> None:
        self._code, self.symbol = code, symbol
        self.name = _VERSION.sub("", qualified_name(symbol))
        self.source = code.unit.source
        self.registers = logs.registers_of(symbol, code.unit.log)
        self.warnings = logs.warnings_in(code.unit.log, self.source)
        # The first blocks of a launch say how long it will take.
        optimised_runtime()
        with _explained():
            self.executable = code.module.executable(symbol, self.name)
        self.program = self.executable.program
        self.program.marks_returns = has_no_return(self.source, self.program)
        self.has_grid_sync = code.module.is_cooperative(symbol)
        self._are_arrays_described = False

    @cached_property
    def unoptimised(self) -> Executable | None:
        """None for a library's kernel too, of which only the optimised build counts."""
        debug = self._code.debug
        with contextlib.suppress(PtxError, UnsupportedError):
            if debug and self.symbol in debug.entries and self.program.lines:
                return debug_executable(
                    self.source, debug, self.symbol, self.name, self._code.debug_ptx
                )
        return None

    @cached_property
    def pointers(self) -> list[tuple[str, int, CType]]:
        """The name, the offset and the type of each that is among its parameters."""
        declared, places = self._code.module.debug.parameters(self.symbol), self.program.parameters
        if [kind.size for _, kind in declared] != [place.size for place in places]:
            return []
        pairs = zip(declared, places, strict=True)
        return [
            found for (n, kind), place in pairs for found in _pointers_in(n, place.offset, kind)
        ]

    def describe_arrays(self) -> None:
        if not self._are_arrays_described:
            self._are_arrays_described = True
            programs = [each.program for each in (self.executable, self.unoptimised) if each]
            describe_shared_arrays(self.source, programs, self._code.debug_ptx)
