"""What a passing check of attention's two passes costs, in float64 runs of both.

    python benchmarks/gradients.py [--shape 4 16 1024 64] [--device cuda] [--dtype bfloat16]

Each figure is the best of the repeats, and includes the kernel's own runs.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch

import refcheck


def attention(q: Any, k: Any, v: Any, is_causal: bool = False) -> Any:
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if is_causal:
        is_ahead = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(is_ahead, -torch.inf)
    return torch.softmax(scores, -1) @ v


def fused(q: Any, k: Any, v: Any, is_causal: bool = False) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


class Dense(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y: y.view_as(y))
    backward = staticmethod(lambda ctx, gradient: gradient.contiguous())


def custom(q: Any, k: Any, v: Any, is_causal: bool = False) -> Any:
    """A backward pass with a step of its own is also tried on other layouts of gradients."""
    return Dense.apply(fused(q, k, v, is_causal))


def best_time(call: Callable[[], object], device: str, repeat: int) -> float:
    def timed() -> float:
        start = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return min(timed() for _ in range(repeat + 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=4, default=[4, 16, 1024, 64])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--repeat", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    wide = torch.randn(3, *options.shape, dtype=torch.float64, device=options.device)
    inputs = [x.to(getattr(torch, options.dtype)).requires_grad_() for x in wide]

    def both_passes(reference: Any) -> object:
        leaves = [x.detach().requires_grad_() for x in wide]
        return torch.autograd.grad(reference(*leaves), leaves, wide[0])

    def timed(function: Any, *arguments: Any) -> float:
        return best_time(partial(function, *arguments), options.device, options.repeat)

    print("| Reference | Its float64 passes | Check of PyTorch's kernel | Of a `Function` |")
    print("| --- | --- | --- | --- |")
    references = {"Written out": attention, "`scaled_dot_product_attention`": fused}
    for (label, formula), is_causal in product(references.items(), (False, True)):
        reference, *kernels = (partial(f, is_causal=is_causal) for f in (formula, fused, custom))
        unit = timed(both_passes, reference)
        checks = [timed(refcheck.validate, kernel, reference, inputs) for kernel in kernels]
        cells = " | ".join(f"{1e3 * time:.0f} ms, {time / unit:.0f}x" for time in checks)
        print(f"| {label}{', causal' * is_causal} | {1e3 * unit:.1f} ms | {cells} |")


if __name__ == "__main__":
    main()
