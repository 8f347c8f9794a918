"""Kernels that packages register, through entry points in the group `refcheck.kernels`."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from refcheck.errors import UsageError
from refcheck.plan.expectation import Strategies

if TYPE_CHECKING:
    import argparse

    import numpy as np

GROUP = "refcheck.kernels"


@dataclass(frozen=True)
class Case:
    """`inputs(rng)` makes the `inputs` of `validate`. A `large` case runs only on a GPU."""

    name: str
    inputs: Callable[["np.random.Generator"], Sequence[Any]]
    _: KW_ONLY
    strategy: Strategies = None
    large: bool = False


@dataclass(frozen=True)
class Workload:
    """What `refcheck bench` times. The fields that `Problem.benchmark` has go to it.

    `target` is how many times as fast as the baseline the kernel should be.
    """

    name: str
    inputs: Callable[["np.random.Generator"], Sequence[Any]]
    _: KW_ONLY
    strategy: Strategies = None
    bytes: int | None = None
    flops: int | None = None
    baseline: Any = None
    baseline_name: str | None = None
    target: float | None = None
    rescale: bool = True


@dataclass(frozen=True, kw_only=True)
class Command:
    """`refcheck NAME`. `run` returns the exit code, or raises UsageError for an exit with 2."""

    name: str
    summary: str
    add_arguments: Callable[["argparse.ArgumentParser"], None]
    run: Callable[["argparse.Namespace"], int]


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """An operation: `kernel` and `reference` as `validate` takes them, and its cases."""

    name: str
    kernel: Any
    reference: Callable[..., Any]
    cases: Sequence[Case]
    summary: str = ""
    commands: Sequence[Command] = ()
    workloads: Sequence[Workload] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "cases", tuple(self.cases))
        if not self.cases or not all(isinstance(case, Case) for case in self.cases):
            raise UsageError(f"the plugin {self.name} needs cases, each a refcheck.Case")
        object.__setattr__(self, "workloads", tuple(self.workloads))
        if not all(isinstance(workload, Workload) for workload in self.workloads):
            raise UsageError(f"each workload of the plugin {self.name} must be a refcheck.Workload")


@dataclass(frozen=True)
class Registry:
    plugins: dict[str, Plugin]
    # The name of each entry point that could not be loaded, and why.
    broken: list[tuple[str, str]]


def load_registry() -> Registry:
    registry = Registry({}, [])
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: (entry.name, entry.value)):
        try:
            loaded = entry.load()
            for plugin in loaded if isinstance(loaded, tuple | list) else [loaded]:
                if not isinstance(plugin, Plugin):
                    raise TypeError(f"it is {type(plugin).__name__}, not a refcheck.Plugin")
                if registry.plugins.setdefault(plugin.name, plugin) is not plugin:
                    raise ValueError(f"another plugin has the name {plugin.name}")
        except (Exception, SystemExit) as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())
            registry.broken.append((entry.name, f"{entry.value} could not be loaded: {reason}"))
    return registry


def find_kernel(name: str) -> Any:
    """The kernel of the plugin with this name, or for `module:name`, that object."""
    if ":" not in name:
        registry = load_registry()
        if name in registry.plugins:
            return registry.plugins[name].kernel
        known = f"give module:name, or one of {', '.join(registry.plugins)}"
        raise UsageError(f"no kernel is named {name!r}: {dict(registry.broken).get(name, known)}")
    try:
        found = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        reason = f"{type(error).__name__}: {error}"
        raise UsageError(f"the kernel {name} could not be loaded: {reason}") from error
    if isinstance(found, Plugin):
        return found.kernel
    if not callable(found):
        raise UsageError(f"the kernel {name} is {type(found).__name__}, which cannot be called")
    return found
