"""With `launch_pdl=True` a kernel may start before the one before it has ended."""

import pytest
import torch
import triton
import triton.language as tl

import refcheck
from refcheck.emulator import Session
from tests.support import finding
from tests.triton_kernels.case import normal


@triton.jit
def scale(x, weights, y, WAITS: tl.constexpr, B: tl.constexpr = 128):
    i = tl.program_id(0) * B + tl.arange(0, B)
    if WAITS == "first":
        tl.extra.cuda.gdc_wait()
    weight = tl.load(weights + i)
    if WAITS == "between":
        tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    tl.store(y + i, weight * tl.load(x + i))


@triton.jit
def raise_flag(x, y, flag):
    tl.extra.cuda.gdc_launch_dependents()
    tl.store(y + tl.arange(0, 256), tl.load(x + tl.arange(0, 256)))
    tl.debug_barrier()
    tl.atomic_xchg(flag, 1)


@triton.jit
def await_flag(x, y, flag, IS_EARLY: tl.constexpr):
    if IS_EARLY:
        values = tl.load(x + tl.arange(0, 256))
    while tl.atomic_add(flag, 0) == 0:
        pass
    if not IS_EARLY:
        values = tl.load(x + tl.arange(0, 256))
    tl.store(y + tl.arange(0, 256), values)


@triton.jit
def move(x, y, STEPS: tl.constexpr):
    """In this order it waits, triggers, reads x, and writes zeros or what it read to y."""
    values = tl.zeros([256], tl.float32)
    for step in tl.static_range(len(STEPS)):
        if STEPS[step] == "wait":
            tl.extra.cuda.gdc_wait()
        elif STEPS[step] == "trigger":
            tl.extra.cuda.gdc_launch_dependents()
        elif STEPS[step] == "read":
            values = tl.load(x + tl.arange(0, 256))
        else:
            tl.store(y + tl.arange(0, 256), values)


def launch(x, y, steps):
    move[(1,)](x, y, tuple(map(tl.constexpr, steps.split())), launch_pdl=True)


def check(waits, *, launch_pdl=True, makes_weights=False, between=lambda x: None):
    def cube(x):
        square, y = torch.empty_like(x), torch.empty_like(x)
        scale[(2,)](x, x, square, "first", launch_pdl=launch_pdl)
        between(x)
        inputs = (x, square) if makes_weights else (square, x)
        scale[(2,)](*inputs, y, waits, launch_pdl=launch_pdl)
        return y

    return refcheck.check(cube, lambda x: x * x * x, (normal(256),), device="cpu")


@pytest.mark.parametrize(
    ("waits", "options"),
    [
        ("first", {"makes_weights": True}),
        ("between", {}),
        ("never", {"launch_pdl": False}),
        ("never", {"between": lambda x: torch.cuda.synchronize()}),
        ("never", {"between": torch.sin}),
    ],
)
def test_a_launch_that_waits_or_need_not_passes(waits, options):
    report = check(waits, **options)
    assert report.passed and not report.warnings, report


@pytest.mark.parametrize(("waits", "name"), [("never", "x"), ("between", "weights")])
def test_an_access_before_the_wait_races(waits, name):
    race = finding(check(waits, makes_weights=name == "weights"), "race")
    assert f"reads {name}[0]" in race.message and "gdc_wait" in race.message


def races_in(code):
    with (session := Session()).hosting():
        arrays = [normal(256).cuda() for _ in range(4)]
        torch.cuda.synchronize()
        code(*arrays)
    return [each.message for each in session.findings]


@pytest.mark.parametrize("is_early", [False, True])
def test_a_flag_takes_the_place_of_the_wait_for_what_follows_it(is_early):
    def code(x, middle, y, _):
        raise_flag[(1,)](x, middle, flag := x.new_zeros(1).int())
        await_flag[(1,)](middle, y, flag, is_early, launch_pdl=True)

    assert len(races_in(code)) == is_early


@pytest.mark.parametrize(
    ("first", "second", "races"),
    [
        ("trigger read write", "write wait", True),
        ("trigger read write", "wait write", False),
        ("read trigger write", "write wait", False),
        ("read write", "write wait", False),
    ],
)
def test_an_early_write_races_with_reads_after_the_trigger(first, second, races):
    found = races_in(lambda x, y, z, _: (launch(x, y, first), launch(z, x, second)))
    assert len(found) == races and all("which reads there" in each for each in found)


@pytest.mark.parametrize(("middle", "races"), [("trigger wait", True), ("wait trigger", False)])
def test_a_trigger_before_the_wait_lets_an_older_launch_overlap(middle, races):
    def code(x, y, z, w):
        launch(x, y, "trigger read write")
        launch(x, z, middle + " read write")
        launch(y, w, "read wait write")

    assert len(races_in(code)) == races


@pytest.mark.parametrize(
    ("steps", "races"), [("read wait write", True), ("wait read write", False)]
)
def test_a_dependent_launch_overlaps_an_operator_of_pytorchs(steps, races):
    assert len(races_in(lambda x, y, *_: launch(x.sin(), y, steps))) == races


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_kernel_is_over_once_a_stream_that_waited_for_it_is_joined(is_joined):
    def code(x, y, z, _):
        own, side = torch.cuda.current_stream(), torch.cuda.Stream()
        launch(x, y, "read write")
        side.wait_stream(own)
        with torch.cuda.stream(side):
            x.sin()
        if is_joined:
            own.wait_stream(side)
        launch(y, z, "read wait write")

    assert len(races_in(code)) == (not is_joined)


def test_the_launches_of_an_autotuner_do_not_overlap():
    tuned = triton.autotune([triton.Config({"B": 64}), triton.Config({"B": 128})], [])(scale)
    with refcheck.simulate():
        x, y = normal(256).cuda(), torch.empty(256, device="cuda")
        tuned[lambda meta: (256 // meta["B"],)](x, x, y, "never", launch_pdl=True)
        assert torch.equal(y, x * x)
