"""False alarms and misses of `Auto` and of the usual fixed rules, on the cases in tests/tolerance.

python benchmarks/auto_rules.py [--seeds 1] [--margins]
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import refcheck
from refcheck import Auto, Pointwise, UsageError, presets
from tests.tolerance import (
    application_cases,
    demanding_cases,
    everyday_cases,
    layer_cases,
    step_cases,
)
from tests.tolerance.arithmetic import Draw
from tests.tolerance.margins import full_bounds_only, reports_of, worst_ratio

GROUPS = {
    "Everyday": everyday_cases.CASES,
    "Demanding": demanding_cases.CASES,
    "Steps and casts": step_cases.CASES,
    "Applications": application_cases.CASES,
    "Layers": layer_cases.CASES,
}
RULES: dict[str, Callable[[Any], Any]] = {
    "`torch.testing.assert_close` defaults": presets.torch,
    "`atol = rtol = 1e-2`": lambda _: Pointwise(rtol=1e-2, atol=1e-2, equal_nan=True),
    "Tensile's pointwise rule": presets.tensile,
    "MIOpen's RMS rule": presets.miopen,
    "`Auto`": lambda _: Auto(),
}


def strategy_for(rule: Callable[[Any], Any], dtype: Any) -> Any:
    try:
        return rule(dtype)
    except UsageError:  # it has no figure for this type
        return presets.torch(dtype)


def compare_rules(seeds: int) -> None:
    counts: Counter[tuple[str, str, str]] = Counter()
    for group, builders in GROUPS.items():
        for case in (build(Draw(seed)) for build in builders.values() for seed in range(seeds)):
            counts[group, "", "right"] += len(case.right)
            counts[group, "", "wrong"] += len(case.wrong)
            dtype = np.asarray(next(iter(case.right.values()))(*case.inputs)).dtype
            for name, rule in RULES.items():
                right, wrong = reports_of(case, strategy_for(rule, dtype))
                counts[group, name, "right"] += sum(not report for report in right.values())
                counts[group, name, "wrong"] += sum(map(bool, wrong.values()))
    print(f"False alarms / misses, refcheck {refcheck.__version__}\n")
    print(f"| Rule | {' | '.join(GROUPS)} |\n|{' --- |' * (len(GROUPS) + 1)}")
    for name in ("", *RULES):
        cells = [f"{counts[g, name, 'right']} / {counts[g, name, 'wrong']}" for g in GROUPS]
        print(f"| {name or 'Right / wrong kernels'} | {' | '.join(cells)} |")


def show_margins(seeds: int) -> None:
    """Against the full bound. Integer outputs have no ratio."""
    for group, builders in GROUPS.items():
        ratios: tuple[list[Any], list[Any]] = [], []
        for name, build in builders.items():
            for seed in range(seeds):
                with full_bounds_only():
                    sides = reports_of(build(Draw(seed)))
                for side, reports in zip(ratios, sides, strict=True):
                    found = ((worst_ratio(r), f"{name}: {k}") for k, r in reports.items())
                    side += [entry for entry in found if entry[0] > 0]
        (worst, right), (least, wrong) = max(ratios[0]), min(ratios[1])
        print(f"{group}: right up to {worst:.2f} ({right}); wrong from {least:.2f} ({wrong})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--margins", action="store_true")
    options = parser.parse_args()
    (show_margins if options.margins else compare_rules)(options.seeds)
