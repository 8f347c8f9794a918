"""Without any one of its barriers, bounds tests or atomics, a kernel fails for a fitting reason."""

from dataclasses import replace

import pytest

from refcheck import check
from tests.corpus.catalogue import BUILDERS
from tests.corpus.mutation import mutants
from tests.support import kinds

MUTANTS = [mutant for builder in BUILDERS.values() for mutant in mutants(builder)]
# Between them these have every kind of mutant.
EVERYDAY = ("last_block_sum", "sort_until_settled")

LOCATED = {"race", "barrier", "uninitialized-read", "out-of-bounds-read", "out-of-bounds-write"}
# Wrong values alone would be luck for a missing barrier or atomic. A negative index wraps, and a
# vote is a value, so those two may show in nothing else, or in a wait on the wrong element.
SYMPTOMS = {
    "barrier": {"race"},
    "atomic": {"race"},
    "acquire": {"race"},
    "vote": {"race", "barrier", "mismatch"},
    "bounds": LOCATED | {"mismatch", "timeout"},
}


def run(case):
    options = {"strategy": case.strategy, "timeout": 10 if case.spins else None}
    return check(case.kernel, case.reference, case.inputs, device="cpu", **options)


def parameter(mutant):
    marks = () if str(mutant).startswith(EVERYDAY) else pytest.mark.slow
    return pytest.param(mutant, id=str(mutant), marks=marks)


@pytest.mark.parametrize("mutant", [parameter(m) for m in MUTANTS])
def test_mutant_is_caught(mutant):
    report = run(mutant.build())
    assert not report.passed, report
    assert kinds(report) & SYMPTOMS[mutant.kind], report
    assert not kinds(report) & {"compile", "launch", "crash"}, report
    assert all(finding.line for finding in report.findings if finding.kind in LOCATED), report
    assert all(len(f.accesses) == 2 for f in report.findings if f.kind == "race"), report


@pytest.mark.parametrize(
    ("name", "kind", "remedy"),
    [("heat_equation", "barrier", "a grid sync"), ("shared_histogram", "atomic", "a cuda.atomic")],
)
def test_the_advice_names_what_was_taken_out(name, kind, remedy):
    mutant = next(mutant for mutant in mutants(BUILDERS[name]) if mutant.kind == kind)
    races = [finding for finding in run(mutant.build()).findings if finding.kind == "race"]
    assert races
    assert all(remedy in race.message for race in races), races


def test_every_site_of_a_kernel_and_its_device_functions_is_found():
    found = sorted(mutant.kind for mutant in mutants(BUILDERS["last_block_sum"]))
    assert found == ["atomic"] + 3 * ["barrier"] + 3 * ["bounds"]
    assert len({str(mutant) for mutant in MUTANTS}) == len(MUTANTS)


@pytest.mark.parametrize(
    "name", ["last_block_sum", pytest.param("locked_sum", marks=pytest.mark.slow)]
)
def test_rebuilding_alone_fails_nothing(name):
    mutant = next(mutants(BUILDERS[name]))
    report = run(replace(mutant, replacement=mutant.original).build())
    assert report.passed, report
