"""Fused layers with a backward pass of their own, in which a test can plant a fault."""

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional


def randn(*shape, seed=0, dtype=torch.float32, device="cpu", requires_grad=True):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(device, dtype).requires_grad_(requires_grad)


def norm_inputs(rows=24, width=64, **options):
    return randn(rows, width, **options), randn(width, seed=1, **options)


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def norm_gradients(g, x, weight, *, centring=1.0):
    """In float32, from a normalised input that was saved in the input's type."""
    rstd = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    unit, scaled = (x * rstd).to(x.dtype).float(), g.float() * weight
    dx = rstd * (scaled - centring * unit * (scaled * unit).mean(-1, keepdim=True))
    return dx.to(x.dtype), (g * unit).sum(0).to(weight.dtype)


def fused_norm(backward=norm_gradients):
    """`backward(g, x, weight)` gives both gradients. It finds the context at `backward.ctx`."""

    class RmsNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return rms_norm(x.float(), weight).to(x.dtype)

        @staticmethod
        def backward(ctx, g):
            backward.ctx = ctx
            return backward(g, *ctx.saved_tensors)

    return RmsNorm.apply


def edited(change):
    """A norm whose right gradients go through `change(dx, dweight)`."""
    return fused_norm(lambda *given: change(*norm_gradients(*given)))


class Norm(torch.nn.Module):
    def __init__(self, function=rms_norm):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(randn(64, seed=1))

    def forward(self, x):
        return self.function(x, self.weight)


class Block(torch.nn.Module):
    def __init__(self, function=rms_norm):
        super().__init__()
        self.norm = Norm(function)
        self.frozen = torch.nn.Parameter(randn(64, seed=2), requires_grad=False)

    def forward(self, x):
        return self.norm(x) + self.frozen * x


def told(report):
    return [(finding.kind, finding.argument) for finding in report.findings]


def names(report):
    return [output.name for output in report.outputs]
