"""The precision is the problem's: from its types, or from what the caller has chosen."""

import numpy as np
import pytest

import refcheck
from refcheck import Auto, out
from tests.tolerance.arithmetic import Draw, bf16, f8, f16, f32, f64

A, B = Draw(0).normal(64, 256), Draw(1).normal(256, 64)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("posed", "returned"), [(f32, f8), (f32, bf16), (f32, f16), (f64, f32), (f16, f8)]
)
def test_a_narrower_result_is_a_finding_that_names_the_remedy(posed, returned):
    inputs = A.astype(posed), B.astype(posed)
    (finding,) = refcheck.check(lambda a, b: (a @ b).astype(returned), np.matmul, inputs).findings
    assert finding.kind == "dtype"
    assert f"posed in {np.dtype(posed).name}" in finding.message
    assert "cast the reference's result" in finding.message


def test_each_remedy_works():
    def narrow(a, b):
        return (a @ b).astype(bf16)

    refcheck.validate(narrow, narrow, (A, B))
    refcheck.validate(narrow, np.matmul, (A, B), strategy=Auto(compute="bfloat16"))
    inputs = (A, B, out((64, 64), bf16))
    refcheck.validate(lambda a, b, c: np.copyto(c, narrow(a, b)), np.matmul, inputs)


def test_a_wider_result_promises_nothing_more():
    refcheck.validate(lambda a, b: (a @ b).astype(f64), np.matmul, (A, B))


def test_a_wide_scale_does_not_widen_the_problem():
    inputs = A.astype(bf16), B[:, 0].copy()
    refcheck.validate(
        lambda x, s: (x * s).astype(bf16), lambda x, s: (x * s).astype(x.dtype), inputs
    )


def test_autocast_counts_when_the_caller_chose_it(torch, device):
    def leaked(a, b):
        with torch.autocast(device, torch.bfloat16):
            return (a @ b).softmax(1).float()

    def layer(a, b):
        return (a @ b).softmax(1)

    inputs = [torch.tensor(x / 4, device=device) for x in (A, B)]
    assert not refcheck.check(leaked, layer, inputs)
    with torch.autocast(device, torch.bfloat16):
        assert "taken as declared: bfloat16 by autocast" in str(
            refcheck.validate(layer, layer, inputs)
        )
        assert not refcheck.check(lambda a, b: layer(a[:, 1:], b[1:]), layer, inputs)
        # It governs no operation here.
        assert not refcheck.check(lambda a: a.bfloat16().float().exp(), torch.exp, inputs[:1])


@pytest.mark.gpu
def test_tf32_counts_for_the_operations_that_its_switch_governs(torch, monkeypatch):
    def rounded(function):
        return lambda *inputs: function(*(x.half().float() for x in inputs))

    conv, matrices = torch.nn.functional.conv2d, [torch.tensor(x).cuda() for x in (A, B)]
    image = matrices[0].reshape(1, 64, 16, 16), matrices[1].reshape(64, 64, 2, 2)
    assert "tf32 by torch.backends.cudnn" in str(refcheck.validate(rounded(conv), conv, image))
    assert not refcheck.check(rounded(torch.matmul), torch.matmul, matrices)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert not refcheck.check(rounded(conv), conv, image)
    assert "taken as declared" in str(refcheck.validate(torch.matmul, torch.matmul, matrices))
    assert not refcheck.check(rounded(torch.exp), torch.exp, matrices[:1])


@pytest.mark.gpu
def test_a_tf32_dot_counts_in_the_triton_kernel_that_ran(torch):
    pytest.importorskip("triton")
    from tests.tolerance.triton_dot import product

    a, b = (torch.tensor(x[:64, :64].copy()).cuda() for x in (A, B))
    report = refcheck.validate(lambda a, b: product(a, b, "tf32"), torch.matmul, (a, b))
    assert "taken as declared: tf32 by tl.dot" in str(report)
    report = refcheck.validate(lambda a, b: product(a, b, "ieee"), torch.matmul, (a, b))
    assert "taken as declared" not in str(report)
    assert not refcheck.check(
        lambda a, b: product(a.half().float(), b, "ieee"), torch.matmul, (a, b)
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_module_is_a_reference_as_it_is(torch, device, dtype):
    nn, dtype = torch.nn, getattr(torch, dtype)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 32))
    model.to(device, dtype)
    problem = refcheck.prepare(model, (torch.tensor(A).to(device, dtype),))
    assert model[1].num_batches_tracked == 0
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    problem.validate(model)
    assert not problem.check(lambda x: model(x) - model[3].bias)


def test_a_function_that_closes_over_weights(torch):
    layer = torch.nn.Linear(256, 64)
    problem = refcheck.prepare(lambda x: layer(x).relu(), (torch.tensor(A),))
    problem.validate(lambda x: (x.flip(1) @ layer.weight.flip(1).T + layer.bias).relu())
    assert not problem.check(lambda x: layer(x.half().float()).relu())


def test_an_eight_bit_input_does_not_set_the_precision():
    def dequantised(x, scale):
        return x.astype(f64) * scale

    problem = refcheck.prepare(dequantised, (A.astype(f8), B[:, 0].copy()))
    problem.validate(lambda x, scale: x.astype(f32) * scale)
    (finding,) = problem.check(lambda x, scale: dequantised(x, scale).astype(f8)).findings
    assert finding.kind == "dtype"


def masked(x):
    return np.where(x < 0, np.finfo(x.dtype).min, x)


def normalised(x):
    return x / np.sqrt((x * x).mean(1, keepdims=True) + np.finfo(x.dtype).eps)


@pytest.mark.parametrize(("reference", "dtype"), [(masked, f32), (masked, f16), (normalised, f32)])
def test_a_reference_that_depends_on_its_type(reference, dtype):
    problem = refcheck.prepare(reference, ((A / 100).astype(dtype),))
    assert "on the inputs' own types" in str(problem.validate(reference))
    assert not problem.check(lambda x: reference(x) * dtype(0.99))


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: np.cumsum(x, 1), abs(A).astype(f16)),
        (lambda x: np.sqrt(x * x), A * f32(1e-30)),
        (lambda x: np.log(np.exp(x)), A * 100),
    ],
)
def test_a_kernel_that_is_as_inaccurate_as_the_narrow_reference_fails(function, x):
    with np.errstate(all="ignore"):
        assert not refcheck.check(function, function, (x,))


def test_a_float32_loss_may_have_narrow_terms_but_a_plain_sum_may_not():
    def loss(a, b, kept=f64):
        return np.exp((a.astype(f32) @ b.astype(f32) / 16).astype(kept).astype(f32)).mean()

    problem = refcheck.prepare(loss, (A.astype(bf16), B.astype(bf16)))
    problem.validate(lambda a, b: loss(a, b, bf16))
    assert not problem.check(lambda a, b: loss(a, b) * f32(1.03))
    problem = refcheck.prepare(np.sum, (abs(A).astype(bf16),))
    problem.validate(lambda x: x.astype(f32).sum())
    assert not problem.check(lambda x: x.astype(f32).ravel()[40:].sum())
