"""What each hint says, under every way of comparing."""

import json
import pickle

import numpy as np
import pytest

import refcheck
from refcheck import RMS, Exact, Pointwise, Strided, Unordered
from refcheck.report import diagnosis
from refcheck.strategies.pair import Evidence
from tests.support import on

RNG = np.random.default_rng(0)
SQUARE = RNG.normal(size=(100, 100)).astype("f4")
CUBE = RNG.normal(size=(3, 20, 20, 8)).astype("f4")
RAMP = np.arange(100, dtype="f4")
AT = np.s_


def changed(array, *places, to=0):
    array = array.copy()
    for place in places:
        array[place] = to
    return array


def first_hint(report):
    return f"{report.hints[0].kind}: {report.hints[0].message}" if report.hints else ""


WORDING = [
    (
        changed(SQUARE, AT[:, 96:]),
        SQUARE,
        "edge: all 400 mismatches are in columns 96 to 99, past the last multiple of 32",
    ),
    (changed(SQUARE, AT[0], AT[:, -1]), SQUARE, "row 0 (the first) or column 99 (the last)"),
    (changed(SQUARE, AT[96:, 96:]), SQUARE, "of 32) and columns 96 to 99"),
    (changed(SQUARE, AT[99, 84:]), SQUARE, "flat indices 9984 to 9999, past the last multiple"),
    (changed(CUBE, AT[:, :, 16:], to=np.nan), CUBE, "indices 16 to 19 of axis 2"),
    (changed(RAMP, -1), RAMP, "edge: the one mismatch is in element 99, the last"),
    (
        changed(SQUARE, AT[1::4]),
        SQUARE,
        "periodic: all 2,500 mismatches are in rows that are 1 mod",
    ),
    (changed(SQUARE, AT[:, 31::32], AT[:, 32::32]), SQUARE, "0, 31 modulo 32; check the seams"),
    (changed(SQUARE, AT[::16], AT[:, ::16]), SQUARE, "0 modulo 16, or columns that are 0"),
    (SQUARE.T, SQUARE, "transposed: the output is the expected values transposed;"),
    (SQUARE[:6].T.reshape(6, 100), SQUARE[:6], "to (100, 6), then read as (6, 100)"),
    (CUBE.swapaxes(1, 2), CUBE, "with axes 1 and 2 swapped"),
    ((SQUARE > 0).T, SQUARE > 0, "transposed:"),
    (np.roll(SQUARE, -3, 1), SQUARE, "moved 3 columns earlier along axis 1, wrapping around"),
    (np.roll(SQUARE, (2, 3), (0, 1)), SQUARE, "2 rows later along axis 0 and 3 columns later"),
    (changed(np.roll(RAMP, 2), AT[:2]), RAMP, "shifted: the output is the expected values moved 2"),
    (RAMP + 1, RAMP, "offset: the output is the expected values plus 1"),
    (SQUARE - 0.25, SQUARE, "minus 0.25"),
    (SQUARE / 8, SQUARE, "times 0.125, which is 1/8 or 1/sqrt(64)"),
    (SQUARE / 80**0.5, SQUARE, "which is 1/sqrt(80)"),
    (SQUARE * (100 / 99), SQUARE, "which is 100/99"),
    (-SQUARE, SQUARE, "times -1: the sign is flipped"),
    (SQUARE.astype("f2").astype("f4"), SQUARE, "precision: the output is the expected values"),
    ((SQUARE.view("u4") >> 16 << 16).view("f4"), SQUARE, "rounded to bfloat16"),
    (changed(RAMP * 1000, AT[66:], to=np.inf), RAMP * 1000, "passes 65504, the largest float16"),
    (changed(RAMP, AT[89:], to=np.inf), RAMP, "there exp of it overflows float32"),
    (np.arange(200).astype("i1").astype("i8"), np.arange(200), "pass the range of int8"),
    (SQUARE * 0, SQUARE, "constant: the output is constant: every element is 0;"),
    (RAMP * 0 + 0.75, RAMP, "every element is 0.75;"),
    (RAMP < 0, RAMP > 98, "every element is False;"),
    (np.full(9, -1), np.arange(9), "every element is -1;"),
]


@pytest.mark.parametrize(("actual", "expected", "words"), WORDING, ids=[w[2] for w in WORDING])
def test_wording(device, actual, expected, words):
    assert words in first_hint(refcheck.compare(on(device, actual.copy()), expected))


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (SQUARE * np.nan, SQUARE),
        (SQUARE * 2 + 1, SQUARE),
        (changed(SQUARE, AT[:, 40]), SQUARE),
        (changed(SQUARE, AT[90:, 20:35]), SQUARE),
        (SQUARE + (SQUARE.T > 2), SQUARE),
        (changed(SQUARE, SQUARE.T > 2, to=np.inf), SQUARE),
        (np.full(50, 2.0), np.ones(50)),
        (changed(RAMP * 0, 40, to=1), RAMP + 2),
        (np.float32(1), np.float32(2)),
        (np.ones(3), np.ones(4)),
    ],
)
def test_no_hint_where_nothing_fits(actual, expected):
    report = refcheck.compare(actual, expected)
    assert not report
    assert report.hints == ()


def test_a_fault_shows_above_noise_that_fails_too():
    noisy = SQUARE.astype("f2").astype("f4")
    report = refcheck.compare(changed(noisy, AT[96:], to=9), SQUARE)
    assert first_hint(report).startswith("edge: all 400 large mismatches are in rows 96 to 99")


def test_a_constant_within_an_edge_comes_second():
    actual = SQUARE.copy()
    actual[96:] *= 2
    assert [hint.kind for hint in refcheck.compare(actual, SQUARE).hints] == ["edge", "scaled"]


@pytest.mark.parametrize("strategy", [None, Pointwise(atol=1e-3), RMS(1e-4)])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_an_unwritten_tail_is_an_edge(dtype, strategy):
    def kernel(x, y):
        y[:, :96] = x[:, :96]

    x = (SQUARE * 100).astype(dtype)
    arguments = (x, refcheck.out(x.shape, dtype))
    report = refcheck.check(kernel, lambda x: x, arguments, strategy=strategy)
    assert first_hint(report).startswith("edge: all 400 mismatches are in columns 96 to 99")
    assert report.hints[0].argument == "y"
    assert report.outputs[0].would_pass is None


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [
        ("precision", lambda a, b: a.astype("f2").astype("f4") @ b.astype("f2").astype("f4")),
        ("transposed", lambda a, b: (a @ b).T),
        ("scaled", lambda a, b: a @ b / 10),
        ("offset", lambda a, b: a @ b + 0.01),
        ("shifted", lambda a, b: np.roll(a, 1, 0) @ b),
        ("periodic", lambda a, b: changed(a, AT[::8]) @ b),
    ],
)
def test_hints_under_auto(kind, kernel):
    report = refcheck.check(kernel, np.matmul, (SQUARE, SQUARE[::-1].copy()))
    assert report.hints[0].kind == kind


def test_only_elements_inside_a_mask_count():
    def kernel(x, y):
        y[:96] = x[:96]

    output = refcheck.out(SQUARE.shape, "float32", where=np.tri(100, dtype=bool))
    report = refcheck.check(kernel, lambda x: x, (SQUARE, output))
    assert first_hint(report).startswith("edge: all 394 mismatches are in rows 96 to 99")


def test_a_strided_sample_is_explained_in_the_outputs_own_indices(device):
    strategy = Strided(Exact(), 900)
    report = refcheck.compare(on(device, changed(SQUARE, AT[:, 96:])), SQUARE, strategy)
    assert "columns 96 to 99" in first_hint(report)
    report = refcheck.compare(on(device, SQUARE.T.copy()), on(device, SQUARE), strategy)
    assert report.hints[0].kind == "transposed"


def test_places_mean_nothing_once_sorted():
    assert not refcheck.compare(changed(RAMP, AT[96:], to=500), RAMP, Unordered(Exact())).hints
    assert refcheck.compare(RAMP[::-1] * 3, RAMP, Unordered(Exact())).hints[0].kind == "scaled"


@pytest.fixture
def reads(monkeypatch):
    sizes, read = [], Evidence.at
    monkeypatch.setattr(Evidence, "at", lambda self, at: sizes.append(len(at)) or read(self, at))
    return sizes


def test_a_large_failure_is_sampled_and_claims_all_only_when_counted(device, reads):
    expected = RNG.uniform(1, 2, (2000, 2000)).astype("f4")
    thin = refcheck.compare(on(device, changed(expected, AT[:, -1])), on(device, expected))
    assert "all 2,000 mismatches are in column 1999" in first_hint(thin)
    assert sum(reads) < 500_000
    wide = refcheck.compare(on(device, changed(expected, AT[::2])), expected)
    assert "sampled mismatches are in rows that are 0 modulo 2" in first_hint(wide)
    assert "all" not in first_hint(wide)
    moved = refcheck.compare(on(device, np.roll(expected, 5, 0)), on(device, expected))
    assert "moved 5 rows later" in first_hint(moved)


def test_hints_are_lazy_cached_and_free_on_a_pass(reads):
    passed, failed = refcheck.compare(SQUARE, SQUARE), refcheck.compare(SQUARE * 2, SQUARE)
    assert (passed.hints, "hint" in str(passed), reads) == ((), False, [])
    assert failed.hints
    count = len(reads)
    assert "hint (scaled)" in str(failed)
    assert json.loads(failed.to_json())["hints"] == [vars(failed.hints[0])]
    assert len(reads) == count


def test_hints_survive_pickling(device):
    report = refcheck.compare(on(device, SQUARE * 2), SQUARE)
    copy = pickle.loads(pickle.dumps(report))
    assert copy.hints == report.hints != ()
    assert str(copy) == str(report)


def test_a_report_prints_when_its_data_cannot_be_read(monkeypatch):
    report = refcheck.compare(SQUARE * 2, SQUARE)

    def fail(*arguments):
        raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.setattr(Evidence, "at", fail)
    assert "10,000 elements" in str(report)
    assert json.loads(report.to_json())["hints"] == []


def test_arrays_changed_since_the_comparison_get_no_hint():
    actual = SQUARE * 2
    report = refcheck.compare(actual, SQUARE)
    actual[:] = SQUARE + 1
    assert report.hints == ()


@pytest.mark.filterwarnings("error")
def test_no_odd_input_trips_a_detector(monkeypatch):
    def unguarded(step):
        with np.errstate(all="ignore"):
            return step()

    monkeypatch.setattr(diagnosis, "_attempt", unguarded)
    rng = np.random.default_rng(0)
    pool = np.array([0, 0, 1, 1, -1, 2.5, 1e-320, 1e308, -1e308, np.inf, -np.inf, np.nan])
    for _ in range(300):
        shape = tuple(rng.integers(1, 6, rng.integers(0, 4)))
        actual, expected = (rng.choice(rng.choice(pool, 3), shape) for _ in range(2))
        strategy = (None, Exact(), Strided(Exact(), 5), Unordered(Exact()))[rng.integers(4)]
        report = refcheck.compare(actual, expected, strategy)
        assert str(report) and report.to_json()
