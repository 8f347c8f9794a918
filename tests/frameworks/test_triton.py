"""Triton's objects at the door and on their way to a worker. Most of it needs no GPU."""

import contextvars
import time

import pytest

import refcheck
from refcheck import check, out
from refcheck.kernels import adapt
from tests.support import kinds

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language
gluon = pytest.importorskip("triton.experimental.gluon")
from tests.frameworks.triton_kernels import twice  # noqa: E402

KWARGS = {"n": 8, "fault": 0, "BLOCK": 8}


@gluon.jit
def in_gluon(x):
    pass


@triton.constexpr_function
def doubled(n):
    return 2 * n


@triton.jit
def with_helper(x, BLOCK: tl.constexpr):
    tl.arange(0, doubled(BLOCK))


@triton.autotune([triton.Config({"BLOCK": size}) for size in (8, 16)], key=[])
@triton.jit
def tuned_copy(x, y, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, mask=i < 8), mask=i < 8)


@triton.jit
def negated(x):
    return -x


@triton.jit
def applying(x, y, function: tl.constexpr):
    tl.store(y + tl.arange(0, 8), function(tl.load(x + tl.arange(0, 8))))


@pytest.mark.parametrize("kernel", [twice, tuned_copy, in_gluon], ids=["jit", "tuned", "Gluon"])
def test_the_adapter_finds_the_function(kernel):
    adapted = adapt(kernel[(1,)])
    assert adapted.name in ("twice", "tuned_copy", "in_gluon")
    assert next(iter(adapted.signature().parameters)) == "x"
    with pytest.raises(refcheck.UsageError, match="no grid"):
        adapt(kernel)


def test_gluon_and_constexpr_functions_reach_the_worker():
    def arrived():
        return [in_gluon.is_gluon(), with_helper.fn.__globals__["doubled"](2) == 4]

    assert check(arrived, [True, True], (), timeout=30)


def test_the_allocator_reaches_the_worker():
    def allocated():
        return triton.runtime._allocation._allocator.get()(16, 16, 0).numel()

    def with_allocator():
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8))
        return check(allocated, 16, (), isolate=True)

    assert contextvars.copy_context().run(with_allocator)
    assert kinds(check(allocated, 16, (), isolate=True)) == {"crash"}


@pytest.mark.parametrize("timeout", [None, 30])
def test_a_launch_runs_on_the_emulator(timeout):
    inputs = torch.ones(8), out(8, "f4")
    report = check(
        twice[(1,)], lambda x: 2 * x, inputs, kwargs=KWARGS, timeout=timeout, device="cpu"
    )
    assert report and report.ran_on == "on the emulator"


@triton.constexpr_function
def after_sleeping(n, seconds):
    # Triton refuses a global function that is not its own.
    from time import sleep

    sleep(seconds)
    return n


@triton.jit
def slow_to_compile(x, y, SECONDS: tl.constexpr):
    i = tl.arange(0, after_sleeping(8, SECONDS))
    tl.store(y + i, tl.load(x + i))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["configured", "wrapped", "tuned"])
def test_compiling_does_not_count_against_the_timeout(form, device, tmp_path, monkeypatch):
    """The timeout is ample for a busy machine, and compiling takes longer on any."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    configs = [triton.Config({}, num_warps=warps) for warps in (1, 2)]
    kernel, seconds = {
        "configured": (slow_to_compile[(1,)], 6),
        "wrapped": (lambda *a, **k: slow_to_compile[(1,)](*a, **k), 6),
        "tuned": (triton.autotune(configs, key=[])(slow_to_compile)[(1,)], 3),
    }[form]
    inputs, start = (torch.arange(8.0, device=device), out(8, "f4")), time.monotonic()
    options = {"kwargs": {"SECONDS": seconds}, "timeout": 5, "device": device}
    assert check(kernel, lambda x, **_: x, inputs, **options)
    assert time.monotonic() - start > 6


@pytest.mark.gpu
def test_a_function_as_a_constant_compiles_under_a_timeout():
    inputs = torch.arange(8.0, device="cuda"), out(8, "f4")
    assert check(lambda x, y: applying[(1,)](x, y, negated), lambda x: -x, inputs, timeout=30)
