"""`refcheck bench`: time the plugins' workloads, and show them as one table."""

import argparse
import contextlib
import gc
import json
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from refcheck.cli.common import (
    Subparsers,
    add_output_arguments,
    add_plugin_arguments,
    require_writable,
    select_plugins,
    write_outputs,
)
from refcheck.errors import UsageError, ValidationError
from refcheck.gpu import driver
from refcheck.plan.names import function_of
from refcheck.plugins import Case, Plugin, Workload
from refcheck.problem import Problem
from refcheck.report.html import body_of
from refcheck.report.html.rendering import document, render
from refcheck.run.target import takes_device_arrays
from refcheck.timing.recheck import BaselineError
from refcheck.timing.result import (
    WORDS,
    Benchmark,
    bandwidth,
    duration,
    method,
    place,
    rates,
    ratio,
    spread,
)
from refcheck.timing.stage import EmulatorHasNoTime
from refcheck.validation import prepare

WIDTH = 110
# Each heading, and its column's width.
_COLUMNS = {
    "time": 7,
    "spread": 6,
    "rate": 12,
    "of copy": 7,
    "baseline": 8,
    "ratio": 6,
    "target": 11,
    "wall": 7,
}
_MOST_WORK_WIDTH = WIDTH - sum(width + 1 for width in _COLUMNS.values())

FORMAT_VERSION = 1
# Its plugins declare all that is worth timing; the cases of the others would swamp the table.
_BUNDLED = "refcheck_kernels"


class BenchRow(NamedTuple):
    """One workload. It holds no arrays."""

    kernel: str
    work: str
    status: Literal["timed", "skipped", "failed", "error"]
    result: Benchmark | None = None
    target: float | None = None
    # Why there is no result; and for a wrong kernel, its report's HTML and JSON.
    reason: str = ""
    body: str = ""
    report_json: str = ""

    @property
    def met(self) -> bool | None:
        if self.result is None or self.result.speedup is None or self.target is None:
            return None
        return self.result.speedup >= self.target

    @property
    def heading(self) -> str:
        baseline = self.result and self.result.baseline
        return f"{self.kernel}, against {baseline.kernel}" if baseline else self.kernel

    def document(self) -> dict[str, object]:
        head = {"kernel": self.kernel, "workload": self.work or None, "status": self.status}
        details: dict[str, object] = {"reason": self.reason}
        if self.result is not None:
            details = {"benchmark": json.loads(self.result.to_json())}
        elif self.report_json:
            details = {"report": json.loads(self.report_json)}
        return {**head, "target": self.target, "met": self.met, **details}


def _cells(line: BenchRow, result: Benchmark) -> list[str]:
    share, speedup = result.bandwidth_share, result.speedup
    verdict = {True: " met", False: " MISSED", None: ""}[line.met]
    return [
        duration(result.median),
        spread(result),
        next(iter(rates(result)), "-"),
        "-" if share is None else f"{share:.0%}",
        duration(result.baseline.median) if result.baseline else "-",
        "-" if speedup is None else ratio(speedup),
        "-" if line.target is None else f"{line.target:g}x{verdict}",
        duration(result.wall),
    ]


def _methods(lines: Sequence[BenchRow]) -> Iterator[str]:
    results = [line.result for line in lines if line.result]
    yield from dict.fromkeys(f"On {place(r)}, {method(r)}." for r in results)
    copies = {r.device.replace("cuda", "gpu").upper(): r.copy_bandwidth for r in results if r.bytes}
    if results:
        yield (
            "Times are medians, and the spread is the interquartile range. The ratio is the "
            "baseline's time over the kernel's. Wall time includes the launch."
            + "".join(f" A copy on the {d} moves {bandwidth(b)}." for d, b in copies.items() if b)
        )


def _tally(lines: Sequence[BenchRow]) -> str:
    counts = Counter(line.status for line in lines)
    counted = f"{counts['timed']} timed, {counts['failed'] + counts['error']} failed"
    targets = [line.met for line in lines if line.result and line.target is not None]
    met = f"; {targets.count(True)} of {len(targets)} targets met" * bool(targets)
    return f"{counted}, {counts['skipped']} not timed{met}"


def _wrapped(message: str, indent: int) -> Iterator[str]:
    yield from textwrap.wrap(
        message,
        WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + 2 * bool(indent)),
    )


class TextTable:
    """Gives each line as soon as it is known, since the whole may take minutes."""

    def __init__(self, works: Sequence[str]) -> None:
        self._width = min(max(map(len, ["work", *works])) + 2, _MOST_WORK_WIDTH)
        self._heading: str | None = None

    def _row(self, work: str, cells: Sequence[str]) -> str:
        padded = (f"{cell:>{width}}" for cell, width in zip(cells, _COLUMNS.values(), strict=True))
        return " ".join([f"{work:{self._width}}", *padded])

    def head(self) -> str:
        return self._row("work", list(_COLUMNS))

    def rows(self, line: BenchRow) -> Iterator[str]:
        if line.heading != self._heading:
            self._heading = line.heading
            yield line.heading
        work = f"  {line.work}"
        if len(work) > self._width:
            yield work
            work = ""
        if line.result is not None:
            yield self._row(work, _cells(line, line.result))
            for warning in line.result.warnings:
                yield from _wrapped(f"warning: {warning}", 4)
        elif line.status == "skipped":
            yield f"{work:{self._width}} not timed: {line.reason}"
        else:
            yield f"{work:{self._width}} {line.status.upper()}, so not timed"
            yield textwrap.indent(line.reason, "    ")

    def foot(self, lines: Sequence[BenchRow]) -> Iterator[str]:
        yield ""
        for sentence in _methods(lines):
            yield from _wrapped(sentence, 0)
        yield _tally(lines)


def _page(lines: Sequence[BenchRow], passed: bool) -> str:
    title = "refcheck bench"
    body = render(
        "bench.html",
        title=title,
        passed=passed,
        tally=_tally(lines),
        lines=lines,
        columns=list(_COLUMNS),
        cells=_cells,
        methods=_methods(lines),
        words=WORDS,
    )
    return document(title, passed, body)


def add_command(commands: Subparsers) -> None:
    parser = commands.add_parser("bench", help="validate and time the registered kernels")
    add_plugin_arguments(
        parser, "auto, the default, takes a GPU if there is one; cpu times only CPU callables"
    )
    parser.add_argument(
        "--runs", type=int, metavar="N", help="timed runs; by default 5 to 100, as fit in 0.5 s"
    )
    parser.add_argument(
        "--warm-cache", action="store_true", help="do not flush the GPU's L2 cache before each run"
    )
    add_output_arguments(parser)
    parser.set_defaults(command=_bench)


def _is_left_out(plugin: Plugin) -> bool:
    module = getattr(function_of(plugin.cases[0].inputs), "__module__", None) or ""
    return not plugin.workloads and module.partition(".")[0] == _BUNDLED


def _as_workload(case: Case) -> Workload:
    return Workload(case.name, case.inputs, strategy=case.strategy)


def _workloads(plugin: Plugin, on_gpu: bool) -> list[Workload]:
    large = [case for case in plugin.cases if case.large]
    small = [case for case in plugin.cases if not case.large]
    cases = (large or small) if on_gpu else small
    return list(plugin.workloads or map(_as_workload, cases))


def _problem(plugin: Plugin, workload: Workload, options: argparse.Namespace) -> Problem:
    inputs = workload.inputs(np.random.default_rng(0))
    return prepare(plugin.reference, inputs, strategy=workload.strategy, device=options.device)


def _benchmark(plugin: Plugin, workload: Workload, options: argparse.Namespace) -> Benchmark:
    problem = _problem(plugin, workload, options)
    declared: dict[str, Any] = {"bytes": workload.bytes, "flops": workload.flops}
    declared |= {"runs": options.runs, "cold": not options.warm_cache, "rescale": workload.rescale}
    try:
        return problem.benchmark(
            plugin.kernel,
            baseline=workload.baseline,
            baseline_name=workload.baseline_name,
            **declared,
        )
    except BaselineError as error:
        warning = f"there is no ratio, since {error}"
    result = problem.benchmark(plugin.kernel, **declared)
    return replace(result, warnings=(*result.warnings, warning))


def _require_cpu_callable(plugin: Plugin, options: argparse.Namespace) -> None:
    """With no GPU, a workload would keep the emulator busy for hours, and then get no time."""
    if takes_device_arrays(plugin.kernel):
        raise EmulatorHasNoTime
    # Only a run shows whether a plain function launches a Numba kernel.
    for case in [case for case in plugin.cases if not case.large][:1]:
        problem = _problem(plugin, _as_workload(case), options)
        problem.benchmark(plugin.kernel, runs=1, warmups=0, rescale=False)


def _measure(
    plugin: Plugin, workload: Workload, options: argparse.Namespace, on_gpu: bool
) -> BenchRow:
    line = BenchRow(plugin.name, workload.name, "timed", target=workload.target)
    try:
        if plugin.workloads and not on_gpu:
            _require_cpu_callable(plugin, options)
        return line._replace(result=_benchmark(plugin, workload, options))
    except ValidationError as error:
        # Drawn at once: a later kernel may fault, and take the GPU's memory with it.
        body = body_of(error.report) if options.html else ""
        line = line._replace(body=body, report_json=error.report.to_json())
        return line._replace(status="failed", reason=str(error.report))
    except EmulatorHasNoTime:
        return line._replace(status="skipped", reason="a Numba kernel is timed only on a GPU")
    except Exception as error:
        # One plugin's mistake must not hide the times of the others.
        return line._replace(status="error", reason=f"{type(error).__name__}: {error}")


def _free_memory() -> None:
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        # After a fault this raises, and the next workload says so.
        with contextlib.suppress(RuntimeError):
            torch.cuda.empty_cache()


def _bench(options: argparse.Namespace) -> int:
    require_writable(options)
    if options.runs is not None and options.runs < 1:
        raise UsageError(f"--runs {options.runs} must be 1 or more")
    if options.device in ("cuda", "both"):
        driver.require_gpu(f"--device {options.device}")
    registry = select_plugins(options.names)
    on_gpu = options.device != "cpu" and driver.why_no_gpu() is None
    left_out = [n for n, p in registry.plugins.items() if not options.names and _is_left_out(p)]
    plans = {
        name: _workloads(plugin, on_gpu)
        for name, plugin in registry.plugins.items()
        if name not in left_out
    }
    table = TextTable([workload.name for plan in plans.values() for workload in plan])
    lines: list[BenchRow] = []

    def add(line: BenchRow) -> None:
        print(*table.rows(line), sep="\n", flush=True)
        lines.append(line)

    print(table.head())
    for name, reason in registry.broken:
        add(BenchRow(name, "", "error", reason=reason))
    for name, plan in plans.items():
        if not plan:
            reason = "its cases are all large, and run only on a GPU"
            add(BenchRow(name, "", "skipped", reason=reason))
        for workload in plan:
            add(_measure(registry.plugins[name], workload, options, on_gpu))
            _free_memory()
    print(*table.foot(lines), sep="\n")
    if left_out:
        print(f"With no workloads, and timed on their cases if named: {', '.join(left_out)}")

    passed = not any(line.status in ("failed", "error") for line in lines)
    head = {"format": "refcheck-bench", "version": FORMAT_VERSION, "passed": passed}
    write_outputs(
        options,
        lambda: json.dumps(head | {"workloads": [line.document() for line in lines]}, indent=2),
        lambda: _page(lines, passed),
    )
    return 0 if passed else 1
