"""The raw results of one run."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from refcheck.arrays.reading import Path
from refcheck.arrays.view import View
from refcheck.findings import Finding
from refcheck.memory.patterns import Fill
from refcheck.precision import Switch


@dataclass(eq=False)
class Outcome:
    device: Literal["cuda", "cpu"]
    # Completes "it ran ...".
    ran_on: str
    # A marked output goes by its argument's number, a returned one by its place in the result.
    # None if the kernel did not finish.
    outputs: dict[int | Path, View] | None = None
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Whether the emulator followed the accesses of the Numba kernels.
    tracked: bool = False
    # The full names of the Numba kernels that were launched.
    kernels: set[str] = field(default_factory=set)
    # The lower precisions that the caller chose for the libraries that the kernel may have used.
    switches: tuple[Switch, ...] = ()
    # Whether a repeat can show nothing that this run did not.
    is_deterministic: bool = False
    # Whether it ended in a fault of the processor or the GPU. That is then the last finding.
    faulted: bool = False


class Runner(Protocol):
    def run(self, fill: Fill) -> Outcome: ...
