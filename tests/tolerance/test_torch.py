"""PyTorch references, and PyTorch's own kernels."""

from functools import partial

import pytest

import refcheck

torch = pytest.importorskip("torch")
F = torch.nn.functional

from refcheck.tracing import arrays  # noqa: E402
from tests.tolerance import torch_cases  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
KERNELS = [
    pytest.param(
        operation, type_name, device, id=f"{operation.name}-{type_name}-{device}", marks=mark
    )
    for device, mark in (("cpu", pytest.mark.slow), ("cuda", pytest.mark.gpu))
    for operation, type_name in torch_cases.runs(device)
]


def matrices(device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(256, 256, generator=generator).to(device, dtype) for _ in range(2)]


def half_product(a, b):
    return a.half().float() @ b.half().float()


@pytest.mark.parametrize(("operation", "type_name", "device"), KERNELS)
def test_pytorch_raises_no_false_alarm(operation, type_name, device):
    report = torch_cases.check(operation, type_name, device)
    assert report.passed, str(report)
    assert not any("fell back" in warning for warning in report.warnings)


@pytest.mark.parametrize("device", DEVICES)
def test_a_reference_is_studied_on_its_own_device(device, monkeypatch):
    seen, fetched, fetch = set(), [], arrays.to_host

    def reference(a, b):
        seen.add(a.device.type)
        return a @ b

    def counting_fetch(array):
        fetched.append(arrays.size(array))
        return fetch(array)

    monkeypatch.setattr(arrays, "to_host", counting_fetch)
    problem = refcheck.prepare(reference, matrices(device))
    assert problem.check(torch.matmul)
    assert 'Auto(compute="tf32")' in str(problem.check(half_product))
    assert seen == {device}
    assert 0 < max(fetched) <= 256 * 256 // 4  # samples, never the output


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_reference_in_the_kernels_own_type(device, dtype):
    problem = refcheck.prepare(torch.matmul, matrices(device, dtype), widen=False)
    problem.validate(lambda a, b: (a.float().flip(1) @ b.float().flip(0)).to(dtype))
    assert not problem.check(lambda a, b: a[:, 1:] @ b[1:])


@pytest.mark.parametrize("device", DEVICES)
def test_a_reference_that_calls_float(device):
    problem = refcheck.prepare(lambda a, b: a.float() @ b.float(), matrices(device))
    problem.validate(lambda a, b: a.flip(1) @ b.flip(0))
    assert not problem.check(half_product)


@pytest.mark.parametrize("device", DEVICES)
def test_a_quantiser_may_flip_at_its_steps(device):
    x = (torch.arange(-500, 500, device=device) / 40).float()
    problem = refcheck.prepare(lambda x: (x * 10).round().int(), (x,))
    assert "other side of a step" in str(problem.validate(lambda x: (x * 10).round().int()))
    assert not problem.check(lambda x: (x * 10).int())


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_is_named(device):
    report = refcheck.check(torch.clone, torch.nn.functional.dropout, matrices(device)[:1])
    assert "not repeatable" in str(report)


def test_a_torch_type_declares_precision():
    assert refcheck.Auto(accumulate=torch.bfloat16) == refcheck.Auto(accumulate="bfloat16")


TRAINED = {
    "attention": (F.scaled_dot_product_attention, [(1, 2, 128, 64)] * 3),
    "causal attention": (
        partial(F.scaled_dot_product_attention, is_causal=True),
        [(1, 2, 128, 64)] * 3,
    ),
    "convolution": (partial(F.conv2d, padding=1), [(2, 16, 16, 16), (16, 16, 3, 3), (16,)]),
    "mlp": (
        lambda x, up, down: F.linear(F.gelu(F.linear(x, up) / 11), down),
        [(64, 128), (256, 128), (128, 256)],
    ),
    "layer norm": (torch_cases.layer_norm, [(32, 512), (512,), (512,)]),
    "cross_entropy loss": (
        lambda x: F.cross_entropy(x, torch.arange(64, device=x.device) * 9, label_smoothing=0.1),
        [(64, 4096)],
    ),
    "sigmoid": (torch.sigmoid, [(4096,)]),
    "logsumexp": (partial(torch.logsumexp, dim=1), [(256, 64)]),
    "bicubic": (partial(F.interpolate, size=(37, 201), mode="bicubic"), [(1, 2, 24, 150)]),
}


def with_gradients(function):
    """The result, and then the gradient of each input. The last argument is the result's."""

    def both_passes(*arguments):
        *inputs, upstream = (tensor.detach() for tensor in arguments)
        result = function(*(tensor.requires_grad_() for tensor in inputs))
        return result.detach(), *torch.autograd.grad(result, inputs, upstream)

    return both_passes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", TRAINED)
def test_both_passes_are_accepted_and_three_percent_in_any_output_is_not(name, dtype, device):
    generator, (function, shapes) = torch.Generator().manual_seed(0), TRAINED[name]
    inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    inputs.append(torch.randn(function(*inputs).shape, generator=generator).to(device, dtype))
    step = with_gradients(function)
    problem, results = refcheck.prepare(step, inputs), step(*inputs)
    problem.validate(step)
    for wrong in range(len(results)):
        planted = tuple(y * 1.03 if at == wrong else y for at, y in enumerate(results))
        report = problem.check(lambda *_, planted=planted: planted)
        assert [at for at, output in enumerate(report.outputs) if not output.passed] == [wrong]


def rotated(x, rates, start=0):
    angles = torch.arange(start, start + len(x))[:, None] * rates
    return x * angles.cos().to(x.dtype) + x.flip(1) * angles.sin().to(x.dtype)


def test_what_meets_no_narrow_data_is_held_to_float32():
    x, rates = matrices("cpu", torch.bfloat16)[0].reshape(4096, 16), 1e4 ** -(torch.arange(16) / 16)
    problem = refcheck.prepare(rotated, (x, rates))
    assert not problem.validate(rotated).warnings
    assert not problem.check(partial(rotated, start=1))
    assert not problem.check(lambda x, rates: rotated(x, rates.bfloat16().float()))


FORMS = {
    "functional transforms": lambda a, b: torch.func.vmap(lambda row: row @ b)(a),
    "a gradient transform": lambda a, b: torch.func.grad(lambda c: (c * (a @ b)).sum())(a),
    "an out argument": lambda a, b: torch.matmul(a, b, out=torch.empty_like(a)),
    "updates in place": lambda a, b: torch.zeros_like(a).addmm_(a, b),
    "through NumPy": lambda a, b: torch.from_numpy(a.numpy() @ b.numpy()),
    "inference mode": torch.inference_mode()(lambda a, b: F.linear(a, b.T)),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_of_reference(name):
    problem = refcheck.prepare(FORMS[name], matrices("cpu"))
    report = problem.validate(lambda a, b: a[:, :, None].mul(b).cumsum(1)[:, -1])
    assert not report.warnings
    assert ("not traced" in str(report)) == (name == "through NumPy")
    assert not problem.check(half_product)


def test_a_gradient_that_is_zero_by_construction():
    step = with_gradients(torch.sgn)
    assert refcheck.check(step, step, matrices("cpu"))


def test_a_whole_power_of_a_negative_base_among_other_powers():
    def powers(a, b):
        return (a ** (b - 1) * b).nan_to_num(0)

    a, b = matrices("cpu", torch.bfloat16)
    b[::2] = 6
    problem = refcheck.prepare(powers, (a, b))
    problem.validate(powers)
    assert not problem.check(lambda a, b: powers(a, b) * torch.where(a < 0, 1.1, 1).bfloat16())


@pytest.mark.parametrize("scale", [1, 200])
def test_a_softmax_may_shift_by_the_log_sum_exp(scale):
    problem = refcheck.prepare(lambda x: x.softmax(1), (scale * matrices("cpu")[0],))
    problem.validate(lambda x: (x - x.logsumexp(1, True)).exp())
    assert not problem.check(lambda x: (x - x.logsumexp(1, True).half()).exp())


def test_flash_attention_s_backward_pass_on_large_scores():
    inputs = [(8 * x).reshape(1, 16, 128, 32)[:, :2].requires_grad_() for x in matrices("cpu")]
    refcheck.validate(
        lambda q, v: F.scaled_dot_product_attention(q, v, v, scale=0.2),
        lambda q, v: (0.2 * q @ v.mT).softmax(-1) @ v,
        inputs,
    )


def test_a_sentinel_does_not_overflow_under_noise():
    step = with_gradients(lambda x: x.logcumsumexp(1))
    problem = refcheck.prepare(step, [x[:8, :64].clone() for x in matrices("cpu")])
    problem.validate(step)
    assert not problem.check(lambda *x: tuple(1.001 * y for y in step(*x)))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*Dynamo")
def test_a_compiled_reference_is_traced_as_written():
    problem = refcheck.prepare(torch.compile(lambda a, b: a @ b, backend="eager"), matrices("cpu"))
    assert "not traced" not in str(problem.validate(torch.matmul))
    assert not problem.check(half_product)


def test_a_noisy_run_that_runs_out_of_memory_gives_no_verdict():
    calls = []

    def reference(a, b):
        calls.append(None)
        if len(calls) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return a @ b

    with pytest.raises(MemoryError, match="use smaller inputs"):
        refcheck.check(torch.matmul, reference, matrices("cpu"))


def test_a_step_to_the_next_value_is_one_of_the_inputs_type():
    x = torch.linspace(1, 9, 500).bfloat16()
    problem = refcheck.prepare(torch.nextafter, (x, torch.zeros_like(x)))
    problem.validate(torch.nextafter)
    assert not problem.check(lambda x, y: x.nextafter(y).nextafter(y).nextafter(y))


def clipped(x, _):
    return x * (1 / (x.square().sum().sqrt() + 1e-6)).clamp(max=1)


def cross_entropy(x, y):
    return F.cross_entropy(x, y.argmax(-1))


def dice(x, y):
    p, mask = x.sigmoid(), (y > 0).to(x.dtype)
    return 1 - (2 * (p * mask).sum() + 1) / (p.sum() + mask.sum() + 1)


@pytest.mark.parametrize(
    ("function", "error"), [(clipped, 0.02), (cross_entropy, 0.02), (dice, 0.03)]
)
def test_the_roundings_of_a_scalar_hide_no_scale(function, error):
    problem = refcheck.prepare(function, [x[:24] for x in matrices("cpu", torch.bfloat16)])
    problem.validate(function)
    for scale in (1 - error, 1 + error):
        assert not problem.check(lambda x, y, s=scale: (s * function(x.float(), y)).bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_probabilities_clamped_by_their_types_eps(dtype):
    def log_probabilities(p):
        return torch.distributions.Categorical(probs=p, validate_args=False).logits

    def clamped(p, least):
        return (p / p.sum(-1, True)).clamp(least, 1 - least).log()

    p = (8 * matrices("cpu")[0][:32, :10]).softmax(-1).to(dtype).requires_grad_()
    eps, problem = torch.finfo(dtype).eps, refcheck.prepare(log_probabilities, (p,))
    problem.validate(log_probabilities)
    assert not problem.check(partial(clamped, least=2 * eps))
    steeper = problem.check(lambda p: log_probabilities(p + 0.03 * (p - p.detach())))
    assert [finding.argument for finding in steeper.findings] == ["p.grad"]
    spelt_out = partial(clamped, least=torch.finfo(torch.float64).eps)
    assert not refcheck.check(partial(clamped, least=eps), spelt_out, (p.detach(),))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_an_embedding_bags_gradient_is_a_sum_for_each_row(mode):
    def bags(weight, indices):
        offsets = torch.arange(0, len(indices), 8).repeat_interleave(2)
        return F.embedding_bag(indices, weight, offsets, mode=mode, padding_idx=3)

    weight = matrices("cpu", torch.bfloat16)[0][:, :64].clone().requires_grad_()
    indices = torch.randint(256, (4096,), generator=torch.Generator().manual_seed(0))
    problem = refcheck.prepare(bags, (weight, indices))
    assert "not traced" not in str(problem.validate(bags))
    assert not problem.check(lambda w, i: bags(w + 0.03 * (w - w.detach()), i))
    if mode == "sum":
        # PyTorch's CPU kernel adds hundreds of terms in bfloat16.
        inputs = weight, indices % 10
        assert not refcheck.check(bags, bags, inputs)
        assert refcheck.check(bags, bags, inputs, strategy=refcheck.Auto(accumulate="bfloat16"))


def test_a_decomposition_that_takes_an_element_over_a_step_is_still_traced():
    def update(m, g):
        return m.lerp(g, 0.1).sign()

    problem = refcheck.prepare(update, matrices("cpu", torch.bfloat16))
    assert "not traced" not in str(problem.validate(lambda m, g: ((m - g) * 0.9 + g).sign()))
    assert not problem.check(lambda m, g: m.lerp(g, 0.125).sign())
