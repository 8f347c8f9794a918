"""What refcheck knows of Triton's objects. Importing this module does not load Triton."""

import contextlib
import gc
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

# Triton marks every dot so by default, but only float32 operands lose bits.
_TF32_DOT = re.compile(r"tt\.dot .*inputPrecision = tf32\b.*xf32> \*")
# By the name and the driver's handle of a compiled kernel.
_has_tf32_dot: dict[tuple[str, int], bool] = {}


def is_triton_kernel(value: object) -> bool:
    """A `@triton.jit` function, tuned or not, with no grid yet."""
    return isinstance(value, getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", ()))


def triton_function(kernel: Any) -> Any:
    """The Python function behind `k[grid]`, which is a closure over `k`; None for anything else."""
    if getattr(kernel, "__module__", None) != "triton.runtime.jit":
        return None
    cells = getattr(kernel, "__closure__", None) or ()
    found: Any = next((c.cell_contents for c in cells if is_triton_kernel(c.cell_contents)), None)
    while is_triton_kernel(found):
        found = found.fn
    return found


@contextlib.contextmanager
def watching_tf32() -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether this thread launched a kernel with a TF32 `tl.dot`."""
    runtime = getattr(sys.modules.get("triton.knobs"), "runtime", None)
    hooks, thread = getattr(runtime, "launch_enter_hook", None), threading.get_ident()
    launched: set[tuple[str, int]] = set()

    def note(metadata: Any) -> None:
        # Autograd runs a backward pass on a thread of its own, which Python did not start.
        is_pythons = not isinstance(threading.current_thread(), threading._DummyThread)
        if threading.get_ident() == thread or not is_pythons:
            launched.add((metadata.data["name"], metadata.data["function"]))

    def any_tf32() -> bool:
        if launched - _has_tf32_dot.keys():
            # The hook gets only the handle, and Triton keeps no list of its compiled kernels.
            compiled = sys.modules["triton.compiler.compiler"].CompiledKernel
            for kernel in gc.get_referrers(compiled):
                if type(kernel) is compiled and (key := (kernel.name, kernel.function)) in launched:
                    _has_tf32_dot[key] = bool(_TF32_DOT.search(kernel.asm.get("ttir", "")))
        return any(_has_tf32_dot.get(key) for key in launched)

    with contextlib.ExitStack() as stack:
        if hooks is not None and hasattr(hooks, "add"):
            hooks.add(note)
            stack.callback(hooks.remove, note)
        yield any_tf32


def _jit(function: Any, options: dict[str, Any]) -> Any:
    import triton

    return triton.jit(function, **options)


def reduce_triton(value: Any) -> Any:
    """How to pickle a `@triton.jit` function without its compiled code; None for other objects."""
    if type(value).__name__ != "JITFunction" or not is_triton_kernel(value):
        return None
    names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    return _jit, (value.fn, {name: getattr(value, name) for name in names if hasattr(value, name)})
