"""How many seeds find each edge bug in 100 cases: sweep, uniform sampling, Hypothesis."""

import argparse
import contextlib
import sys
from pathlib import Path

import hypothesis
import numpy as np
from hypothesis import strategies

import refcheck

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks.held_out_bugs import HELD_OUT, HELD_OUT_SEEDS
from tests.sweeping.edge_bugs import BUGS, build_with, uniform_case

SEEDS, CASES = range(20), 100


def by_sweep(bug, seed):
    """The smallest sizes that it reports, and how many cases shrinking took."""
    try:
        options = {"strategy": refcheck.Exact(), "runs": 1, "progress": False}
        refcheck.sweep(build_with(bug.shows), bug.sizes, cases=CASES, seed=seed, **options)
    except refcheck.ValidationError as error:
        return tuple(error.report.smallest.sizes.values()), error.report.shrink_runs
    return None, 0


def by_uniform_sampling(bug, seed):
    rng, shows = np.random.default_rng(seed), bug.shows
    return any(shows(**uniform_case(bug.sizes, rng)) for _ in range(CASES))


def by_hypothesis(bug, seed):
    shows, failed = bug.shows, [None]
    drawn = {
        name: strategies.integers(*size) if type(size) is tuple else strategies.sampled_from(size)
        for name, size in bug.sizes.items()
    }

    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=CASES, database=None, deadline=None, phases=PHASES)
    @hypothesis.given(strategies.tuples(*drawn.values()))
    def test(case):
        if shows(*case):
            failed.append(case)
            raise AssertionError

    with contextlib.suppress(AssertionError):
        test()
    return failed[-1]


PHASES = hypothesis.Phase.generate, hypothesis.Phase.shrink


def tally(bug, found):
    return f"{sum(case is not None for case in found)} / {found.count(bug.smallest)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-out", action="store_true", help="other bugs, ranges and seeds")
    bugs, seeds = (HELD_OUT, HELD_OUT_SEEDS) if parser.parse_args().held_out else (BUGS, SEEDS)
    print("| The kernel is wrong when | Smallest | `sweep` | Uniform | Hypothesis | Runs |")
    print("| --- " * 6 + "|")
    for bug in bugs:
        found, runs = zip(*(by_sweep(bug, seed) for seed in seeds), strict=True)
        cells = [
            f"`{bug.when}`",
            ", ".join(map(str, bug.smallest)),
            tally(bug, found),
            sum(by_uniform_sampling(bug, seed) for seed in seeds),
            tally(bug, [by_hypothesis(bug, seed) for seed in seeds]),
            f"{max(runs):,}",
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
