"""The rules of other harnesses. As there, `expected` is first rounded to the output's type."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from refcheck.dtypes import DType, as_dtype, kind_of, part_type
from refcheck.errors import UsageError
from refcheck.strategies.pair import Pair, Strategy, Verdict
from refcheck.strategies.rules import RMS, Exact, Pointwise, default_for
from refcheck.strategies.tolerance import Tolerance

__all__ = ["local_attention", "miopen", "tensile", "torch"]

_Value = TypeVar("_Value")

_TENSILE = {
    "float16": 0.01,
    "bfloat16": 0.1,
    "float8_e4m3fnuz": 0.125,
    "float8_e4m3fn": 0.125,
    "float8_e5m2fnuz": 0.25,
    "float8_e5m2": 0.25,
    "float32": 1e-4,
    "float64": 1e-12,
}
_MIOPEN = {"float32": 1.5e-6, "float16": 8.2e-3, "bfloat16": 6.56e-2}


def _look_up(table: Mapping[str, _Value], dtype: DType, preset: str) -> _Value:
    if dtype.name not in table:
        raise UsageError(f"presets.{preset} has no rule for {dtype.name}, only {', '.join(table)}")
    return table[dtype.name]


@dataclass(frozen=True)
class Tensile:
    """Passes when `abs(a - b) / (abs(a) + abs(b) + 1) < threshold`, complex numbers by part."""

    threshold: float

    def judge(self, pair: Pair) -> Verdict:
        return pair.measure(
            Tolerance(
                rtol=self.threshold,
                atol=self.threshold,
                actual_rtol=self.threshold,
                strict=True,
                by_part=True,
                round_expected=True,
                saturate=pair.dtype.itemsize == 1,
            )
        )


def torch(dtype: Any) -> Pointwise:
    """The defaults of `torch.testing.assert_close` for an output of this type."""
    if kind_of(as_dtype(dtype)) is None:
        raise UsageError(f"presets.torch has no rule for {dtype!r}, which holds no numbers")
    return replace(default_for(as_dtype(dtype)), round_expected=True)


def tensile(dtype: Any) -> Strategy:
    """The rule of Tensile's reference validator for a result D of this type."""
    dtype = as_dtype(dtype)
    if kind_of(dtype) in ("bool", "integer"):
        return Exact()
    return Tensile(_look_up(_TENSILE, part_type(dtype), "tensile"))


def miopen(dtype: Any) -> RMS:
    """The rule of MIOpenDriver's `reducecalculation` for an output of this type."""
    return RMS(_look_up(_MIOPEN, as_dtype(dtype), "miopen"), round_expected=True)


def local_attention() -> Pointwise:
    """Fails an element when `abs(got - want) / (abs(want) + 1e-6) > 0.1`."""
    return Pointwise(rtol=0.1, atol=1e-7, round_expected=True)
