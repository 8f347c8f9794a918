"""Time a kernel near 20 us and one near 1 ms on an H100, to hold against a profiler's times.

    python benchmarks/timing.py
    ncu --clock-control none --metrics gpu__time_duration.sum --kernel-name regex:_chain \
        python benchmarks/timing.py --launch-only

A process can have one profiler, so under another one the kernels are only launched.
"""

import argparse

import numpy as np
from numba import cuda, float32

import refcheck

BLOCKS, THREADS = 128, 128
# The kernels are bound by arithmetic, so a cold cache changes little.
SHORT_STEPS, LONG_STEPS = 2_000, 106_000
LAUNCHES = 5


@cuda.jit(device=True)
def doubled(value, steps):
    total = value
    for _ in range(steps):
        total = total * float32(0.5) + value
    return total


@cuda.jit
def short_chain(x, y):
    y[cuda.grid(1)] = doubled(x[cuda.grid(1)], SHORT_STEPS)


@cuda.jit
def long_chain(x, y):
    y[cuda.grid(1)] = doubled(x[cuda.grid(1)], LONG_STEPS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--launch-only", action="store_true", help="for a profiler to time")
    options = parser.parse_args()
    x = np.random.default_rng(0).standard_normal(BLOCKS * THREADS, np.float32)
    for kernel in (short_chain[BLOCKS, THREADS], long_chain[BLOCKS, THREADS]):
        if options.launch_only:
            arrays = cuda.to_device(x), cuda.device_array_like(x)
            for _ in range(LAUNCHES):
                kernel(*arrays)
            cuda.synchronize()
        else:
            inputs = x, refcheck.out(x.shape, x.dtype)
            print(refcheck.prepare(lambda x: 2 * x, inputs, device="cuda").benchmark(kernel))


if __name__ == "__main__":
    main()
