import numpy as np
import pytest
from numba import cuda

import refcheck
from refcheck.emulator import Session
from refcheck.emulator.memory import common_runs, runs_of


@cuda.jit
def double(x, y):
    i = cuda.grid(1)
    if i < x.size:
        y[i] = 2 * x[i]


@cuda.jit
def add_up(x, total):
    cuda.atomic.add(total, 0, x[cuda.grid(1)])


@cuda.jit
def wait_for(flag):
    while cuda.atomic.add(flag, 0, 0) == 0:
        pass


@cuda.jit
def release(flag):
    cuda.atomic.exch(flag, 0, 1)


X = np.linspace(1, 2, 64, dtype="float32")


def hosted(code):
    session = Session()
    with session.hosting():
        code()
    return session


def chain(order):
    def host(x, y):
        middle, first, second = cuda.device_array_like(x), cuda.stream(), cuda.stream()
        double[1, 64, first](x, middle)
        order(first, second)
        double[1, 64, second](middle, y)

    inputs = X, refcheck.out(64, "float32")
    return refcheck.check(refcheck.launcher(host), lambda x: 4 * x, inputs, device="cpu")


def by_event(recorded, waiting):
    event = cuda.event()
    event.record(recorded)
    event.wait(waiting)


@pytest.mark.parametrize(
    "order",
    [
        by_event,
        lambda first, second: first.synchronize(),
        lambda first, second: cuda.synchronize(),
        # The legacy default stream waits for the one, and the other waits for it.
        lambda first, second: cuda.event().record(),
    ],
)
def test_work_that_streams_put_in_order_passes(order):
    assert chain(order)


@pytest.mark.parametrize(
    "order",
    [
        lambda first, second: None,
        lambda first, second: by_event(second, first),
        lambda first, second: second.synchronize(),
        lambda first, second: cuda.event().wait(second),
    ],
)
def test_a_missing_wait_is_a_race_at_both_launches(order):
    (race,) = chain(order).findings
    start = chain.__code__.co_firstlineno
    assert (race.kind, race.file) == ("race", __file__)
    assert [(a.action, a.line - start) for a in race.accesses] == [("read", 5), ("write", 3)]


@pytest.mark.parametrize(
    ("a", "b", "races"),
    [(np.s_[:32], np.s_[32:], 0), (np.s_[::2], np.s_[1::2], 0), (np.s_[:32], np.s_[31:63], 1)],
)
def test_streams_may_share_an_array_but_no_element(a, b, races):
    def code():
        x, y = cuda.to_device(X), cuda.device_array_like(X)
        double[1, 32, cuda.stream()](x[:32], y[a])
        double[1, 32, cuda.stream()](x[32:], y[b])

    assert [f.index for f in hosted(code).findings] == [(0,)] * races


def test_the_same_values_from_two_streams_only_warn():
    def code():
        x, y = cuda.to_device(X), cuda.device_array_like(X)
        for _ in range(2):
            double[1, 64, cuda.stream()](x, y)

    session = hosted(code)
    assert not session.findings and "same value" in session.warnings[0]


@pytest.mark.parametrize("reads", [False, True])
def test_atomics_race_only_with_plain_accesses(reads):
    def code():
        x, total = cuda.to_device(X), cuda.to_device(X[:1])
        for _ in range(2):
            add_up[1, 64, cuda.stream()](x, total)
        if reads:
            total.copy_to_host(stream=cuda.stream())

    assert [f.kind for f in hosted(code).findings] == ["race"] * reads


@pytest.mark.parametrize("waits", [False, True])
def test_the_host_must_wait_for_a_copy_to_pinned_memory(waits):
    def code():
        stream, host = cuda.stream(), cuda.pinned_array_like(X)
        cuda.to_device(X).copy_to_host(host, stream)
        if waits:
            stream.synchronize()
        assert np.array(host).tolist() == X.tolist()

    lines = [(f.kind, f.line - code.__code__.co_firstlineno) for f in hosted(code).findings]
    assert lines == [("race", 5)] * (not waits)


@pytest.mark.parametrize(("end", "races"), [(32, 0), (33, 1)])
def test_the_host_may_refill_what_no_copy_is_reading(end, races):
    def code():
        host = cuda.pinned_array_like(X)
        host[:] = X
        cuda.to_device(host[32:], cuda.stream())
        assert host.sum() > 0
        for i in range(end):
            host[i] = 0

    assert ["host writes" in f.message for f in hosted(code).findings] == [True] * races


def test_managed_memory_is_the_kernels_until_the_host_waits():
    def code():
        y = cuda.managed_array(64, "float32")
        double[1, 64](cuda.to_device(X), y)
        return y[3]

    assert [(f.kind, f.argument, f.index) for f in hosted(code).findings] == [("race", "y", (3,))]


def test_an_early_read_of_borrowed_pages_finds_no_values():
    def code():
        stream, host = cuda.stream(), np.zeros_like(X)
        with cuda.pinned(host):
            cuda.to_device(X).copy_to_host(host, stream)
            assert np.isnan(host).all()
        assert (host == X).all()

    assert not hosted(code).findings


def polling(setter):
    flag, stream = cuda.mapped_array(2, "int32"), cuda.stream()
    flag[:] = 0
    wait_for[1, 1, stream](flag)
    setter(flag, stream)


@pytest.mark.parametrize(
    "setter",
    [lambda flag, own: flag.fill(1), lambda flag, own: release[1, 1, cuda.stream()](flag)],
)
def test_a_kernel_that_waits_for_later_work_is_unsupported(setter):
    with pytest.raises(refcheck.UnsupportedError, match="writes later"):
        hosted(lambda: polling(setter))


@pytest.mark.parametrize(
    "setter", [lambda flag, own: flag[1:].fill(1), lambda flag, own: release[1, 1, own](flag)]
)
def test_a_kernel_that_nothing_releases_hangs(setter):
    assert [f.kind for f in hosted(lambda: polling(setter)).findings] == ["barrier"]


def test_common_runs_are_those_of_both_masks():
    for a, b in np.random.default_rng(0).random((50, 2, 40)) < 0.6:
        assert np.array_equal(common_runs(runs_of(a, 7), runs_of(b, 7)), runs_of(a & b, 7))
