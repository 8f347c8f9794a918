"""What a verdict costs, what the report says of its bound, and that it never varies."""

import tracemalloc

import numpy as np
import pytest

import refcheck
from refcheck import Auto
from refcheck.tolerance import comparison, study
from refcheck.tolerance.envelope import Envelope
from tests.tolerance.arithmetic import Draw, bf16, f16, f32, kernel, stepped_matmul, tf32, through
from tests.tolerance.formulas import layer_norm, softmax
from tests.tolerance.margins import full_bounds_only, reports_of, worst_ratio
from tests.tolerance.test_cases import CASES

A, B = Draw(0).normal(256, 256), Draw(1).normal(256, 256)


class Counted:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, *arguments):
        self.calls += 1
        return self.function(*arguments)


def tf32_product(a, b):
    return tf32(a) @ tf32(b)


def test_an_exact_kernel_needs_no_noisy_run():
    reference = Counted(np.negative)
    assert "equal to the reference" in str(refcheck.validate(np.negative, reference, (A,)))
    assert reference.calls == 1


@pytest.mark.parametrize("fill", ["normal", "uniform"])
@pytest.mark.parametrize("product", [np.matmul, stepped_matmul])
def test_a_right_product_needs_one_noisy_run(product, fill):
    reference, make = Counted(np.matmul), getattr(Draw(0), fill)
    refcheck.validate(product, reference, (make(256, 512), make(512, 256)))
    assert reference.calls <= 2


def attended(q, k, v):
    return softmax(q @ k.T / 8) @ v


HEADS = Draw(0).normal(1024, 64), Draw(1).normal(128, 64), Draw(2).normal(128, 64)


def test_a_large_product_of_intermediates_needs_one_noisy_run():
    def rounding_the_weights(q, k, v):
        return bf16(through(bf16, softmax(f32(q) @ f32(k).T / 8)) @ f32(v))

    problem = refcheck.prepare(reference := Counted(attended), tuple(map(bf16, HEADS)))
    problem.validate(rounding_the_weights)
    assert reference.calls == 2
    one_wrong = np.where(np.eye(1024, 64, 63), 0.03, 0)
    assert not problem.check(lambda *x: bf16(rounding_the_weights(*x) + one_wrong))


def assigned(q, k, v):
    y = np.empty((1024, 64))
    for rows in np.arange(1024).reshape(4, -1):
        y[rows] = attended(q[rows], k, v)
    return y


def concatenated(q, k, v):
    return np.concatenate([attended(rows, k, v) for rows in (q[:512], q[512:])])


@pytest.mark.parametrize("blockwise", [assigned, concatenated])
def test_a_product_that_is_put_together_from_blocks_takes_one_noisy_run(blockwise):
    problem = refcheck.prepare(reference := Counted(blockwise), tuple(map(bf16, HEADS)))
    problem.validate(lambda q, k, v: bf16(through(bf16, softmax(f32(q) @ f32(k).T / 8)) @ f32(v)))
    assert reference.calls == 2
    one_wrong = np.where(np.eye(1024, 64, 63), 0.03, 0)
    assert not problem.check(lambda *x: bf16(attended(*map(f32, x)) + one_wrong))


@pytest.mark.parametrize("how", ["mask", "where", "in place"])
def test_a_few_small_elements_do_not_get_their_neighbours_bound(how):
    few = np.eye(1024, 64, 60, bool)

    def reference(q, k, v, small=1e-3):
        y = attended(q, k, v)
        if how == "in place":
            y[few] *= small
            return y
        return y * np.where(few, small, 1) if how == "mask" else np.where(few, y * small, y)

    problem = refcheck.prepare(reference, tuple(map(bf16, HEADS)))
    problem.validate(lambda *x: bf16(reference(*map(f32, x))))
    assert not problem.check(lambda *x: bf16(reference(*map(f32, x), small=0)))


def test_a_block_of_small_products_does_not_get_its_rows_bound():
    a, b = Draw(0).normal(8, 128, 4096), Draw(1).normal(8, 4096, 256)
    b[3, :, 5:37] /= 60

    def one_tile_in_tf32(a, b):
        y = a @ b
        y[3, :, 5:37] = tf32(a[3]) @ tf32(b[3, :, 5:37].copy())
        return y

    problem = refcheck.prepare(np.matmul, (a, b))
    problem.validate(np.matmul)
    assert not problem.check(one_tile_in_tf32)


@pytest.mark.parametrize("error", [2**-10, 1, 1000])
def test_a_large_product_that_no_run_moves_stays_exact(error):
    a, b = (np.rint(2 * Draw(seed).normal(256, 256)) for seed in (0, 1))
    problem = refcheck.prepare(np.matmul, (a, b))
    problem.validate(np.matmul)
    report = problem.check(lambda a, b: a @ b + f32(np.eye(256, k=255) * error))
    assert report.outputs[0].mismatches == 1 and "compared exactly" in str(report), report


def test_a_run_that_moved_nothing_pools_to_no_allowance():
    (envelope := Envelope(A, 2**-12)).add(A, False)
    with np.errstate(invalid="ignore"):
        assert not envelope.bound(1, is_product=True).allowed.any()


def test_an_axis_of_one_at_the_end_costs_no_more_runs():
    reference = Counted(lambda a, b: (a[..., 0] @ b[..., 0])[..., None])
    a, b = (Draw(seed).normal(512, 512, 1) for seed in (0, 1))
    refcheck.validate(
        lambda a, b: stepped_matmul(a[..., 0], b[..., 0])[..., None], reference, (a, b)
    )
    assert reference.calls == 2


def untraceable(a, b):
    return np.asarray(memoryview(np.ascontiguousarray(a))) @ b


@pytest.mark.parametrize("function", [np.matmul, untraceable])
@pytest.mark.parametrize(
    "product",
    [
        tf32_product,
        lambda a, b: a @ b.T,
        lambda a, b: through(bf16, a) @ through(bf16, b),
        lambda a, b: np.where(np.eye(256)[7] * np.eye(256)[9][:, None], 0, a @ b),
    ],
)
def test_a_failure_costs_at_most_thirty_calls(product, function):
    reference = Counted(function)
    assert "FAILED" in str(refcheck.check(product, reference, (A, B)))
    assert reference.calls <= 30


def test_outputs_of_any_number_and_type_share_the_calls():
    types = [f32, f16, bf16, np.int32] * 8
    reference = Counted(lambda xs: [(0.3 * x).astype(t) for x, t in zip(xs, types, strict=True)])
    report = refcheck.check(
        lambda xs: [(0.31 * x).astype(t) for x, t in zip(xs, types, strict=True)],
        reference,
        (list(100 * A[:32]),),
    )
    assert not any(output.passed for output in report.outputs)
    assert reference.calls <= 30


def test_progress_is_shown_only_if_the_work_is_long(monkeypatch, capsys):
    refcheck.check(tf32_product, np.matmul, (A, B))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(study, "_SECONDS_BEFORE_PROGRESS", 0)
    refcheck.check(tf32_product, np.matmul, (A, B))
    assert "deriving the bound" in capsys.readouterr().err


def test_a_problem_derives_its_bound_once():
    reference = Counted(np.matmul)
    problem = refcheck.prepare(reference, (A, B))
    assert not problem.check(tf32_product)
    calls = reference.calls
    assert problem.check(stepped_matmul)
    assert not problem.check(lambda a, b: tf32(a) @ b)
    assert reference.calls == calls


def test_the_verdict_depends_on_nothing_but_the_call():
    used = refcheck.prepare(np.matmul, (A, B))
    for product in (tf32_product, stepped_matmul):
        assert used.check(product).outputs == refcheck.check(product, np.matmul, (A, B)).outputs


@pytest.mark.parametrize(
    "name", ["matmul-float32-normal", "windowed_attention-bfloat16", "prefix_sum"]
)
def test_early_bounds_are_never_wider_than_the_full_one(name):
    case = CASES[name](Draw(0))
    early, _ = reports_of(case)
    with full_bounds_only():
        full, _ = reports_of(case)
    assert all(worst_ratio(early[kernel]) >= worst_ratio(full[kernel]) > 0 for kernel in early)


def test_one_tiny_element_does_not_hide_among_large_ones():
    a, b = A.copy(), B.copy()
    a[7, 128:] *= 1e-9
    b[:128, 9] *= 1e-9

    def product(a, b):
        c = a @ b
        c[7, 9] *= 1.5
        return c

    refcheck.validate(np.matmul, np.matmul, (a, b))
    assert refcheck.check(product, np.matmul, (a, b)).outputs[0].first_mismatch == (7, 9)


def test_peak_memory_does_not_grow_with_the_runs(monkeypatch):
    a, b = Draw(0).normal(1024, 8), Draw(1).normal(8, 1024)

    def peak(runs):
        monkeypatch.setattr(comparison, "stages", lambda _: [runs])
        tracemalloc.start()
        try:
            assert not refcheck.check(lambda a, b: -a @ b, np.matmul, (a, b))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(3)  # compiles the comparison
    assert peak(24) < peak(3) + 2 * 1024**2 * 8


def test_the_report_gives_the_worst_ratio():
    passed, failed = (refcheck.check(p, np.matmul, (A, B)) for p in (np.matmul, tf32_product))
    assert 0 < worst_ratio(passed) <= 1 < worst_ratio(failed)
    assert f"worst error {worst_ratio(failed):.3g}x its bound" in str(failed)
    assert not passed.warnings


def test_inputs_that_cancel_get_a_warning():
    report = refcheck.check(layer_norm, layer_norm, (Draw(0).normal(16, 512, mean=1e6),))
    assert "so wide that this check means little" in report.warnings[0]


def test_a_lax_declaration_gets_a_warning_even_from_an_exact_kernel():
    inputs = A.astype(bf16), B.astype(bf16)
    report = refcheck.check(kernel(np.matmul), np.matmul, inputs, strategy=Auto(accumulate=bf16))
    assert "so wide that this check means little" in report.warnings[0]


def scaled_product(a, b, keep=lambda x: x):
    return keep(a * 0.3) @ b


def affine_norm(x, gain, bias, keep=lambda x: x):
    return keep(keep(layer_norm(x, keep=keep)) * gain) + bias


def batched_attention(q, k, v, keep=lambda x: x):
    return keep(softmax(keep(q @ k.swapaxes(1, 2) / 8))) @ v


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [f32, f16])
@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        (scaled_product, [(1500, 64), (64, 1500)]),
        (affine_norm, [(16384, 128), (128,), (128,)]),
        (batched_attention, [(256, 64, 64)] * 3),
        (lambda x, keep=np.asarray: keep(x * 0.3).sum(0), [(4, 1_000_000)]),
    ],
)
def test_no_element_in_a_million_is_unlucky(formula, shapes, dtype):
    draw = Draw(0)
    inputs = [draw.normal(*shape, dtype=dtype) for shape in shapes]
    refcheck.validate(
        kernel(lambda *x: formula(*x, keep=lambda y: through(dtype, y))), formula, inputs
    )


def test_a_sum_that_cancels_almost_to_nothing_needs_no_more_runs():
    a, b = A.astype("f8"), B.copy()
    for row in range(0, 256, 16):
        # Every term gives a little, and then a small one what rounding left of the sum.
        b[:, row] -= a[row] * (a[row] @ b[:, row]) / (a[row] @ a[row])
        term = np.argmin(abs(b[:, row] / a[row]))
        b[term, row] -= a[row] @ b[:, row] / a[row, term]
    reference = Counted(np.matmul)
    assert refcheck.check(np.matmul, reference, (A, b))
    assert reference.calls == 2
