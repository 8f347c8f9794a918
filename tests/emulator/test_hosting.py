"""Host code that uses `numba.cuda`, run on the emulator."""

import threading

import numba
import numpy as np
import pytest
from numba import cuda, int32
from numba.cuda import device_array_like, to_device
from numba.cuda.random import create_xoroshiro128p_states, xoroshiro128p_normal_float32

from refcheck.emulator import Session, host_array_of, is_hosting, simulated_array
from refcheck.errors import UnsupportedError
from tests.emulator.harness import needs_numba_cuda, ramp

equal = np.testing.assert_array_equal


@cuda.jit
def double(x, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = 2 * x[i]


@cuda.jit
def accumulate(x, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] += x[i]


@pytest.fixture
def session():
    session = Session()
    with session.hosting():
        yield session


def kinds(session):
    return [finding.kind for finding in session.findings]


def test_a_wrapper_with_streams_events_and_several_launches(session):
    stream, start, end = cuda.stream(), cuda.event(), cuda.event()
    pinned = cuda.pinned_array(100, "f4")
    pinned[:] = ramp(100)
    with stream.auto_synchronize():
        x = to_device(pinned, stream=stream)
        middle, out = device_array_like(x), cuda.device_array(100, np.float32)
        start.record(stream)
        double[4, cuda.get_current_device().WARP_SIZE, stream](x, middle)
        double.forall(50, stream=stream)(middle[:50], out[:50])
        double.forall(0)(middle, out)
        double[1, 64](middle[50:], out[50:])
        end.record(stream)
        out.copy_to_host(pinned, stream=stream)
    cuda.synchronize()
    equal(pinned, 4 * ramp(100))
    assert cuda.event_elapsed_time(start, end) > 0
    assert (session.findings, session.warnings, session.launches) == ([], [], 3)


def test_numpy_mapped_and_managed_arrays_go_straight_to_a_kernel(session):
    for out in (np.zeros(4, "f4"), cuda.mapped_array(4, "f4"), cuda.managed_array(4, "f4")):
        double[1, 4](cuda.In(ramp(4)), out)
        cuda.synchronize()
        equal(out, 2 * ramp(4))
    assert (session.findings, session.warnings) == ([], [])
    double[1, 4](ramp(8)[::2], out)
    assert "not contiguous" in session.warnings[0]


def test_a_device_array_is_a_copy_with_views(session):
    host = ramp(2, 3)
    x = to_device(host)
    x[1, 1:] = -1
    x[0, 0] = 9
    assert (host[0, 0], x[0, 0], x.reshape(6)[5], len(x), x.T.shape) == (0, 9, -1, 2, (3, 2))
    assert cuda.is_cuda_array(x) and cuda.as_cuda_array(x) is x
    with pytest.raises(TypeError, match="incompatible dtype"):
        x.copy_to_host(np.zeros((2, 3), "f8"))


def test_new_device_memory_is_loud_and_unwritten(session):
    out = cuda.device_array(4, "f4")
    assert np.isnan(out.copy_to_host()).all()
    assert (cuda.device_array(4, "i4").copy_to_host() > 10**9).all()
    out[:2] = 0
    out[2:3].copy_to_device(ramp(1))
    accumulate[1, 4](ramp(4), out)
    assert [(f.kind, f.argument, f.index, f.count) for f in session.findings] == [
        ("uninitialized-read", "out", (3,), 1)
    ]


def test_a_copy_of_an_unwritten_output_is_unwritten(session):
    result = np.full(4, 77, "f4")
    session.track("result", result, written=False)
    accumulate[1, 4](ramp(4), to_device(result))
    assert [(f.kind, f.argument) for f in session.findings] == [("uninitialized-read", "result")]


def test_copying_back_what_nothing_wrote_leaves_the_outputs_poison(session):
    result = np.full(4, 77, "f4")
    session.track("result", result, written=False)
    out = cuda.device_array(4, "f4")
    double[1, 3](ramp(4), out)
    out.copy_to_host(result)
    equal(result, [0, 2, 4, 77])


def test_freed_device_memory_is_forgotten(session):
    for _ in range(20):
        cuda.device_array(4, "f4")
    assert session.memory.spans == []


def test_signatures_convert_arguments_and_refuse_others(session):
    @cuda.jit("int32(float32)", device=True)
    def truncate(x):
        return x

    @cuda.jit("void(float32, float64[:])")
    def kernel(x, out):
        out[0], out[1] = x, truncate(x)

    out = np.zeros(2)
    kernel[1, 1](2.1, out)
    equal(out, [np.float32(2.1), 2])
    assert session.findings == []
    kernel[1, 1](2.1, np.zeros(2, "i4"))
    assert kinds(session) == ["launch"]


def test_the_size_of_a_cooperative_grid(session):
    @cuda.jit((int32[::1],))
    def kernel(out):
        cuda.cg.this_grid().sync()

    assert kernel.overloads[(int32[::1],)].max_cooperative_grid_blocks(1024) == 264


def test_numbas_own_host_tools(session):
    @cuda.jit
    def noise(states, out):
        out[cuda.grid(1)] = xoroshiro128p_normal_float32(states, cuda.grid(1))

    @numba.vectorize(["float32(float32, float32)"], target="cuda")
    def add(a, b):
        return a + b

    out = cuda.device_array(512, "f4")
    noise[4, 128](create_xoroshiro128p_states(512, seed=1), out)
    assert 0.8 < out.copy_to_host().std() < 1.2
    assert cuda.reduce(lambda a, b: a + b)(ramp(1000, dtype="f8")) == 499500
    equal(add(ramp(5), ramp(5)), 2 * ramp(5))
    assert session.findings == []


@needs_numba_cuda
def test_a_device_array_that_a_kernel_closes_over(session):
    table = to_device(ramp(4))

    @cuda.jit
    def kernel(i, out):
        out[0] = table[i]

    out = np.zeros(1)
    table[3] = 8
    kernel[1, 1](3, out)
    assert (out[0], session.findings) == (8, [])


def test_a_tensor_on_the_cpu_stands_in_for_a_cuda_one(session):
    torch = pytest.importorskip("torch")
    out = torch.zeros(4)
    double[1, 4](cuda.as_cuda_array(torch.ones(4)), out)
    assert out.tolist() == [2] * 4


def test_wrapping_does_not_copy():
    array = ramp(4)
    assert host_array_of(simulated_array(array)) is array
    assert host_array_of(array) is None


def test_the_callback_follows_each_faulty_launch():
    calls = []
    with Session(on_fault=calls.append).hosting():
        double[1, 4](ramp(4), ramp(4))
        assert calls == []
        double[1, 4](ramp(4), ramp(3))
        double[1, 4](ramp(4), ramp(3))
    assert len(calls) == 2
    assert [finding.count for finding in calls[0].findings] == [2]


def test_sessions_nest_and_threads_keep_their_own(session):
    def launch_in(own):
        with own.hosting():
            for _ in range(20):
                double[1, 4](ramp(4), ramp(4))

    others = [Session() for _ in range(3)]
    threads = [threading.Thread(target=launch_in, args=(other,)) for other in others[1:]]
    for thread in threads:
        thread.start()
    launch_in(others[0])
    for thread in threads:
        thread.join()
    double[1, 4](ramp(4), ramp(4))
    assert [each.launches for each in (session, *others)] == [1, 20, 20, 20]


def test_everything_is_restored_after_an_error():
    def snapshot():
        functions = (cuda.jit, cuda.to_device, cuda.is_available)
        classes = (type(double), type(double[1, 1]), type(double.forall(1)))
        return [f.__code__ for f in functions], [dict(vars(c)) for c in classes], id(cuda.gpus)

    before = snapshot()
    with pytest.raises(ZeroDivisionError), Session().hosting():
        assert is_hosting() and cuda.is_available()
        kernel = cuda.jit("void(float32[:], float32[:])")(double.py_func)
        kernel[1, 4](ramp(4), ramp(4))
        raise ZeroDivisionError
    assert not is_hosting()
    assert snapshot() == before
    assert not kernel.overloads


@pytest.mark.parametrize("make", ["device_array_like", "pinned_array_like", "mapped_array_like"])
def test_an_array_like_a_view_keeps_the_order_of_its_axes(make):
    with Session().hosting():
        view = cuda.device_array((6, 4, 2), "f4", order="F")[::2, ::2]
        assert getattr(cuda, make)(view).strides == (4, 12, 24)


def test_numbas_own_helpers_work_or_say_that_they_cannot():
    from numba.cuda.kernels.transpose import transpose

    x = np.arange(6.0).reshape(2, 3)
    with (session := Session()).hosting():
        assert (transpose(cuda.to_device(x)).copy_to_host() == x.T).all()
        assert isinstance(cuda.devicearray.from_array_like(x), cuda.devicearray.DeviceNDArray)
        with pytest.raises(UnsupportedError, match="inspect_asm"):
            cuda.jit("void(int32)")(lambda n: None).inspect_asm()
    assert not session.findings


def test_ufuncs_broadcast_device_arrays():
    x = np.arange(6, dtype="f4").reshape(2, 3)
    with (session := Session()).hosting():

        @numba.vectorize(["float32(float32, float32)"], target="cuda")
        def add(a, b):
            return a + b

        assert (add(cuda.to_device(x), cuda.to_device(x[:1])).copy_to_host() == x + x[0]).all()
        assert not session.warnings
        assert (add(cuda.to_device(x), cuda.to_device(x[0])).copy_to_host() == x + x[0]).all()
        assert "leading axes" in session.warnings[0]


def test_numpy_arguments_are_copies_where_that_shows():
    @cuda.jit
    def reverse(x, y):
        y[cuda.grid(1)] = x[x.size - 1 - cuda.grid(1)]

    same, unaligned = ramp(8), np.zeros(33, "u1")[1:].view("f4")
    with (session := Session()).hosting():
        reverse[1, 8](same, same)
        reverse[1, 8](same, unaligned)
    assert not session.findings
    equal([same, unaligned], [ramp(8)[::-1], ramp(8)])


@needs_numba_cuda
def test_a_kernel_may_write_to_a_device_array_that_it_captures():
    with Session().hosting():
        captured = cuda.device_array(2)

        @cuda.jit
        def kernel():
            captured[cuda.grid(1)] = 5

        kernel[1, 2]()
        equal(captured.copy_to_host(), [5, 5])


def test_one_signature_takes_integers_of_the_other_sign():
    x = np.zeros(1, "u4")
    with (session := Session()).hosting():

        @cuda.jit("void(int32[:])")
        def kernel(x):
            x[0] = -1

        kernel[1, 1](x)
    assert not session.findings and x[0] == 2**32 - 1


def test_recompile_takes_in_a_changed_constant():
    x, value = np.zeros(1), 1

    @cuda.jit
    def kernel(x):
        x[0] = value

    with Session().hosting():
        kernel[1, 1](x)
        value = 2
        kernel.recompile()
        kernel[1, 1](x)
    assert x[0] == 2


@pytest.mark.parametrize(
    ("signatures", "words"),
    [
        ("(f8[::1], i4, i4)", "x is 1.5, but the signature says int32"),
        (["(f8[::1], f4, f8)", "(f8[::1], f8, f4)"], "Ambiguous"),
    ],
)
def test_numbers_that_numba_refuses_for_a_signature(signatures, words, session):
    @cuda.jit(signatures)
    def add(total, x, y):
        total[0] = x + y

    add[1, 1](np.zeros(1), 1.5, 2.5)
    assert kinds(session) == ["launch"] and words in session.findings[0].message


def test_pointers_are_integers_and_reversed_arrays_stay_on_the_device(session):
    x, stream = to_device(ramp(4)), cuda.stream()
    assert int(x.gpu_data.device_pointer) == host_array_of(x).ctypes.data
    assert int(stream.handle) == stream.handle.value == int(stream)
    with pytest.raises(NotImplementedError, match="negative strides"):
        x[::-1].copy_to_host()
