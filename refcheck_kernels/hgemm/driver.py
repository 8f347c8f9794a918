"""`refcheck hgemm`."""

import argparse
import json
import math
import statistics
from typing import Any

import numpy as np

import refcheck
from refcheck_kernels import driving
from refcheck_kernels.driving.options import require_signature, whole_number
from refcheck_kernels.driving.recording import Recording
from refcheck_kernels.hgemm.cases import product_inputs
from refcheck_kernels.hgemm.cublas import Matrix, cublas_product
from refcheck_kernels.hgemm.kernel import DEPTH, TILE, hgemm

WARMUPS = 10
# By the type of the sums.
RULES = {"float32": refcheck.Auto(), "float16": refcheck.Auto(accumulate="float16")}
# For each element of a, b and c: Auto's float64 copies on the host, and the device's buffers.
HOST_BYTES, DEVICE_BYTES = 64, 24
# On the emulator, with the sizes rounded up to whole tiles.
MULTIPLY_ADDS_PER_SECOND = 1e7

Figures = dict[str, float | None]


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    sizes = {"M": "rows of a and c", "N": "columns of b and c", "K": "terms in each sum"}
    for name, meaning in sizes.items():
        parser.add_argument(name, type=whole_number(1), help=meaning)
    parser.add_argument(
        "--accumulate",
        choices=RULES,
        default="float32",
        help="the type that the kernel keeps its sums in, float32 by default",
    )
    parser.add_argument(
        "--repeat",
        type=whole_number(0),
        default=100,
        metavar="RUNS",
        help=f"timed runs after {WARMUPS} warm-ups, 100 by default; 0 for no timing",
    )
    parser.add_argument(
        "--seed", type=whole_number(0), default=0, help="seeds the inputs, 0 by default"
    )
    driving.add_common_arguments(parser)


def _against_cublas(a: Matrix, b: Matrix, c: Matrix, on_gpu: bool) -> Figures:
    product, origin = cublas_product(a, b) if on_gpu else (None, "it needs a GPU")
    if product is None:
        print(f"max abs error against cuBLAS: not measured, {origin}")
        return {}
    # Unlike a running `max` in C, NumPy's keeps a NaN.
    with np.errstate(invalid="ignore"):
        error = float(np.abs(np.subtract(c, product, dtype=np.float32)).max())
    print(f"max abs error against cuBLAS ({origin}): {error:.4g}")
    return {"cublas_error": error}


def _timing(kernel: Any, problem: refcheck.Problem, flops: int, runs: int) -> Figures:
    times = driving.time_kernel(kernel, problem, WARMUPS, runs)
    mean = statistics.fmean(times.device_ms)
    tflops = flops / mean / 1e9 if mean else math.nan
    print(f"time: {mean:.4g} ms, the mean of {runs} after {WARMUPS} warm-ups; {tflops:.4g} TFLOP/s")
    for warning in times.warnings:
        print(warning)
    return {"time_ms": mean, "tflops": tflops}


def _why_not_timed(report: refcheck.Report, on_gpu: bool, runs: int) -> str | None:
    if not report:
        return "the kernel failed"
    if not on_gpu:
        return "it needs a GPU"
    return None if runs else "--repeat is 0"


def _run(options: argparse.Namespace) -> int:
    m, n, k = options.M, options.N, options.K
    on_gpu, kernel = driving.on_gpu(options), driving.chosen_kernel(options, hgemm)
    require_signature(kernel, "a, b, c")
    elements = m * k + k * n + m * n
    driving.require_memory(options, HOST_BYTES * elements, DEVICE_BYTES * elements)

    a, b, c = product_inputs(m, n, k, np.random.default_rng(options.seed))
    kept = Recording(RULES[options.accumulate])
    work = math.prod(size + -size % tile for size, tile in ((m, TILE), (n, TILE), (k, DEPTH)))
    print(f"hgemm: M {m}, N {n}, K {k}", flush=True)
    with driving.announcing(options, work, MULTIPLY_ADDS_PER_SECOND, f"hgemm of {m}x{n}x{k}"):
        problem = refcheck.prepare(
            refcheck.references.gemm, (a, b, c), strategy=kept, device=options.device
        )
        report = problem.check(kernel)
    print(report)
    if any(repr(RULES["float16"]) in finding.message for finding in report.findings):
        print("if the kernel keeps its sums in float16, say so with --accumulate float16")

    figures: Figures = dict.fromkeys(("reference_error", "cublas_error", "time_ms", "tflops"))
    if kept.actual is not None:
        figures["reference_error"] = report.outputs[0].max_abs_error
        print(f"max abs error against the CPU reference: {figures['reference_error']:.4g}")
        figures |= _against_cublas(a, b, kept.actual, on_gpu)
    if reason := _why_not_timed(report, on_gpu, options.repeat):
        print(f"time: not measured, {reason}")
    else:
        try:
            figures |= _timing(kernel, problem, 2 * m * n * k, options.repeat)
        except refcheck.ValidationError as error:
            report = error.report
            print(f"{report}\ntime: not measured, the kernel failed")

    # As in a report, NaN and the infinities are strings. Null means "not measured".
    details = {
        name: x if x is None or math.isfinite(x) else json.dumps(x) for name, x in figures.items()
    }
    driving.write_reports(
        options, {"hgemm": report}, size={"m": m, "n": n, "k": k}, seed=options.seed, **details
    )
    return 0 if report else 1


command = refcheck.Command(
    name="hgemm",
    summary="check and time a float16 matrix product",
    add_arguments=_add_arguments,
    run=_run,
)
