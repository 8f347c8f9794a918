"""Any Python callable, and the `launcher` mark for one that launches Numba kernels."""

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from refcheck.arrays.reading import NUMBA
from refcheck.arrays.view import View
from refcheck.cpp import module as cpp
from refcheck.emulator import Session
from refcheck.emulator.unserved import lacks_cuda
from refcheck.errors import UsageError
from refcheck.findings import Finding
from refcheck.gpu import numba_target
from refcheck.kernels import triton
from refcheck.kernels.base import (
    Inputs,
    Kernel,
    Keywords,
    Pausable,
    is_installed,
    require_binding,
    signature_of,
)
from refcheck.kernels.cuda_cpp import with_raw_kernels_replaced
from refcheck.kernels.gpu_code import codes_in, is_gpu_code, reaches_triton
from refcheck.plan.arguments import Argument, Arguments
from refcheck.precision import Switch, framework_switches


def function_of(given: Any) -> Any:
    """The function behind a partial or a decorator."""
    return inspect.unwrap(getattr(given, "func", given))


def _body_of(function: Any) -> Any:
    """For an `nn.Module` or another callable object, the method that a call runs."""
    if hasattr(function, "__code__"):
        return function
    is_module = isinstance(function, getattr(sys.modules.get("torch.nn"), "Module", ()))
    return function_of(function.forward if is_module else type(function).__call__)


def _named_by(function: Any, seen: set[object]) -> Iterator[Any]:
    """A function, what it names, and so on through the user's other functions."""
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType) or function in seen:
        return
    seen.add(function)
    yield function
    named = [
        function.__globals__.get(n) for code in codes_in(function.__code__) for n in code.co_names
    ]
    for cell in function.__closure__ or ():
        # A cell is empty until its variable is assigned.
        with contextlib.suppress(ValueError):
            named.append(cell.cell_contents)
    for other in named:
        if not isinstance(other, FunctionType):
            yield other
        elif not is_installed(other.__code__.co_filename):
            yield from _named_by(other, seen)


def _import_ahead(function: FunctionType) -> None:
    for code in codes_in(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with contextlib.suppress(Exception, SystemExit):
                    __import__(step.argval, function.__globals__, None, names.argval, level.argval)


class CallableKernel(Kernel):
    """It gets arrays of the inputs' own library, on their own device."""

    def __init__(self, given: Any) -> None:
        if type(given).__name__ == "RawKernel":
            raise UsageError(
                "a RawKernel needs its launch shape; give "
                "refcheck.cuda_module(kernel)[kernel.name][grid, block]"
            )
        if not callable(given):
            raise UsageError(
                f"kernel is {type(given).__name__}, which cannot be called; to compare two "
                "arrays, use refcheck.compare"
            )
        super().__init__(given, function_of(given))
        self._outermost = given
        self.function = _body_of(self.function)

    @property
    def runs_on_emulator(self) -> bool:
        # Until the target is loaded no Numba kernel exists, and to load it takes over a second.
        is_any_in_use = numba_target.is_loaded() or cpp.is_in_use() or triton.is_in_use()
        is_for_tensors = "torch" in sys.modules and self._is_gpu_code
        return is_any_in_use or is_for_tensors or self._names_raw_kernel

    @functools.cached_property
    def _is_gpu_code(self) -> bool:
        return is_gpu_code(self.given)

    @functools.cached_property
    def launches_triton(self) -> bool:
        return reaches_triton(self.given)

    def signature(self) -> inspect.Signature | None:
        return signature_of(inspect.unwrap(self.given))

    def require_fit(self, arguments: Arguments) -> None:
        _require_fit(self._outermost, arguments)

    def switches(self, arguments: Arguments) -> tuple[Switch, ...]:
        places = {(a.library.name, a.view.device is not None) for a in arguments.arrays}
        return tuple(switch for place in sorted(places) for switch in framework_switches(*place))

    def compile(self, inputs: Inputs, kwargs: Keywords) -> None:
        for named in list(_named_by(self.function, set())):
            if isinstance(named, FunctionType):
                _import_ahead(named)

    @functools.cached_property
    def _names_raw_kernel(self) -> bool:
        return "cupy" in sys.modules and any(map(cpp.is_from_cupy, _named_by(self.function, set())))

    @classmethod
    def needs_gpu(cls, error: BaseException) -> bool:
        return lacks_cuda(error)

    def finding_for(self, error: BaseException) -> Finding:
        return triton.refusal_in(error) or super().finding_for(error)

    @contextlib.contextmanager
    def emulated(self, session: Session) -> Iterator[Callable[[Inputs, Keywords], Any]]:
        given = with_raw_kernels_replaced(self.given) if self._names_raw_kernel else self.given
        session.is_gpu_code = "torch" not in sys.modules or self._is_gpu_code
        with session.hosting():
            yield lambda inputs, kwargs: given(*inputs, **kwargs)

    @classmethod
    @contextlib.contextmanager
    def pausing_compiles(cls, clock: Pausable) -> Iterator[None]:
        """CuPy compiles as it goes. A clock runs only in a worker, so the caller's is unchanged."""
        compiler: Any = sys.modules.get("cupy.cuda.compiler")
        if (build := getattr(compiler, "_compile_module_with_cache", None)) is None:
            yield
            return

        def paused_build(*given: Any, **named: Any) -> Any:
            clock.pause()
            try:
                return build(*given, **named)
            finally:
                clock.resume()

        compiler._compile_module_with_cache = paused_build
        try:
            yield
        finally:
            compiler._compile_module_with_cache = build

    def require_inner_fit(self, arguments: Arguments) -> None:
        _require_fit(inspect.unwrap(self.given), arguments)


def _require_fit(function: Any, arguments: Arguments) -> None:
    if not hasattr(function, "__signature__"):
        require_binding(signature_of(function), arguments)


class Launcher:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


def launcher(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a host function Numba device arrays, as a configured kernel gets, whatever the inputs.

    Its kernels then work on the guarded memory itself, and the comparison stays on the device.
    """
    if not callable(function):
        raise UsageError(f"launcher takes a function, not {type(function).__name__}")
    # It may well be called outside any check.
    numba_target.finish_loading()
    return function if isinstance(function, Launcher) else Launcher(function)


class LauncherKernel(CallableKernel):
    takes_device_arrays = True

    def __init__(self, given: Launcher) -> None:
        super().__init__(given)
        self._outermost = given.function

    @classmethod
    def accepts(cls, given: object) -> bool:
        return isinstance(given, Launcher)

    @property
    def runs_on_emulator(self) -> bool:
        return True

    def switches(self, arguments: Arguments) -> tuple[Switch, ...]:
        return ()

    def wrap(self, argument: Argument, view: View, within: View) -> Any:
        return NUMBA.wrap(view, within)
