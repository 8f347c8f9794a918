"""What a passing check of attention's two passes costs, in float64 runs of both.

    python benchmarks/gradients.py [--shape 4 16 1024 64] [--device cuda] [--dtype bfloat16]

Each figure is the best of the repeats, and includes the kernel's own runs.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch

import refcheck


def attention(q: Any, k: Any, v: Any) -> Any:
    return torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1) @ v


def fused(q: Any, k: Any, v: Any) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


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

    def both_passes() -> object:
        leaves = [x.detach().requires_grad_() for x in wide]
        return torch.autograd.grad(attention(*leaves), leaves, wide[0])

    unit = best_time(both_passes, options.device, options.repeat)
    print(f"One float64 forward and backward pass: {1e3 * unit:.1f} ms\n")
    print("| Reference | Time, in float64 runs |\n| --- | --- |")
    for label, reference in (("written out", attention), ("`scaled_dot_product_attention`", fused)):

        def validate(reference: Any = reference) -> object:
            return refcheck.validate(fused, reference, inputs)

        print(f"| {label} | {best_time(validate, options.device, options.repeat) / unit:.1f} |")


if __name__ == "__main__":
    main()
