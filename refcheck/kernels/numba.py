"""A configured Numba CUDA kernel: `k[grid, block]` or `k.forall(n)`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from refcheck.arrays.reading import NUMBA, NUMPY
from refcheck.arrays.view import View
from refcheck.dtypes import is_from_ml_dtypes, name_of
from refcheck.emulator import Session
from refcheck.errors import UsageError
from refcheck.findings import Finding
from refcheck.gpu import numba_target
from refcheck.kernels.base import (
    Inputs,
    Kernel,
    Keywords,
    Pausable,
    Recipe,
    gist_of,
    require_binding,
)
from refcheck.plan.arguments import Argument, Arguments, place_of


def no_launch_shape(dispatcher: Any) -> UsageError:
    name = dispatcher.py_func.__name__
    return UsageError(f"kernel {name} has no launch shape; give {name}[grid, block]")


class DeviceKernel(Kernel):
    """What the kernels of Numba's CUDA targets have in common."""

    takes_device_arrays = True
    has_host_code = False

    def require_fit(self, arguments: Arguments) -> None:
        if arguments.kwargs:
            raise UsageError("kwargs cannot go to a Numba kernel; put them in inputs, in its order")
        if not arguments.outputs:
            raise UsageError(
                "inputs mark no output, and a Numba kernel returns none; mark what it writes with "
                "refcheck.out(shape, dtype) or refcheck.inout(array)"
            )
        for array in arguments.arrays:
            dtype = array.view.dtype
            if is_from_ml_dtypes(dtype) and dtype.name != "bfloat16" and not array.as_bits:
                raise UsageError(
                    f"{place_of(array.path)} is {name_of(dtype)}, which Numba has no arrays of; "
                    "wrap it in refcheck.bits() to hand the kernel its raw bits"
                )
        require_binding(self.signature(), arguments)


class NumbaKernel(DeviceKernel):
    def __init__(self, given: Any) -> None:
        if (launch := numba_target.launch_of(given)) is None:
            raise no_launch_shape(given)
        super().__init__(given, launch.function)
        self._launch = launch

    @classmethod
    def accepts(cls, given: object) -> bool:
        return numba_target.is_unconfigured(given) or numba_target.launch_of(given) is not None

    @property
    def runs_on_emulator(self) -> bool:
        return True

    def wrap(self, argument: Argument, view: View, within: View) -> Any:
        return (NUMPY if view.device is None else NUMBA).wrap(view, within)

    def compile(self, inputs: Inputs, kwargs: Keywords) -> None:
        numba_target.compile_for(self._launch.dispatcher, inputs)

    @contextlib.contextmanager
    def emulated(self, session: Session) -> Iterator[Callable[[Inputs, Keywords], Any]]:
        launch = self._launch
        yield lambda inputs, kwargs: None if launch.is_skipped else session.launch(launch, inputs)

    def finding_for(self, error: BaseException) -> Finding:
        finding, launch = super().finding_for(error), self._launch
        is_empty = min(*launch.grid, *launch.block) <= 0
        if finding.kind == "launch" or (finding.kind == "crash" and is_empty):
            shape = f"grid {launch.grid}, block {launch.block}, {launch.shared_bytes} shared bytes"
            return Finding("launch", f"the device refused the launch ({shape}): {gist_of(error)}")
        return finding

    @classmethod
    def needs_gpu(cls, error: BaseException) -> bool:
        return numba_target.is_missing_driver_error(error)

    @classmethod
    @contextlib.contextmanager
    def pausing_compiles(cls, clock: Pausable) -> Iterator[None]:
        if (events := sys.modules.get("numba.core.event")) is None:
            yield
            return

        class CompileListener(events.Listener):  # type: ignore[name-defined]
            def on_start(self, event: object) -> None:
                clock.pause()

            def on_end(self, event: object) -> None:
                clock.resume()

        with events.install_listener("numba:compiler_lock", CompileListener()):
            yield

    @classmethod
    def reduce(cls, value: object) -> Recipe | None:
        return numba_target.reduce_for_worker(value)
