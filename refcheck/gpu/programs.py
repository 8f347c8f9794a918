"""Build refcheck's own CUDA kernels into machine code, keep it on disk, and launch it.

The launch goes straight to the driver. That takes a tenth of the time of Numba's, and a process
that finds the code on disk never imports the compiler.
"""

import contextlib
import ctypes
import importlib
import re
import struct
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple, Protocol

from refcheck.compiling import (
    CACHE_BYTES,
    cache_folder,
    jit_enabled,
    sealed,
    source_digest,
    unsealed,
)
from refcheck.gpu.driver import PrimaryContext, api, checked
from refcheck.gpu.numba_target import compile_ptx


class Compilable(Protocol):
    """One kernel. Its repr is its key on disk."""

    def ptx(self, capability: tuple[int, int]) -> str: ...


class GpuProgram(NamedTuple):
    """A kernel by name: `module.factory(*variant)` returns its function and argument types."""

    module: str
    factory: str
    variant: tuple[int, ...] = ()

    def ptx(self, capability: tuple[int, int]) -> str:
        with jit_enabled():
            factory = getattr(importlib.import_module(self.module), self.factory)
            function, argument_types = factory(*self.variant)
            return compile_ptx(function, argument_types, capability)


class AssemblyError(RuntimeError):
    """The assembler's log."""


def assembled(ptx: str, architecture: str) -> bytes:
    """Machine code from PTX. It needs no GPU, and suits a driver older than the compiler."""
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(1, [f"-arch={architecture}"])
    try:
        text = ptx.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel")
        nvjitlink.complete(linker)
        code = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, code)
        return bytes(code)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker) + 1)
        nvjitlink.get_error_log(linker, log)
        raise AssemblyError(
            log.partition(b"\0")[0].decode(errors="replace") or str(error)
        ) from None
    finally:
        nvjitlink.destroy(linker)


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    return assembled(ptx, "sm_{}{}".format(*capability))


@cache
def _toolchain() -> tuple[object, ...]:
    """The versions of all that shapes the machine code. nvJitLink's is the toolkit's."""
    from cuda.bindings import nvjitlink, nvvm

    return version("numba-cuda"), nvvm.version(), nvvm.ir_version(), nvjitlink.version()


def _disk_cache() -> Any:
    from cuda.core.utils import FileStreamProgramCache

    return FileStreamProgramCache(cache_folder(), max_size_bytes=CACHE_BYTES)


def _cached(key: object, build: Callable[[], bytes]) -> bytes:
    """From the disk, if it is there."""
    stored = b""
    with contextlib.suppress(OSError, ImportError, KeyError):
        stored = _disk_cache()[repr(key)]
    if (entry := unsealed(stored)) is None:
        entry = build()
        # With nowhere to write, or an older cuda.core, the next process just compiles again.
        with contextlib.suppress(OSError, ImportError):
            _disk_cache()[repr(key)] = sealed(entry)
    return entry


def machine_code(program: Compilable, capability: tuple[int, int]) -> tuple[bytes, bytes]:
    """The kernel's symbol and its code."""

    def build() -> bytes:
        ptx = program.ptx(capability)
        symbol = re.findall(r"\.entry\s+([\w$]+)", ptx)[0]
        return symbol.encode() + b"\0" + assemble(ptx, capability)

    key = program, capability, source_digest(), _toolchain()
    name, _, code = _cached(key, build).partition(b"\0")
    return name, code


class LoadedProgram:
    """A program in the current context. Each of its parameters is an int64 or a float64."""

    def __init__(self, program: Compilable, context: PrimaryContext) -> None:
        name, code = machine_code(program, context.capability)
        self._module = checked(api().cuModuleLoadData(code))
        self._function = checked(api().cuModuleGetFunction(self._module, name))
        self._values = (ctypes.c_int64 * 64)()
        first = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * 64)(*range(first, first + 64 * 8, 8))
        self._resident: dict[int, int] = {}

    def resident_blocks(self, threads: int) -> int:
        """How many blocks one multiprocessor runs at a time."""
        if threads not in self._resident:
            occupancy = api().cuOccupancyMaxActiveBlocksPerMultiprocessor
            self._resident[threads] = int(checked(occupancy(self._function, threads, 0)))
        return self._resident[threads]

    def launch(
        self,
        blocks: int,
        threads: int,
        integers: Sequence[int],
        floats: Sequence[float] = (),
        stream: int = 0,
    ) -> None:
        """The caller holds the context. This does not wait for the end."""
        struct.pack_into(f"{len(integers)}q{len(floats)}d", self._values, 0, *integers, *floats)
        shape = (blocks, 1, 1, threads, 1, 1)
        parameters = ctypes.addressof(self._pointers)
        checked(api().cuLaunchKernel(self._function, *shape, 0, stream, parameters, 0))


def loaded(program: Compilable, context: PrimaryContext) -> LoadedProgram:
    kernel: Any = context.resources.get(program)
    if kernel is None:
        kernel = context.resources[program] = LoadedProgram(program, context)
    return kernel
