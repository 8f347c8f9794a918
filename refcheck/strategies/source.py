"""The reference behind an expected result, and the run behind an output."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from refcheck.arrays.view import View
from refcheck.dtypes import DType
from refcheck.precision import Switch

# Calls a reference with its arguments, in some way of its own.
Tracer = Callable[[Callable[..., Any], tuple[Any, ...]], Any]


@dataclass(frozen=True, eq=False)
class Source:
    # `arguments(widen)` makes fresh, private copies of what the reference takes, as tensors
    # on their device or as NumPy arrays. With False they keep the types that the kernel sees.
    # Arrays may be nested in tuples, lists and dicts.
    arguments: Callable[[bool], tuple[Any, ...]]
    # `call(arguments, tracer, widen)` runs the reference, and returns one array for each output.
    # It raises UsageError if the reference raises.
    call: Callable[[tuple[Any, ...], Tracer | None, bool], list[Any]]
    # What that gave the first time. Not to be changed.
    results: list[Any]
    widen: bool
    # The layouts of the arrays that the kernel reads, a module's weights among them.
    given: list[View]
    # Lasts as long as the problem, so that what is derived serves every kernel.
    memo: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Run:
    """What the outputs of one kernel have in common."""

    dtypes: tuple[DType, ...] = ()
    # Whether the caller gave those types, and not the kernel.
    is_marked: bool = True
    switches: tuple[Switch, ...] = ()
    # Whether the expected values are those of another run of the same kernel.
    is_between_runs: bool = False
    # The calls of the reference that their verdicts rest on, by purpose.
    spent: dict[Hashable, int] = field(default_factory=dict)
