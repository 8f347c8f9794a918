"""A Triton kernel with its grid, `k[grid]`. Importing this module does not load Triton."""

import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

from refcheck.arrays.reading import NUMPY, TORCH
from refcheck.arrays.view import View
from refcheck.emulator.triton.run import TF32_DOT
from refcheck.errors import UsageError
from refcheck.findings import Finding
from refcheck.kernels.base import (
    Inputs,
    Kernel,
    Keywords,
    Pausable,
    Recipe,
    gist_of,
    is_installed,
    modules_of,
)
from refcheck.plan.arguments import Argument

_JIT, _COMPILER = "triton.runtime.jit", "triton.backends.nvidia.compiler"
_JIT_OPTIONS = (
    *("do_not_specialize", "do_not_specialize_on_alignment"),
    *("debug", "noinline", "launch_metadata"),
)
# By the name and the driver's handle of a compiled kernel.
_has_tf32_dot: dict[tuple[str, int], bool] = {}


def _is_a(value: object, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(_JIT), name, ()))


def _parts(given: Any) -> dict[str, Any]:
    """`k[grid]` is a closure over `self` and `grid`. Anything else has no parts."""
    if getattr(given, "__module__", None) != _JIT or not getattr(given, "__closure__", None):
        return {}
    values = (cell.cell_contents for cell in given.__closure__)
    return dict(zip(given.__code__.co_freevars, values, strict=True))


def _kinds_of(kind: Any) -> list[type]:
    return [kind, *(each for inner in kind.__subclasses__() for each in _kinds_of(inner))]


def _instances(kinds: tuple[type, ...]) -> Iterator[Any]:
    return (each for each in gc.get_referrers(*kinds) if type(each) in kinds)


def is_in_use() -> bool:
    """Whether a kernel exists that is not Triton's or PyTorch's own. PyTorch imports Triton too."""
    if (jit := sys.modules.get(_JIT)) is None:
        return False
    kinds = tuple(_kinds_of(jit.KernelInterface))
    # Triton keeps no list of its kernels, but each one refers to its class.
    return _has_users_kernel(kinds, sum(map(sys.getrefcount, kinds)))


@lru_cache(maxsize=1)
def _has_users_kernel(kinds: tuple[type, ...], references: int) -> bool:
    kernels = _instances(kinds)
    modules = (getattr(getattr(each, "fn", None), "__module__", "triton") for each in kernels)
    return any(str(module).partition(".")[0] not in ("triton", "torch") for module in modules)


def _runtime_knobs() -> Any:
    """None unless Triton is loaded, and is recent enough to chain its hooks."""
    runtime = getattr(sys.modules.get("triton.knobs"), "runtime", None)
    return runtime if hasattr(getattr(runtime, "launch_enter_hook", None), "add") else None


def _place_in_kernel(error: Any) -> tuple[str | None, int | None]:
    """The error has only the text of its function, and a line in that."""
    kinds = tuple(_kinds_of(sys.modules[_JIT].JITFunction))
    for function in _instances(kinds):
        file = function.fn.__code__.co_filename
        if function.src is error.src and hasattr(error.node, "lineno") and not is_installed(file):
            head = next(n for n, s in enumerate(function.raw_src) if s.lstrip().startswith("def "))
            return file, function.starting_line_number + head + error.node.lineno - 1
    return None, None


def refusal_in(error: BaseException) -> Finding | None:
    """The finding, if Triton refused to compile or to load a kernel."""
    if (triton := sys.modules.get("triton")) is None:
        return None
    if isinstance(error, triton.OutOfResources):
        return Finding("launch", f"the device refused the kernel: {gist_of(error)}")
    if not isinstance(error, triton.CompilationError) and _COMPILER not in modules_of(error):
        return None
    # There is one error for each call on the way to the cause.
    file, line, cause = None, None, error
    while isinstance(cause, triton.CompilationError):
        if (place := _place_in_kernel(cause))[0]:
            file, line = place
        if cause.__cause__ is None:
            break
        cause = cause.__cause__
    gist = getattr(cause, "error_message", None) or gist_of(cause)
    return Finding("compile", f"the compiler refused the kernel: {gist}", file=file, line=line)


class TritonKernel(Kernel):
    """Plain, autotuned or Gluon. Its launch is host code: a grid or a heuristic may be Python."""

    def __init__(self, given: Any) -> None:
        if _is_a(given, "KernelInterface"):
            raise UsageError("the Triton kernel has no grid; give kernel[grid]")
        function = _parts(given)["self"]
        while _is_a(function, "KernelInterface"):
            function = function.fn
        super().__init__(given, function)

    @classmethod
    def accepts(cls, given: object) -> bool:
        return _is_a(_parts(given).get("self", given), "KernelInterface")

    @property
    def runs_on_emulator(self) -> bool:
        return True

    @property
    def launches_triton(self) -> bool:
        return True

    def wrap(self, argument: Argument, view: View, within: View) -> Any:
        """Triton takes no NumPy array, which is also what an `out` is when there is no input."""
        return (TORCH if argument.library is NUMPY else argument.library).wrap(view, within)

    def compile(self, inputs: Inputs, kwargs: Keywords) -> None:
        parts = _parts(self.given)
        # An autotuner compiles between launches, which must be timed.
        if _is_a(parts["self"], "JITFunction"):
            parts["self"].run(*inputs, grid=parts["grid"], warmup=True, **kwargs)._init_handles()

    def finding_for(self, error: BaseException) -> Finding:
        return refusal_in(error) or super().finding_for(error)

    @classmethod
    def needs_gpu(cls, error: BaseException) -> bool:
        return modules_of(error)[-1] == "triton.runtime.driver"

    @classmethod
    @contextlib.contextmanager
    def pausing_compiles(cls, clock: Pausable) -> Iterator[None]:
        """From a miss in the kernel's cache to the next launch, which builds its launcher too."""
        knobs, owner = _runtime_knobs(), getattr(sys.modules.get(_JIT), "JITFunction", None)
        if knobs is None or owner is None or not hasattr(owner, "_do_compile"):
            yield
            return
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            # Triton's driver builds a C module of its own when it is first used.
            with contextlib.suppress(Exception):
                sys.modules["triton.runtime"].driver.active.get_current_target()
        # Not `jit_cache_hook`: Triton writes the constants as JSON for it, and fails on a function.
        # A clock runs only in a worker, so the caller's own Triton is never changed.
        do_compile, is_paused = owner._do_compile, False

        def paused_compile(*given: Any, **named: Any) -> Any:
            nonlocal is_paused
            if not is_paused:
                clock.pause()
            is_paused = True
            return do_compile(*given, **named)

        def before_launch(metadata: object = None) -> None:
            nonlocal is_paused
            if is_paused:
                clock.resume()
            is_paused = False

        owner._do_compile = paused_compile
        knobs.launch_enter_hook.add(before_launch)
        try:
            yield
        finally:
            owner._do_compile = do_compile
            knobs.launch_enter_hook.remove(before_launch)
            before_launch()

    @classmethod
    def reduce(cls, value: Any) -> Recipe | None:
        kind: Any = type(value)
        # Without the compiled code, and the lock that guards it.
        if _is_a(value, "JITFunction"):
            options = {name: getattr(value, name) for name in _JIT_OPTIONS if hasattr(value, name)}
            return partial(kind, **options), (value.fn,)
        return (kind, (value.fn,)) if _is_a(value, "ConstexprFunction") else None


@contextlib.contextmanager
def watching_tf32() -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether this thread launched a kernel with a TF32 `tl.dot`."""
    knobs, thread = _runtime_knobs(), threading.get_ident()
    launched: set[tuple[str, int]] = set()

    def note(metadata: Any) -> None:
        # Autograd runs a backward pass on a thread of its own, which Python did not start.
        is_pythons = not isinstance(threading.current_thread(), threading._DummyThread)
        if threading.get_ident() == thread or not is_pythons:
            launched.add((metadata.data["name"], metadata.data["function"]))

    def any_tf32() -> bool:
        compiler = sys.modules.get("triton.compiler.compiler")
        if compiler and (knobs is None or launched - _has_tf32_dot.keys()):
            # The hook gets only the handle, and Triton keeps no list of its compiled kernels.
            for kernel in _instances((compiler.CompiledKernel,)):
                # If the block itself imported Triton, it had no hook, and all kernels are its own.
                if (key := (kernel.name, kernel.function)) in launched or knobs is None:
                    launched.add(key)
                    _has_tf32_dot[key] = bool(TF32_DOT.search(kernel.asm.get("ttir", "")))
        return any(_has_tf32_dot.get(key) for key in launched)

    with contextlib.ExitStack() as stack:
        if knobs is not None:
            knobs.launch_enter_hook.add(note)
            stack.callback(knobs.launch_enter_hook.remove, note)
        yield any_tf32
