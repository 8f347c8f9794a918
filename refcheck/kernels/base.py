"""What every kind of kernel provides, and how its errors become findings."""

import contextlib
import inspect
import os
import re
import site
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

from refcheck.arrays.reading import label
from refcheck.arrays.view import View
from refcheck.emulator import Session
from refcheck.errors import UsageError
from refcheck.findings import Finding, FindingError
from refcheck.gpu.numba_target import is_compile_error, is_driver_error
from refcheck.plan.arguments import Argument, Arguments, place_of
from refcheck.precision import Switch

Inputs = tuple[Any, ...]
Keywords = dict[str, Any]
# A function and its arguments, as `__reduce__` returns them.
Recipe = tuple[Callable[..., Any], tuple[Any, ...]]

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_LONGEST_MESSAGE = 600
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*m")
_LOCATION = re.compile(r'File "([^"]+)", line (\d+)')
_NO_LOCATION = ("unknown location", "0")


class Pausable(Protocol):
    """The clock of a `timeout`. Pauses nest."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...


class Kernel:
    """A kernel, ready to launch. A subclass overrides what differs for its kind."""

    # Whether it gets arrays on the backend's device, wherever the inputs are.
    takes_device_arrays = False
    # Whether a launch runs the user's Python, which may keep state or work out of sight.
    has_host_code = True
    # Whether it is native code that a crash may end, which on a GPU only a worker contains.
    can_end_process = False

    def __init__(self, given: Any, function: Any = None) -> None:
        self.given = given
        # The Python function that holds its code, if there is one.
        self.function = function
        name = str(getattr(function, "__name__", type(function).__name__))
        self.name = "the kernel" if name == "<lambda>" else name

    def __reduce__(self) -> Recipe:
        return type(self), (self.given,)

    @classmethod
    def accepts(cls, given: object) -> bool:
        """Whether this is a kernel of this kind. It must not import the kind's library."""
        raise NotImplementedError

    @property
    def file(self) -> str | None:
        return getattr(getattr(self.function, "__code__", None), "co_filename", None)

    @property
    def runs_on_emulator(self) -> bool:
        return False

    def signature(self) -> inspect.Signature | None:
        return signature_of(self.function)

    def argument_names(self, arguments: Arguments) -> list[str]:
        """Each array by the name of its parameter."""
        signature = self.signature()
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

    def require_fit(self, arguments: Arguments) -> None:
        """Raises UsageError for arguments that it cannot take: that is no crash of the kernel."""

    def require_inner_fit(self, arguments: Arguments) -> None:
        """Asked only after a TypeError, of what a decorator wraps: that may add arguments."""

    def switches(self, arguments: Arguments) -> tuple[Switch, ...]:
        """The lower precisions that the caller chose for the libraries that it may use."""
        return ()

    @property
    def launches_triton(self) -> bool:
        """If so, it takes CUDA tensors on a GPU and CPU tensors on the emulator."""
        return False

    def wrap(self, argument: Argument, view: View, within: View) -> Any:
        """An array as the kernel gets it. `within` is the memory around it."""
        return argument.library.wrap(view, within)

    def compile(self, inputs: Inputs, kwargs: Keywords) -> None:
        """Do ahead what a `timeout` does not count. An error here is left for the launch."""

    def launch(self, inputs: Inputs, kwargs: Keywords) -> Any:
        return self.given(*inputs, **kwargs)

    @contextlib.contextmanager
    def emulated(self, session: Session) -> Iterator[Callable[[Inputs, Keywords], Any]]:
        """Gives a `launch` that runs on the emulator."""
        with session.hosting():
            yield self.launch

    def finding_for(self, error: BaseException) -> Finding:
        """What a launch raised, as a finding."""
        if isinstance(error, FindingError):
            return error.finding
        gist = gist_of(error)
        frames = traceback.extract_tb(error.__traceback__)
        file, line = self.locate([(frame.filename, frame.lineno) for frame in reversed(frames)])
        if is_compile_error(error):
            if places := [at for at in _LOCATION.findall(str(error)) if at != _NO_LOCATION]:
                file, line = places[0][0] if self.has_host_code else self.file, int(places[0][1])
            message = f"the compiler refused the kernel: {gist}"
            return Finding("compile", message, file=file, line=line)
        if is_driver_error(error):
            return Finding("launch", f"the device refused a call: {gist}", file=file, line=line)
        message = f"the kernel raised {type(error).__name__}: {gist}".removesuffix(": ")
        return Finding("crash", message, file=file, line=line)

    def locate(self, stack: Sequence[tuple[str, int | None]]) -> tuple[str | None, int | None]:
        """The file and line to blame, from a stack that starts at its innermost frame."""
        file = self.file
        own = [place for place in stack if place[0] == file]
        if own and not is_installed(own[0][0]):
            return own[0]
        # A library's container or wrapper, as `nn.Sequential`, stands before the user's code.
        users = [place for place in stack if _is_users(place[0])]
        return next(iter(users + own), (None, None))

    # Host code may launch kernels of any kind, so these are asked of every kind.

    @classmethod
    def needs_gpu(cls, error: BaseException) -> bool:
        """Whether this is how the kind's library fails where there is no GPU."""
        return False

    @classmethod
    def pausing_compiles(cls, clock: Pausable) -> AbstractContextManager[object]:
        """In the block, the kind's compiler stops the clock while it works."""
        return contextlib.nullcontext()

    @classmethod
    def reset_device(cls) -> None:
        """Before each run on a GPU: undo what launches of this kind left in their modules."""

    @classmethod
    def has_used_device(cls) -> bool:
        """Whether a kernel of this kind ran on a GPU since then, where no array shows it."""
        return False

    @classmethod
    def reduce(cls, value: object) -> Recipe | None:
        """How to pickle an object of the kind's library that would not reach a worker whole."""
        return None


def signature_of(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return None


def require_binding(signature: inspect.Signature | None, arguments: Arguments) -> None:
    try:
        if signature is not None:
            signature.bind(*arguments.inputs, **arguments.kwargs)
    except TypeError as error:
        raise UsageError(
            f"inputs do not fit the kernel's parameters {signature}: {error}; "
            "give every argument, each output as refcheck.out(shape, dtype)"
        ) from None


def gist_of(error: BaseException) -> str:
    """Compiler errors run to pages; their first lines name the cause."""
    lines = [line.strip() for line in _TERMINAL_CODES.sub("", str(error)).splitlines()]
    text = " ".join(line for line in lines if line and not line.startswith("Failed in "))
    text = _LOCATION.split(text)[0].strip() or text
    return text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + "..."


def modules_of(error: BaseException) -> list[str]:
    """Those that an error passed through, ending with the one that raised it."""
    frames = traceback.walk_tb(error.__traceback__)
    return [str(frame.f_globals.get("__name__")) for frame, _ in frames]


@cache
def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in folders)


def is_installed(file: str) -> bool:
    return file.startswith(_installed_folders())


def _is_users(file: str) -> bool:
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    return not (is_installed(file) or file.startswith((package, "<")))
