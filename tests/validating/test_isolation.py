"""Crashes and hangs in a worker process. Hangs are tried on the CPU only."""

import ctypes
import functools
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numba import cuda
from numba.cuda import syncthreads

import refcheck
from refcheck import UsageError, check, inout, out
from tests.support import finding, kinds, normal, python, run_script
from tests.validating.kernels import CASES, VECTOR, double, twice

X = normal(8)
FACTOR = 2


def worker_id():
    report = check(lambda x: os.getpid(), -1, (X,), isolate=True)
    return int(report.outputs[0].actual)


def is_running(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return status.stdout.strip()[:1] not in ("", "Z")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_verdicts_are_those_of_a_local_run():
    def kernel(whole, part, y):
        part += 1
        y[:-1] = whole[:-1]

    inputs = X, inout(X[::-2]), out(8, "f4", strides=(2,))
    local, remote = (
        check(kernel, lambda whole, part: (part + 1, whole), inputs, isolate=isolate)
        for isolate in (False, True)
    )
    assert kinds(remote) == {"unwritten", "mismatch"}
    assert remote.to_json() == local.to_json()


def test_a_kernel_keeps_its_worker_until_that_dies():
    first = worker_id()
    assert first == worker_id() != os.getpid()
    os.kill(first, signal.SIGKILL)
    assert worker_id() != first


def test_no_kernel_meets_what_another_left():
    def doubling(patch):
        def kernel(x):
            if patch:
                np.add = np.subtract
            return np.add(x, x)

        return check(kernel, twice, (X,), isolate=True).passed

    assert [doubling(patch) for patch in (False, True, False)] == [True, False, True]


@pytest.mark.slow
def test_a_server_that_died_is_replaced():
    def server_id():
        return int(check(lambda: os.getppid(), -1, (), isolate=True).outputs[0].actual)

    first = server_id()
    assert first != os.getpid()
    os.kill(first, signal.SIGKILL)
    assert wait_until(lambda: not is_running(first))
    assert "SIGSEGV" in finding(check(segfault, twice, (X,), isolate=True), "crash").message
    assert server_id() != first


@pytest.mark.gpu
def test_the_server_stays_warm_and_its_workers_get_the_gpu():
    from refcheck.backends.worker import process

    for where in ("cpu", "cuda"):
        assert check(double[8, 128], twice, VECTOR, isolate=True, device=where).device == where
    assert process._pool.can_warm


@pytest.mark.gpu
def test_the_current_device_is_the_caller_s():
    last = len(cuda.gpus) - 1
    with cuda.gpus[last]:
        assert check(lambda: cuda.get_current_device().id, last, (), isolate=True)


def segfault(x):
    return ctypes.string_at(8)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (segfault, "SIGSEGV"),
        (lambda x: os.abort(), "SIGABRT"),
        (lambda x: os._exit(0), "exit code 0"),
        (lambda x: os.kill(os.getpid(), signal.SIGKILL), "out of memory"),
        (lambda x: sys.exit(3), "SystemExit"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_death_is_a_finding_and_the_next_call_works(kernel, words):
    assert words in finding(check(kernel, twice, (X,), isolate=True), "crash").message
    assert check(twice, twice, (X,), isolate=True)


def test_a_crash_has_its_line():
    found = finding(check(segfault, twice, (X,), isolate=True), "crash")
    assert found.line == segfault.__code__.co_firstlineno + 1


def test_a_hang_that_holds_the_interpreter_lock_times_out():
    def hangs(x):
        ctypes.PyDLL(None).sleep(1000)
        while True:
            pass

    found = finding(check(hangs, twice, (X,), timeout=0.3), "timeout")
    assert found.line > hangs.__code__.co_firstlineno
    assert check(twice, twice, (X,), timeout=30)


def test_an_endless_kernel_times_out_on_the_emulator():
    @cuda.jit
    def spins(x, y):
        while cuda.atomic.add(y, 0, 0) != 1:
            y[1] += 1

    inputs = X, inout(np.zeros(2, "i8"))
    report = check(spins[1, 1], [1, 1], inputs, device="cpu", timeout=0.5)
    assert kinds(report) == {"timeout"}


@pytest.mark.parametrize("in_helper", [False, True])
def test_importing_does_not_count_against_the_timeout(tmp_path, monkeypatch, in_helper):
    (tmp_path / "slow_to_import.py").write_text("import ctypes; ctypes.PyDLL(None).sleep(1); N = 2")
    monkeypatch.syspath_prepend(tmp_path)

    def kernel(x):
        from slow_to_import import N

        return N * x

    assert check((lambda x: kernel(x)) if in_helper else kernel, twice, (X,), timeout=0.5)


@pytest.mark.parametrize("hangs", [False, True])
def test_the_clock_stops_for_numba_s_compiler_and_goes_on(hangs):
    def kernel(x):
        from numba.core.compiler_lock import global_compiler_lock

        with global_compiler_lock, global_compiler_lock:
            time.sleep(0.6)
        time.sleep(100 * hangs)
        return 2 * x

    found = check(kernel, twice, (X,), timeout=0.4, runs=1)
    assert kinds(found) == ({"timeout"} if hangs else set())


@pytest.mark.parametrize("hangs", [False, True])
def test_the_clock_stops_for_cupy_s_compiler_and_goes_on(tmp_path, monkeypatch, hangs):
    package = tmp_path / "cupy" / "cuda"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").write_text("class ndarray: pass")
    (package / "compiler.py").write_text("from time import sleep as _compile_module_with_cache")
    monkeypatch.syspath_prepend(tmp_path)

    def kernel(x):
        import cupy.cuda.compiler

        cupy.cuda.compiler._compile_module_with_cache(0.6)
        time.sleep(100 * hangs)
        return 2 * x

    found = check(kernel, twice, (X,), timeout=0.4, runs=1)
    assert kinds(found) == ({"timeout"} if hangs else set())


def test_a_hang_after_an_import_times_out(tmp_path, monkeypatch):
    (tmp_path / "quick_to_import.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)

    def kernel(x):
        import quick_to_import  # noqa: F401

        while True:
            pass

    assert kinds(check(kernel, twice, (X,), timeout=0.3)) == {"timeout"}


def test_the_kernel_travels_as_it_is_now(monkeypatch):
    assert check(scaled, twice, (X,), isolate=True)
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert not check(scaled, twice, (X,), isolate=True)


def scaled(x):
    return FACTOR * x


def test_numpy_s_error_state_is_the_caller_s():
    assert check(lambda x: np.seterr(all="raise") and 2 * x, twice, (X,), isolate=True)
    with np.errstate(all="ignore"):
        assert check(lambda x: 2 * x + 1 / (1 / (0 * x)), twice, (X,), isolate=True)


def test_what_cannot_travel_is_a_usage_error():
    lock = threading.Lock()
    with pytest.raises(UsageError, match=r"cannot be sent.*lock"):
        check(lambda x: lock and x, twice, (X,), isolate=True)
    with pytest.raises(UsageError, match="do not fit"):
        check(functools.wraps(twice)(lambda *given: twice(*given)), 0, (X, X), isolate=True)
    with pytest.raises(UsageError, match="timeout=0"):
        check(twice, twice, (X,), timeout=0)


def test_numba_kernels_travel(device):
    namespace = {"cuda": cuda, "syncthreads": syncthreads}
    source = "@cuda.jit\ndef cell(x, y):\n syncthreads()\n y[cuda.grid(1)] = 2 * x[cuda.grid(1)]"
    exec(source, namespace)
    options = {"device": device, "timeout": 1}
    stream = cuda.stream() if device == "cuda" else 0
    assert check(namespace["cell"][8, 125, stream], twice, VECTOR, **options).device == device
    assert check(namespace["cell"].forall(1000, 125), twice, VECTOR, **options)
    configured = double[8, 128]
    assert check(refcheck.launcher(lambda x, y: configured(x, y)), twice, VECTOR, **options)
    for name in ("row sum", "adds to its output"):
        report = check(*CASES[name][:3], **options)
        assert report.findings == check(*CASES[name][:3], device=device).findings


def test_threads_each_get_a_worker():
    with ThreadPoolExecutor(2) as pool:
        reports = pool.map(lambda k: check(k, twice, (X,), isolate=True), [twice, segfault] * 3)
    assert [report.passed for report in reports] == [True, False] * 3


def test_a_script_needs_no_main_guard_and_leaves_no_process(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent("""
        import os, refcheck
        print(refcheck.check(lambda: os.getpid(), -1, (), isolate=True).outputs[0].actual)
        """)
    )
    result = python("-W", "error", script)
    assert result.stderr == ""
    (pid,) = result.stdout.split()
    assert not is_running(pid)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_a_caller_that_is_stopped(ending):
    script = textwrap.dedent("""
        import ctypes, os, signal, refcheck
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def hangs():
            print(os.getpid(), flush=True)
            ctypes.PyDLL(None).sleep(100)
        refcheck.check(hangs, 0, (), isolate=True)
    """)
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as caller:
        pid = int(caller.stdout.readline())
        assert is_running(pid)
        caller.send_signal(ending)
    assert wait_until(lambda: not is_running(pid))


@pytest.mark.slow
def test_an_edited_package_is_not_run_stale(tmp_path):
    package = Path(tmp_path, "edited")
    package.mkdir()
    script = f"""
        import importlib, pathlib, sys, refcheck
        sys.path.insert(0, {str(tmp_path)!r})
        source = pathlib.Path({str(package)!r}, "__init__.py")
        source.write_text("def kernel(): return 1")
        import edited
        print(refcheck.check(edited.kernel, 1, (), isolate=True).passed)
        source.write_text("ANSWER = 200\\ndef kernel(): return ANSWER")
        print(refcheck.check(importlib.reload(edited).kernel, 1, (), isolate=True).passed)
        edited.ANSWER = 1
        print(refcheck.check(edited.kernel, 1, (), isolate=True).passed)
    """
    assert run_script(script, PYTHONDONTWRITEBYTECODE=1).split() == ["True", "False", "True"]
