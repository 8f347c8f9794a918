"""Runs one launch on the emulator, with its arrays tracked under the kernel's names."""

import inspect
import linecache
from typing import NamedTuple

import numpy as np
import pytest

from refcheck.emulator import Session
from refcheck.gpu.numba_target import finish_loading, has_numba_cuda, launch_of

finish_loading()

FULL = 0xFFFFFFFF
needs_numba_cuda = pytest.mark.skipif(not has_numba_cuda(), reason="needs numba-cuda")


class Out(NamedTuple):
    """An array that nothing has written."""

    shape: object
    dtype: object = "f4"


def run(kernel, *inputs):
    """Returns the session, with the arguments as `args` and the last of them as `out`."""
    launch = launch_of(kernel)
    session = Session()
    session.args = [np.full(a.shape, 77, a.dtype) if isinstance(a, Out) else a for a in inputs]
    names = inspect.signature(launch.function).parameters
    for name, given, array in zip(names, inputs, session.args, strict=False):
        if isinstance(array, np.ndarray):
            session.track(name, array, written=not isinstance(given, Out))
    session.launch(launch, tuple(session.args))
    session.out = session.args[-1] if inputs else None
    return session


def clean(kernel, *inputs):
    """The last argument, after a launch that must give no finding and no warning."""
    session = run(kernel, *inputs)
    assert session.findings == [], session.findings
    assert session.warnings == [], session.warnings
    return session.out


def fault(kind, kernel, *inputs):
    """The first finding of a launch that must give only findings of this kind."""
    findings = run(kernel, *inputs).findings
    assert {finding.kind for finding in findings} == {kind}, findings
    return findings[0]


def warning(kernel, *inputs):
    """The one warning of a launch that must give no finding."""
    session = run(kernel, *inputs)
    assert session.findings == [], session.findings
    (message,) = session.warnings
    return message


def source(where):
    """The line of source that a finding or an access points at."""
    return linecache.getline(where.file, where.line).strip()


def ramp(*shape, dtype="f4"):
    return np.arange(np.prod(shape)).astype(dtype).reshape(shape)
