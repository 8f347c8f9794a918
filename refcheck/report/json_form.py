"""A report for a program."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from refcheck.report.records import ReportRecord

FORMAT_VERSION = 1


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: _plain(getattr(value, name)) for name in names if not name.startswith("_")}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, complex):
        return {"real": _plain(value.real), "imag": _plain(value.imag)}
    if isinstance(value, float) and not math.isfinite(value):
        # JSON has no such numbers. Python's float() and JavaScript's Number() read these words.
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


def to_json(report: ReportRecord) -> str:
    head = {"format": "refcheck-report", "version": FORMAT_VERSION, "passed": report.passed}
    document = head | _plain(report) | {"hints": _plain(report.hints)}
    for entry, output in zip(document["outputs"], report.outputs, strict=True):
        rule = output.would_pass
        entry["next_worst"] = _plain(output._explanation.next_worst)
        entry["would_pass"] = rule and {
            name: getattr(rule, name) for name in ("rtol", "atol", "equal_nan")
        }
    return json.dumps(document, indent=2, allow_nan=False)
