"""Faults and near misses as a user meets them, through `check` and `simulate`."""

import warnings

import numpy as np
import pytest
from numba import cuda, float32, int32

from refcheck import check, inout, out, simulate
from tests.emulator.harness import FULL, ramp, source

X = ramp(32)
VECTOR = X, out(32, "f4")


def report_of(kernel, reference=lambda x: x, inputs=VECTOR):
    return check(kernel, reference, inputs, device="cpu")


def only(kind, report):
    (finding,) = report.findings
    assert finding.kind == kind, report
    return finding


def mixed_tuple(x, y):
    t = cuda.threadIdx.x
    for i in (t, t + 1):
        y[i] = 1


def allocates(x, y):
    y[0] = np.zeros(3)[0]


def selects_by_integer(x, y):
    y[0] = cuda.selp(int32(x[0]), 1, 2)


@cuda.jit(device=True)
def corner(x):
    return x[0, 0]


def imports(x, y):
    import math

    y[0] = math.pi


def calls_wrongly(x, y):
    y[0] = corner(x)


@pytest.mark.parametrize(
    ("function", "line", "cause"),
    [
        (mixed_tuple, "for i in", "getiter"),
        (allocates, "np.zeros", "cuda.local.array"),
        (selects_by_integer, "selp", "select condition"),
        (imports, "import math", "IMPORT_NAME"),
        (calls_wrongly, "x[0, 0]", "with 2 indices"),
    ],
)
def test_a_compile_finding_has_its_line_and_a_short_cause(function, line, cause):
    finding = only("compile", report_of(cuda.jit(function)[1, 1]))
    assert line in source(finding)
    assert cause in finding.message
    assert "\n" not in finding.message


def test_a_compile_finding_has_its_line_with_no_source_file():
    names = {}
    exec("def kernel(x, y):\n    pass\n    y[0] = x.nothing", names)
    assert only("compile", report_of(cuda.jit(names["kernel"])[1, 1])).line == 3


@cuda.jit
def guarded_sum(limit, x, total):
    lane = cuda.laneid
    if lane >= x.size:
        return
    value = x[lane]
    for step in (16, 8, 4, 2, 1):
        other = cuda.shfl_down_sync(FULL, value, step)
        own = cuda.shfl_sync(FULL, value, lane)
        if lane + step < limit:
            value = min(own, other)
    if lane == 0:
        total[0] = value


def test_a_lane_that_returned_matters_only_if_its_value_is_used():
    def run(limit):
        inputs = limit, ramp(20)[::-1].copy(), out(1, "f4")
        return report_of(guarded_sum[1, 32], lambda _, x: x.min(keepdims=True), inputs)

    assert run(20).passed
    # The minimum hides the undefined value, so only the emulator can tell.
    message = only("barrier", run(32)).message
    assert "shfl_down_sync" in message or "the shuffle" in message


@cuda.jit
def locked_add(acquires, mutex, total):
    while cuda.atomic.cas(mutex, 0, 0, 1) != 0:
        pass
    if acquires == 2:
        cuda.threadfence()
    elif acquires == 1:
        cuda.threadfence_block()
    total[0] += 1
    cuda.threadfence()
    cuda.atomic.exch(mutex, 0, 0)


@pytest.mark.parametrize(
    ("acquires", "blocks", "races"), [(0, 4, True), (1, 4, True), (2, 4, False), (1, 1, False)]
)
def test_a_lock_must_fence_once_taken(acquires, blocks, races):
    inputs = acquires, inout(np.zeros(1, "i4")), inout(np.zeros(1, "i4"))
    report = report_of(locked_add[blocks, 2], lambda _, m, t: (m, t + 2 * blocks), inputs)
    assert {finding.kind for finding in report.findings} == ({"race"} if races else set())


def test_race_advice_follows_the_widest_pair():
    @cuda.jit
    def kernel(x, y):
        i = cuda.grid(1)
        y[i] = x[i]
        x[i] = y[(i + 1) % 32]

    inputs = inout(X), inout(X.copy())
    report = report_of(kernel[2, 16], lambda x, y: (x, y), inputs)
    (race,) = (finding for finding in report.findings if finding.kind == "race")
    assert race.accesses[0].block != race.accesses[1].block
    assert "grid sync" in race.message


@cuda.jit
def add(x, y):
    y[cuda.grid(1)] += float32(x[cuda.grid(1)])


@pytest.mark.parametrize(
    ("hint", "kind"), [("InOut", None), ("In", "mismatch"), ("Out", "uninitialized-read")]
)
def test_transfer_hints_copy_one_way(hint, kind):
    def host(x, y):
        add[1, 32](cuda.In(x), getattr(cuda, hint)(y))

    report = report_of(host, lambda x, y: x + y, (X, inout(X + 1)))
    assert (report.findings[0].kind if report.findings else None) == kind


def test_a_hosted_launch_says_nothing_of_occupancy():
    with warnings.catch_warnings(), simulate():
        warnings.simplefilter("error")
        add[2, 16](X, X.copy())


def test_filling_a_slice_checks_its_other_indexes():
    @cuda.jit
    def kernel(column, y):
        y[:, :] = 0
        y[:2, column] = 1

    def run(column):
        expected = np.zeros((4, 8), "f4")
        expected[:2, 7] = 1
        return report_of(kernel[1, 1], expected, (column, out((4, 8), "f4")))

    assert run(7).passed
    finding = run(8).findings[0]
    assert (finding.kind, finding.argument, finding.index) == ("out-of-bounds-write", "y", (0, 8))


def test_filling_by_an_array_of_indexes_checks_each():
    @cuda.jit
    def kernel(indexes, y):
        y[indexes] = 0

    report = report_of(kernel[1, 1], np.zeros(32), (np.arange(33), out(32, "f4")))
    assert only("out-of-bounds-write", report).index == (32,)


def test_an_inner_simulation_shares_what_is_written():
    with simulate():
        y = cuda.device_array(32, "f4")
        with simulate():
            y.copy_to_device(X)
        add[1, 32](X, y)
        assert (y.copy_to_host() == 2 * X).all()


def test_numbas_own_kernels_give_no_warning():
    def host(x):
        total = cuda.reduce(lambda a, b: a + b)(x)
        cuda.current_context().deallocations.clear()
        return total

    report = report_of(host, np.sum, (ramp(100),))
    assert report.passed, report
    assert not any("returned" in warning for warning in report.warnings)


def test_a_device_array_is_aligned_as_on_a_gpu():
    with simulate():
        arrays = [cuda.device_array(n, np.int8) for n in range(1, 9)]
        assert {array.device_ctypes_pointer.value % 256 for array in arrays} == {0}
        assert arrays[3][1:].device_ctypes_pointer.value % 256 == 1
