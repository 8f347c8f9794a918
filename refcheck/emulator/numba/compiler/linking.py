"""The CUDA C++ and PTX that a Numba kernel links, joined to its own PTX."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from refcheck.emulator.numba.compiler.layout import CompileError, Layout
from refcheck.emulator.numba.compiler.lowering import LinkedFiles
from refcheck.emulator.numba.compiler.origins import Origin
from refcheck.emulator.ptx.parser import parse
from refcheck.emulator.ptx.syntax import Function, Module
from refcheck.errors import UnsupportedError
from refcheck.findings import FindingError
from refcheck.toolchain import compiler, toolkit
from refcheck.toolchain.source import ModuleSource, source_of


def _source(linked: Any, options: Sequence[str]) -> ModuleSource | None:
    """None for machine code."""
    if isinstance(linked, str | os.PathLike):
        path = Path(linked).absolute()
        is_text = path.suffix in (".cu", ".ptx")
        return source_of(path.read_text("utf-8"), str(path), options) if is_text else None
    if type(linked).__name__ not in ("CUSource", "PTXSource"):
        return None
    text = linked.data
    return source_of(text if isinstance(text, str) else text.decode(), None, options)


def _ptx(source: ModuleSource) -> str:
    if source.is_ptx:
        return source.text
    try:
        return compiler.build(
            source, None, compiler.architecture_for(source, None), compiler.LINKED
        ).ptx
    except FindingError as error:
        finding = error.finding
        raise CompileError(finding.message, Origin(finding.file, finding.line)) from None


def link(
    module: Module, layout: Layout, linked: Sequence[Any], options: Sequence[str]
) -> LinkedFiles:
    """Gives the module's external functions their bodies. A source is compiled only if needed."""
    files: LinkedFiles = {}
    wanted = [f for f in module.functions.values() if f.name in layout.externals]
    sources = [_source(each, options) for each in linked] if wanted else []
    pending = list(filter(None, sources))
    defined: dict[str, Function] = {}
    while wanted:
        function = wanted[-1]
        pending.sort(key=lambda source: function.name in source.text)
        if function.name in defined:
            vars(wanted.pop()).update(vars(defined[function.name]))
            files[function] = files[defined[function.name]]
        elif pending:
            source = pending.pop()
            other = parse(_ptx(source))
            paths = {n: toolkit.file_of(path, source) for n, path in other.files.items()}
            # Text that the user gave no file has no lines to show, so its caller's stand in.
            paths = {
                n: (path, is_library or path is None) for n, (path, is_library) in paths.items()
            }
            for each in other.functions.values():
                if each.body is None:
                    wanted.insert(0, each)
                else:
                    defined[each.name], files[each] = each, paths
        elif (origin := layout.externals.get(wanted.pop().name)) is None:
            continue  # Such as `vprintf`, which the engine has.
        elif None in sources:
            raise UnsupportedError(
                f"The emulator cannot run {function.name}, called at line {origin.line}, which is "
                'linked as machine code. Link its .cu or .ptx file, or use device="cuda".'
            )
        else:
            raise CompileError(f"It calls {function.name}, which nothing linked defines.", origin)
    return files
