"""Run any Numba CUDA code on the emulator."""

import contextlib
import warnings
from collections.abc import Iterator

from refcheck import emulator
from refcheck.errors import ValidationError
from refcheck.report.data import Report


def _raise_findings(session: emulator.Session) -> None:
    __tracebackhide__ = True
    # Cleared, so that code which catches the error can go on to its next launch.
    findings, session.findings = tuple(session.findings), []
    raise ValidationError(Report(findings, (), (), "cpu", "the kernel", "on the emulator"))


@contextlib.contextmanager
def simulate() -> Iterator[None]:
    """Inside the block, Numba CUDA kernels and host calls run on the emulator.

    A launch with a fault, such as a race, raises ValidationError. The emulator's warnings are
    issued when the block ends.
    """
    session = emulator.Session(_raise_findings)
    try:
        with session.hosting():
            yield
    finally:
        for message in session.warnings:
            warnings.warn(message, RuntimeWarning, stacklevel=3)
