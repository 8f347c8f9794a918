"""Compare arrays that are already computed."""

from dataclasses import replace
from typing import Any

from refcheck.arrays.reading import is_plain, label, leaves, looks_like_array, values_of
from refcheck.errors import UsageError, ValidationError
from refcheck.gpu import driver
from refcheck.harness import announce
from refcheck.judge.choice import Strategies, require_strategies, strategy_for_each
from refcheck.judge.structure import unmatched
from refcheck.judge.values import judge_values
from refcheck.report.data import Report
from refcheck.report.records import Device
from refcheck.strategies.pair import Pair
from refcheck.strategies.rules import Pointwise, default_for


def _like(other: Any, value: Any) -> Any:
    """A tuple of numbers is several outputs, unless it stands against one array."""
    is_one = isinstance(value, tuple) and is_plain(value)
    return list(value) if is_one and (looks_like_array(other) or isinstance(other, list)) else value


def _number(tolerance: Any) -> Any:
    """A tolerance that was computed from an array is often an array with no axes."""
    if tolerance is None:
        return 0
    return tolerance.item() if getattr(tolerance, "shape", None) == () else tolerance


def _compare(actual: Any, expected: Any, strategy: Strategies, equal_nan: bool) -> Report:
    require_strategies(strategy)
    actuals, expecteds = leaves(_like(expected, actual)), leaves(_like(actual, expected))
    for name, found in (("actual", actuals), ("expected", expecteds)):
        if not found:
            raise UsageError(f"{name} holds no array, so there is nothing to compare")
    findings = unmatched("actual", actuals, expecteds)
    strategies = strategy_for_each(strategy, [path[-1] if path else None for path in expecteds])
    outputs, warnings, device = [], [], None
    for (path, wanted), chosen in zip(expecteds.items(), strategies, strict=True):
        if path not in actuals:
            continue
        name, got = label("actual", path), actuals[path]
        pair = Pair(values_of(got, name), values_of(wanted, label("expected", path), expected=True))
        if chosen is None:
            chosen = default_for(pair.dtype)
            chosen = replace(chosen, equal_nan=True) if equal_nan else chosen
        # Python's numbers have no type of their own: 0 is as good as 0.0.
        any_kind = not (looks_like_array(got) and looks_like_array(wanted))
        judged = judge_values(name, pair, chosen, any_kind=any_kind)
        outputs.append(judged.output)
        findings += judged.findings
        warnings += judged.warnings
        for view in (pair.expected_view, pair.actual_view):
            device = device if view.device is None else view.device
    ran_on = "on the CPU" if device is None else f"on the GPU ({driver.name_of_device(device)})"
    where: Device = "cpu" if device is None else "cuda"
    return announce(Report(tuple(findings), tuple(warnings), tuple(outputs), where, ran_on=ran_on))


def compare(actual: Any, expected: Any, strategy: Strategies = None) -> Report:
    """Compare two arrays, or tuples, lists or dicts of them, where they live.

    Shapes must be equal. The default is PyTorch's tolerance for the type of `actual`, and
    integers are exact.
    """
    with driver.explaining_errors():
        return _compare(actual, expected, strategy, equal_nan=False)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
) -> Report:
    """`compare`, raising ValidationError on a failure. Of rtol and atol, one left out is 0."""
    __tracebackhide__ = True
    strategy = None
    if rtol is not None or atol is not None:
        strategy = Pointwise(rtol=_number(rtol), atol=_number(atol), equal_nan=equal_nan)
    with driver.explaining_errors():
        report = _compare(actual, expected, strategy, equal_nan)
    if not report:
        raise ValidationError(report)
    return report
