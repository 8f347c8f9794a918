"""A CUDA C++ or PTX kernel, `module[name][grid, block]`, or a host function, `module[name]`."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from refcheck.arrays.reading import label
from refcheck.arrays.view import View
from refcheck.cpp import module as cpp
from refcheck.cpp.declarations import require_host_function
from refcheck.cpp.module import CudaKernel, CudaLaunch, CudaModule
from refcheck.dtypes import bits_type
from refcheck.emulator import Session, is_hosting
from refcheck.errors import UsageError
from refcheck.findings import FindingError
from refcheck.gpu import driver
from refcheck.kernels.base import Inputs, Kernel, Keywords, Pausable
from refcheck.plan.arguments import Argument, Arguments, place_of
from refcheck.tracing.rebinding import Rebinder


class CppKernel(Kernel):
    takes_device_arrays = True
    has_host_code = False

    def __init__(self, given: Any) -> None:
        if isinstance(given, CudaModule):
            raise UsageError('kernel is a whole module; give module["name"][grid, block]')
        super().__init__(given)
        self._launch: CudaLaunch | CudaKernel = given
        self._is_host_function = self.can_end_process = isinstance(given, CudaKernel)
        named = given if self._is_host_function else given.kernel
        self.name, self._source = named.name, named.module.source
        if self._is_host_function:
            require_host_function(self._source, self.name)

    @classmethod
    def accepts(cls, given: object) -> bool:
        return isinstance(given, CudaModule | CudaKernel | CudaLaunch)

    @property
    def file(self) -> str | None:
        return self._source.path

    @property
    def runs_on_emulator(self) -> bool:
        return True

    def _compiled(self) -> Any:
        """None if the source is broken, which the launch will report."""
        device = None if is_hosting() or driver.why_no_gpu() else driver.current_device()
        try:
            return self._launch.compiled(device)
        except FindingError:
            return None

    def argument_names(self, arguments: Arguments) -> list[str]:
        if (compiled := self._compiled()) is None:
            return [place_of(array.path) for array in arguments.arrays]
        names = [parameter.name for parameter in compiled.signature.parameters]
        return [label(names[array.path[0]], array.path[1:]) for array in arguments.arrays]  # type: ignore[call-overload]

    def require_fit(self, arguments: Arguments) -> None:
        if arguments.kwargs:
            raise UsageError(
                "kwargs cannot go to a CUDA C++ kernel; put them in inputs, in its order"
            )

        def as_passed(number: int) -> View:
            array = arguments.arrays[number]
            return array.view.as_type(bits_type(array.view.dtype)) if array.as_bits else array.view

        if (compiled := self._compiled()) is not None:
            compiled.signature.pack(arguments.filled(as_passed)[0], takes_addresses=False)
        may_return = self._is_host_function and (not compiled or compiled.result_type is not None)
        if not arguments.outputs and not may_return:
            raise UsageError(
                f"inputs mark no output, and {self.name} returns no number; mark what it writes "
                "with refcheck.out(shape, dtype) or refcheck.inout(array)"
            )

    def wrap(self, argument: Argument, view: View, within: View) -> Any:
        return view

    def launch(self, inputs: Inputs, kwargs: Keywords) -> Any:
        return self._launch(*inputs)

    @contextlib.contextmanager
    def emulated(self, session: Session) -> Iterator[Callable[[Inputs, Keywords], Any]]:
        with session.running_host_code() if self._is_host_function else contextlib.nullcontext():
            yield lambda inputs, kwargs: self._launch.emulate(inputs, session)

    @classmethod
    @contextlib.contextmanager
    def pausing_compiles(cls, clock: Pausable) -> Iterator[None]:
        @contextlib.contextmanager
        def paused() -> Iterator[None]:
            clock.pause()
            try:
                yield
            finally:
                clock.resume()

        cpp.compile_listeners.append(paused)
        try:
            yield
        finally:
            cpp.compile_listeners.remove(paused)

    @classmethod
    def reset_device(cls) -> None:
        if (device := sys.modules.get("refcheck.cpp.device")) is not None:
            device.reset_variables()

    @classmethod
    def has_used_device(cls) -> bool:
        device = sys.modules.get("refcheck.cpp.device")
        return device is not None and device.has_launched()


class _RawKernel:
    """Stands in for CuPy's, which passes a Python number in 64 bits whatever the kernel takes."""

    def __init__(self, module: CudaModule, name: str) -> None:
        self._kernel = module[name]

    def __call__(
        self, grid: Any, block: Any, args: Sequence[Any], *, shared_mem: int = 0, stream: Any = None
    ) -> None:
        from refcheck.cpp.signature import Raw

        is_number = [isinstance(value, int | float | complex | np.generic) for value in args]
        passed = [
            Raw(np.array(v).tobytes()) if raw else v for v, raw in zip(args, is_number, strict=True)
        ]
        self._kernel[grid, block, 0, shared_mem or 0](*passed)


class _RawModule:
    def __init__(self, module: CudaModule) -> None:
        self._module = module

    def get_function(self, name: str) -> _RawKernel:
        return _RawKernel(self._module, name)


def with_raw_kernels_replaced(function: Any) -> Any:
    """A copy of host code in which CuPy's raw kernels launch on the emulator."""

    def replace(value: Any, rebinder: Rebinder) -> Any:
        if not cpp.is_from_cupy(value):
            return value
        module = cpp.cuda_module(value)
        return (
            _RawModule(module) if hasattr(value, "get_function") else _RawKernel(module, value.name)
        )

    return Rebinder(function, replace)(function)
