"""A function of a module's host code: compiling it, and calling it on the emulator or a GPU."""

import contextlib
import ctypes
import os
import re
import struct
import subprocess
from dataclasses import replace
from typing import Any

import numpy as np

from refcheck.cpp import device
from refcheck.cpp.declarations import no_launch_shape, no_such_function, parameter_names
from refcheck.cpp.signature import Packed, Signature
from refcheck.emulator import Session
from refcheck.emulator.memory import ArrayExtent, Tracked
from refcheck.emulator.page_watch import Ended
from refcheck.emulator.ptx.module import PtxModule
from refcheck.emulator.ptx.variables import Linkage
from refcheck.emulator.runtime.image import FLAGS, Image, in_memory, with_own_headers
from refcheck.emulator.runtime.process import HostProcess
from refcheck.errors import UnsupportedError
from refcheck.findings import Finding
from refcheck.gpu.driver import PrimaryContext
from refcheck.toolchain import host_code
from refcheck.toolchain.compiler import NAME_FILE, NameRefused
from refcheck.toolchain.source import ModuleSource

# The table of addresses comes first in the room for arguments, and the result last in the table's.
_TABLE_BYTES = 2**12
_CODES = {"float": "f", "signed": "i", "unsigned": "u", "bool": "b"}


def _expression(name: str) -> str:
    """A mangled name, or one with its parameters' types, picks an overload."""
    if name.startswith("_Z"):
        name = subprocess.run(["c++filt", name], capture_output=True, text=True).stdout.strip()
    if overload := re.fullmatch(r"(?:[^<(]* )?([\w:]+(?:<.*>)?)\s*\((.*)\)", name):
        return f"refcheck_host::Overload<{overload[2]}>::of(&{overload[1]})"
    return f"&{name}"


class HostFunction:
    """For the emulator, or with `architecture` for a GPU. Raises FindingError for broken source."""

    def __init__(
        self, source: ModuleSource, name: str, linkage: Linkage, architecture: str | None
    ) -> None:
        self.name = name
        added = f'#line 1 "{NAME_FILE}"\nREFCHECK_HOST_FUNCTION({_expression(name)})\n'
        text = f"{source.text}\n#include <refcheck/host_function.h>\n{added}"
        try:
            if architecture is None:
                self._image = Image(
                    [replace(source, text=text)], FLAGS, ["-Wl,--wrap=main"], linkage
                )
                names = self._image.device_code[self._image.units[0].key].debug
            else:
                names = PtxModule(self._load(replace(source, text=text), architecture))
        except NameRefused as refusal:
            raise no_such_function(source, name, f" ({refusal})") from None
        if names is None:
            raise UnsupportedError(f"{name} has no debug build, which its parameters' types need")
        entries = {
            kind: Signature(name, entry, names, symbol)
            for symbol, entry in names.entries.items()
            for kind in re.findall(r"^_ZN13refcheck_host\d+([a-z]+)", symbol)
        }
        signature = entries["parameters"]
        own = parameter_names(source, name, len(signature.parameters))
        signature.parameters = [
            p._replace(name=n) for p, n in zip(signature.parameters, own, strict=True)
        ]
        self.signature, result = signature, entries.get("result")
        kind = result.parameters[0].type if result else None
        self.result_type = np.dtype(f"{_CODES[kind.kind]}{kind.size}") if kind else None

    def _load(self, source: ModuleSource, architecture: str) -> str:
        """Returns the PTX of its debug build."""
        sources = [with_own_headers(source)]
        with host_code.Tools() as tools:
            (unit,) = host_code.compile_units(
                tools, sources, architecture, FLAGS, is_emulated=False
            )
            folder = os.path.join(os.path.dirname(os.path.dirname(tools.nvcc)), "lib")
            flags = ["-shared", "-Wl,-Bsymbolic", f"-L{folder}", f"-L{folder}64"]
            flags += ["-lcudart_static", "-lrt"]
            flags += [
                o for o in host_code.library_options(sources, keeps_cuda=True) if o != "-lcudart"
            ]
            flags = ["-l:libcuda.so.1" if flag == "-lcuda" else flag for flag in flags]
            linked = host_code.link(tools, [unit.code], flags)
        self._library = ctypes.CDLL(f"/proc/self/fd/{in_memory(linked)}")
        return unit.debug_ptx

    def _frame(self, start: int, parameters: bytes) -> bytes:
        """All arguments as they lie from `start` on. The result goes to the table's last word."""
        places = [start + _TABLE_BYTES + p.offset for p in self.signature.parameters]
        table = struct.pack(f"{len(places) + 1}Q", *places, start + _TABLE_BYTES - 16)
        return table.ljust(_TABLE_BYTES, b"\0") + parameters

    def _result(self, frame: bytes) -> Any:
        dtype = self.result_type
        return None if dtype is None else np.frombuffer(frame, dtype, 1, _TABLE_BYTES - 16)[0]

    def call_on_gpu(self, packed: Packed, context: PrimaryContext) -> Any:
        with context, device.on_device(packed, context) as parameters:
            room = ctypes.create_string_buffer(_TABLE_BYTES + len(parameters))
            room.raw = self._frame(ctypes.addressof(room), parameters)
            self._library.refcheck_call(room)
            # Its streams need not be blocking ones.
            context.synchronize()
        return self._result(room.raw)

    def emulate(self, packed: Packed, session: Session) -> Any:
        """Its process lasts as long as the session, and with it its static variables."""
        if self not in session.hosts:
            session.hosts[self] = _Caller(self._image, session, self.name)
            session.closing.callback(self._end, session)
        caller = session.hosts[self]
        try:
            function, room = caller.entry()
            parameters = bytearray(packed.parameters)
            for place, name, view in packed.pointers:
                struct.pack_into("Q", parameters, place, caller.address_of(name, view.numpy()))
            caller.process.write(room, self._frame(room, bytes(parameters)))
            caller.process.call(function, room)
            return self._result(caller.process.read(room, _TABLE_BYTES))
        except Ended:
            finding = caller.process.crash() or caller.exit_finding()
            self._end(session)
            session.note([self._image.with_source(finding)])
            return None
        except BaseException:
            self._end(session)
            raise

    def _end(self, session: Session) -> None:
        if caller := session.hosts.pop(self, None):
            caller.closing.close()


class _Caller:
    def __init__(self, image: Image, session: Session, name: str) -> None:
        self._session, self._name, self.closing = session, name, contextlib.ExitStack()
        self.process = self.closing.enter_context(HostProcess(image, session, [name]))
        self._entry: tuple[int, int] | None = None
        # The function may keep a pointer for its next call.
        self._held: list[object] = []

    def entry(self) -> tuple[int, int]:
        if self._entry is None:
            function, room, is_kernel = self.process.serve_until("ready")
            if is_kernel:
                raise no_launch_shape(self._name)
            self._entry = function, room
        return self._entry

    def address_of(self, name: str, array: np.ndarray) -> int:
        memory, address = self._session.memory, array.ctypes.data
        if not array.size:
            span = ArrayExtent(address, address, arrays=[Tracked.of(name, array)])
        elif (span := memory.span_of(array)) is None:  # type: ignore[assignment]
            span = memory.add(name, array, written=True)
            self.closing.callback(memory.forget, address)
        self._held += [array, span]
        return self.process.server.allocations.device_address(span, address)

    def exit_finding(self) -> Finding:
        text = f"The host code ends its process{{at}}, with exit code {self.process.exit_code()}."
        call = self.process.server.exit_call
        return call.finding("crash", text) if call else Finding("crash", text.format(at=""))
