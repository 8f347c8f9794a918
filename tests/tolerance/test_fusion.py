"""Noise that is put off and fused must be the noise that plain operations add."""

import pytest

import refcheck
from refcheck.tolerance import fusion
from tests.tolerance.margins import full_bounds_only

torch = pytest.importorskip("torch")

FORMULAS = {
    "signs": lambda x, factor, shift: ((x * factor).view(torch.int64) << int(shift)).view(x.dtype),
    "finite": lambda x: x.nan_to_num(0, 0, 0),
    "moved": lambda x, error: torch.where((x + error).isinf(), x, x + error),
}


def interpreted(value):
    if not isinstance(value, fusion.Deferred):
        return torch.as_tensor(value, dtype=torch.float64)
    formula = FORMULAS.get(value.name) or getattr(torch, value.name)
    return formula(*map(interpreted, value.operands)).double()


def functions(a, b):
    return (a.abs() ** 1.7 - torch.tensor(0.3)).tanh().log_softmax(1).mT / b[0] + 1e-3 * b


def attention(a, b):
    return torch.softmax(a @ b.mT / 8, -1) @ (1 - b)


def in_place(a, b):
    return (a * b).add_(b[:1]).mul_(torch.arange(64, device=a.device) % 3).exp().cumsum(1)


@pytest.mark.parametrize("layer", [functions, attention, in_place])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_fused_noise_is_as_large_as_the_plain_one(layer, dtype, device, monkeypatch):
    torch.manual_seed(0)
    inputs = [(torch.rand(64, 64, device=device) + 0.1).to(dtype).requires_grad_() for _ in "ab"]

    def kernel(a, b):
        return layer(a.float(), b.float()).to(dtype)

    def ratios():
        with full_bounds_only():
            problem = refcheck.prepare(layer, inputs)
            assert not problem.check(lambda a, b: 1.03 * kernel(a, b))
            return [output.worst_ratio for output in problem.validate(kernel).outputs]

    plain, fused = ratios(), []
    evaluate = fusion.Deferred.evaluated if device == "cuda" else interpreted
    monkeypatch.setattr(fusion, "SMALLEST_FUSED", 128)
    monkeypatch.setattr(fusion, "_is_on_gpu", lambda _: True)
    monkeypatch.setattr(fusion.Deferred, "evaluated", lambda it: fused.append(0) or evaluate(it))
    assert ratios() == pytest.approx(plain, rel=0.25) and fused
