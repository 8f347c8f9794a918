"""PyTorch's streams order its own operations and Triton's launches."""

from functools import partial

import pytest

import refcheck
from tests.support import kinds

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.slow


@triton.jit
def double(x, y):
    i = tl.arange(0, 64)
    tl.store(y + i, 2 * tl.load(x + i))


def on_a_side_stream(x, skipped):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    middle, y = x + x, torch.empty_like(x)
    if skipped != "fork":
        side.wait_stream(main)
    with torch.cuda.stream(side):
        double[(1,)](middle, y)
    middle.record_stream(side)
    if skipped != "join":
        main.wait_stream(side)
    return y.clone()


def with_an_event(x, skipped):
    first, second, ready = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.Event()
    middle, y = torch.empty_like(x), torch.empty_like(x)
    torch.cuda.synchronize()
    with first:
        double[(1,)](x, middle)
        ready.record()
    with second:
        if skipped != "wait":
            ready.wait()
        double[(1,)](middle, y)
    second.synchronize()
    return y


def after_a_value(x, skipped):
    middle, y = torch.empty_like(x), torch.empty_like(x)
    double[(1,)](x, middle)
    if skipped != "item":
        middle[0].item()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        double[(1,)](middle, y)
    side.synchronize()
    return y


def in_halves(x, skipped):
    y, streams = torch.empty_like(x), [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for start, stream in zip((0, 32), streams, strict=True):
        part = slice(start, 64 if skipped == "end" else start + 32)
        with stream:
            y[part] = x[part]
            y[part].mul_(4)
    torch.cuda.synchronize()
    return y


def through_the_host(x, skipped):
    double[(1,)](x, middle := torch.empty_like(x))
    host = middle.to("cpu", non_blocking=True)
    if skipped != "download":
        torch.cuda.current_stream().synchronize()
    staged = (2 * host).pin_memory()
    y = staged.to("cuda", non_blocking=True)
    if skipped != "upload":
        torch.cuda.synchronize()
    staged.zero_()
    return y


def left_on_a_side_stream(x, skipped, side=None):
    side = side or torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with side:
        y = 4 * x
    if skipped != "join":
        torch.cuda.current_stream().wait_stream(side)
    return y


def long_after(x, skipped):
    middle = later = x + x
    for _ in range(300):
        later = later + 1
    side = torch.cuda.Stream()
    if skipped != "fork":
        side.wait_stream(torch.cuda.current_stream())
    with side:
        y = middle + middle
    side.synchronize()
    return y


def freed_early(x, skipped):
    main, side, middle = torch.cuda.current_stream(), torch.cuda.Stream(), x + x
    side.wait_stream(main)
    with side:
        y = middle + middle
    if skipped != "record":
        middle.record_stream(side)
    del middle
    zeros = torch.zeros_like(x)
    main.wait_stream(side)
    return y + zeros


def freed_before_the_join(x, skipped):
    main, side, middle = torch.cuda.current_stream(), torch.cuda.Stream(), x + x
    side.wait_stream(main)
    with side:
        y = middle + middle
    del middle
    result = torch.empty_like(x)
    main.wait_stream(side)
    return result.copy_(y)


def check(function, skipped, device):
    x = torch.linspace(1, 2, 64, device=device)
    return refcheck.check(function, lambda x, skipped: 4 * x, (x, skipped), device=device)


@pytest.mark.parametrize(
    "function",
    [
        *(on_a_side_stream, with_an_event, after_a_value, in_halves, through_the_host),
        *(left_on_a_side_stream, long_after, freed_early, freed_before_the_join),
    ],
)
def test_work_that_is_ordered_passes(function, device):
    report = check(function, None, device)
    assert report.passed and not report.warnings, report


@pytest.mark.parametrize(
    ("function", "skipped", "named"),
    [
        (on_a_side_stream, "fork", "PyTorch's add"),
        (on_a_side_stream, "join", "PyTorch's clone"),
        (with_an_event, "wait", "launch of double"),
        (after_a_value, "item", "launch of double"),
        (in_halves, "end", "PyTorch's setitem"),
        (through_the_host, "download", "The host reads"),
        (through_the_host, "upload", "The host writes"),
        (left_on_a_side_stream, "join", "writes result[0] on a stream that the caller's"),
        (long_after, "fork", "PyTorch's add"),
        (freed_early, "record", "record_stream"),
    ],
)
def test_a_missing_wait_is_a_race(function, skipped, named):
    report = check(function, skipped, "cpu")
    assert kinds(report) == {"race"} and named in report.findings[0].message, report
    assert report.findings[0].file == __file__


def test_the_caller_waits_for_a_stream_that_it_gives():
    with refcheck.simulate():
        side = torch.cuda.Stream()
    inputs = torch.linspace(1, 2, 64), "join"
    for function, kwargs in [
        (left_on_a_side_stream, {"side": side}),
        (partial(left_on_a_side_stream, side=side), {}),
        (lambda x, skipped: left_on_a_side_stream(x, skipped, side), {}),
    ]:
        refcheck.validate(function, lambda x, skipped: 4 * x, inputs, kwargs=kwargs, device="cpu")
