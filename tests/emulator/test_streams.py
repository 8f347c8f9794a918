import threading

import numpy as np
import pytest
from numba import cuda

import refcheck
from refcheck.emulator import Session, backlog
from refcheck.emulator.engine import launch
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


@cuda.jit
def produce(x, y, flag, fault):
    if fault == 1:
        cuda.atomic.exch(flag, 0, 1)
    y[cuda.grid(1)] = 2 * x[cuda.grid(1)]
    if fault != 2:
        cuda.syncthreads()
    if cuda.grid(1) == 0 and fault != 1:
        if fault != 3:
            cuda.threadfence()
        cuda.atomic.exch(flag, 0, 1)


@cuda.jit
def consume(x, y, flag, fault):
    early = x[cuda.grid(1)] if fault == 4 else 0
    if cuda.grid(1) == 0:
        while cuda.atomic.add(flag, 0, 0) == 0:
            pass
        if fault != 5:
            cuda.threadfence()
    if fault != 6:
        cuda.syncthreads()
    y[cuda.grid(1)] = x[cuda.grid(1)] + 0 * early


@pytest.mark.parametrize("fault", range(7))
@pytest.mark.parametrize("step", [1, -1], ids=["producer first", "consumer first"])
def test_a_flag_orders_two_streams_only_with_its_fences_and_barriers(step, fault):
    def code():
        x, middle, y = cuda.to_device(X), cuda.to_device(X), cuda.device_array_like(X)
        flag, own = cuda.to_device(np.zeros(1, "int32")), cuda.stream()
        launches = [(produce, cuda.stream(), x, middle), (consume, own, middle, y)]
        for kernel, stream, *arrays in launches[::step]:
            kernel[1, 64, stream](*arrays, flag, fault)
        assert (y.copy_to_host(stream=own) == 2 * X).all()

    session = hosted(code)
    assert {f.kind for f in session.findings} == ({"race"} if fault else set())
    assert "does not promise" in session.warnings[0]


@pytest.mark.parametrize("is_after_flag", [False, True])
def test_a_flag_that_a_copy_sets_orders_the_work_before_that_copy(is_after_flag):
    def code():
        x, y, first, second = cuda.to_device(X), cuda.to_device(X), cuda.stream(), cuda.stream()
        flag = cuda.to_device(np.zeros(1, "int32"))
        wait_for[1, 1, second](flag)
        steps = [
            lambda: double[1, 64, first](x, y),
            lambda: flag.copy_to_device(np.ones(1, "int32"), first),
        ]
        for each in steps[:: -1 if is_after_flag else 1]:
            each()
        double[1, 64, second](y, y)

    assert [f.kind for f in hosted(code).findings] == ["race"] * is_after_flag


@cuda.jit
def produce_tiles(x, y, flags, step, first):
    """A block adds 1 to the flag `step * tile` for each tile that it has written."""
    for tile in range(first + cuda.blockIdx.x, first + x.size // 16, cuda.gridDim.x):
        y[16 * tile + cuda.threadIdx.x] = 2 * x[16 * (tile - first) + cuda.threadIdx.x]
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            cuda.threadfence()
            cuda.atomic.add(flags, step * tile, 1)


@cuda.jit
def consume_tiles(x, y, flags, awaited):
    """A block waits until a flag has some value, and copies its tile if there is one."""
    flag, value = awaited[cuda.blockIdx.x, 0], awaited[cuda.blockIdx.x, 1]
    if cuda.threadIdx.x == 0:
        while cuda.atomic.add(flags, flag, 0) < value:
            pass
        cuda.threadfence()
    cuda.syncthreads()
    if cuda.grid(1) < y.size:
        y[cuda.grid(1)] = x[cuda.grid(1)]


@pytest.mark.parametrize("is_read_later", [False, True], ids=["in the launch", "after it"])
@pytest.mark.parametrize(
    ("launches", "blocks", "step", "awaited", "is_right"),
    [
        (1, 4, 1, [(0, 1), (1, 1), (2, 1), (3, 1)], True),
        (1, 4, 1, [(0, 1), (1, 1)], True),
        (1, 4, 1, [(0, 1), (1, 1), (2, 1), (2, 1)], False),
        (1, 4, 1, [(2, 1), (3, 1)], False),
        (1, 1, 1, [(3, 1), (3, 1), (3, 1)], True),
        (1, 1, 1, [(0, 1), (0, 1), (1, 1)], False),
        (2, 2, 1, [(0, 1), (1, 1), (2, 1), (3, 1)], True),
        (2, 2, 1, [(0, 1), (1, 1), (1, 1)], False),
        # One counter.
        (1, 4, 0, [(0, 4)] * 4, True),
        (1, 4, 0, [(0, 3)] * 4, False),
        (2, 2, 0, [(0, 4)] * 4, True),
        (2, 2, 0, [(0, 3)] * 4, False),
        (1, 1, 0, [(0, 1), (0, 2), (0, 3), (0, 4)], True),
        (1, 1, 0, [(0, 1), (0, 2)], True),
        (1, 1, 0, [(0, 1), (0, 1), (0, 2), (0, 3)], False),
    ],
)
def test_a_flag_orders_only_what_the_awaited_value_releases(
    launches, blocks, step, awaited, is_right, is_read_later
):
    def code():
        x, middle, own = cuda.to_device(X[: 64 // launches]), cuda.to_device(X), cuda.stream()
        flags, table = cuda.to_device(np.zeros(4, "int32")), cuda.to_device(np.int32(awaited))
        y = cuda.to_device(X[: 16 * len(awaited)])
        for first in range(0, 4, 4 // launches):
            produce_tiles[blocks, 16, cuda.stream()](x, middle, flags, step, first)
        consume_tiles[len(awaited), 16, own](middle, y[:0] if is_read_later else y, flags, table)
        if is_read_later:
            double[1, 64, own](middle[: y.size], y)

    assert {f.kind for f in hosted(code).findings} == (set() if is_right else {"race"})


@pytest.mark.parametrize("start", [0, 1])
def test_a_flag_that_was_not_cleared_orders_nothing(start):
    def code():
        x, middle, y = (cuda.to_device(X) for _ in range(3))
        flag = cuda.to_device(np.int32([start]))
        produce[1, 64, cuda.stream()](x, middle, flag, 0)
        consume[1, 64, cuda.stream()](middle, y, flag, 0)

    assert [f.kind for f in hosted(code).findings] == ["race"] * start


@cuda.jit
def count_under_ticket(word):
    ticket = cuda.atomic.add(word, 0, 1)
    while cuda.atomic.add(word, 1, 0) != ticket:
        pass
    cuda.threadfence()
    word[2] += 1
    cuda.threadfence()
    cuda.atomic.add(word, 1, 1)


@cuda.jit
def multiply_by_cas(word):
    old, found = -1, cuda.atomic.add(word, 0, 0)
    while found != old:
        old = found
        found = cuda.atomic.cas(word, 0, old, 3 * old + 1)


@cuda.jit
def count_under_lock(word):
    while cuda.atomic.cas(word, 0, 0, 1):
        pass
    cuda.threadfence()
    word[1] += 1
    cuda.threadfence()
    cuda.atomic.exch(word, 0, 0)


@pytest.mark.parametrize("kernel", [multiply_by_cas, count_under_lock, count_under_ticket])
@pytest.mark.parametrize("fault", [None, "data", "fill"])
def test_a_loop_that_ends_in_either_order_is_no_wait_for_another_stream(kernel, fault):
    def code():
        x, y, first, second = cuda.to_device(X), cuda.to_device(X), cuda.stream(), cuda.stream()
        word = cuda.to_device(np.zeros(3, "int32"))
        double[1, 64, first](x, y)
        if fault == "fill":
            word[:1].copy_to_device(np.zeros(1, "int32"), first)
        else:
            kernel[1, 1, first](word)
        kernel[1, 1, second](word)
        if fault == "data":
            double[1, 64, second](y, y)

    session = hosted(code)
    assert [f.kind for f in session.findings] == ["race"] * bool(fault) and not session.warnings


def test_a_flag_that_is_set_twice_is_still_waited_for():
    def code():
        x, y, first, second = cuda.to_device(X), cuda.to_device(X), cuda.stream(), cuda.stream()
        flag = cuda.to_device(np.zeros(1, "int32"))
        double[1, 64, first](x, y)
        release[1, 1, first](flag), release[1, 1, first](flag)
        wait_for[1, 1, second](flag)
        double[1, 64, second](y, y)

    assert not hosted(code).findings


def test_an_undone_launch_keeps_what_the_host_wrote_meanwhile(monkeypatch):
    @cuda.jit
    def mailbox(box):
        box[1] += 1
        while cuda.atomic.add(box, 0, 0) == 0:
            pass
        cuda.threadfence_system()
        box[3] = box[2]

    def code():
        (box := cuda.mapped_array(4, "int32"))[:] = 0
        undo = launch._Attempt.undo

        def post_and_undo(attempt):
            box[2], box[0] = 7, 1
            monkeypatch.undo()
            undo(attempt)

        monkeypatch.setattr(launch._Attempt, "undo", post_and_undo)
        mailbox[1, 1, cuda.stream()](box)
        cuda.synchronize()
        assert box.tolist() == [1, 1, 7, 7]

    assert not hosted(code).findings


def polling(setter):
    flag, stream = cuda.mapped_array(2, "int32"), cuda.stream()
    flag[:] = 0
    wait_for[1, 1, stream](flag)
    setter(flag, stream)


@pytest.mark.parametrize(
    "setter",
    [
        lambda flag, own: flag.fill(1),
        lambda flag, own: release[1, 1, cuda.stream()](flag),
        lambda flag, own: threading.Timer(0.3, flag.fill, [1]).start(),
        lambda flag, own: cuda.stream().add_callback(lambda *_: flag.fill(1)),
    ],
    ids=["host", "stream", "thread", "callback"],
)
def test_a_kernel_may_wait_for_a_flag_that_is_set_later(setter):
    assert not hosted(lambda: polling(setter)).findings


@pytest.mark.parametrize(
    "setter", [lambda flag, own: flag[1:].fill(1), lambda flag, own: release[1, 1, own](flag)]
)
def test_a_kernel_that_nothing_releases_hangs(setter):
    assert [f.kind for f in hosted(lambda: polling(setter)).findings] == ["barrier"]


def test_a_kernel_that_talks_with_the_host_both_ways_is_unsupported():
    @cuda.jit
    def handshake(flag):
        cuda.atomic.exch(flag, 1, 1)
        while cuda.atomic.add(flag, 0, 0) == 0:
            pass

    with pytest.raises(refcheck.UnsupportedError, match="writes later"), Session().hosting():
        (flag := cuda.mapped_array(2, "int32"))[:] = 0
        handshake[1, 1, cuda.stream()](flag)
        flag[0] = 1


@pytest.mark.parametrize(("polls", "fault"), [(True, 0), (False, 0), (True, 3)])
def test_the_host_may_poll_a_kernels_flag(polls, fault):
    def code():
        y, flag = cuda.mapped_array(64, "float32"), cuda.mapped_array(1, "int32")
        flag[:] = 0
        produce[1, 64, cuda.stream()](cuda.to_device(X), y, flag, fault)
        while polls and not flag[0]:
            pass
        assert y[63] == 4

    assert [f.kind for f in hosted(code).findings] == ["race"] * (fault > 0 or not polls)


@pytest.mark.parametrize("wait", ["stream", "callback", None])
def test_a_callback_is_no_wait_unless_the_host_waits_for_it(wait):
    def code():
        stream, host, done = cuda.stream(), cuda.pinned_array_like(X), threading.Event()
        cuda.to_device(X).copy_to_host(host, stream)
        stream.add_callback(lambda *_: done.set())
        {"stream": stream.synchronize, "callback": done.wait, None: int}[wait]()
        assert host[0] == 1 and done.is_set() == bool(wait)

    assert [f.kind for f in hosted(code).findings] == ["race"] * (not wait)


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("later", ["launch", "copy"])
@pytest.mark.parametrize("reader", ["host", "stream"])
def test_work_after_a_callback_is_no_wait_for_that_before_it(reader, later, waits, monkeypatch):
    def code():
        stream, host = cuda.stream(), cuda.pinned_array_like(X)
        x, y, z = (cuda.to_device(X) for _ in range(3))
        double[1, 64, stream](x, y)
        y.copy_to_host(host, stream)
        stream.add_callback(lambda *_: None)
        double[1, 64, stream](x, z) if later == "launch" else z.copy_to_device(X, stream)
        if waits:
            stream.synchronize()
        values = host if reader == "host" else y.copy_to_host(stream=cuda.stream())
        assert values[0] == 2

    monkeypatch.setattr(backlog, "_FIRST_DELAY", 60)
    assert [f.kind for f in hosted(code).findings] == ["race"] * (not waits)


def test_a_launch_sees_what_a_callback_left_in_managed_memory():
    def code():
        stream, x, y = cuda.stream(), cuda.managed_array(64, "float32"), cuda.to_device(X)
        stream.add_callback(lambda *_: x.fill(3))
        double[1, 64, stream](x, y)
        assert (y.copy_to_host(stream=stream) == 6).all()

    assert not hosted(code).findings


@pytest.mark.parametrize("source", ["device", "pageable", "pinned", "managed", "another stream"])
def test_a_callback_may_hold_up_its_stream_until_the_host_lets_go(source):
    def code():
        stream, other, gate = cuda.stream(), cuda.stream(), threading.Event()
        x, y, result = cuda.to_device(X), cuda.device_array_like(X), cuda.pinned_array_like(X)
        stream.add_callback(lambda *_: gate.wait())
        if source == "pageable":
            x.copy_to_device(values := X.copy(), stream)
            values[:] = 0
        elif source == "pinned":
            x.copy_to_device(values := cuda.pinned_array_like(X), stream)
        elif source == "managed":
            x = values = cuda.managed_array(64, "float32")
        elif source == "another stream":
            double[1, 64, other](cuda.to_device(X / 2, other), x)
        double[1, 64, stream](x, y)
        y.copy_to_host(result, stream)
        if source in ("pinned", "managed"):
            values[:] = X
        other.synchronize()
        gate.set()
        stream.synchronize()
        assert (result == 2 * X).all()

    assert not hosted(code).findings


@pytest.mark.parametrize("is_held", [False, True])
def test_work_that_overtook_a_callback_races_unless_that_holds_it_back(is_held, monkeypatch):
    def code():
        stream, x, y = cuda.stream(), cuda.to_device(X), cuda.to_device(X)
        stream.add_callback(lambda *_: is_held and gate.wait())
        double[1, 64, stream](x, y)
        try:
            x.copy_to_device(2 * X, cuda.stream())
        finally:
            gate.set()

    gate = threading.Event()
    if is_held:
        monkeypatch.setattr(backlog, "PATIENCE_SECONDS", 0.1)
        with pytest.raises(refcheck.UnsupportedError, match="callback has not returned"):
            hosted(code)
    else:
        assert [f.kind for f in hosted(code).findings] == ["race"]


def test_many_callbacks_run_in_order_with_one_thread_to_watch_them():
    calls, before = [], threading.active_count()
    with Session().hosting():
        stream = cuda.stream()
        for number in range(100):
            stream.add_callback(lambda _, __, each: calls.append(each), number)
        assert threading.active_count() <= before + 2
    assert calls == list(range(100))


def test_common_runs_are_those_of_both_masks():
    for a, b in np.random.default_rng(0).random((50, 2, 40)) < 0.6:
        assert np.array_equal(common_runs(runs_of(a, 7), runs_of(b, 7)), runs_of(a & b, 7))
