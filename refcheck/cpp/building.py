"""A kernel of a module, compiled: its PTX, its signature, and its forms for each place to run."""

import contextlib
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial

from refcheck.cpp.signature import Signature
from refcheck.emulator.engine.assembler import Executable
from refcheck.emulator.engine.library import runtime
from refcheck.emulator.ptx.cpp_source import (
    debug_executable,
    describe_shared_arrays,
    has_no_return,
    qualified_name,
)
from refcheck.emulator.ptx.module import PtxModule
from refcheck.emulator.ptx.syntax import PtxError
from refcheck.emulator.ptx.variables import Linkage
from refcheck.errors import UnsupportedError, UsageError
from refcheck.findings import Finding, FindingError
from refcheck.toolchain import compiler, logs, toolkit
from refcheck.toolchain.compiler import Build, NameRefused
from refcheck.toolchain.source import ModuleSource

_MOST_LISTED = 30
_TEMPLATE_KERNEL = re.compile(r"template\s*<[^;{}]*?__global__[^;{}]*?(\w+)\s*\([^;{}]*\)\s*\{")


class Compiled:
    """Raises FindingError for broken source, and UsageError for a name that is no kernel's."""

    def __init__(
        self, source: ModuleSource, name: str, architecture: str, linkage: Linkage
    ) -> None:
        self._source, self.name = source, name
        self._architecture, self._linkage = architecture, linkage
        self._optimised = Build(source.text, None, "")
        self._unoptimised: tuple[PtxModule, str] | None = None
        self._are_arrays_described = False
        self.warnings: list[str] = []
        with self._explained():
            if source.is_ptx:
                self.module = PtxModule(source.text, file=source.path, linkage=linkage)
                self.symbol = self._matching(self.module, "")
                names = self.module, self.symbol
            else:
                names = self._compile()
            self.signature = Signature(name, self.module.entries[self.symbol], *names)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except PtxError as error:
            if not self._source.is_ptx:
                raise UnsupportedError(f"the emulator cannot read {error}") from None
            finding = Finding("compile", str(error), line=error.line, file=self._source.path)
            raise FindingError(finding) from None

    def _builds(self, name: str | None) -> tuple[Build, Future[Build]]:
        build = partial(compiler.build, self._source, name, self._architecture)
        with ThreadPoolExecutor(1) as pool:
            debug = pool.submit(build, compiler.DEBUG)
            return build(compiler.OPTIMISED), debug

    def _parsed(self, ptx: str, names: PtxModule | None = None) -> PtxModule:
        name_file = partial(toolkit.file_of, source=self._source)
        return PtxModule(ptx, name_file=name_file, names=names, linkage=self._linkage)

    def _compile(self) -> tuple[PtxModule, str]:
        """Returns the build that knows the names, and the kernel's symbol there."""
        asked, why = None if self.name.startswith("_Z") else self.name, ""
        try:
            optimised, debugging = self._builds(asked)
        except NameRefused as refusal:
            asked, why = None, f" ({refusal})"
            optimised, debugging = self._builds(None)
        self._optimised, self._asked = optimised, asked
        self.warnings = logs.warnings_in(optimised.log, self._source)
        debug, names = None, None
        try:
            debug = debugging.result()
        except FindingError:
            with contextlib.suppress(FindingError):
                mode = compiler.OPTIMISED_DEBUG
                debug = compiler.build(self._source, asked, self._architecture, mode)
        with contextlib.suppress(PtxError, UnsupportedError):
            names = debug and self._parsed(debug.ptx)
        self.module = self._parsed(optimised.ptx, names)
        is_kernel = optimised.symbol in self.module.entries
        self.symbol = (
            optimised.symbol if optimised.symbol and is_kernel else self._matching(self.module, why)
        )
        symbol = (debug and debug.symbol) or self.symbol
        if names and symbol in names.entries and not debugging.exception():
            self._unoptimised = names, symbol
        return names or self.module, symbol

    def _matching(self, module: PtxModule, why: str) -> str:
        if self.name in module.entries:
            return self.name
        known = {symbol: qualified_name(symbol) for symbol in module.entries}
        matches = [s for s, name in known.items() if f"::{name}".endswith(f"::{self.name}")]
        if len(matches) == 1:
            return matches[0]

        def shown(symbol: str) -> str:
            if list(known.values()).count(known[symbol]) == 1:
                return known[symbol]
            types = ", ".join(kind.name for _, kind in module.debug.parameters(symbol))
            return f"{symbol} for {known[symbol]}({types})"

        templates = [f"{name}<...>" for name in _TEMPLATE_KERNEL.findall(self._source.text)]
        names = list(
            dict.fromkeys([*map(shown, matches or known), *([] if matches else templates)])
        )
        listed = ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
        if matches:
            raise UsageError(f"{self.name!r} names {len(matches)} kernels; give one of {listed}")
        others = f"its kernels are {listed}" if names else "it has none"
        raise UsageError(f"the module has no kernel {self.name!r}{why}; {others}")

    @cached_property
    def machine_code(self) -> bytes:
        return self._optimised.machine_code or compiler.assemble(self._source, self._architecture)

    @cached_property
    def is_cooperative(self) -> bool:
        return self.module.is_cooperative(self.symbol)

    @cached_property
    def for_emulator(self) -> tuple[Executable, Executable | None, int]:
        """The kernel, its unoptimised build if that can run, and the registers that it takes."""
        registers = logs.registers_of(self.symbol, self._optimised.log)
        runtime()
        with self._explained():
            executable, unoptimised = self.module.executable(self.symbol, self.name), None
        executable.program.marks_returns = has_no_return(self._source, executable.program)
        if self._unoptimised:
            with contextlib.suppress(PtxError, UnsupportedError):
                unoptimised = debug_executable(
                    self._source, *self._unoptimised, self.name, self._debug_ptx
                )
        return executable, unoptimised, registers

    def describe_arrays(self) -> None:
        if not self._are_arrays_described and not self._source.is_ptx:
            self._are_arrays_described = True
            programs = [each.program for each in self.for_emulator[:2] if each]
            describe_shared_arrays(self._source, programs, self._debug_ptx)

    def _debug_ptx(self, source: ModuleSource) -> str:
        return compiler.build(source, self._asked, self._architecture, compiler.DEBUG).ptx
