"""The options of `Problem.benchmark`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from refcheck.errors import UsageError
from refcheck.kernels import adapt


@dataclass(frozen=True)
class Request:
    baseline: Any
    baseline_name: str | None
    bytes: float | None
    flops: float | None
    runs: int | None
    warmups: int | None
    cold: bool
    rescale: bool

    def __post_init__(self) -> None:
        for name, least in (("runs", 1), ("warmups", 0)):
            count = getattr(self, name)
            if count is not None and not (isinstance(count, Integral) and int(count) >= least):
                raise UsageError(f"{name}={count!r} must be a whole number, {least} or more")
        for name in ("bytes", "flops"):
            amount = getattr(self, name)
            if amount is None:
                continue
            if not (isinstance(amount, Real) and 0 <= float(amount) < math.inf):
                raise UsageError(f"{name}={amount!r} must be the number for one call, 0 or more")
            # NumPy's numbers are no JSON.
            plain = int(amount) if isinstance(amount, Integral) else float(amount)
            object.__setattr__(self, name, plain)
        if self.baseline is not None:
            if not callable(self.baseline):
                kind = type(self.baseline).__name__
                raise UsageError(f"baseline is {kind}; give a kernel or a function to time")
            adapt(self.baseline)


def refuse_options(unknown: Iterable[str]) -> None:
    for name in unknown:
        known = ", ".join(field.name for field in fields(Request))
        raise UsageError(
            f"{name} is not an option of benchmark, which has {known}; "
            "those of validate go to prepare"
        )
