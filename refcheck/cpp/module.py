"""`cuda_module`, and the kernels that it gives."""

import contextlib
import operator
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from refcheck import emulator
from refcheck.cpp.declarations import require_host_function
from refcheck.errors import NoGpuError, UnsupportedError, UsageError
from refcheck.findings import Finding, FindingError
from refcheck.gpu import driver
from refcheck.toolchain.source import ModuleSource, source_of

if TYPE_CHECKING:
    from refcheck.cpp.building import Compiled
    from refcheck.cpp.host_function import HostFunction
    from refcheck.cpp.signature import Packed

Three = tuple[int, int, int]
# Below this, an integer in the stream's place is no handle, but the shared bytes of `<<<...>>>`.
_LEAST_HANDLE = 2**20
# Each is entered while a kernel compiles.
compile_listeners: list[Callable[[], contextlib.AbstractContextManager[object]]] = []


def cuda_module(source: "str | os.PathLike[str]", *, options: Sequence[str] = ()) -> "CudaModule":
    """CUDA C++ or PTX. A kernel is `module[name][grid, block]`, a host function `module[name]`.

    Nothing is compiled until the first check or launch.

    Args:
        source: Source text, or the `Path` of a `.cu` or a `.ptx` file, or a CuPy `RawKernel` or
            `RawModule`.
        options: For the compiler, such as `["-DTILE=16", "-Iinclude", "--use_fast_math"]`.
    """
    if is_from_cupy(source):
        return _module_of(_cupy_source(source, options))
    return _module_of(read_source(source, options))


def is_from_cupy(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.RawKernel | cupy.RawModule)


def _cupy_source(raw: Any, options: Sequence[str]) -> ModuleSource:
    if not raw.code:
        raise UnsupportedError("this CuPy kernel was loaded from a file; give that file's Path")
    headers = os.path.join(os.path.dirname(str(sys.modules["cupy"].__file__)), "_core", "include")
    # CuPy always flushes subnormals.
    return read_source(raw.code, [*raw.options, *options, "-ftz=true", f"-I{headers}"])


@lru_cache(maxsize=64)
def _module_of(source: ModuleSource) -> "CudaModule":
    """So a sweep that makes its module in each case still compiles once."""
    return CudaModule(source)


def is_in_use() -> bool:
    """Whether there is a module, or an extension that was built for the emulator."""
    extensions = getattr(sys.modules.get("refcheck.emulator.extensions.loading"), "extensions", ())
    return bool(_module_of.cache_info().currsize or extensions)


MAX_BYTES = 2**25
_FILE_NAME = re.compile(r"[^\n;{}#]*\.(cu|cuh|ptx|cpp|cc|h|hpp)", re.IGNORECASE)


def _read(path: Path) -> str:
    from refcheck.arrays.files.text import decoded

    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} has more than {MAX_BYTES:,} bytes, the most for a source")
        return decoded(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None


def read_source(given: object, options: Sequence[str]) -> ModuleSource:
    path = None
    if isinstance(given, os.PathLike):
        path = os.path.abspath(given)
        if Path(path).suffix.lower() in (".cubin", ".fatbin", ".o", ".so"):
            raise UsageError(f"{given} is machine code; give the .cu or the .ptx file")
        text = _read(Path(given))
    elif not isinstance(given, str):
        raise UsageError(f"source is {type(given).__name__}; give its text, or a pathlib.Path")
    elif _FILE_NAME.fullmatch(given.strip()):
        raise UsageError(f"a str is source text, but this is a file's name; give Path({given!r})")
    elif len(text := given) > MAX_BYTES:
        raise UsageError(f"the source has more than {MAX_BYTES:,} characters, which is the most")
    return source_of(text, path, options)


class CudaModule:
    def __init__(self, source: ModuleSource) -> None:
        self.source = source
        self._compiled: dict[tuple[object, ...], Any] = {}
        self._linkage: Any = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _module_of, (self.source,)

    def __repr__(self) -> str:
        return f"<cuda_module {self.source.path or 'from text'}>"

    def __getitem__(self, name: str) -> "CudaKernel":
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise UsageError(
                f'a kernel goes by its name, as in module["scale<float>"], not {name!r}'
            )
        return CudaKernel(self, name.strip())

    def with_source(self, finding: Finding) -> Finding:
        return finding if self.source.path else replace(finding, _source=self.source.text)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for listener in compile_listeners:
                stack.enter_context(listener())
            try:
                yield
            except FindingError as error:
                raise FindingError(self.with_source(error.finding)) from None

    def _once(self, key: tuple[object, ...], compile_: Callable[[], Any]) -> Any:
        if key not in self._compiled:
            with self.compiling(), self._lock:
                from refcheck.emulator.ptx.variables import Linkage

                self._linkage = self._linkage or Linkage()
                try:
                    self._compiled[key] = compile_()
                except FindingError as error:
                    self._compiled[key] = self.with_source(error.finding)
        if isinstance(known := self._compiled[key], Finding):
            raise FindingError(known)
        return known

    def _architecture(self, device: int | None) -> str:
        from refcheck.toolchain.compiler import architecture_for

        capability = None if device is None else driver.context(device).capability
        return architecture_for(self.source, capability)

    def compiled(self, name: str, device: int | None) -> "Compiled":
        """For a GPU, or for the emulator."""

        def compile_() -> "Compiled":
            from refcheck.cpp.building import Compiled

            return Compiled(self.source, name, self._architecture(device), self._linkage)

        return self._once((name, device), compile_)

    def host_function(self, name: str, device: int | None) -> "HostFunction":
        def compile_() -> "HostFunction":
            from refcheck.cpp.host_function import HostFunction

            require_host_function(self.source, name)
            architecture = None if device is None else self._architecture(device)
            return HostFunction(self.source, name, self._linkage, architecture)

        return self._once((name, device, "host"), compile_)


def _three(given: Any, what: str) -> Three:
    try:
        sizes = [operator.index(n) for n in (given if isinstance(given, tuple | list) else [given])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3:
        raise UsageError(f"the {what} {given!r} must be one to three whole numbers")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = next(
        (getattr(stream, n) for n in ("cuda_stream", "ptr", "handle") if hasattr(stream, n)), stream
    )
    try:
        handle = int(getattr(handle, "value", handle) or 0)
    except (TypeError, ValueError):
        handle = -1
    if handle < 0 or (2 < handle < _LEAST_HANDLE and handle is stream):
        raise UsageError(
            f"{stream!r} is no stream; the order is kernel[grid, block, stream, shared_bytes], "
            "and 0 is the default stream"
        )
    return handle


@dataclass(frozen=True)
class CudaKernel:
    """A kernel that has no launch shape yet; or a host function, which needs none."""

    module: CudaModule
    name: str

    def __getitem__(self, configuration: Any) -> "CudaLaunch":
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise UsageError(
                f"give {self.name}[grid, block] or [grid, block, stream, shared_bytes]"
            )
        grid, block, stream, shared = (*configuration, 0, 0)[:4]
        if not hasattr(shared, "__index__"):
            raise UsageError(f"shared_bytes={shared!r} must be a whole number")
        shape = _three(grid, "grid"), _three(block, "block")
        return CudaLaunch(self, *shape, _handle_of(stream), operator.index(shared))

    def __call__(self, *arguments: Any) -> Any:
        require_host_function(self.module.source, self.name)
        if (session := _session_for(self.name)) is not None:
            return self.emulate(arguments, session)
        function = self.compiled(ordinal := driver.current_device())
        return function.call_on_gpu(function.signature.pack(arguments), driver.context(ordinal))

    def compiled(self, device: int | None) -> "HostFunction":
        return self.module.host_function(self.name, device)

    def emulate(self, arguments: Sequence[Any], session: emulator.Session) -> Any:
        """Inside the session's `running_host_code`."""
        try:
            function = self.compiled(None)
        except FindingError as error:
            return session.note_launch([error.finding])
        return function.emulate(_on_host(function.signature.pack(arguments)), session)


def _session_for(name: str) -> emulator.Session | None:
    """None if a call goes to the GPU."""
    if (session := emulator.hosting_session()) is None and (reason := driver.why_no_gpu()):
        raise NoGpuError(
            f"{name} was launched outside a check, which needs a GPU, but {reason}; "
            "launch it inside refcheck.simulate()"
        )
    return session


def _on_host(packed: "Packed") -> "Packed":
    if on_gpu := [name for _, name, view in packed.pointers if view.device is not None]:
        raise UnsupportedError(f"the emulator cannot reach {on_gpu[0]}, which is in GPU memory")
    return packed


@dataclass(frozen=True)
class CudaLaunch:
    """Calling it launches the kernel: on the emulator inside a check there, and else on a GPU."""

    kernel: CudaKernel
    grid: Three
    block: Three
    stream: int
    shared_bytes: int

    def __reduce__(self) -> tuple[Any, ...]:
        # A stream means nothing in another process.
        return CudaLaunch, (self.kernel, self.grid, self.block, 0, self.shared_bytes)

    def __call__(self, *arguments: Any) -> None:
        if (session := _session_for(self.kernel.name)) is not None:
            self.emulate(arguments, session)
        else:
            self._launch_on_gpu(arguments)

    def compiled(self, device: int | None) -> "Compiled":
        return self.kernel.module.compiled(self.kernel.name, device)

    def emulate(self, arguments: Sequence[Any], session: emulator.Session) -> None:
        module = self.kernel.module
        try:
            with module.compiling():
                from refcheck.emulator.engine.worker import LaunchShape
                from refcheck.emulator.ptx.execution import PtxLaunch

                compiled = self.compiled(None)
                executable, unoptimised, registers = compiled.for_emulator
        except FindingError as error:
            session.note_launch([error.finding])
            return
        parameters, pointers = _on_host(compiled.signature.pack(arguments))
        shape = LaunchShape(self.grid, self.block, self.shared_bytes)
        arrays = [(place, name, view.numpy()) for place, name, view in pointers]
        launch = PtxLaunch(
            executable,
            shape,
            parameters,
            arrays,
            registers,
            compiled.is_cooperative,
            unoptimised,
            compiled.describe_arrays,
            stream=self.stream,
        )
        for warning in compiled.warnings:
            session.warn(warning, warning)
        found = session.run_ptx(launch, module.source.text)
        session.note_launch([module.with_source(f) if isinstance(f, Finding) else f for f in found])

    def _launch_on_gpu(self, arguments: Sequence[Any]) -> None:
        from refcheck.cpp import device
        from refcheck.emulator.engine.worker import LaunchShape

        ordinal = driver.current_device()
        packed = (compiled := self.compiled(ordinal)).signature.pack(arguments)
        with self.kernel.module.compiling():
            _ = compiled.machine_code
        shape = LaunchShape(self.grid, self.block, self.shared_bytes)
        device.launch(
            self.kernel.module, compiled, shape, self.stream, packed, driver.context(ordinal)
        )
