"""A sweep's speed-up on a local Dask cluster and a process pool, and the overhead of each case."""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import dask
from distributed import Client, LocalCluster

import refcheck

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.sweeping.kernels import right_rows


def skipped(rng, n):
    """A case with no work at all, which leaves the cost of sending it and of its answer."""


def waiting(seconds, rng, n):
    """Stands for a case that keeps a GPU busy, and so needs no core of this machine."""
    time.sleep(seconds)
    return lambda x: x + x, lambda x: 2 * x, (rng.random(4),), {"strategy": refcheck.Exact()}


WORK = {
    "no work": (skipped, {"n": list(range(300))}),
    "a 100 ms wait": (partial(waiting, 0.1), {"n": list(range(60))}),
    "row sums on the emulator": (right_rows, {"m": list(range(500, 700)), "k": [1000]}),
}


def timed(build, sizes, executor):
    """Seconds for each case, and of those, the seconds of this process's own CPU time."""
    count = max(map(len, sizes.values()))
    start, busy = time.perf_counter(), time.process_time()
    try:
        refcheck.sweep(build, sizes, cases=count, executor=executor, device="cpu", progress=False)
    except refcheck.ValidationError as error:
        if error.report.findings:
            raise
    return (time.perf_counter() - start) / count, (time.process_time() - busy) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--trim", action="store_true", help="keep Dask's setting for malloc")
    options = parser.parse_args()
    workers = options.workers
    if not options.trim:
        dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None})
    with (
        ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool,
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            # With no dashboard the scheduler still serves HTTP, by default on a fixed port.
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        executors = {"serial": None, "processes": pool, "Dask": client.get_executor()}
        print(f"{workers} workers. This process holds the client and Dask's scheduler.")
        for title, work in WORK.items():
            serial = None
            for name, executor in executors.items():
                # The first sweep starts the workers, and compiles.
                timed(*work, executor)
                each, own = timed(*work, executor)
                serial = serial or each
                print(
                    f"{title:25} {name:10} {1e3 * each:7.2f} ms a case, {serial / each:5.2f}x, "
                    f"{1e3 * own:6.2f} ms of this process"
                )


if __name__ == "__main__":
    main()
