import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes  # noqa: F401 (NumPy knows its types by name only after this)
import numpy as np

from refcheck.arrays.reading import NUMBA
from refcheck.arrays.transfer import clone
from refcheck.arrays.view import View

ROOT = Path(__file__).parents[1]

# The first line of a script that makes any NumPy look like 2.5 to numba-cuda.
DROP_ROW_STACK = (
    "import numba.np.arrayobj, numpy as np; vars(np).pop('row_stack', None); "
    "np.__all__ = [name for name in np.__all__ if name != 'row_stack']"
)


def on(device, array):
    """The array on that device, with its strides. One in foreign byte order stays on the host."""
    if device == "cpu" or not array.dtype.isnative:
        return array
    return NUMBA.wrap(clone(View.of(array), 0))


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


def kinds(report):
    return {finding.kind for finding in report.findings}


def finding(report, kind):
    (found,) = [finding for finding in report.findings if finding.kind == kind]
    return found


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def beyond(array, offset):
    """The element `offset` places from an array's first, as a C kernel could reach it."""
    return View.of(array).moved(View.of(array), offset * array.itemsize).repeated((1,)).numpy()


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        timeout=300,
        check=False,
    )


def run_script(source, **environment):
    """What a script prints in a fresh process. It must succeed."""
    result = python("-c", textwrap.dedent(source), **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
