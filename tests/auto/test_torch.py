"""PyTorch references, and PyTorch's own kernels."""

import pytest

import refcheck

torch = pytest.importorskip("torch")

from tests.auto import torch_cases  # noqa: E402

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
def test_a_reference_is_probed_on_its_own_device(device, monkeypatch):
    seen, fetched, fetch = set(), [], TorchLibrary.to_numpy

    def reference(a, b):
        seen.add(a.device.type)
        return a @ b

    def counting_fetch(library, array):
        fetched.append(array.numel())
        return fetch(library, array)

    monkeypatch.setattr(TorchLibrary, "to_numpy", counting_fetch)
    problem = refcheck.prepare(reference, matrices(device))
    assert problem.check(torch.matmul)
    assert 'Auto(compute="float16")' in str(problem.check(half_product))
    assert seen == {device}
    assert 0 < max(fetched) <= 256 * 256 // 4  # samples for quantiles, never the output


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
def test_dropout_is_named_and_the_random_state_is_kept(device):
    get_state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    problem = refcheck.prepare(torch.nn.functional.dropout, matrices(device)[:1])
    state = get_state()
    assert "not repeatable" in str(problem.check(torch.clone))
    assert torch.equal(get_state(), state)


def test_a_torch_type_declares_precision():
    assert refcheck.Auto(accumulate=torch.bfloat16) == refcheck.Auto(accumulate="bfloat16")


@pytest.mark.gpu
def test_tf32_in_the_references_own_float32_run_excuses_nothing(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert 'Auto(compute="tf32")' in str(
        refcheck.check(torch.matmul, torch.matmul, matrices("cuda"))
    )
