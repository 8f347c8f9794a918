"""How often hints are right, on the seeded faults in tests/explaining, and what they cost.

python benchmarks/hints.py [--seeds 5] [--side 10000]
"""

import argparse
import sys
import time
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import refcheck
from tests.explaining.error_samples import BUGS, ROUNDING
from tests.explaining.test_advice import failure, precision_hint
from tests.explaining.test_hint_rates import planted, unplanted

CASES = 200


def rates(seeds: range) -> None:
    print("| Seed | First hint right | Wrong | None | Unstructured, with a hint |")
    print("| --- | --- | --- | --- | --- |")
    for seed in seeds:
        firsts = Counter(
            report.hints[0].kind == kind if report.hints else None
            for kind, report in planted(seed, CASES)
        )
        hinted = sum(bool(report.hints) for report in unplanted(seed, CASES))
        figures = f"{firsts[True]} of {CASES} | {firsts[False]} | {firsts[None]}"
        print(f"| {seed} | {figures} | {hinted} of {CASES} |", flush=True)


def advice(seeds: range) -> None:
    print("\n| Errors of | Precision hint | Tolerance offered |")
    print("| --- | --- | --- |")
    for name, samples in (("rounding", ROUNDING), ("a small bug", BUGS)):
        reports = [failure(sample, seed) for sample in samples.values() for seed in seeds]
        hinted = sum(bool(precision_hint(report)) for report in reports)
        offered = sum(report.outputs[0].would_pass is not None for report in reports)
        print(f"| {name} | {hinted} of {len(reports)} | {offered} of {len(reports)} |", flush=True)


def cost(side: int) -> None:
    expected = np.random.default_rng(0).random((side, side), dtype=np.float32)
    ragged = expected.copy()
    ragged[:, -1] = -1
    faults = {"last column": ragged, "transposed": expected.T, "no structure": expected[::-1]}
    print(f"\n| Fault in {expected.size:,} elements | Hints | CPU seconds to print | Peak MB |")
    print("| --- | --- | --- | --- |")
    for name, actual in faults.items():
        report, traced = (refcheck.compare(actual, expected) for _ in range(2))
        start = time.process_time()
        str(report)
        seconds = time.process_time() - start
        tracemalloc.start()
        str(traced)
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        kinds = ", ".join(hint.kind for hint in report.hints) or "none"
        print(f"| {name} | {kinds} | {seconds:.2f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--side", type=int, default=10_000)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    rates(seeds)
    advice(seeds)
    if options.side:
        cost(options.side)
