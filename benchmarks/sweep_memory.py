"""The resident memory of this process during a sweep of 10,000 cases on the emulator."""

import itertools
import os
import sys
from pathlib import Path

import refcheck

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.sweeping.kernels import right_rows

CASES = 10_000


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main():
    calls = itertools.count(1)

    def build(rng, m, k, repeat):
        if (call := next(calls)) == 100 or call % 1000 == 0:
            print(f"case {call:6,}: {resident_megabytes():.1f} MB", flush=True)
        return right_rows(rng, m, k)

    # Small arrays, so that their growth from the first case to the last hides nothing.
    sizes = {"m": (1, 20), "k": (1, 100), "repeat": list(range(10))}
    print(refcheck.sweep(build, sizes, cases=CASES, device="cpu", progress=False))


if __name__ == "__main__":
    main()
