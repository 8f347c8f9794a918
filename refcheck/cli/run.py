"""`refcheck list` and `refcheck run`: the plugins' cases, here or on workers."""

import argparse
import contextlib
import json
import logging
import textwrap
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import numpy as np

from refcheck.cli.common import (
    add_output_arguments,
    require_writable,
    select_plugins,
    write_json,
    write_output,
)
from refcheck.errors import UnsupportedError, UsageError
from refcheck.gpu import driver
from refcheck.options import DeviceChoice, Options
from refcheck.plugins import Case, Plugin, load_registry
from refcheck.report.html.page import Entry, summary_page
from refcheck.sweeping.pool import Pool, WorkKillsWorker
from refcheck.validation import check
from refcheck.wording import count_of

FORMAT_VERSION = 1

_CONNECT_SECONDS = 10


def add_list_command(commands: Any) -> None:
    parser = commands.add_parser("list", help="list the registered kernels")
    parser.add_argument("names", nargs="*", metavar="NAME", help="list the cases of these")
    parser.set_defaults(command=_list)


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


def add_command(commands: Any) -> None:
    parser = commands.add_parser("run", help="validate the registered kernels")
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these kernels")
    parser.add_argument(
        "--device",
        choices=get_args(DeviceChoice),
        default="auto",
        help="cpu is the emulator; auto, the default, takes a GPU if there is one",
    )
    parser.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="run the cases on the workers of this Dask scheduler, such as tcp://HOST:8786",
    )
    add_output_arguments(parser)
    parser.set_defaults(command=_run)


class _Verdict(NamedTuple):
    """All that is printed and stored of a case. It holds no arrays."""

    text: str
    result: dict[str, Any]
    entry: Entry | None


def _without_report(title: str, status: str, reason: str) -> _Verdict:
    text = f"SKIPPED {title}, {reason}" if status == "skipped" else f"ERROR   {title}\n  {reason}"
    return _Verdict(text, {"status": status, "reason": reason}, Entry(title, status, reason))


def _run_case(
    plugin: Plugin, case: Case, device: DeviceChoice, *, isolate: bool, html: bool
) -> _Verdict:
    title = f"{plugin.name}: {case.name}"
    if case.large and not (device in ("auto", "cuda") and driver.why_no_gpu() is None):
        return _without_report(title, "skipped", "too large for the emulator")
    try:
        inputs = case.inputs(np.random.default_rng(0))
        settings: Options = {"strategy": case.strategy, "device": device, "isolate": isolate}
        report = check(plugin.kernel, plugin.reference, inputs, **settings)
    except Exception as error:
        # One plugin's mistake must not hide the verdicts of the others.
        return _without_report(title, "error", f"{type(error).__name__}: {error}")
    if report:
        text = "\n  warning: ".join([f"PASSED  {title}, {report.ran_on}", *report.warnings])
    else:
        text = f"FAILED  {title}\n{textwrap.indent(str(report), '  ')}"
    result = {"status": "passed" if report else "failed", "report": json.loads(report.to_json())}
    # Drawn at once: a later kernel may fault, and take the GPU's memory with it.
    return _Verdict(text, result, Entry.of(title, report) if html else None)


class _Place(NamedTuple):
    plugin: str
    number: int
    case: str


@dataclass
class _Checker:
    """Runs a case by its name. A worker finds the case among the plugins that it has installed."""

    device: DeviceChoice
    html: bool
    plugins: dict[str, Plugin] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Checker, (self.device, self.html)

    def __call__(self, place: _Place, isolate: bool, is_remote: bool) -> _Verdict:
        if is_remote and self.device in ("cuda", "both"):
            driver.require_gpu(f"on a worker, --device {self.device}")
        if self.plugins is None:
            self.plugins = load_registry().plugins
        plugin = self.plugins.get(place.plugin)
        cases = plugin.cases[place.number :][:1] if plugin else ()
        if plugin is None or [case.name for case in cases] != [place.case]:
            reason = "the worker has no such case; install the same plugins there"
            return _without_report(f"{place.plugin}: {place.case}", "error", reason)
        return _run_case(plugin, cases[0], self.device, isolate=isolate, html=self.html)


def _verdicts(pool: Pool, places: list[_Place]) -> Iterator[tuple[_Place, _Verdict]]:
    waiting = deque(places)
    while waiting:
        try:
            for _, verdict in pool.results(list(waiting)):
                yield waiting.popleft(), verdict
        except WorkKillsWorker:
            place = waiting.popleft()
            reason = "the worker dies each time, even with the kernel in another process"
            yield place, _without_report(f"{place.plugin}: {place.case}", "error", reason)


def _run(options: argparse.Namespace) -> int:
    require_writable(options)
    is_local = options.scheduler is None
    if is_local and options.device in ("cuda", "both"):
        driver.require_gpu(f"--device {options.device}")
    registry = select_plugins(options.names)
    results: list[dict[str, Any]] = [
        {"kernel": name, "case": None, "status": "error", "reason": reason}
        for name, reason in registry.broken
    ]
    entries = [Entry(name, "error", reason) for name, reason in registry.broken]
    places = [
        _Place(plugin.name, number, case.name)
        for plugin in registry.plugins.values()
        for number, case in enumerate(plugin.cases)
    ]
    with contextlib.nullcontext() if is_local else connected(options.scheduler) as executor:
        pool = Pool(executor, _Checker(options.device, bool(options.html), registry.plugins))
        for place, verdict in _verdicts(pool, places):
            print(verdict.text, flush=True)
            results.append({"kernel": place.plugin, "case": place.case, **verdict.result})
            entries += filter(None, [verdict.entry])

    counts = Counter(result["status"] for result in results)
    failed = counts["failed"] + counts["error"]
    passed = counts["passed"] > 0 and not failed
    print(f"{counts['passed']} passed, {failed} failed, {counts['skipped']} skipped")
    if not counts["passed"] and not failed:
        print("no case ran, so nothing was shown to be right")
    if options.json:
        document = {"format": "refcheck-run", "version": FORMAT_VERSION, "passed": passed}
        write_json(options.json, document | {"cases": results})
    if options.html:
        write_output("--html", options.html, summary_page(entries, "refcheck run", passed))
    return 0 if passed else 1


@contextlib.contextmanager
def connected(address: str) -> Iterator[Executor]:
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
