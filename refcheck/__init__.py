"""Tell whether a GPU kernel is right: `validate(kernel, reference, inputs)`.

PYTEST_DONT_REWRITE
"""

import importlib
from typing import TYPE_CHECKING

from refcheck import fills, presets, references
from refcheck.api import assert_close, check, compare, prepare, simulate, validate
from refcheck.arrays.reading import memory_of
from refcheck.backends.base import has_gpu
from refcheck.backends.redzones import InvalidRegion
from refcheck.cpp.module import cuda_module
from refcheck.errors import UnsupportedError, UsageError, ValidationError, WeakCheckWarning
from refcheck.findings import Finding
from refcheck.gpu.numba_target import finish_loading as _finish_loading
from refcheck.kernels.callable import launcher
from refcheck.plan.arguments import bits, inout, out, scratch
from refcheck.plugins import Case, Command, Plugin, Workload, find_kernel
from refcheck.problem import Problem
from refcheck.report.data import Report
from refcheck.report.records import Hint
from refcheck.strategies.pair import Pair, Strategy, Verdict
from refcheck.strategies.rules import RMS, Exact, Pointwise, Strided, TopK, Unordered
from refcheck.timing.result import Benchmark
from refcheck.tolerance.auto import Auto
from refcheck.version import __version__

# A check needs none of these, so each is imported when it is first used.
_LAZY = {"html_page": "report.html", "load": "arrays.files", "sweep": "sweeping.sweep"}
if TYPE_CHECKING:
    from refcheck.arrays.files import load
    from refcheck.report.html import html_page
    from refcheck.sweeping.sweep import sweep
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'refcheck' has no attribute {name!r}")
        return getattr(importlib.import_module(f"refcheck.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY]


__all__ = [
    "RMS",
    "Auto",
    "Benchmark",
    "Case",
    "Command",
    "Exact",
    "Finding",
    "Hint",
    "InvalidRegion",
    "Pair",
    "Plugin",
    "Pointwise",
    "Problem",
    "Report",
    "Strategy",
    "Strided",
    "TopK",
    "Unordered",
    "UnsupportedError",
    "UsageError",
    "ValidationError",
    "Verdict",
    "WeakCheckWarning",
    "Workload",
    "__version__",
    "assert_close",
    "bits",
    "check",
    "compare",
    "cuda_module",
    "fills",
    "find_kernel",
    "has_gpu",
    "html_page",
    "inout",
    "launcher",
    "load",
    "memory_of",
    "out",
    "prepare",
    "presets",
    "references",
    "scratch",
    "simulate",
    "sweep",
    "validate",
]

_finish_loading()
