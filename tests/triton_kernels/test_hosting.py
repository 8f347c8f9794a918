"""Host code that is written for a GPU runs as it is, and only inside a check."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import blackwell

import refcheck
from refcheck import check
from refcheck.errors import NoGpuError
from tests.support import finding, kinds, run_script
from tests.triton_kernels.case import normal


@triton.jit
def product(a, b, y, n):
    i = tl.arange(0, 64)
    tl.store(y + i, tl.load(a + i, i < n) * tl.load(b + i, i < n), i < n)


def multiplied(a, b, extra=0):
    assert a.is_cuda and b.is_cuda
    with torch.cuda.device(a.device):
        product[(1,)](a, b.contiguous(), y := torch.empty_like(a), len(a) + extra)
    return y


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor, extra):
        ctx.save_for_backward(x)
        ctx.factor, ctx.extra = factor, extra
        return multiplied(x, x)

    @staticmethod
    def backward(ctx, dy):
        return multiplied(ctx.saved_tensors[0], ctx.factor * dy, ctx.extra), None, None


def test_a_function_runs_forward_and_backward(device):
    x = normal(40).to(device).requires_grad_()
    report = check(lambda x: Square.apply(x, 2, 0), torch.square, (x,), device=device)
    assert report and len(report.outputs) == 2, report


@pytest.mark.parametrize(
    ("factor", "extra", "kind"), [(1, 0, "mismatch"), (2, 1, "out-of-bounds-write")]
)
def test_a_fault_in_the_backward_pass_is_found(factor, extra, kind):
    x = normal(40).requires_grad_()
    report = check(lambda x: Square.apply(x, factor, extra), torch.square, (x,), device="cpu")
    assert kind in kinds(report)


def test_a_whole_test_runs_under_simulate():
    with refcheck.simulate():
        assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
        assert triton.runtime.driver.active.get_current_target().backend == "cuda"
        on_host = normal(40)
        x = on_host.cuda().requires_grad_()
        Square.apply(x, 2, 0).sum().backward()
        torch.cuda.synchronize()
        assert x.grad.is_cuda and not x.grad.cpu().is_cuda
        torch.testing.assert_close(x.grad.cpu(), 2 * on_host)
        with pytest.raises(refcheck.ValidationError, match=r"Program 0 of product writes y\[40\]"):
            multiplied(x, x, extra=1)


def test_ranges_the_accelerator_and_random_states_are_served():
    with refcheck.simulate(), torch.cuda.nvtx.range("step"):
        assert torch.accelerator.current_accelerator().type == "cuda"
        with torch.random.fork_rng(devices=[0]):
            first = torch.rand(4, device="cuda")
        assert torch.equal(first, torch.rand(4, device="cuda"))


@pytest.mark.slow
def test_the_compilers_settings_hold_in_each_thread_until_the_last_leaves():
    from torch._inductor import compile_fx, config  # noqa: F401

    before, block = config.cpu_backend, refcheck.simulate()
    with ThreadPoolExecutor(1) as other:
        with refcheck.simulate():
            other.submit(block.__enter__).result()
        assert other.submit(lambda: config.cpu_backend).result() == "triton"
        other.submit(block.__exit__, None, None, None).result()
    assert config.cpu_backend == before


def test_operators_that_only_cuda_has_run():
    with refcheck.simulate():
        x = normal(8, 8, dtype=torch.float16).cuda()
        assert torch.equal(torch.mm(x, x, out_dtype=torch.float32), x.float() @ x.float())
        assert torch.arange(8, device="cuda").histc(2).tolist() == [4, 4]


def test_a_move_to_the_device_copies():
    with refcheck.simulate():
        on_host = torch.full((8,), 3.0)
        x = on_host.to("cuda")
        product[(1,)](x, x, x, 8)
        assert (on_host[0], x[0]) == (3, 9)


@pytest.mark.parametrize(
    "fill",
    [
        lambda y: y.zero_(),
        lambda y: y.__setitem__(slice(None), 0),
        lambda y: torch.zeros(8, out=y),
        lambda y: [half.fill_(float("nan")) for half in y.chunk(2)],
    ],
)
def test_what_pytorch_writes_is_written(fill):
    with refcheck.simulate():
        x = torch.empty(8, device="cuda")
        x[:5] = 1
        with pytest.raises(refcheck.ValidationError, match=r"a\[5\].*nothing has written"):
            multiplied(x, torch.ones(8, device="cuda"))
        fill(x)
        multiplied(x, x)


@pytest.mark.parametrize("timeout", [None, pytest.param(60, marks=pytest.mark.slow)])
def test_an_unwritten_element_of_the_result_fails_though_its_poison_is_right(timeout):
    x = torch.ones(8, dtype=torch.bool)
    report = check(lambda x: multiplied(x, x, -1), torch.clone, (x,), device="cpu", timeout=timeout)
    assert finding(report, "unwritten").index == (7,)


def test_a_result_that_pytorch_takes_from_unwritten_memory_is_found():
    def reference(x):
        return x[:7].square().sum()

    report = check(lambda x: multiplied(x, x, -1).nansum(), reference, (normal(8),), device="cpu")
    assert kinds(report) == {"uninitialized-read"}


def test_a_copy_of_an_unwritten_tensor_is_unwritten():
    with refcheck.simulate():
        x = torch.empty(8)
        x[:5] = 1
        multiplied(x.cuda().clone()[:5], x.cuda()[:5])
        with pytest.raises(refcheck.ValidationError, match=r"a\[5\].*nothing has written"):
            multiplied(x.cuda().clone(), torch.ones(8, device="cuda"))


def test_a_tensor_that_was_moved_to_the_host_is_refused():
    with refcheck.simulate(), pytest.raises(ValueError, match="argument a cannot be accessed"):
        product[(1,)]((x := normal(8).cuda()).cpu(), x, x, 8)


def test_a_launcher_that_forgets_the_device_is_warned():
    def forgetful(x):
        product[(1,)](x, x, y := torch.empty(x.shape), len(x))
        return y

    (warning,) = check(forgetful, torch.square, (normal(8),), device="cpu").warnings
    assert "y was made with no device" in warning


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs PyTorch's CPU build")
def test_outside_a_check_nothing_is_changed():
    def state():
        owners = torch, torch.cuda, torch.Tensor, triton.JITFunction, triton.runtime.Autotuner
        return [dict(vars(owner)) for owner in (*owners, triton.runtime.driver)]

    assert check(multiplied, torch.mul, (normal(8), normal(8)))
    before = state()
    assert check(multiplied, torch.mul, (normal(8), normal(8)))
    assert state() == before
    assert not torch.cuda.is_available() and not normal(8).is_cuda
    with pytest.raises(RuntimeError, match="driver"):
        product[(1,)](normal(8), normal(8), normal(8), 8)


@pytest.mark.slow
def test_the_interpreter_does_not_weaken_a_check():
    script = """
        import refcheck, torch
        from tests.triton_kernels.case import defined_by
        from tests.triton_kernels.communicating import CASES

        case = next(case for case in CASES if case.name == "last_program_sums")
        wrong = case.source.replace(*case.faults[0][:2])
        for _ in range(2):
            print(bool(case.check()), case.check(wrong).findings[0].kind)
            print(float(defined_by(wrong)[case.name](torch.ones(8, 64))))
    """
    assert run_script(script, TRITON_INTERPRET=1).split() == ["True", "race", "512.0"] * 2


@pytest.mark.slow
def test_torch_compile_runs_its_triton_kernels(device):
    def normalised(x):
        x = x @ x.T
        return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6)

    report = check(
        torch.compile(normalised, mode="max-autotune-no-cudagraphs"),
        normalised,
        (normal(6, 50).to(device),),
        device=device,
    )
    assert report, report
    assert report.ran_on == "on the emulator" or device == "cuda"
    # What it leaves in this process must not keep later kernels from a worker.
    assert check(lambda x: -x, lambda x: -x, (normal(3),), isolate=True)


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs PyTorch's CPU build")
def test_compiled_flex_attention_is_not_blamed():
    from torch.nn.attention.flex_attention import flex_attention

    attend = torch.compile(lambda x: flex_attention(x, x, x))
    with pytest.raises(NoGpuError, match="does not serve"):
        check(attend, torch.clone, (normal(1, 1, 128, 32),), device="cpu")


@triton.jit
def tcgen05_in_ptx(y):
    fence: tl.constexpr = "tcgen05.fence::before_thread_sync; mov.b32 $0, 0;"
    tl.store(y, tl.inline_asm_elementwise(fence, "=r", [], tl.int32, False, 1))


@gluon.jit
def tcgen05_in_gluon(y):
    layout: tl.constexpr = blackwell.TensorMemoryLayout((128, 128), col_stride=1)
    blackwell.allocate_tensor_memory(tl.float32, [128, 128], layout)


@pytest.mark.parametrize("kernel", [tcgen05_in_ptx, tcgen05_in_gluon], ids=["PTX", "Gluon"])
def test_tcgen05_is_unsupported(kernel):
    with pytest.raises(refcheck.UnsupportedError, match="tcgen05"):
        check(kernel[(1,)], lambda: 0, (refcheck.out((), "int32"),), device="cpu")


def test_a_kernel_that_does_not_compile_is_a_finding():
    @triton.jit
    def odd(y):
        tl.store(y + tl.arange(0, 3), 0)

    report = check(odd[(1,)], lambda: torch.zeros(3), (refcheck.out(3, "f4"),), device="cpu")
    found = finding(report, "compile")
    assert "power of 2" in found.message
    assert (found.file, found.line) == (__file__, odd.fn.__code__.co_firstlineno + 2)


def test_a_grids_unused_axis_is_told_in_tritons_words():
    def twice_over(x):
        product[(1, 2)](x := x.clone(), x, x, 8)
        return x

    report = check(twice_over, torch.square, (normal(8),), device="cpu")
    assert "2 programs along axis 1, but product never uses tl.program_id(1)" in str(report)


@pytest.mark.slow
def test_numba_is_loaded_only_when_it_is_used():
    script = """
        import sys, numpy as np, refcheck, triton

        with refcheck.simulate():
            print("numba" in sys.modules)
            from numba import cuda

            @cuda.jit
            def count(total):
                cuda.atomic.add(total, 0, 1)

            count[2, 32](total := cuda.to_device(np.zeros(1, np.int32)))
            print(total[0])
    """
    assert run_script(script).split() == ["False", "64"]
