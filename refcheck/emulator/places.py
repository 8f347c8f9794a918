"""Lines of host code."""

import contextlib
import os
import sys
from collections.abc import Callable

# A file and a line.
Place = tuple[str | None, int | None]
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__


def calling_line() -> Place:
    """The innermost line of Python outside refcheck, and outside the libraries that it calls."""
    frame = sys._getframe(1)
    while frame.f_back:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_library = package in ("numba", "numpy", "torch", "triton")
        if not is_library and not frame.f_code.co_filename.startswith((*_OWN, "<redirected>")):
            break
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def python_line() -> Callable[[], Place]:
    """Gives, whenever it is asked, the line that is calling now."""
    place = calling_line()
    return lambda: place


def at_place(place: Place, beside: Place | None = None) -> str:
    """With a space in front, if the line is known."""
    file, line = place
    is_elsewhere = file and beside and beside[0] != file
    return f" at line {line}" * bool(line) + f" of {file}" * bool(line and is_elsewhere)
