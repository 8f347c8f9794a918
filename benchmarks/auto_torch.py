"""The worst error of each of PyTorch's kernels, as a multiple of the bound that `Auto` derives.

    python benchmarks/auto_torch.py [--device cpu] [--seeds 3] [--full] [NAME...]

`Auto` stops at the first bound that passes, so a ratio near 1 need not be a near miss. `--full`
skips the early bounds, and shows the real margin.
"""

import argparse
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from refcheck import Report
from tests.tolerance import torch_cases
from tests.tolerance.margins import full_bounds_only, worst_ratio


def summary(reports: list[Report]) -> str:
    marks = "".join(
        mark
        for mark, applies in (
            (" FAILED", not all(reports)),
            (" warned", any(report.warnings for report in reports)),
        )
        if applies
    )
    return f"{max(map(worst_ratio, reports)):.2f}{marks}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--full", action="store_true")
    options = parser.parse_args()

    rows: dict[str, list[str]] = {}
    failures, start = [], time.perf_counter()
    with full_bounds_only() if options.full else nullcontext():
        for operation, type_name in torch_cases.runs(options.device):
            if options.names and operation.name not in options.names:
                continue
            try:
                reports = [
                    torch_cases.check(operation, type_name, options.device, seed)
                    for seed in range(options.seeds)
                ]
            except Exception as error:  # one broken case must not hide the others
                failures.append(f"{operation.name} {type_name}: {error!r}")
                continue
            failures += [f"{operation.name} {type_name}: {r}" for r in reports if not r][:1]
            rows.setdefault(operation.name, []).append(f"{type_name} {summary(reports)}")
    for name, cells in rows.items():
        print(f"{name:20} {', '.join(cells)}")
    print(*failures, sep="\n")
    count, seconds = sum(map(len, rows.values())), time.perf_counter() - start
    print(f"{count} runs of {len(rows)} operations in {seconds:.0f} s: {len(failures)} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
