"""`sweep`: check its arguments, run the search, and sum that up in a report."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from typing_extensions import Unpack

from refcheck import harness
from refcheck.errors import UsageError, ValidationError
from refcheck.problem import Options, settings_from, with_options
from refcheck.sweeping.cases import Recipe
from refcheck.sweeping.pool import Pool
from refcheck.sweeping.report import FailedCase, InterruptedFailure, Scatter, SizeStrip, SweepReport
from refcheck.sweeping.reproducer import Reproducer, shown
from refcheck.sweeping.search import Mark, Progress, Search, Shrinker, Stopped
from refcheck.sweeping.space import Point, Space, axes_of, is_whole, moved
from refcheck.sweeping.variations import AS_BUILT, LAYOUTS, VALUES, layout_names, value_names
from refcheck.wording import count_of

# A warp to each side shows the commonest period.
_REACH = 32
# Each crash or timeout costs a process, so few are sought.
_COSTLY_REACH = 2
_MOST_SHOWN_CHOICES, _MOST_DOTS = 12, 2500

# A variant for each type or tile is no mistake.
_LEAST_NEW_KERNELS = 8


def _strip_places(search: Search) -> Iterator[tuple[int, Sequence[int]]]:
    point, mode = search.failed_at, search.mode
    assert point is not None and mode is not None
    is_costly = mode[0] == "timeout" or (mode[0] == "crash" and "raised" not in mode[2])
    for number, axis in enumerate(search.space.axes):
        at, reach = point[number], _REACH if axis.is_range else _MOST_SHOWN_CHOICES // 2
        end = at + 1 + (_COSTLY_REACH if is_costly else reach)
        if not axis.is_range and len(axis) <= _MOST_SHOWN_CHOICES and not is_costly:
            yield number, range(len(axis))
        else:
            yield number, range(max(at - reach, 0), min(end, len(axis)))


def _points_around(search: Search) -> list[Point]:
    point = search.failed_at or ()
    return [moved(point, {number: at}) for number, places in _strip_places(search) for at in places]


def _strips_of(search: Search) -> tuple[SizeStrip, ...]:
    point, strips = search.failed_at or (), []
    for number, places in _strip_places(search):
        axis = search.space.axes[number]
        marks = tuple(search.marks.get(moved(point, {number: at})) for at in places)
        if sum(mark is not None for mark in marks) > 1:
            values = (axis.values[at] for at in places)
            labels = tuple(value if isinstance(value, str) else shown(value) for value in values)
            strips.append(
                SizeStrip(axis.name, axis.is_range, labels, marks, places.index(point[number]))
            )
    return tuple(strips)


def _scatter_of(search: Search) -> Scatter | None:
    space, smallest = search.space, search.failed_at
    # A size that could not shrink to its lowest is one that matters.
    numbers = sorted(sorted(space.ranges, key=lambda n: not (smallest and smallest[n]))[:2])
    if not numbers:
        return None
    dots: dict[tuple[int, ...], Mark] = {}
    for point, mark in search.marks.items():
        place = tuple(space.axes[n].values[point[n]] for n in numbers)
        has_room = len(dots) < _MOST_DOTS or mark == "failed"
        if mark in ("passed", "failed", "other") and has_room and dots.get(place) != "failed":
            dots[place] = mark
    axes = [space.axes[n] for n in numbers]
    bounds = tuple((axis.values[0], axis.values[-1]) for axis in axes)
    return Scatter(tuple(axis.name for axis in axes), bounds, tuple(dots.items()))


def _reproducing_line(recipe: Recipe, point: Point, isolate: bool) -> str:
    """A sweep of one case, in the words of the caller."""
    reproducer = Reproducer()
    sizes, layout, values = recipe.space.case_at(point)
    chosen = (
        f"{name!r}: [{reproducer.source_of(size, f'sizes[{name!r}][{place}]')}]"
        for (name, size), place in zip(sizes.items(), point, strict=False)
    )
    own_name = str(getattr(recipe.build, "__name__", ""))
    arguments = [
        reproducer.source_of(recipe.build, own_name if own_name.isidentifier() else "build"),
        f"{{{', '.join(chosen)}}}",
        f"seed={recipe.seed}",
        *[f"layouts=[{layout!r}]"] * (layout != AS_BUILT),
        *[f"values=[{values!r}]"] * (values != AS_BUILT),
    ]
    options = recipe.options | ({"isolate": True} if isolate else {})
    arguments += [f"{name}={reproducer.source_of(value, name)}" for name, value in options.items()]
    line = f"{reproducer.of_package('sweep')}({', '.join(arguments)})"
    assumed = ", ".join(dict.fromkeys(text.partition("[")[0] for text in reproducer.assumed))
    return line + f"  # with {assumed} as in the sweep" * bool(assumed)


def _variant_notes(search: Search, point: Point) -> Iterator[str]:
    _, layout, values = search.space.case_at(point)
    if layout != AS_BUILT:
        yield (
            f"In the {layout} layout {LAYOUTS[layout]}. If the kernel need not take that, or build "
            "hands it the old strides as numbers, leave it out of layouts=."
        )
    if values != AS_BUILT:
        meaning = VALUES.get(values, "each floating input holds that fill")
        yield (
            f"With {values} values {meaning}. If the kernel or the reference need not take those, "
            "leave them out of values=."
        )
    for number in (len(point) - 2, len(point) - 1):
        axis = search.space.axes[number]
        if AS_BUILT in axis.values and axis.values[point[number]] != AS_BUILT:
            plain = moved(point, {number: axis.values.index(AS_BUILT)})
            if search.marks.get(plain) == "passed":
                yield f"The same sizes pass with the {axis.name} as built."


def _is_hollow(search: Search) -> bool:
    """Whether no case compared anything, although the caller did not ask for an empty one."""
    fixed = [axis.values[0] for axis in search.space.axes if len(axis) == 1]
    is_meant = search.space.total == 1 or any(is_whole(size) and size == 0 for size in fixed)
    return search.ran > 0 and not search.compared and not is_meant


def _warnings(search: Search, cases: int, interrupted: bool) -> Iterator[str]:
    pool = search.pool
    if search.first_error is not None:
        yield f"a case could not run {search.first_error}"
    if pool.has_lost_worker:
        broken = ", one at a time on this machine, since that broke the executor" * pool.is_broken
        yield f"a worker died, so the later cases ran with isolate=True{broken}"
    if search.new_kernels >= max(_LEAST_NEW_KERNELS, 0.75 * search.ran):
        yield (
            "build makes a different Numba kernel for nearly every case, and each must be "
            "compiled; define the kernel outside build, and pass it the sizes as arguments"
        )
    if search.failure is not None:
        return
    if search.overflowed:
        yield (
            f"values= made the right answer too large for its type in "
            f"{count_of(search.overflowed, 'skipped case')}"
        )
    if not search.ran and not interrupted:
        yield "no case ran, so nothing was shown to be right; give sizes that build accepts"
    elif search.ran < cases and len(search.marks) < search.space.total and not interrupted:
        yield (
            f"only {search.ran:,} of the {count_of(cases, 'case')} ran, since build skipped nearly "
            "all; give the valid sizes as a list, or as a range with a step"
        )
    for warning in search.warnings.values():
        share = f"{warning.count:,} of {count_of(search.ran, 'case')}"
        first = search.recipe.describe(warning.point)
        yield warning.text + f" (in {share}, first {first})" * (warning.count < search.ran)


def _summarise(search: Search, cases: int, note: str | None, *, interrupted: bool) -> SweepReport:
    warnings = tuple(_warnings(search, cases, interrupted))
    common: dict[str, Any] = {
        "seed": search.recipe.seed,
        "cases": search.ran,
        "skipped": search.skipped,
        "interrupted": interrupted,
        "coverage": search.coverage,
        "_scatter": _scatter_of(search),
    }
    point, failure, last = search.failed_at, search.failure, search.last_pass
    if point is None or failure is None or failure.report is None:
        places = " and ".join(dict.fromkeys(place for _, place in search.devices))
        devices = {device for device, _ in search.devices}
        device: Any = "both" if len(devices) > 1 else next(iter(devices), "cpu")
        return SweepReport(
            findings=(),
            warnings=warnings,
            outputs=() if last is None else last.outputs,
            device=device,
            kernel="the kernel" if last is None else last.kernel,
            ran_on=f"{places or 'nowhere'}, in {count_of(search.ran, 'case')}",
            not_checked=tuple(search.not_checked),
            _is_hollow=_is_hollow(search),
            **common,
        )
    report = failure.report
    line = _reproducing_line(search.recipe, point, search.pool.has_lost_worker or failure.ruined)
    smallest = FailedCase(*search.space.case_at(point), report, line)
    return SweepReport(
        findings=report.findings,
        warnings=(*report.warnings, *warnings),
        outputs=report.outputs,
        device=report.device,
        kernel=report.kernel,
        ran_on=f"{report.ran_on}, with {smallest}",
        not_checked=report.not_checked,
        _causes=report._causes,
        smallest=smallest,
        first=FailedCase(*search.space.case_at(search.first_failed_at or point)),
        shrink_runs=search.later_runs,
        notes=(*filter(None, [note]), *_variant_notes(search, point)),
        strips=_strips_of(search),
        _smallest_html=failure.html,
        **common,
    )


def _whole(name: str, value: Any, least: int) -> int:
    if not is_whole(value) or value < least:
        raise UsageError(f"{name}={value!r} must be a whole number, {least} or more")
    return int(value)


def _require_build(build: object, names: list[str]) -> None:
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


def _require_options(options: Mapping[str, Any], executor: object) -> None:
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
    if not most_runs or search.space.total == 1:
        return None
    shrinker, search.most_later_runs = Shrinker(search), most_runs
    try:
        shrinker.shrink()
    except (Stopped, UsageError) as reason:
        return f"A smaller case may fail too: shrinking stopped, since {reason}."
    with contextlib.suppress(Stopped, UsageError):
        search.probe(_points_around(search))
    if shrinker.scanned_all:
        return None
    return "There are too many smaller sizes to try them all, so one of those may fail too."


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
        with contextlib.closing(bar), pool:
            bar.start("sweeping", min(cases, space.total))
            search.explore(cases)
            if search.failure is not None:
                bar.start("shrinking")
                note = _shrink(search, shrink)
    except KeyboardInterrupt as error:
        interrupt = error
        if search.failure is not None:
            note = "A smaller case may fail too: shrinking was interrupted."

    report = _summarise(search, cases, note, interrupted=interrupt is not None)
    if interrupt is not None and search.failure is not None:
        raise InterruptedFailure(report) from None
    if interrupt is not None:
        vars(interrupt)["report"] = report
        interrupt.add_note(str(report))
        raise interrupt
    if not report:
        raise ValidationError(report)
    return report
