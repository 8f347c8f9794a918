"""A wrapper that allocates its result must not find the right values already in it."""

import numpy as np
import pytest

import refcheck
from tests.support import run_script


def maker(name):
    if name == "numpy":
        return np, lambda x: x
    if name == "cupy":
        cupy = pytest.importorskip("cupy")
        return cupy, cupy.asarray
    torch = pytest.importorskip("torch")
    return torch, lambda x: torch.from_numpy(x).to(name.removeprefix("torch-"))


@pytest.mark.parametrize("size", [10, 1000, 300_000])
@pytest.mark.parametrize(
    "name",
    [
        "numpy",
        "torch-cpu",
        *(pytest.param(n, marks=pytest.mark.gpu) for n in ("torch-cuda", "cupy")),
    ],
)
def test_a_result_that_was_left_partly_unwritten(name, size):
    library, convert = maker(name)

    def writing(count):
        def kernel(x):
            y = library.empty_like(x)
            library.add(x[:count], x[:count], out=y[:count])
            return y

        return kernel

    x = convert(np.random.default_rng(0).random(size, np.float32))
    # One run, so that no second one can tell.
    problem = refcheck.prepare(lambda x: x + x, (x,), widen=False, runs=1)
    for _ in range(3):
        assert not problem.check(writing(size - 1))
        assert problem.check(writing(size))
        assert not problem.check(library.empty_like)


@pytest.mark.gpu
def test_the_last_of_several_results_of_one_size_is_poisoned_too():
    cuda = pytest.importorskip("numba.cuda")

    def copying(count):
        def kernel(x):
            results = [cuda.device_array_like(x) for _ in range(4)]
            for result in results[:count]:
                result.copy_to_device(x)
            return results

        return refcheck.launcher(kernel)

    x = np.random.default_rng(0).random(1000, np.float32)
    problem = refcheck.prepare(lambda x: [x] * 4, (x,), widen=False, runs=1)
    for _ in range(3):
        assert problem.check(copying(4))
        cuda.current_context().deallocations.clear()
        assert not problem.check(copying(3))


@pytest.mark.gpu
def test_checks_do_not_grow_pytorch_s_cache():
    torch = pytest.importorskip("torch")
    problem = refcheck.prepare(lambda x: x + x, (torch.randn(200_000, device="cuda"),))
    reserved = []
    for _ in range(8):
        problem.validate(lambda x: 2 * x)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]


@pytest.mark.gpu
def test_pytorch_s_asynchronous_allocator():
    pytest.importorskip("torch")
    script = """
        import torch, refcheck
        x = torch.randn(1000, device="cuda")
        problem = refcheck.prepare(lambda x: x + x, (x,), widen=False)
        passed = [problem.check(kernel).passed for kernel in (lambda x: 2 * x, torch.empty_like)]
        print(torch.cuda.get_allocator_backend(), *passed)
    """
    printed = run_script(script, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert printed.split() == ["cudaMallocAsync", "True", "False"]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1000, 3_000_000])
@pytest.mark.parametrize("forgets", [None, (True, False), (False, True)])
def test_the_workspace_of_a_later_backward_pass_is_poisoned_again(size, forgets):
    torch = pytest.importorskip("torch")

    class Add(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: a + b)

        @staticmethod
        def backward(ctx, g):
            workspace = g.new_empty(5, size)
            if ctx.needs_input_grad != forgets:
                workspace[:] = g
            return workspace[4].clone(), workspace[3].clone()

    inputs = [torch.randn(size, device="cuda", requires_grad=True) for _ in "ab"]
    assert refcheck.check(Add.apply, torch.add, inputs).passed == (forgets is None)
