"""The older and the rarer ways in which scripts ask PyTorch for CUDA."""

import io

import pytest

import refcheck
from tests.support import kinds, python

torch = pytest.importorskip("torch")
with_no_cuda = pytest.mark.skipif(torch.version.cuda is not None, reason="needs the CPU build")


def test_the_typed_constructors_make_cuda_tensors():
    with refcheck.simulate():
        x, host = torch.cuda.LongTensor([1, 2]), torch.cuda.FloatTensor(3, 4).cpu()
        assert x.is_cuda and x.tolist() == [1, 2] and x.type() == "torch.cuda.LongTensor"
        assert isinstance(x, torch.cuda.LongTensor) and not isinstance(host, torch.cuda.FloatTensor)
        assert host.type(torch.cuda.HalfTensor).type() == "torch.cuda.HalfTensor"
        assert x.type(torch.float32).is_cuda and not x.type("torch.FloatTensor").is_cuda


@pytest.mark.parametrize(("end", "found"), [(8, set()), (7, {"unwritten"})])
def test_a_typed_constructor_leaves_its_memory_unwritten(end, found):
    def copy(x):
        y = torch.cuda.FloatTensor(8)
        y[:end] = x[:end]
        return y

    assert kinds(refcheck.check(copy, torch.clone, (torch.randn(8),), device="cpu")) == found


def test_a_checkpoint_loads_onto_the_device():
    torch.save(torch.ones(3), file := io.BytesIO())
    with refcheck.simulate():
        x = torch.load(io.BytesIO(file.getvalue()), map_location="cuda:0")
        assert x.is_cuda and x.cuda() is x and x.tolist() == [1, 1, 1]


def test_a_pinned_tensor_says_so():
    with refcheck.simulate():
        assert (x := torch.ones(3)).pin_memory().is_pinned() and not x.is_pinned()


@with_no_cuda
def test_a_call_that_is_not_served_is_no_failure():
    with pytest.raises(refcheck.UnsupportedError, match="does not serve"):
        refcheck.check(lambda x: torch.cuda.cudart(), torch.clone, (torch.randn(8),))


@with_no_cuda
@pytest.mark.slow
def test_it_is_unsupported_in_a_script(tmp_path):
    (script := tmp_path / "script.py").write_text("import torch\ntorch.cuda.cudart()")
    assert python("-m", "refcheck", "sanitize", script).returncode == 2


@with_no_cuda
@pytest.mark.slow
@pytest.mark.parametrize("runner", [(), ("-m", "pytest")])
def test_an_extension_that_is_loaded_outside_the_emulator_gets_advice(tmp_path, runner):
    (path := tmp_path / "test_model.py").write_text(
        "import refcheck\nfrom torch.utils.cpp_extension import load_inline\n"
        f"load_inline('model', '', '__global__ void k() {{}}', build_directory={str(tmp_path)!r})"
    )
    result = python(*runner, path)
    assert result.returncode and "with refcheck.simulate():" in result.stdout + result.stderr
