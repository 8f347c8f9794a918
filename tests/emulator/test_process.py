"""The emulator as a guest in someone else's process."""

import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
from numba import cuda

from tests.emulator.harness import clean, needs_numba_cuda

PRELUDE = """
import numpy as np
from refcheck.gpu.numba_target import compile_ptx, finish_loading
from numba import cuda, types
finish_loading()
from refcheck.emulator import Session
"""


def python(code, prelude=PRELUDE):
    return [sys.executable, "-W", "ignore", "-c", prelude + textwrap.dedent(code)]


def test_the_import_loads_neither_numba_nor_llvm():
    code = """
        import sys, refcheck.emulator
        refcheck.emulator.Session()
        assert not {"numba", "llvmlite"} & set(sys.modules)
    """
    subprocess.run(python(code, prelude=""), check=True)


def test_a_long_launch_moves_from_the_baseline_build_to_the_optimised_one(tmp_path):
    code = """
        import sys
        from refcheck.emulator.engine import library

        @cuda.jit
        def kernel(x, rounds):
            for _ in range(rounds):
                x[cuda.grid(1)] += 1
            x[0] = cuda.grid(1)

        for rounds, builds in (1, {False}), (200_000, {False, True}):
            with (session := Session()).hosting():
                kernel[1, 64](x := np.zeros(64, "i4"), rounds)
            assert set(library._runtimes) == builds and (x[1:] == rounds).all(), x
            library._BASELINE_SECONDS = 0.01
            assert {f.kind for f in session.findings} == {"race"}
        assert "ml_dtypes" not in sys.modules or cuda.implementation == "NVIDIA"
    """
    subprocess.run(python(code), check=True, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})


@needs_numba_cuda
def test_the_real_target_and_the_emulator_take_turns_undisturbed():
    code = """
        import math, numba, re

        # The emulator's symbols, and not a folder that has the project's name.
        ours = re.compile("refcheck[._][a-z]")

        @numba.njit
        def pick(x, i):
            return x[i]

        @cuda.jit(device=True)
        def root(x, i):
            return math.sqrt(pick(x, i)) + x[i] * x[i]

        def kernel(x):
            x[0] = root(x, cuda.grid(1)) + types.float16(cuda.warpsize)

        for dtype in ("float16", "float32"):
            for _ in range(2):
                with (session := Session()).hosting():
                    x = np.full(1, 4, dtype)
                    cuda.jit(kernel)[1, 2](x)
                assert x[0] == 32, x
                assert "out-of-bounds-read" in [f.kind for f in session.findings]
                ptx = compile_ptx(kernel, (getattr(types, dtype)[::1],), (9, 0))
                assert not ours.search(ptx)
        assert pick(np.arange(3), -1) == 2
        assert not ours.search(pick.inspect_llvm(pick.signatures[0]))
    """
    subprocess.run(python(code), check=True)


def test_ctrl_c_stops_an_endless_kernel_and_the_next_one_runs():
    code = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @cuda.jit
        def kernel(x):
            rounds = 0
            while rounds != x[0]:
                rounds += 1

        with (session := Session()).hosting():
            kernel[4, 64](np.ones(1))
            try:
                threading.Timer(0.5, print, ["started"]).start()
                kernel[4, 64](-np.ones(1))
            except KeyboardInterrupt:
                kernel[4, 64](np.ones(1))
        print(session.launches, session.findings)
    """
    command = python(code)
    command.insert(1, "-u")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "started\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=120)[0].endswith("2 []\n")
        finally:
            process.kill()


def test_memory_does_not_grow_with_fences_or_launches():
    code = """
        import resource

        @cuda.jit
        def kernel(rounds, lock, total):
            for _ in range(rounds):
                while cuda.atomic.cas(lock, 0, 0, 1) != 0:
                    pass
                cuda.threadfence()
                total[0] += 1
                cuda.threadfence()
                cuda.atomic.exch(lock, 0, 0)
                cuda.syncthreads()

        def peak_after(launches, rounds):
            with (session := Session()).hosting():
                for _ in range(launches):
                    kernel[4, 64](rounds, np.zeros(1, "i4"), np.zeros(1, "i4"))
            assert not session.findings
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        before = peak_after(2, 2)
        assert max(peak_after(1, 1000), peak_after(200, 2)) < 1.05 * before
    """
    subprocess.run(python(code), check=True)


def test_a_launch_leaves_the_processors_floating_point_state_alone():
    kernel = cuda.jit(lambda x: None)
    # The C library may take a remainder on the x87 stack.
    assert clean(kernel[1, 1], np.array([7.0])) % 4 == 3
