"""Turn what a kernel raised into a finding."""

import re
import traceback
from typing import Any

from refcheck.cuda_target import is_compile_error, is_driver_error, launch_of
from refcheck.findings import Finding, Kind
from refcheck.plan.names import function_of

_LONGEST_MESSAGE = 600
_FAULTED = "the kernel faulted on the GPU"
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*m")
_LOCATION = re.compile(r'File "([^"]+)", line (\d+)')
_NO_LOCATION = ("unknown location", "0")


def _gist(error: BaseException) -> str:
    """Compiler errors run to pages; their first lines name the cause."""
    lines = [line.strip() for line in _TERMINAL_CODES.sub("", str(error)).splitlines()]
    text = " ".join(line for line in lines if line and not line.startswith("Failed in "))
    text = _LOCATION.split(text)[0].strip() or text
    return text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + "..."


def source_file(kernel: Any) -> str | None:
    return getattr(getattr(function_of(kernel), "__code__", None), "co_filename", None)


def _location(error: BaseException, kernel: Any) -> tuple[str | None, int | None]:
    file = source_file(kernel)
    places = [place for place in _LOCATION.findall(str(error)) if place != _NO_LOCATION]
    if is_compile_error(error) and places:
        return (file if launch_of(kernel) else places[0][0]), int(places[0][1])
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
    return (file, frames[-1].lineno) if frames else (None, None)


def raised(error: BaseException, kernel: Any) -> Finding:
    launch = launch_of(kernel)
    kind: Kind = "crash"
    message = f"the kernel raised {type(error).__name__}: {_gist(error)}".removesuffix(": ")
    if is_compile_error(error):
        kind, message = "compile", f"the compiler refused the kernel: {_gist(error)}"
    elif launch and (is_driver_error(error) or min(*launch.grid, *launch.block) <= 0):
        shape = f"grid {launch.grid}, block {launch.block}, {launch.shared_bytes} shared bytes"
        kind, message = "launch", f"the device refused the launch ({shape}): {_gist(error)}"
    elif is_driver_error(error):
        kind, message = "launch", f"the device refused a call: {_gist(error)}"
    file, line = _location(error, kernel)
    return Finding(kind, message, file=file, line=line)


def device_fault(error: BaseException) -> Finding:
    return Finding("crash", f"{_FAULTED} with {error}")


def is_device_fault(finding: Finding) -> bool:
    return finding.kind == "crash" and _FAULTED in finding.message
