"""The two clocks of a GPU, held against a kernel that knows how long it ran."""

import ctypes
import struct
from types import SimpleNamespace

import pytest

from refcheck.gpu import driver, programs
from refcheck.gpu.numba_target import has_numba_cuda
from refcheck.timing.clocks import (
    WAIT,
    Activity,
    Cupti,
    SpinKernel,
    TracingError,
    busy_ticks,
    device_clock,
    event_clock,
)
from refcheck.timing.timers import READ

SPIN = 2e-3


@pytest.mark.parametrize(
    ("spans", "busy"),
    [
        ([], 0),
        ([(10, 20), (100, 105)], 15),
        ([(15, 30), (10, 20)], 20),
        ([(10, 50), (20, 30), (40, 60)], 50),
    ],
)
def test_gaps_and_overlaps_are_not_counted(spans, busy):
    assert busy_ticks(Activity(*span, False) for span in spans) == busy


def tracer_of(*records):
    """With a stand-in for CUPTI that delivers these (kind, direction, start, end)."""
    data = b"".join(struct.pack("<IB11xQQ", *record) for record in records)
    buffer = ctypes.create_string_buffer(data)

    def next_record(address, size, record):
        record._obj.value = record._obj.value + 32 if record._obj.value else address.value
        return record._obj.value >= address.value + size.value

    def flush(flags):
        tracer._callbacks[1](None, 0, ctypes.addressof(buffer), len(data), len(data))

    library = SimpleNamespace(
        cuptiActivityFlushAll=flush,
        cuptiActivityGetNextRecord=next_record,
        cuptiActivityGetNumDroppedRecords=lambda *arguments: 0,
    )
    tracer = Cupti(library)
    return tracer


def test_records_of_work_are_read_and_others_ignored():
    tracer = tracer_of((10, 1, 5, 9), (5, 0, 0, 0), (1, 2, 11, 12), (1, 8, 13, 14))
    assert tracer.take() == [(5, 9, False), (11, 12, True), (13, 14, False)]


def test_work_with_no_time_is_an_error_and_not_zero():
    with pytest.raises(TracingError, match="lost"):
        tracer_of((10, 0, 0, 0)).take()


@pytest.mark.skipif(not has_numba_cuda(), reason="needs the extra 'cuda'")
@pytest.mark.parametrize("program", [READ, WAIT], ids=["read", "wait"])
def test_the_clocks_kernels_compile(program):
    ptx = program.ptx((7, 5))
    assert "ld." in ptx.replace("ld.param", "")
    assert programs.assemble(ptx, (9, 0))


def share_of_spin(clock):
    """The least of several, since other processes may interrupt the GPU."""
    spinner = SpinKernel(driver.context(0))
    return min(
        clock.measure(lambda: spinner.spin(SPIN))[1].seconds / spinner.seconds_spun
        for _ in range(25)
    )


@pytest.mark.gpu
def test_the_traced_clock_counts_seconds_also_after_pytorchs_profiler():
    torch = pytest.importorskip("torch")
    for _ in range(2):
        with device_clock(0) as clock:
            assert "CUPTI's" in clock.method
            assert share_of_spin(clock) == pytest.approx(1, rel=0.1)
            assert clock.measure(lambda: 7) == (7, (0, 0, True, 0))
        with torch.profiler.profile() as profile, device_clock(0) as clock:
            assert "events" in clock.method
        assert any("wait" in event.name for event in profile.events())


@pytest.mark.gpu
def test_the_event_clock_sees_a_side_stream_and_a_call_that_waits():
    torch = pytest.importorskip("torch")
    side = torch.cuda.Stream()

    def hide_work():
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)

    hide_work()
    with event_clock(driver.context(0), "it is under test") as clock:
        # No GPU does that many cycles in less.
        assert clock.measure(hide_work)[1].seconds > 0.04
        assert any(clock.measure(lambda: None)[1].excludes_host for _ in range(5))
        assert not clock.measure(torch.cuda.synchronize)[1].excludes_host
