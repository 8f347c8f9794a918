"""`refcheck list` and `refcheck run`: the plugins' cases, here or on workers."""

import argparse
import contextlib
import json
import logging
import multiprocessing
import os
import signal
import textwrap
import threading
from collections import Counter
from collections.abc import Generator, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refcheck.api import check
from refcheck.cli.common import (
    Subparsers,
    add_output_arguments,
    add_plugin_arguments,
    require_writable,
    select_plugins,
    write_outputs,
)
from refcheck.cores import available_cores
from refcheck.errors import UnsupportedError, UsageError
from refcheck.gpu import driver
from refcheck.gpu.numba_target import allowing_small_grids
from refcheck.plugins import Plugin, load_registry
from refcheck.problem import DeviceChoice, Options
from refcheck.report.html import Entry, summary_page
from refcheck.sweeping.pool import Pool
from refcheck.wording import count_of

FORMAT_VERSION = 1

_CONNECT_SECONDS = 10
# Each job imports and compiles for itself, and may hold a large case.
_MOST_JOBS, _CASES_FOR_A_JOB = 8, 16
_GPU_BYTES_FOR_A_JOB, _HOST_BYTES_FOR_A_JOB = 4 * 2**30, 8 * 2**30


def add_command(commands: Subparsers) -> None:
    parser = commands.add_parser("list", help="list the registered kernels")
    parser.add_argument("names", nargs="*", metavar="NAME", help="list the cases of these")
    parser.set_defaults(command=_list)

    parser = commands.add_parser("run", help="validate the registered kernels")
    add_plugin_arguments(
        parser, "cpu is the emulator; auto, the default, takes a GPU if there is one"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help=f"run the cases in N processes; by default 1, or up to {_MOST_JOBS} on a GPU",
    )
    where.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="run the cases on the workers of this Dask scheduler, such as tcp://HOST:8786",
    )
    add_output_arguments(parser)
    parser.set_defaults(command=_run)


def _list(options: argparse.Namespace) -> int:
    plugins = select_plugins(options.names).plugins
    width = max(map(len, plugins), default=0)
    for name, plugin in plugins.items():
        print(
            f"{name:{width}}  {count_of(len(plugin.cases), 'case'):>9}  {plugin.summary}".rstrip()
        )
        for case in plugin.cases if options.names else ():
            print(f"  {case.name}{' (GPU only)' if case.large else ''}")
    if not plugins:
        print("no kernels are registered")
    return 0


class _CaseName(NamedTuple):
    plugin: str
    number: int
    case: str

    def __str__(self) -> str:
        return f"{self.plugin}: {self.case}"


class _CaseVerdict(NamedTuple):
    """All that is printed and stored of a case. It holds no arrays."""

    text: str
    result: dict[str, object]
    entry: Entry | None


def _without_report(name: _CaseName, status: str, reason: str) -> _CaseVerdict:
    text = f"SKIPPED {name}, {reason}" if status == "skipped" else f"ERROR   {name}\n  {reason}"
    return _CaseVerdict(
        text, {"status": status, "reason": reason}, Entry(str(name), status, reason)
    )


@dataclass
class _CaseRunner:
    """Runs a case by its name. A worker finds the case among the plugins that it has installed."""

    device: DeviceChoice
    html: bool
    plugins: dict[str, Plugin] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return _CaseRunner, (self.device, self.html)

    def lost(self, name: _CaseName, reason: str) -> _CaseVerdict:
        return _without_report(name, "error", reason)

    def run(self, name: _CaseName, *, isolate: bool, is_remote: bool) -> _CaseVerdict:
        if is_remote and self.device in ("cuda", "both"):
            driver.require_gpu(f"on a worker, --device {self.device}")
        if self.plugins is None:
            self.plugins = load_registry().plugins
        plugin = self.plugins.get(name.plugin)
        cases = plugin.cases[name.number :][:1] if plugin else ()
        if plugin is None or [case.name for case in cases] != [name.case]:
            return self.lost(name, "the worker has no such case; install the same plugins there")
        case = cases[0]
        if case.large and not (self.device in ("auto", "cuda") and driver.why_no_gpu() is None):
            return _without_report(name, "skipped", "too large for the emulator")
        settings: Options = {"strategy": case.strategy, "device": self.device, "isolate": isolate}
        try:
            inputs = case.inputs(np.random.default_rng(0))
            report = check(plugin.kernel, plugin.reference, inputs, **settings)
        except Exception as error:
            # One plugin's mistake must not hide the verdicts of the others.
            return _without_report(name, "error", f"{type(error).__name__}: {error}")
        if report:
            text = "\n  warning: ".join([f"PASSED  {name}, {report.ran_on}", *report.warnings])
        else:
            text = f"FAILED  {name}\n{textwrap.indent(str(report), '  ')}"
        result = {
            "status": "passed" if report else "failed",
            "report": json.loads(report.to_json()),
        }
        # Drawn at once: a later kernel may fault, and take the GPU's memory with it.
        return _CaseVerdict(text, result, Entry.of(str(name), report) if self.html else None)


@contextlib.contextmanager
def _dask_executor(address: str) -> Iterator[Executor]:
    try:
        import dask
        from distributed import Client
    except ImportError:
        raise UnsupportedError(
            "--scheduler needs Dask; install refcheck with its extra 'dask'"
        ) from None
    if not address.strip():
        raise UsageError("--scheduler is empty; give an address such as tcp://HOST:8786")
    # Dask's own setting counts if it is the shorter.
    setting = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    seconds = min(setting, _CONNECT_SECONDS)
    # Dask logs with a traceback what it goes on to raise.
    logging.disable(logging.CRITICAL)
    try:
        client = Client(address, timeout=seconds, set_as_default=False)
    except Exception as error:
        raise UsageError(
            f"--scheduler {address} cannot be reached ({error}); give the address that "
            "`dask scheduler` printed"
        ) from None
    finally:
        logging.disable(logging.NOTSET)
    with contextlib.closing(client):
        try:
            client.wait_for_workers(1, timeout=seconds)
        except TimeoutError:
            raise UsageError(
                f"--scheduler {address} has no worker; start one with `dask worker {address}`"
            ) from None
        yield client.get_executor()


def _default_jobs(device: DeviceChoice, cases: int) -> int:
    """On a GPU the time goes to compiling and to the references, so more cores can share it."""
    jobs = min(available_cores() // 2, cases // _CASES_FOR_A_JOB, _MOST_JOBS)
    if jobs < 2 or device == "cpu" or driver.why_no_gpu() or os.name != "posix":
        return 1
    with driver.explaining_errors(), driver.context(driver.current_device()):
        on_gpu = int(driver.checked(driver.api().cuMemGetInfo()))
    on_host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min(jobs, on_gpu // _GPU_BYTES_FOR_A_JOB, on_host // _HOST_BYTES_FOR_A_JOB), 1)


def _end_with_the_command() -> None:
    """For a job's process, which would otherwise outlive a killed command, and hold the GPU."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()


def _verdicts(
    runner: _CaseRunner, names: list[_CaseName], options: argparse.Namespace
) -> Generator[tuple[_CaseName, _CaseVerdict], None, None]:
    if options.scheduler is not None:
        with _dask_executor(options.scheduler) as executor:
            yield from Pool(executor, runner).results(names)
        return
    jobs = min(options.jobs or _default_jobs(options.device, len(names)), len(names))
    if jobs < 2:
        yield from Pool(None, runner).results(names)
        return
    # CUDA does not survive a fork.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, spawn, _end_with_the_command) as executor:
        # All are sent at once, so that one long case holds up no other.
        pool = Pool(executor, runner, ahead=len(names))
        with contextlib.closing(pool.results(names)) as verdicts:
            for name, verdict in verdicts:
                # Another case may be to blame, for taking the memory or ruining a job's context.
                if verdict.result["status"] == "error" and not pool.has_lost_worker:
                    with allowing_small_grids():
                        verdict = runner.run(name, isolate=False, is_remote=False)
                yield name, verdict


def _run(options: argparse.Namespace) -> int:
    require_writable(options)
    if options.jobs is not None and options.jobs < 1:
        raise UsageError(f"--jobs {options.jobs} must be 1 or more")
    if options.scheduler is None and options.device in ("cuda", "both"):
        driver.require_gpu(f"--device {options.device}")
    registry = select_plugins(options.names)
    results: list[dict[str, object]] = [
        {"kernel": name, "case": None, "status": "error", "reason": reason}
        for name, reason in registry.broken
    ]
    entries = [Entry(name, "error", reason) for name, reason in registry.broken]
    names = [
        _CaseName(plugin.name, number, case.name)
        for plugin in registry.plugins.values()
        for number, case in enumerate(plugin.cases)
    ]
    runner = _CaseRunner(options.device, bool(options.html), registry.plugins)
    with contextlib.closing(_verdicts(runner, names, options)) as verdicts:
        for name, verdict in verdicts:
            print(verdict.text, flush=True)
            results.append({"kernel": name.plugin, "case": name.case, **verdict.result})
            entries += filter(None, [verdict.entry])

    counts = Counter(result["status"] for result in results)
    failed = counts["failed"] + counts["error"]
    passed = counts["passed"] > 0 and not failed
    print(f"{counts['passed']} passed, {failed} failed, {counts['skipped']} skipped")
    if not counts["passed"] and not failed:
        print("no case ran, so nothing was shown to be right")
    head = {"format": "refcheck-run", "version": FORMAT_VERSION, "passed": passed}
    write_outputs(
        options,
        lambda: json.dumps(head | {"cases": results}, indent=2),
        lambda: summary_page(entries, "refcheck run", passed),
    )
    return 0 if passed else 1
