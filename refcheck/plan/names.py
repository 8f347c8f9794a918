"""Call each array by the name of the kernel's parameter."""

import inspect
from typing import Any

from refcheck.arrays.reading import label
from refcheck.cuda_target import launch_of
from refcheck.errors import UsageError
from refcheck.plan.arguments import Arguments, place_of
from refcheck.plan.launcher import Launcher
from refcheck.triton_kernels import triton_function

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def function_of(kernel: Any) -> Any:
    """The Python function that holds the kernel's code, if there is one."""
    if launch := launch_of(kernel):
        return launch.function
    return triton_function(kernel) or inspect.unwrap(getattr(kernel, "func", kernel))


def _signature(kernel: Any) -> inspect.Signature | None:
    launch = launch_of(kernel)
    kernel = kernel.function if isinstance(kernel, Launcher) else kernel
    try:
        return inspect.signature(launch.function if launch else kernel, follow_wrapped=False)
    except (TypeError, ValueError):
        return None


def require_fit(kernel: Any, arguments: Arguments) -> None:
    """Too few or too many inputs are the caller's mistake, not a crash of the kernel."""
    signature = _signature(kernel)
    try:
        if signature is not None and (launch_of(kernel) or not hasattr(kernel, "__signature__")):
            signature.bind(*arguments.inputs, **arguments.kwargs)
    except TypeError as error:
        raise UsageError(
            f"inputs do not fit the kernel's parameters {signature}: {error}; "
            "give every argument, each output as refcheck.out(shape, dtype)"
        ) from None


def argument_names(kernel: Any, arguments: Arguments) -> list[str]:
    signature = _signature(triton_function(kernel) or inspect.unwrap(kernel))
    parameters = signature.parameters.values() if signature else ()
    positional = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
    names = []
    for array in arguments.arrays:
        key, rest = array.path[0], array.path[1:]
        if isinstance(key, int) and key >= len(positional):
            names.append(place_of(array.path))
        else:
            names.append(label(positional[key] if isinstance(key, int) else str(key), rest))
    return names


def kernel_name(kernel: Any) -> str:
    function = function_of(kernel)
    name = str(getattr(function, "__name__", type(function).__name__))
    return "the kernel" if name == "<lambda>" else name
