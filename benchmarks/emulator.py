"""The emulator's speed and memory, with every check on.

python benchmarks/emulator.py

Each figure comes from a fresh process with empty disk caches.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

TILE, SIZE = 16, 512
CPP_MATMUL = """
template <int T> __global__ void matmul(const float* a, const float* b, float* c, int n) {
  __shared__ float tile_a[T][T], tile_b[T][T];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * T + y, col = blockIdx.x * T + x;
  float total = 0;
  for (int k = 0; k < n; k += T) {
    tile_a[y][x] = a[row * n + k + x];
    tile_b[y][x] = b[(k + y) * n + col];
    __syncthreads();
    for (int j = 0; j < T; j++) total += tile_a[y][j] * tile_b[j][x];
    __syncthreads();
  }
  c[row * n + col] = total;
}"""
CPP_INCREMENT = """__global__ void increment(int times, float* x) {
  for (int i = 0; i < times; i++) { x[blockIdx.x * 256 + threadIdx.x] += 1; __syncthreads(); }
}"""


def tiled_matmul() -> Any:
    # Numba's simulator finds `cuda` among the kernel's globals.
    global cuda
    from numba import cuda, float32

    @cuda.jit
    def matmul(a: Any, b: Any, c: Any) -> None:
        tile_a = cuda.shared.array((TILE, TILE), float32)
        tile_b = cuda.shared.array((TILE, TILE), float32)
        col, row = cuda.grid(2)
        x, y = cuda.threadIdx.x, cuda.threadIdx.y
        total = float32(0)
        for k in range(0, a.shape[1], TILE):
            tile_a[y, x] = a[row, k + x]
            tile_b[y, x] = b[k + y, col]
            cuda.syncthreads()
            for j in range(TILE):
                total += tile_a[y, j] * tile_b[j, x]
            cuda.syncthreads()
        c[row, col] = total

    return matmul


def operands(size: int) -> Any:
    import numpy as np

    return np.random.default_rng(0).standard_normal((2, size, size), "f4")


def best_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(repeats))


def simulator() -> list[float]:
    """Multiply-adds a second, at a size that it can finish."""
    size = 64
    a, b = operands(size)
    launch = tiled_matmul()[(size // TILE,) * 2, (TILE, TILE)]
    return [size**3 / best_seconds(lambda: launch(a, b, a.copy()), repeats=1)]


def _speed_of(kernel: Any, size: int, *more: int) -> list[float]:
    """Multiply-adds a second of a whole `validate`, once the kernel is compiled."""
    import refcheck

    launch = kernel[(size // TILE,) * 2, (TILE, TILE)]
    inputs = (*operands(size), refcheck.out((size, size), "f4"), *more)
    seconds = best_seconds(
        lambda: refcheck.validate(launch, lambda a, b, *_: a @ b, inputs, device="cpu"), repeats=4
    )
    return [size**3 / seconds]


def on_one_core() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def matmul() -> list[float]:
    on_one_core()
    return _speed_of(tiled_matmul(), SIZE)


def cpp_matmul_on_all_cores() -> list[float]:
    import refcheck

    return _speed_of(refcheck.cuda_module(CPP_MATMUL)[f"matmul<{TILE}>"], SIZE, SIZE)


def cpp_matmul() -> list[float]:
    on_one_core()
    return cpp_matmul_on_all_cores()


def small_kernel() -> list[float]:
    """Seconds for the first check, imports included, and for a repeat."""
    start = time.perf_counter()
    import numpy as np
    from numba import cuda

    import refcheck

    @cuda.jit
    def double(x: Any, out: Any) -> None:
        i = cuda.grid(1)
        if i < x.size:
            out[i] = 2 * x[i]

    def check() -> None:
        inputs = np.linspace(0, 1, 1000, dtype="f4"), refcheck.out(1000, "f4")
        refcheck.validate(double[8, 128], lambda x: 2 * x, inputs, device="cpu")

    check()
    return [time.perf_counter() - start, best_seconds(check)]


def memory() -> list[float]:
    from numba import cuda

    @cuda.jit
    def increment(times: int, x: Any) -> None:
        for _ in range(times):
            x[cuda.grid(1)] += 1

    return _memory_of(increment)


def cpp_memory() -> list[float]:
    import refcheck

    return _memory_of(refcheck.cuda_module(CPP_INCREMENT)["increment"])


def _memory_of(increment: Any) -> list[float]:
    """Bytes that the process grows by: for each element, and for 1000 times the accesses."""
    import numpy as np

    from refcheck.emulator import Session

    def peak_after(times: int, x: Any) -> int:
        with Session().hosting():
            increment[x.size // 256, 256](times, x)
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    x = np.ones(2**23, "f4")
    few, many, large = peak_after(1, x[: 2**14]), peak_after(1000, x[: 2**14]), peak_after(1, x)
    return [(large - many) / x.size, many - few]


def in_fresh_process(measure: Callable[[], list[float]], **variables: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache, **variables}
        command = [sys.executable, __file__, measure.__name__]
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return [float(word) for word in output.stdout.split()]


def main() -> None:
    (slow,) = in_fresh_process(simulator, NUMBA_ENABLE_CUDASIM="1")
    print(f"Tiled matmul, Numba's simulator, 64^3   {slow:14,.0f} multiply-adds/s")
    for name, measure in (
        ("Numba, one core", matmul),
        ("C++, one core", cpp_matmul),
        ("C++, all cores", cpp_matmul_on_all_cores),
    ):
        print(f"{f'Tiled matmul, {name}':40}{in_fresh_process(measure)[0]:14,.0f} multiply-adds/s")
    first, repeat = in_fresh_process(small_kernel)
    print(f"Small Numba kernel, first check         {first:14.2f} s")
    print(f"Small Numba kernel, repeat              {repeat:14.4f} s")
    for name, measure in (("Numba", memory), ("C++", cpp_memory)):
        per_element, growth = in_fresh_process(measure)
        print(f"{f'Memory for each float32, {name}':40}{per_element:14.1f} bytes")
        print(f"{f'Memory for 1000x the accesses, {name}':40}{growth:14,.0f} bytes more")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*under-utilization")
    if len(sys.argv) > 1:
        print(*globals()[sys.argv[1]]())
    else:
        main()
