"""The float32 matrix product that `contract` picks on a GPU."""

import numpy as np
import pytest

import refcheck
from refcheck.references import contraction
from refcheck_kernels.contraction import contract, plugins, workloads
from refcheck_kernels.tuning import hardware, peers
from tests.support import normal
from tests.tuned.picking import count_launches, launch_workload, ptx_of

pytest.importorskip("numba_cuda")
from numba.cuda import types

from refcheck_kernels.contraction import tuned

ROWS, COLUMNS, DEPTH = tuned.TILING[:3]
MATRICES = "ik,kj->ij"
SPECS = ["bik,bkj->bij", "bki,bkj->bij", "bik,bjk->bij", "bki,bjk->bij"]
directly = refcheck.launcher(tuned.launch)


@refcheck.launcher
def only_tuned(*arguments):
    assert tuned.fits(*arguments)
    tuned.launch(*arguments)


@pytest.fixture
def ampere():
    if hardware.capability() < hardware.AMPERE:
        pytest.skip("needs an Ampere GPU or later")


def operands(spec, spare=0, beta=-0.5, **sizes):
    """Each tensor has a gap of `spare` elements after every row."""

    def tensor(indices, seed):
        *outer, last = (sizes[index] for index in indices)
        return normal(*outer, last + spare, seed=seed)[..., :last]

    a, b, c = (tensor(part, n) for n, part in enumerate(spec.replace("->", ",").split(",")))
    d = refcheck.out(c.shape, "float32", [stride // c.itemsize for stride in c.strides])
    return spec, a, b, c, d, 1.5, beta


def passes(inputs, **options):
    return refcheck.validate(directly, contraction, inputs, device="cpu", **options)


@pytest.mark.parametrize("step", [-4, -1, 0, 1, 4])
def test_tile_edges(step):
    assert passes(operands(MATRICES, i=ROWS + step, j=COLUMNS + step, k=2 * DEPTH + step))


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS[1:])
@pytest.mark.parametrize(("spare", "i", "j", "k"), [(4, 132, 8, 28), (2, 5, 131, 3)])
def test_transposes_with_gaps(spec, spare, i, j, k):
    assert passes(operands(spec, spare, b=2, i=i, j=j, k=k))


def test_whole_runs_that_the_strides_misalign():
    assert passes(operands(MATRICES, spare=1, i=8, j=8, k=8))
    spec, _, *rest = operands(SPECS[0], b=2, i=8, j=8, k=8)
    assert passes((spec, normal(2, 65)[:, :64].reshape(2, 8, 8), *rest))


def test_a_d_that_lies_the_other_way():
    assert passes(operands("ki,jk->ji", i=12, j=132, k=20))


def test_axes_that_merge():
    assert passes(operands("xyhikl,xyklj->xyhij", x=2, y=2, h=3, i=4, j=8, k=3, l=4))


def test_more_rows_of_tiles_than_a_band():
    assert passes(operands(MATRICES, i=ROWS * tuned.BAND + 4, j=COLUMNS + 4, k=4))


def test_c_may_be_d():
    spec, a, b, c, _, alpha, beta = operands(MATRICES, i=7, j=COLUMNS + 2, k=5)
    expected = contraction(spec, a, b, c, alpha, beta)
    inputs = spec, a, b, c, refcheck.inout(c), alpha, beta
    strategy = refcheck.Pointwise(atol=1e-5)
    assert refcheck.validate(directly, expected, inputs, strategy=strategy, device="cpu")


def test_infinities_and_nan_stay_in_their_rows_and_columns():
    spec, a, b, c, d, alpha, _ = operands(MATRICES, i=9, j=10, k=DEPTH + 1)
    a[8, 0], b[DEPTH, 6], c[...] = np.inf, np.nan, np.nan
    assert passes((spec, a, b, c, d, alpha, 0))
    assert passes((spec, a, b, None, d, alpha, 0))


SQUARE = np.ones((128, 128), np.float32)
WIDE = np.ones((128, 256), np.float32)


@pytest.mark.parametrize(
    "change",
    [
        {"a": SQUARE.astype("float16")},
        {"d": SQUARE.astype("float64")},
        {"a": WIDE[:, ::2]},
        {"d": WIDE[:, ::2]},
        {"b": SQUARE[::-1]},
        {"a": SQUARE[:, :0], "b": SQUARE[:0]},
        {"a": SQUARE[:100], "d": SQUARE[:100]},
        {"a": SQUARE[:3], "b": np.ones((128, 6000), "f4"), "d": np.ones((3, 6000), "f4")},
        {
            "spec": "ikl,klj->ij",
            "a": WIDE.reshape(128, 2, 128)[..., :64],
            "b": SQUARE.reshape(2, 64, 128),
        },
        {"alpha": 0},
        {"alpha": 1e-60},
        {"alpha": 1j},
        {"beta": 1},
        {"c": SQUARE, "beta": 1e60},
    ],
)
def test_what_does_not_fit(change):
    arguments = {"spec": MATRICES, "a": SQUARE, "b": SQUARE, "c": None, "d": SQUARE}
    assert tuned.fits(**arguments)
    assert not tuned.fits(**arguments | change)


def test_the_main_loop_is_unrolled_and_the_sums_are_in_registers():
    triple = types.UniTuple(types.int64, 3)
    stack = types.Tuple([types.Array(types.float32, 1, "C"), triple])
    kernel = tuned.product_kernel(True, False, 4, tuned.TILING)
    ptx = ptx_of(kernel, *[stack] * 4, triple, types.float32, types.float32)
    assert ".local" not in ptx
    assert ptx.count("fma.rn.f32") >= DEPTH * ROWS * COLUMNS // tuned.TILING.threads


def test_the_baseline_computes_the_workload(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(peers, "pytorch", lambda: torch)
    monkeypatch.setattr(peers, "tensor", torch.as_tensor)
    monkeypatch.setattr(workloads, "SIZE", 8)
    (workload,) = plugins[0].workloads
    spec, a, b, c, d, alpha, beta = workload.inputs(np.random.default_rng(0))
    result = workload.baseline(spec, a, b, c, d, alpha, beta)
    refcheck.assert_close(result, contraction(spec, a, b, c, alpha, beta))


@pytest.mark.gpu
def test_the_workload_reaches_the_tuned_kernel(ampere, monkeypatch):
    launches = count_launches(monkeypatch, tuned)
    launch_workload(plugins[0], plugins[0].workloads[0])
    assert launches


@pytest.mark.gpu
def test_several_bands_of_tiles_and_many_slices(ampere):
    inputs = operands(MATRICES, i=ROWS * tuned.BAND + 132, j=3 * COLUMNS, k=512)
    assert refcheck.validate(only_tuned, contraction, inputs, device="cuda")


@pytest.mark.gpu
def test_a_view_that_starts_off_a_16_byte_boundary(ampere, monkeypatch):
    launches = count_launches(monkeypatch, tuned)
    spec, _, *rest = operands(MATRICES, i=128, j=128, k=16)
    inputs = spec, normal(128, 20)[:, 1:17], *rest
    assert refcheck.validate(contract, contraction, inputs, device="cuda")
    assert launches


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spec", "i", "j", "k"), [(SPECS[0], 132, 260, 20), (SPECS[3], 131, 133, 9)]
)
def test_guard_pages(ampere, spec, i, j, k):
    guard = refcheck.InvalidRegion("pages", align=16)
    inputs = operands(spec, b=2, i=i, j=j, k=k)
    assert refcheck.validate(only_tuned, contraction, inputs, guard=guard, device="cuda")


def build(rng, spec, multiple, spare, beta, b, **sizes):
    sizes = {index: -(-size // multiple) * multiple for index, size in sizes.items()}
    return only_tuned, contraction, operands(spec, spare, beta, b=b, **sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("spec", SPECS)
def test_ragged_shapes(ampere, spec):
    sizes = {"b": (1, 2), "i": (110, 300), "j": (150, 300), "k": (2, 70)}
    sizes |= {"spec": [spec], "multiple": [1, 4], "spare": [0, 4], "beta": [0, 2]}
    assert refcheck.sweep(build, sizes, cases=40, device="cuda")
