"""Helpers for pytest. The other modules are what `refcheck_pytest` loads when needed."""

import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import numpy as np
from typing_extensions import Unpack

from refcheck.errors import UsageError
from refcheck.options import Options
from refcheck.plugins import GROUP, Case, Plugin, load_registry
from refcheck.validation import validate

__all__ = ["case_tests"]


def _chosen(wanted: Sequence[str | Plugin]) -> tuple[list[Plugin], list[tuple[str, str]]]:
    """The plugins, and the name and fault of each wanted one that could not be loaded."""
    for each in wanted:
        if not isinstance(each, str | Plugin):
            raise UsageError(
                f"case_tests got {type(each).__name__}; give names or refcheck.Plugin objects, "
                "each as its own argument"
            )
    plugins = [each for each in wanted if isinstance(each, Plugin)]
    names = list(dict.fromkeys(each for each in wanted if isinstance(each, str)))
    if plugins and not names:
        return plugins, []
    registry = load_registry()
    known = [*registry.plugins, *(name for name, _ in registry.broken)]
    if not known:
        raise UsageError(
            f"no kernel is registered in the entry point group {GROUP}; install the package "
            "that has one, or give case_tests a refcheck.Plugin"
        )
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f"no kernel is named {unknown[0]!r}; there are: {', '.join(known)}")
    names = names or known
    plugins += [plugin for name, plugin in registry.plugins.items() if name in names]
    return plugins, [(name, fault) for name, fault in registry.broken if name in names]


def case_tests(*plugins: str | Plugin, **options: Unpack[Options]) -> Callable[..., None]:
    """A pytest test for each case: `test_kernels = case_tests()`.

    Args:
        plugins: Names of registered plugins, or Plugin objects. With none, all that are registered.
        options: Those of `validate`. A large case always runs on the GPU, and needs one.
    """
    import pytest

    chosen, broken = _chosen(plugins)
    parameters = [
        pytest.param(f"the plugin {name} is broken: {fault}", id=name) for name, fault in broken
    ]
    for plugin in chosen:
        for case in plugin.cases:
            marks = [pytest.mark.refcheck_gpu] if case.large else []
            name = f"{plugin.name}-{case.name}"
            parameters.append(pytest.param((plugin, case), id=name, marks=marks))

    def test(refcheck_case: str | tuple[Plugin, Case]) -> None:
        __tracebackhide__ = True
        if isinstance(refcheck_case, str):
            raise UsageError(refcheck_case)
        plugin, case = refcheck_case
        settings: Options = {"strategy": case.strategy, **options}
        if case.large:
            settings["device"] = "cuda"
        validate(plugin.kernel, plugin.reference, case.inputs(np.random.default_rng(0)), **settings)

    # pytest then places the tests at the caller's line.
    caller = sys._getframe(1)
    code = caller.f_code.replace(co_firstlineno=caller.f_lineno)
    vars(test)["place_as"] = SimpleNamespace(__code__=code)
    return pytest.mark.parametrize("refcheck_case", parameters)(test)
