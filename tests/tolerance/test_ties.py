"""Indices among many equal values."""

import numpy as np
import pytest

import refcheck
from tests.tolerance.arithmetic import Draw


def tied_rows(step):
    x = Draw(0).uniform(32, 240)
    x[:, 5::step] = 2
    return x


def argmax(x):
    return x.argmax(-1)


@pytest.mark.parametrize("step", [2, 10, 30, 80])
def test_any_of_the_tied_indices_passes(step):
    ties = np.arange(5, 240, step)
    refcheck.validate(lambda x: np.resize(ties, len(x)), argmax, (tied_rows(step),))


@pytest.mark.parametrize("step", [30, 80])
def test_an_index_between_tied_ones_fails(step):
    report = refcheck.check(lambda x: argmax(x) + 1, argmax, (tied_rows(step),))
    assert report.outputs[0].mismatches == 32


def test_ties_in_a_torch_reference():
    torch = pytest.importorskip("torch")
    problem = refcheck.prepare(argmax, (torch.tensor(tied_rows(80)),))
    assert problem.check(lambda x: argmax(x) + 80)
    assert not problem.check(lambda x: argmax(x) + 1)


def few_values():
    return Draw(0).integers(64, 512, high=4).astype("f4")


def test_a_hundred_ties_excuse_only_themselves():
    problem = refcheck.prepare(argmax, (few_values(),))
    report = problem.validate(lambda x: 511 - x[:, ::-1].argmax(-1))
    assert "tied indices" in str(report)
    assert not problem.check(lambda x: np.full(64, 200))
    assert not problem.check(lambda x: np.full(64, 512))


def test_a_sort_may_order_ties_in_any_way_but_must_use_each_once():
    problem = refcheck.prepare(lambda x: np.argsort(x, axis=1), (few_values(),))
    problem.validate(lambda x: 511 - np.argsort(x[:, ::-1], axis=1, kind="stable"))
    assert not problem.check(lambda x: np.argsort(x, axis=1)[:, np.r_[0, 0:511]])


def test_a_stable_sort_has_one_answer():
    problem = refcheck.prepare(lambda x: np.argsort(x, axis=1, kind="stable"), (few_values(),))
    problem.validate(lambda x: np.argsort(x + np.arange(512) / 1024, axis=1))
    assert not problem.check(lambda x: 511 - np.argsort(x[:, ::-1], axis=1, kind="stable"))


@pytest.mark.parametrize("form", ["numpy", "torch"])
def test_the_top_few_among_ties(form):
    convert = pytest.importorskip("torch").tensor if form == "torch" else np.asarray

    def reference(x):
        return x.topk(8).indices if form == "torch" else np.argsort(-x, axis=1)[:, :8]

    x = few_values()
    last = 511 - np.argsort(-x[:, ::-1], axis=1, kind="stable")
    problem = refcheck.prepare(reference, (convert(x),))
    problem.validate(lambda _: convert(last[:, :8].copy()))
    assert not problem.check(lambda _: convert(last[:, [0, 1, 2, 3, 4, 5, 6, 300]]))
    assert not problem.check(lambda _: convert(last[:, [0, 1, 2, 3, 4, 5, 6, 6]]))


def test_keys_that_rounding_makes_ties():
    x = np.tile(Draw(0).normal(64, 1, 100), (1, 8, 1))
    x = Draw(1).rng.permuted(x, axis=2)
    x[:, 0] -= 1
    problem = refcheck.prepare(lambda x: x.sum(2).argmax(1), (x,))
    problem.validate(lambda x: x.sum(2).argmax(1))
    assert not problem.check(lambda x: np.zeros(64, int))


PICKS = {
    "a gather": lambda at: Draw(1).normal(512, 8)[at],
    "a one-hot": lambda at: np.arange(512) == at[:, None],
    "an index as a float": lambda at: at.astype("f4"),
    "a quotient": lambda at: at // 8,
}


@pytest.mark.parametrize("name", PICKS)
def test_what_follows_from_a_tied_index_is_no_noise(name):
    pick = PICKS[name]
    problem = refcheck.prepare(lambda x: pick(argmax(x)), (few_values(),))
    problem.validate(lambda x: pick(argmax(x)))
    problem.validate(lambda x: pick(511 - argmax(x[:, ::-1])))
    assert not problem.check(lambda x: pick(x.argmin(1)))
    assert "a choice among ties" in str(problem.check(lambda x: np.zeros_like(pick(argmax(x)))))


def test_values_sorted_by_tied_keys():
    inputs = Draw(0).integers(1024, high=8), Draw(1).normal(1024)
    problem = refcheck.prepare(lambda keys, values: values[np.argsort(keys)], inputs)
    problem.validate(lambda keys, values: values[np.argsort(keys, kind="stable")])
    assert not problem.check(lambda keys, values: 0 * values)
    assert not problem.check(lambda keys, values: values)


def test_ties_in_a_partition():
    problem = refcheck.prepare(lambda x: np.argpartition(x, 0, 1)[:, 0], (few_values(),))
    problem.validate(lambda x: 511 - x[:, ::-1].argmin(1))
    assert not problem.check(argmax)


def test_ties_in_a_pooling_window():
    torch = pytest.importorskip("torch")

    def indices(x):
        return torch.nn.functional.max_pool2d(x, 2, return_indices=True)[1]

    problem = refcheck.prepare(indices, (torch.tensor(few_values()[:2].reshape(2, 2, 16, 16)),))
    problem.validate(lambda x: 255 - indices(x.flip(2, 3)).flip(2, 3))
    assert not problem.check(lambda x: indices(-x))
