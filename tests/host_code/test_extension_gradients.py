"""An extension whose backward pass is a `torch::autograd::Function`."""

import pytest

import refcheck
from tests.cuda_cpp.case import line_of

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

SOURCE = r"""
#include <torch/extension.h>
using torch::Tensor;
using namespace torch::autograd;

__global__ void product(const float* x, const float* w, float* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = x[i] * w[threadIdx.x];
}
__global__ void column_sums(const float* g, const float* x, float* dw, bool is_atomic) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (is_atomic) atomicAdd(dw + threadIdx.x, g[i] * x[i]);
  else dw[threadIdx.x] += g[i] * x[i];
}

Tensor scaled(Tensor x, Tensor w, std::string fault) {
  TORCH_CHECK(x.is_cuda() && w.is_cuda());
  auto y = torch::empty_like(x = x.contiguous());
  product<<<x.size(0), x.size(1)>>>(x.data_ptr<float>(), w.data_ptr<float>(), y.data_ptr<float>());
  return y;
}

struct Scale : Function<Scale> {
  static Tensor forward(AutogradContext* ctx, Tensor x, Tensor w, std::string fault) {
    ctx->save_for_backward({x, w});
    ctx->saved_data["fault"] = fault;
    return scaled(x, w, fault);
  }
  static variable_list backward(AutogradContext* ctx, variable_list incoming) {
    auto saved = ctx->get_saved_variables();
    auto fault = ctx->saved_data["fault"].toStringRef();
    auto g = incoming[0].contiguous(), x = saved[0].contiguous(), dw = torch::zeros_like(saved[1]);
    column_sums<<<x.size(0) - (fault == "last row"), x.size(1)>>>(
        g.data_ptr<float>(), x.data_ptr<float>(), dw.data_ptr<float>(), fault != "race");
    return {scaled(g, saved[1], fault), dw, Tensor()};
  }
};

Tensor scale(Tensor x, Tensor w, std::string fault) { return Scale::apply(x, w, fault); }
Tensor among_operators(Tensor x, Tensor w, std::string fault) {
  return (scale(x + w, w, fault) + x - w * w).sub_(x);
}

TORCH_LIBRARY(refcheck_gradients, m) { m.def("scale(Tensor x, Tensor w, str fault) -> Tensor"); }
TORCH_LIBRARY_IMPL(refcheck_gradients, CUDA, m) { m.impl("scale", &scaled); }
TORCH_LIBRARY_IMPL(refcheck_gradients, Autograd, m) { m.impl("scale", &scale); }
"""
NAMES = ["scaled", "scale", "among_operators"]


@pytest.fixture(scope="module")
def module():
    from torch.utils.cpp_extension import load_inline

    declarations = [f"at::Tensor {name}(at::Tensor, at::Tensor, std::string);" for name in NAMES]
    with refcheck.simulate():
        return load_inline("scale", declarations, SOURCE, functions=NAMES)


def check(function, fault="", reference=lambda x, w, fault: x * w):
    x, w = torch.randn(9, 40, generator=torch.manual_seed(0)).split([8, 1])
    inputs = x, w[0].clone(), fault
    return refcheck.check(function, reference, inputs, gradients=True, device="cpu")


@pytest.mark.parametrize(
    ("fault", "found"),
    [("", set()), ("last row", {("mismatch", "w.grad")}), ("race", {("race", "w.grad")})],
)
@pytest.mark.parametrize("is_operator", [False, True])
def test_its_gradients_are_checked(module, is_operator, fault, found):
    scale = torch.ops.refcheck_gradients.scale if is_operator else module.scale
    report = check(lambda x, w, fault: scale(x, w, fault), fault)
    assert {(f.kind, f.argument) for f in report.findings} == found, report
    assert fault != "race" or report.findings[0].line == line_of(SOURCE, "else dw[")


def test_gradients_flow_through_the_operators_around_it(module):
    report = check(module.among_operators, reference=lambda x, w, _: (x + w) * w + x - w * w - x)
    assert report.passed and len(report.outputs) == 3, report


def test_a_launcher_with_no_backward_pass_has_no_graph(module):
    (finding,) = check(module.scaled).findings
    assert "has no graph" in finding.message
