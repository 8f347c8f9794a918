"""Sweeps on threads, on processes and on Dask give the serial result."""

import contextlib
import json
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import warnings
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import refcheck
from refcheck.cli import main
from refcheck.emulator.numba.compiler import program
from refcheck.gpu.driver import why_no_gpu
from refcheck.sweeping import pool
from tests.support import kinds, python
from tests.sweeping import kernels
from tests.sweeping.edge_bugs import build_with
from tests.sweeping.harness import QUICK, failure, right

SIZES = {"m": [2, 3], "k": (50, 100)}
ON_EMULATOR = {"device": "cpu", "strategy": refcheck.Pointwise(rtol=1e-5)}


def assert_as_serial(executor, build, sizes=SIZES, **options):
    serial, parallel = (failure(build, sizes, executor=e, **options) for e in (None, executor))
    assert (str(parallel), parallel.to_json()) == (str(serial), serial.to_json())
    assert parallel._repr_html_() == serial._repr_html_()


def toy(rng, m, k):
    return None if k % 7 == 0 else build_with(lambda: m > 2 and k % 16 == 1 and k > 16)(rng)


class Pickling(Executor):
    """Runs tasks at once, and notes the bytes that would travel."""

    _max_workers = 2

    def __init__(self):
        self.sizes = []

    def submit(self, function, *arguments):
        sent = pickle.dumps((function, arguments))
        function, arguments = pickle.loads(sent)
        returned = pickle.dumps(function(*arguments))
        self.sizes += [len(sent), len(returned)]
        future = Future()
        future.set_result(pickle.loads(returned))
        return future


def test_no_array_travels_and_few_tasks_are_sent_ahead():
    def build(rng, n):
        return lambda x: 2 * x + (n == 3), lambda x: 2 * x, (rng.random(300_000),)

    executor = Pickling()
    report = failure(build, {"n": (1, 1000)}, executor=executor, shrink=0, **QUICK)
    assert report.outputs[0].mismatches == 300_000 and report.outputs[0].actual is None
    assert max(executor.sizes) < 100_000 and len(executor.sizes) <= 2 * (report.cases + 8)


def test_a_worker_compiles_once(monkeypatch):
    compiled, compile_program = [], program.NumbaProgram
    monkeypatch.setattr(
        program, "NumbaProgram", lambda *a: compiled.append(a) or compile_program(*a)
    )
    refcheck.sweep(kernels.right_rows, {"m": (1, 4), "k": [3]}, executor=Pickling(), device="cpu")
    assert len(compiled) == 1


@pytest.mark.skipif(not why_no_gpu(), reason="needs a machine with no GPU")
def test_the_worker_and_not_the_client_needs_the_gpu():
    executor = Pickling()
    with pytest.raises(refcheck.UnsupportedError, match="with n=1: device='cuda' needs a GPU"):
        refcheck.sweep(right, {"n": [1]}, executor=executor, device="cuda")
    assert executor.sizes


@pytest.mark.parametrize("is_hosted", [False, True])
def test_threads(is_hosted):
    def build(rng, m, k):
        kernel, *rest = kernels.wrong_rows(rng, m, k)
        return (lambda x, y: kernel(x, y)) if is_hosted else kernel, *rest

    with ThreadPoolExecutor(4) as executor:
        assert_as_serial(executor, build, **ON_EMULATOR)
        assert not refcheck.emulator.is_hosting()


def test_threads_need_nothing_pickled_and_a_closed_executor_is_a_mistake():
    lock = threading.Lock()

    def build(rng, n):
        with lock:
            return right(rng)

    with ThreadPoolExecutor(2) as executor:
        assert refcheck.sweep(build, {"n": (1, 9)}, executor=executor)
    with pytest.raises(refcheck.UsageError, match="the executor takes no work"):
        refcheck.sweep(build, {"n": (1, 9)}, executor=executor)
    with pytest.raises(refcheck.UsageError, match="cannot be sent to a worker"):
        refcheck.sweep(build, {"n": (1, 9)}, executor=Pickling())


@pytest.mark.parametrize("executor", [None, Pickling()], ids=["here", "worker"])
def test_advice_on_small_grids_is_dropped_only_within_a_case(executor):
    def advise(grid):
        warnings.warn(f"Grid size {grid} will likely result in GPU under-utilization", stacklevel=1)

    def build(rng, n):
        advise(1)
        with ThreadPoolExecutor(1) as other:
            other.submit(advise, 2).result()
        warnings.filterwarnings("ignore", "the user's own")
        return right(rng)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        refcheck.sweep(build, {"n": [1]}, executor=executor, **QUICK)
        advise(3)
        warnings.warn("the user's own", stacklevel=1)
    assert [str(each.message)[:11] for each in caught] == ["Grid size 2", "Grid size 3"]


def processes(method):
    return ProcessPoolExecutor(2, multiprocessing.get_context(method))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_processes(method):
    if method == "fork" and not why_no_gpu():
        pytest.skip("CUDA does not survive a fork")
    build = kernels.wrong_rows if method == "fork" else toy
    with processes(method) as executor:
        assert_as_serial(executor, lambda rng, m, k: build(rng, m, k), **ON_EMULATOR)
        with pytest.raises(refcheck.UsageError, match="with n=2: build raised KeyError"):
            refcheck.sweep(lambda rng, n: {1: None}[n], {"n": (1, 9)}, executor=executor)


def killing_kernel(rng, n):
    def kernel(x):
        return os.kill(os.getpid(), signal.SIGKILL) if n == 5 else 2 * x

    return kernel, lambda x: 2 * x, (rng.random(4),)


def killing_build(rng, n):
    return os.kill(os.getpid(), signal.SIGKILL) if n == 5 else right(rng)


@pytest.mark.slow
def test_a_case_that_breaks_the_pool_gets_a_verdict():
    with processes("spawn") as executor:
        report = failure(killing_kernel, {"n": (1, 9)}, executor=executor, **QUICK)
        assert (report.smallest.sizes, kinds(report)) == ({"n": 5}, {"crash"})
        assert "a worker died" in report.warnings[-1]
        with pytest.raises(refcheck.UsageError, match="with n=5: the worker dies each time"):
            refcheck.sweep(killing_build, {"n": (1, 9)}, executor=executor, **QUICK)


@contextlib.contextmanager
def local_cluster(workers):
    distributed = pytest.importorskip("distributed")
    import dask

    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            # With no dashboard the scheduler still serves HTTP, by default on a fixed port.
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client():
    with local_cluster(2) as client:
        yield client


@pytest.mark.slow
def test_dask_also_when_a_worker_is_killed_midway(client, tmp_path):
    here, flag = os.getpid(), tmp_path / "killed"

    def build(rng, m, k):
        if os.getpid() != here and m * k > 30:
            with contextlib.suppress(FileExistsError):
                flag.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        return toy(rng, m, k)

    assert_as_serial(client.get_executor(), build, {"m": (1, 4), "k": (10, 80)}, **QUICK)
    assert flag.exists()
    with pytest.raises(refcheck.UsageError, match=r"give client.get_executor\(\)"):
        refcheck.sweep(toy, SIZES, executor=client)


@pytest.mark.slow
def test_a_kernel_that_kills_each_dask_worker_is_a_crash(client):
    report = failure(killing_kernel, {"n": (1, 6)}, executor=client.get_executor(), **QUICK)
    assert (report.smallest.sizes, kinds(report)) == ({"n": 5}, {"crash"})


@pytest.mark.slow
def test_run_on_a_scheduler_prints_and_stores_the_same(client, tmp_path, capsys):
    seen = []
    for flags in ([], ["--scheduler", client.scheduler.address]):
        files = ["--json", str(tmp_path / "run.json"), "--html", str(tmp_path / "run.html")]
        assert main(["run", "beam-init", "--device", "cpu", *files, *flags]) == 0
        texts = [(tmp_path / name).read_text() for name in ("run.json", "run.html")]
        seen.append((capsys.readouterr().out, *texts))
    assert seen[0] == seen[1]
    assert {case["status"] for case in json.loads(seen[1][1])["cases"]} == {"passed", "skipped"}


@pytest.mark.slow
def test_a_cluster_with_no_worker_is_no_hang(monkeypatch, capsys):
    monkeypatch.setattr(pool, "_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr("refcheck.cli.run._CONNECT_SECONDS", 1)
    with local_cluster(0) as client:
        with pytest.raises(refcheck.UnsupportedError, match="has had no worker"):
            refcheck.sweep(right, {"n": [1]}, executor=client.get_executor())
        assert main(["run", "reduce", "--scheduler", client.scheduler.address]) == 2
    assert "has no worker" in capsys.readouterr().err


@pytest.mark.slow
def test_an_unreachable_scheduler_exits_2_in_one_line():
    pytest.importorskip("distributed")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
    patience = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "1s"}
    result = python("-m", "refcheck", "run", "reduce", "--scheduler", address, **patience)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert "cannot be reached" in result.stderr


def test_without_dask_the_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert main(["run", "reduce", "--scheduler", "unused"]) == 2
    assert capsys.readouterr().err.endswith("install refcheck with its extra 'dask'\n")
