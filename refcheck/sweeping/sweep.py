"""`sweep`: check its arguments, search, shrink and report."""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from typing_extensions import Unpack

from refcheck import harness
from refcheck.cuda_target import ignore_small_grids
from refcheck.errors import UsageError, ValidationError
from refcheck.options import Options, settings_from, with_options
from refcheck.sweeping.cases import Recipe
from refcheck.sweeping.pool import Pool
from refcheck.sweeping.report import InterruptedFailure, SweepReport
from refcheck.sweeping.search import Progress, Search, Shrinker, Stopped, require_unruined
from refcheck.sweeping.space import Space, axes_of, is_whole
from refcheck.sweeping.summary import points_around, summarise
from refcheck.sweeping.variations import layout_names, value_names


def _whole(name: str, value: Any, least: int) -> int:
    if not is_whole(value) or value < least:
        raise UsageError(f"{name}={value!r} must be a whole number, {least} or more")
    return int(value)


def _require_build(build: Any, names: list[str]) -> None:
    wanted = f"build(rng, {', '.join(names)})"
    if not callable(build):
        raise UsageError(f"build is {type(build).__name__}; give a function {wanted}")
    try:
        signature = inspect.signature(build, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(None, **dict.fromkeys(names))
    except TypeError as error:
        raise UsageError(f"build{signature} cannot be called as {wanted}: {error}") from None


def _require_options(options: Mapping[str, Any], executor: Any) -> None:
    if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
        raise UsageError(
            f"executor={executor!r} must be a concurrent.futures.Executor, such as "
            "ProcessPoolExecutor(4)"
        )
    if hasattr(executor, "get_executor"):
        raise UsageError("executor is a Dask client; give client.get_executor()")
    # The workers may have a GPU that this machine lacks.
    is_elsewhere = executor is not None and options.get("device") in ("cuda", "both")
    settings_from({**options, "device": "auto"} if is_elsewhere else options)


def _shrink(search: Search, most_runs: int) -> str | None:
    """Shrink the failure and look around it. Gives what the reader should know of that."""
    assert search.failure is not None
    if not most_runs or search.space.total == 1:
        return None
    shrinker, search.most_later_runs = Shrinker(search), most_runs
    try:
        require_unruined(search.failure)
        shrinker.shrink()
    except (Stopped, UsageError) as reason:
        return f"A smaller case may fail too: shrinking stopped, since {reason}."
    with contextlib.suppress(Stopped, UsageError):
        search.probe(points_around(search))
    if shrinker.scanned_all:
        return None
    return "There are too many smaller sizes to try them all, so one of those may fail too."


def _callers_names() -> dict[str, Any]:
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("refcheck."):
        frame = frame.f_back
    # A test's own names come first, and hide the module's.
    return {**frame.f_locals, **frame.f_globals, **frame.f_locals}


@with_options
@harness.as_one_check
def sweep(
    build: Callable[..., Any],
    sizes: Mapping[str, Any],
    *,
    cases: int = 100,
    seed: int = 0,
    executor: Executor | None = None,
    layouts: bool | Sequence[str] = False,
    values: bool | Sequence[str] = False,
    shrink: int = 3000,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> SweepReport:
    """Validate a kernel at the sizes where kernels break, and shrink the first failure.

    Returns the report on a pass. Raises ValidationError on a failure, or if no case ran;
    `error.report.smallest.sizes` is the shrunk case. A mistake in `build` raises UsageError.

    Args:
        build: `build(rng, **sizes)` returns `(kernel, reference, inputs)` as `validate` takes
            them, and may add a dict of options for this case. None skips an invalid case.
        sizes: For each name, an inclusive `(low, high)`, a `range`, or a list of choices with the
            simplest first.
        cases: How many cases to run. Skipped ones do not count.
        seed: With its sizes, this decides a case's `rng`. It also varies the sizes drawn.
        executor: Any `concurrent.futures.Executor` to run the cases on. The result is the same.
        layouts: True, or some of "as built", "transposed", "padded", "strided", "offset", "mixed".
        values: True, or some of "as built", "large", "tiny", "ties" and the names of the fills.
        shrink: The most cases to run after a failure. 0 reports it as it was found.
        progress: Whether to show a bar. By default long work does, in a terminal or a notebook.
        options: Those of `validate`, for every case.
    """
    __tracebackhide__ = True
    axes = axes_of(sizes)
    _require_build(build, [axis.name for axis in axes])
    cases, seed = _whole("cases", cases, 1), _whole("seed", seed, 0)
    shrink = _whole("shrink", 0 if shrink is False else shrink, 0)
    _require_options(options, executor)
    space = Space(axes, layout_names(layouts), value_names(values))
    runner = harness.Harness(harness.current().device, harness.current().gpu_required_by)
    recipe = Recipe(build, space, seed, dict(options), runner)
    pool, bar = Pool(executor, recipe), Progress(progress)
    search, note, interrupt = Search(recipe, pool, bar), None, None
    try:
        with contextlib.closing(bar), warnings.catch_warnings(), pool:
            ignore_small_grids()
            bar.start("sweeping", min(cases, space.total))
            search.explore(cases)
            if search.failure is not None:
                bar.start("shrinking")
                note = _shrink(search, shrink)
    except KeyboardInterrupt as error:
        interrupt = error
        if search.failure is not None:
            note = "A smaller case may fail too: shrinking was interrupted."

    notes, names = [note] if note else [], _callers_names()
    report = summarise(search, pool, cases, notes, names, interrupted=interrupt is not None)
    if interrupt is not None and search.failure is not None:
        raise InterruptedFailure(report) from None
    if interrupt is not None:
        vars(interrupt)["report"] = report
        interrupt.add_note(str(report))
        raise interrupt
    if not report:
        raise ValidationError(report)
    return report
