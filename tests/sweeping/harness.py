import contextlib

import pytest

import refcheck
from tests.sweeping.edge_bugs import build_with

# The toy kernels are exact, and this is the quickest way to judge them.
QUICK = {"strategy": refcheck.Exact(), "runs": 1}


def failure(build, sizes, **options):
    with pytest.raises(refcheck.ValidationError) as caught:
        refcheck.sweep(build, sizes, **options)
    return caught.value.report


def smallest(shows, sizes, **options):
    report = failure(build_with(shows), sizes, **QUICK | options)
    return tuple(report.smallest.sizes.values())


def right(rng, **sizes):
    return lambda x: x + x, lambda x: 2 * x, (rng.random(4),)


def tried(sizes, valid=lambda **sizes: True, **options):
    """The sizes that a sweep asks `build` for, in order."""
    seen = []

    def build(rng, **case):
        seen.append(case)
        return right(rng) if valid(**case) else None

    with contextlib.suppress(refcheck.ValidationError):
        refcheck.sweep(build, sizes, **QUICK | options)
    return seen
