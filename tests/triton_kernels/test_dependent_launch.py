"""With `launch_pdl=True` a kernel may start before the one before it has ended."""

import pytest
import torch
import triton
import triton.language as tl

import refcheck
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
def await_flag(x, y, flag):
    while tl.atomic_add(flag, 0) == 0:
        pass
    tl.store(y + tl.arange(0, 256), tl.load(x + tl.arange(0, 256)))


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


def test_a_flag_may_take_the_place_of_the_wait():
    def copy(x):
        middle, y, flag = torch.empty_like(x), torch.empty_like(x), x.new_zeros(1).int()
        raise_flag[(1,)](x, middle, flag)
        await_flag[(1,)](middle, y, flag, launch_pdl=True)
        return y

    assert refcheck.check(copy, torch.clone, (normal(256),), device="cpu")


def test_the_launches_of_an_autotuner_do_not_overlap():
    tuned = triton.autotune([triton.Config({"B": 64}), triton.Config({"B": 128})], [])(scale)
    with refcheck.simulate():
        x, y = normal(256).cuda(), torch.empty(256, device="cuda")
        tuned[lambda meta: (256 // meta["B"],)](x, x, y, "never", launch_pdl=True)
        assert torch.equal(y, x * x)
