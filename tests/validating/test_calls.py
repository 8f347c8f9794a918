"""What `validate`, `check` and `prepare` accept, hand on and refuse."""

import functools
import gc
import inspect
import pickle
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import refcheck
from refcheck import Exact, Pointwise, UsageError, check, inout, out, prepare, scratch, validate
from tests.support import finding, kinds, normal
from tests.validating.kernels import double, twice

X = normal(6)


def double_into(x, y):
    y[:] = 2 * x


def test_validate_raises_where_check_returns():
    assert validate(twice, twice, (X,)).passed
    assert not check(np.abs, twice, (X,))
    with pytest.raises(refcheck.ValidationError, match="FAILED: absolute ran on the CPU") as raised:
        validate(np.abs, twice, (X,))
    assert kinds(raised.value.report) == {"mismatch"}


@pytest.mark.parametrize(("widen", "types"), [(True, "dDdlfd"), (False, "eFflff")])
def test_what_the_reference_gets(widen, types):
    seen = []

    def reference(*arguments):
        seen.append(arguments)
        return arguments[2], 0

    inputs = (
        X.astype("f2"), out(6, "f4"), X.astype("c8"), scratch(2, "f4"), inout(X), np.arange(3),
        "text", np.float32(2),
    )  # fmt: skip
    prepare(reference, inputs, kwargs={"block": 4}, widen=widen)
    got = seen[0]
    assert got[4] == "text"
    assert "".join("f" if isinstance(a, str) else a.dtype.char for a in got) == types


def test_the_reference_may_spoil_its_copies():
    def reference(x):
        x *= 2
        return x

    x = X.copy()
    assert check(twice, reference, (x,), widen=False)
    np.testing.assert_array_equal(x, X)


def test_a_buffer_shared_by_reference_and_kernel_hides_nothing():
    shared = np.empty(6)

    def into_shared(factor):
        return lambda x: np.multiply(x, factor, out=shared)

    assert not check(into_shared(3), into_shared(2), (X,))


def test_outputs_follow_the_order_of_the_marks():
    def kernel(total, x, top):
        total[...] += x.sum()
        top[...] = x.argmax()

    inputs = inout(np.array(1.0)), X.astype("f8"), out((), "i4")
    report = validate(kernel, lambda total, x: (total + x.sum(), x.argmax()), inputs)
    assert [output.name for output in report.outputs] == ["total", "top"]
    assert check(kernel, lambda total, x: {"top": x.argmax(), "total": total + x.sum()}, inputs)
    assert check(kernel, lambda total, x: [total + x.sum(), x.argmax()], inputs)
    assert not check(kernel, lambda total, x: (x.argmax(), total + x.sum()), inputs)


def test_returned_dicts_match_by_key():
    def reference(x):
        return {"twice": 2 * x, "next": x + 1}

    assert check(lambda x: {"next": x + 1, "twice": 2 * x}, reference, (X,))
    report = check(lambda x: {"next": x, "twice": 2 * x}, reference, (X,))
    assert finding(report, "mismatch").argument == "result['next']"
    assert kinds(check(lambda x: {"next": x + 1}, reference, (X,))) == {"shape"}
    loose = {"next": Pointwise(atol=2)}
    assert check(lambda x: {"next": x, "twice": 2 * x}, reference, (X,), strategy=loose)


def test_arrays_inside_containers_and_kwargs_are_guarded_too():
    def kernel(pair, *, y):
        pair[1][0] = 0
        y[:] = pair[0]

    x = X.copy()
    report = check(kernel, lambda pair: pair[0], ([x, x[3:]],), kwargs={"y": out(6, "f4")})
    assert "pair[1]" in [f.argument for f in report.findings if f.kind == "input-modified"]
    assert report.outputs[0].name == "y"
    np.testing.assert_array_equal(x, X)


def test_a_stored_result():
    assert check(double_into, 2 * X, (X, out(6, "f4")))
    assert not check(double_into, 3 * X, (X, out(6, "f4")))


def test_an_inout_that_is_not_compared():
    def kernel(state, y):
        state["calls"] += 1
        y[:] = state["calls"]

    state = np.zeros(2, [("calls", "i4"), ("seed", "u8")])
    assert check(kernel, lambda state: [1, 1], (inout(state, compared=False), out(2, "i4")))
    assert kinds(check(kernel, lambda state: [1, 1], (state, out(2, "i4")))) == {"input-modified"}


def test_wrong_shapes_and_kinds_are_findings():
    assert kinds(check(lambda x: x[:, None], lambda x: x, (X,))) == {"shape"}
    assert kinds(check(lambda x: x.astype(int), np.trunc, (X,))) == {"dtype"}
    assert kinds(check(double_into, lambda x: 2 * x + 0j, (X, out(6, "f4")))) == {"dtype"}


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize(
    ("kernel", "kind", "words"),
    [
        (lambda x: None, "shape", "returned nothing"),
        (lambda x: {}, "shape", "returned nothing"),
        (lambda x: (2 * x, x), "shape", "result[0], result[1]"),
        (lambda x: "ok", "dtype", "result is str"),
        (lambda x: np.array(["ok"]), "dtype", "holds no numbers"),
        (lambda x: np.ma.masked_less(x, 0), "dtype", "masked"),
    ],
)
def test_a_bad_result_is_the_kernel_s_failure(kernel, kind, words, isolate):
    (found,) = check(kernel, twice, (X,), isolate=isolate).findings
    assert found.kind == kind
    assert words in found.message


def test_a_mismatch_says_which_kwargs_the_reference_did_not_get():
    def scale(x, y=None, factor=2):
        y[:] = factor * x

    def run(factor):
        return check(scale, twice, (X,), kwargs={"y": out(6, "f4"), "factor": factor})

    assert "the reference did not get factor;" in str(run(3))
    assert run(2).warnings == ()


class Raises:
    def __call__(self, x, extra=None):
        raise ValueError


@pytest.mark.parametrize(
    "kernel", [Raises(), Raises().__call__, functools.partial(Raises(), extra=1)]
)
def test_a_crash_in_a_callable_object_has_its_line(kernel):
    found = finding(check(kernel, twice, (X,)), "crash")
    assert (found.file, found.line) == (__file__, Raises.__call__.__code__.co_firstlineno + 1)


def test_a_declared_type_is_compared_by_value():
    def rounds(x, y):
        y[:] = np.rint(x)

    assert check(rounds, np.rint, (X, out(6, "i1")), strategy=Exact())
    assert not check(rounds, lambda x: x, (X, out(6, "i1")), strategy=Exact())


def test_a_problem_runs_its_reference_once_and_keeps_its_inputs():
    calls, x = [], X.copy()

    def reference(x, y):
        calls.append(1)
        return x + y

    def add(x, y):
        y += x

    problem = prepare(reference, (x, inout(np.ones(6))), strategy=Exact())
    x[:] = 0
    assert problem.validate(add)
    assert not problem.check(lambda x, y: None)
    assert problem.check(add)
    assert len(calls) == 1


@pytest.mark.parametrize("error", [ZeroDivisionError("oops"), SystemExit(0), UsageError("mine")])
def test_a_kernel_that_raises_is_a_crash(error):
    def kernel(x):
        raise error

    report = check(kernel, twice, (X,))
    found = finding(report, "crash")
    assert type(error).__name__ in found.message
    assert found.line == kernel.__code__.co_firstlineno + 1
    assert "did not finish" in str(report)


def test_an_interrupt_is_not_swallowed():
    def kernel(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check(kernel, twice, (X,))


@functools.wraps(double_into)
def wrapped(*arguments):
    return double_into(*arguments)


class Foreign:
    def __array__(self):
        return X


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: check(double, twice, (X, out(6, "f4"))), r"double\[grid, block\]"),
        (lambda: check(twice, double[1, 6], (X,)), "the order is kernel, reference"),
        (lambda: check(X, twice, (X,)), "refcheck.compare"),
        (lambda: check(double[1, 6], twice, (X, X)), "mark no output"),
        (lambda: check(double[1, 6], twice, (out(6, "f4"),)), "missing a required argument: 'y'"),
        (lambda: check(double[1, 6], twice, (X, out(6, "f4")), kwargs={"a": 1}), "kwargs cannot"),
        (lambda: check(double_into, twice, (X,)), "do not fit"),
        (lambda: check(twice, lambda x: None, (X,)), "the reference returned nothing"),
        (lambda: check(twice, lambda x: 1 / 0, (X,)), "reference raised ZeroDivisionError"),
        (lambda: check(twice, lambda x: sys.intern(x), (X,)), "reference raised TypeError"),
        (lambda: check(double_into, double_into, (X, out(6, "f4"))), "without out and scratch"),
        (lambda: check(double_into, twice, (inout(X), out(6, "f4"))), "1 value, but inputs mark 2"),
        (lambda: check(twice, twice, X), r"as in \(x,\)"),
        (lambda: check(twice, twice, (Foreign(),)), r"inputs\[0\] is a Foreign"),
        (lambda: check(twice, twice, (np.ma.masked_less(X, 0),)), r"inputs\[0\] is a masked"),
        (lambda: check(twice, twice, (X,), stratgy=Exact()), "did you mean strategy"),
        (lambda: check(twice, twice, (X,), rtol=1), r"Pointwise\(rtol"),
        (lambda: check(twice, twice, (X,), BLOCK=None), "kwargs="),
        (lambda: check(twice, twice, (X,), device="gpu"), "device='gpu'"),
        (lambda: check(twice, twice, (X,), guard="off"), r"InvalidRegion\('off'\)"),
        (lambda: check(twice, twice, (X,), runs=0), "runs=0"),
        (lambda: refcheck.InvalidRegion("nan"), "mode='nan'"),
        (lambda: check(twice, twice, (SimpleNamespace(w=X),)), "with arrays in it"),
        (lambda: check(double_into, twice, (X, out)), "call it"),
        (lambda: check(wrapped, twice, (X,)), "do not fit"),
        (lambda: out((2**40, 2**40), "f4"), "larger than any memory"),
        (lambda: scratch(3, "(2,)f4"), "not a type that a kernel can write"),
        (lambda: out(-1, "f4"), "negative"),
        (lambda: out((2.0, 3), "f4"), "whole number"),
        (lambda: out(2, None), "dtype=None"),
        (lambda: out((2, 3), "f4", strides=(1,)), "each axis"),
        (lambda: out((2, 3), "f4", strides=(2, 1)), "share memory"),
        (lambda: out(3, "f4", where=[1, 0, 1]), "bool"),
        (lambda: out(3, "f4", where=[True, False]), "does not fit"),
        (lambda: inout([1, 2]), "takes an array"),
        (lambda: refcheck.bits(3), "takes an array"),
    ],
)
def test_mistakes_in_the_call(mistake, message):
    with pytest.raises(UsageError, match=message):
        mistake()


def test_strides_may_interleave_without_overlap():
    assert check(lambda y: y.fill(1), np.ones((2, 3)), (out((2, 3), "f4", strides=(3, 2)),))


def test_one_element_stands_for_a_number():
    assert check(lambda x, y: y.fill(x.sum()), np.sum, (X, out(1, "f4")))
    assert not check(lambda x, y: y.fill(x[1:].sum()), np.sum, (X, out(1, "f4")))


def test_every_call_draws_the_same_random_numbers():
    def noisy(x, rng):
        return x + rng.random(6)

    rng = np.random.default_rng(0)
    assert check(noisy, noisy, (X, rng))
    assert rng.random() == np.random.default_rng(0).random()


def test_a_report_s_arrays_are_the_user_s_to_change():
    problem = prepare(twice, (X,), strategy=Exact())
    output = problem.check(lambda x: x).outputs[0]
    output.expected[...] = output.actual
    assert not problem.check(lambda x: x)


def test_a_problem_is_not_pickled_with_its_addresses():
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(prepare(2 * X, (X,)))


def test_a_kernel_that_raises_leaves_no_buffer_behind():
    seen = []

    def kernel(x):
        seen.append(weakref.ref(x))
        raise ValueError

    gc.disable()
    try:
        check(kernel, twice, (X,))
        assert seen[0]() is None
    finally:
        gc.enable()


def test_the_options_show_in_the_signature():
    parameters = inspect.signature(validate).parameters
    assert list(parameters)[:5] == ["kernel", "reference", "inputs", "kwargs", "strategy"]
    assert parameters["device"].default == "auto"
