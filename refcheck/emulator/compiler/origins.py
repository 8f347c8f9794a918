"""What the front end notes about the source, for the rewriting and the reports."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

Space = Literal["shared", "local"]


class Usage(NamedTuple):
    """What becomes of the value of a statement."""

    used: bool = True
    tested: bool = False  # It decides a branch, or is handed to a compare-and-swap.
    equated: bool = False  # It takes part in `==` or `!=`.


class Origin(NamedTuple):
    """The statement behind an LLVM instruction. Numba's own library code has no file."""

    file: str | None = None
    line: int | None = None
    usage: Usage = Usage()
    variable: str | None = None
    counts: bool = False  # It only steps through a range or a tuple, touching no array.
    loop_end: int = 0  # The last line of the outermost loop around it.


@dataclass(frozen=True, eq=False)
class Declaration:
    """One `cuda.shared.array` or `cuda.local.array`. Dynamic shared memory has no shape."""

    space: Space
    name: str | None
    shape: tuple[int, ...] | None
    itemsize: int
    origin: Origin

    @property
    def strides(self) -> tuple[int, ...]:
        shape = self.shape or (0,)
        return tuple(math.prod(shape[n + 1 :]) * self.itemsize for n in range(len(shape)))


@dataclass
class ModuleFacts:
    """What a lowered function needs besides its LLVM IR."""

    constants: list[tuple[str | None, np.ndarray]] = field(default_factory=list)
    device_arrays: list[Any] = field(default_factory=list)
    exceptions: dict[int, Any] = field(default_factory=dict)


def facts_of(module: Any) -> ModuleFacts:
    return vars(module).setdefault("refcheck_facts", ModuleFacts())


def origin_of(instruction: Any) -> Origin:
    return getattr(instruction, "refcheck_origin", Origin())
