"""What the front end notes about the source, for the rewriting and the reports."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

Space = Literal["shared", "local"]


class Origin(NamedTuple):
    """The statement behind an LLVM instruction. Numba's own library code has no file."""

    file: str | None = None
    line: int | None = None
    is_tested: bool = False  # Its value decides a branch.
    variable: str | None = None
    counts: bool = False  # It only steps through a range or a tuple, touching no array.


@dataclass(frozen=True, eq=False)
class Declaration:
    """One `cuda.shared.array` or `cuda.local.array`. Dynamic shared memory has no shape."""

    space: Space
    name: str | None
    shape: tuple[int, ...] | None
    itemsize: int
    alignment: int
    origin: Origin

    @property
    def size(self) -> int:
        return math.prod(self.shape or (0,)) * self.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        shape = self.shape or (0,)
        return tuple(math.prod(shape[n + 1 :]) * self.itemsize for n in range(len(shape)))


@dataclass(frozen=True, eq=False)
class Captured:
    """An array from outside the kernel: a constant's copy, or a device array."""

    name: str | None
    array: np.ndarray
    is_constant: bool


def exceptions_of(module: Any) -> dict[int, Any]:
    """What a lowered function raises, by the status that it returns."""
    return getattr(module, "refcheck_exceptions", {})


def origin_of(instruction: Any) -> Origin:
    return getattr(instruction, "refcheck_origin", Origin())
