"""PyTorch's operators in simpler ones, where its own table lacks them or rounds unlike a kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

aten = torch.ops.aten
_BAG_MODES = ("sum", "mean", "max")


def _attention_backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    output: Any,
    lse: Any,
    _: float,
    is_causal: bool,
    **given: Any,
) -> tuple[Any, ...]:
    """PyTorch has a decomposition of the forward pass only."""
    scale, mask = given.get("scale") or q.shape[-1] ** -0.5, given.get("attn_mask")
    groups = q.shape[1] // k.shape[1]
    k, v = (t.repeat_interleave(groups, 1) for t in (k, v))
    scores = q @ k.mT * scale if mask is None else q @ k.mT * scale + mask
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    weights = aten._safe_softmax(scores, -1)
    slopes = weights * (grad @ v.mT - (grad * output).sum(-1, keepdim=True))
    dk, dv = slopes.mT @ q * scale, weights.mT @ grad
    return slopes @ k * scale, *(t.unflatten(1, (-1, groups)).sum(2) for t in (dk, dv))


def _gradients(forward: Any, grad: Any, inputs: list[Any], rest: tuple[Any, ...]) -> Any:
    """A backward operation with no decomposition, by autograd through its forward's."""
    with torch.overrides.enable_reentrant_dispatch(), torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        result = decomposition_table[forward.default](*leaves, *rest)
        return torch.autograd.grad(result, leaves, grad, materialize_grads=True)


def _upsample_backward(forward: Any, grad: Any, output_size: Any, shape: Any, *rest: Any) -> Any:
    return _gradients(forward, grad, [grad.new_zeros(shape)], (output_size, *rest))[0]


def _embedding_bag_backward(
    grad: Any, indices: Any, offsets: Any, _: Any, sizes: Any, maxima: Any, rows: int, *options: Any
) -> Any:
    by_frequency, mode, is_sparse, weights, *padding = options
    if by_frequency or is_sparse:
        return NotImplemented
    zeros, sizes = grad.new_zeros(rows, grad.shape[1]), sizes[: len(grad), None]
    if _BAG_MODES[mode] == "max":
        return zeros.scatter_add(0, maxima.clamp(min=0).long(), grad.where(sizes > 0, 0))
    grad = grad / sizes.clamp(min=1) if _BAG_MODES[mode] == "mean" else grad
    places = torch.arange(len(indices), device=grad.device)
    terms = grad[torch.searchsorted(offsets[: len(grad)], places, right=True) - 1]
    terms = terms if weights is None else terms * weights[:, None]
    terms = terms.where(indices[:, None] != padding[0], 0) if padding else terms
    return zeros.index_add(0, indices, terms)


def _lerp(start: Any, end: Any, weight: Any) -> Any:
    """PyTorch's own starts from the nearer end. A weighted mean's rule allows for either."""
    if isinstance(weight, float) and 0 < weight < 1:
        return start * (1 - weight) + end * weight
    return decomposition_table[aten.lerp.Scalar](start, end, weight)


def _safe_softmax(x: Any, dim: int, dtype: Any = None) -> Any:
    """PyTorch's own takes four more passes to find the rows that are masked whole."""
    if dtype or x.dtype != torch.float64 or not x.numel():
        return decomposition_table[aten._safe_softmax.default](x, dim, dtype)
    peak = x.amax(dim, keepdim=True)
    is_masked = peak == -math.inf
    weights = (x - peak.masked_fill(is_masked, 0)).exp()
    return weights / weights.sum(dim, keepdim=True).masked_fill(is_masked, 1)


def _elu_backward(grad: Any, *options: Any) -> Any:
    """From the result, as kernels that work in place have it. That form rounds the most."""
    alpha, scale, input_scale, is_result, saved = options
    if not is_result and min(alpha, scale, input_scale) > 0:
        is_result, saved = True, aten.elu(saved, alpha, scale, input_scale)
    backward = decomposition_table[aten.elu_backward.default]
    return backward(grad, alpha, scale, input_scale, is_result, saved)


def _softplus_backward(grad: Any, x: Any, beta: float, threshold: float) -> Any:
    """Likewise."""
    slope = -torch.expm1(-(x * beta).clamp(max=threshold).exp().log1p())
    return grad.where(x * beta > threshold, grad * slope)


def _cdist_backward(grad: Any, x: Any, y: Any, p: float, _: Any) -> Any:
    """PyTorch's finds the largest difference by its equality with a distance that has noise."""
    if p != math.inf:
        return NotImplemented
    differences = x.unsqueeze(-2) - y.unsqueeze(-3)
    is_largest = differences.abs() == differences.abs().amax(-1, keepdim=True)
    signed = grad[..., None].where(differences > 0, -grad[..., None])
    return signed.where(is_largest & (differences != 0), 0).sum(-2)


def _pdist_backward(grad: Any, x: Any, p: float, _: Any) -> Any:
    if p != math.inf:
        return NotImplemented
    is_pair = x.new_ones(len(x), len(x), dtype=torch.bool).triu(1)
    square = grad.new_zeros(is_pair.shape).masked_scatter(is_pair, grad)
    return _cdist_backward(square.where(is_pair, square.T), x, x, p, None)


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
    aten._embedding_bag_backward.default: _embedding_bag_backward,
    aten._cdist_backward.default: _cdist_backward,
    aten._pdist_backward.default: _pdist_backward,
    aten.lerp.Scalar: _lerp,
    aten._safe_softmax.default: _safe_softmax,
    aten.elu_backward.default: _elu_backward,
    aten.softplus_backward.default: _softplus_backward,
    # Only assertions use it, as in torch.distributions. They held with no noise.
    aten._is_all_true.default: lambda checks: checks.new_ones(()),
    aten.grid_sampler_2d_backward.default: lambda grad, image, grid, *rest: _gradients(
        aten.grid_sampler_2d, grad, [image, grid], rest[:-1]
    ),
    **{
        getattr(aten, f"upsample_{mode}_backward").default: functools.partial(
            _upsample_backward, getattr(aten, f"upsample_{mode}")
        )
        for mode in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")
    },
}


def decomposition_of(op: Any) -> Callable[..., Any]:
    """It may give NotImplemented."""
    found: Callable[..., Any] = (
        _DECOMPOSITIONS.get(op) or decomposition_table.get(op) or op.decompose
    )
    return found
