"""Launches an autotuned kernel with no timing. A user's GPU may pick any configuration."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from refcheck.dtypes import is_inexact
from refcheck.emulator.current import hosting_session
from refcheck.emulator.streams import Work, current_stream
from refcheck.emulator.triton.run import Trial
from refcheck.findings import Cause

# Of the largest value. No order of summation moves a result so far.
_GROSS_DIFFERENCE = 0.1


class Tuning(Protocol):
    """One call of an autotuner, Triton's or PyTorch's."""

    name: str
    configs: Sequence[Any]
    # Equal for calls that a GPU would tune only once; and for those with the same sizes too.
    key: object
    sizes: object
    # How a configuration that does not suit the GPU fails.
    unfit: tuple[type[Exception], ...]

    def benchmark(self, config: Any) -> None:
        """One launch as for timing, with the hooks around it."""

    def launch(self, config: Any, *, is_tuned_now: bool) -> Any: ...


@contextlib.contextmanager
def _trial(tuning: Tuning, config: Any, **details: Any) -> Iterator[Trial]:
    settings = config.all_kwargs().items()
    words = ", ".join(f"{k}={v}" for k, v in settings if (k, v) != ("num_ctas", 1))
    run = hosting_session().triton
    run.trial = Trial(f"{tuning.name} with {words}", **details)
    try:
        yield run.trial
    finally:
        run.trial = None
        if details:
            # So no dependent launch overlaps one that was only timed.
            flush = Work.from_python("the autotuner's flush of the cache", current_stream())
            hosting_session().order.submit(flush, ())


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape or not is_inexact(first.dtype):
        return not np.array_equal(first, second)
    first, second = first.astype(np.float64), second.astype(np.float64)
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return not np.allclose(first, second, 0, _GROSS_DIFFERENCE * scale, equal_nan=True)


def _differing(first: Trial, second: Trial) -> list[str]:
    assert first.changed is not None and second.changed is not None
    both = first.changed.keys() & second.changed.keys()
    names = {**first.changed, **second.changed}
    return [n for n in names if n not in both or _differ(first.changed[n], second.changed[n])]


def _try_all(tuning: Tuning) -> None:
    """With no reference, other values are only suspect: a workspace may depend on the block."""
    first = None
    for config in tuning.configs:
        trying = _trial(tuning, config, is_undone=True, changed={})
        with contextlib.suppress(*tuning.unfit), trying as trial:
            tuning.benchmark(config)
            if names := _differing(first := first or trial, trial):
                hosting_session().warn(
                    ("configurations", tuning.name),
                    f"{trial.name} leaves other values in {names[0]} than {first.name}, and a "
                    "GPU may pick either. refcheck.validate holds each to the reference.",
                )


def _launch(tuning: Tuning, config: Any, is_tuned_now: bool) -> Any:
    session, timed = hosting_session(), None
    with _trial(tuning, config) as trial:
        session.triton.chosen[trial.name] = None
        try:
            if is_tuned_now:
                with _trial(tuning, config, changed={}) as timed:
                    tuning.benchmark(config)
                trial.changed, session.triton.trial = {}, trial
            result = tuning.launch(config, is_tuned_now=is_tuned_now)
        except tuning.unfit:
            del session.triton.chosen[trial.name]
            raise
    if timed and (names := [n for n in _differing(timed, trial) if n in (trial.changed or ())]):
        message = (
            f"autotuning launches {tuning.name} several times, and each launch changes "
            f"{names[0]} further; name it in the autotuner's reset_to_zero or restore_value"
        )
        session.causes[Cause("launch", message)] = None
    return result


def run_tuned(tuning: Tuning) -> Any:
    session, configs = hosting_session(), list(tuning.configs)
    run = session.triton
    # A GPU tunes at the first call, so a repeat of the same choice finds it made.
    is_first_run = not session.is_repeat or bool(run.choice)
    is_tuned_now = tuning.key not in run.tried | {None} and is_first_run
    is_new = tuning.sizes not in run.tried
    run.tried |= {tuning.key, tuning.sizes}
    run.choices = max(run.choices, len(configs))
    if run.choice is None and is_new and len(configs) > 1:
        _try_all(tuning)
    start = (run.choice or 0) % len(configs)
    *others, last = configs[start:] + configs[:start]
    for config in others:
        with contextlib.suppress(*tuning.unfit):
            return _launch(tuning, config, is_tuned_now)
    return _launch(tuning, last, is_tuned_now and bool(others))


def sizes_of(values: Sequence[Any]) -> tuple[object, ...]:
    return tuple(
        value if isinstance(value, int) else str(getattr(value, "shape", "")) for value in values
    )


class _Autotuner:
    """It works on copies, so that the user's own autotuner remembers no choice."""

    def __init__(self, run: Callable[..., Any], tuner: Any, args: Any, kwargs: Any) -> None:
        from triton.compiler.errors import CompileTimeAssertionFailure
        from triton.runtime.errors import OutOfResources, PTXASError

        self._run, self._tuner, self._args, self._kwargs = run, tuner, args, kwargs
        self._copy = copy.copy(tuner)
        self._copy.nargs = dict(zip(tuner.arg_names, args, strict=False))
        self._named = named = self._copy.nargs | kwargs
        self.unfit: tuple[type[Exception], ...]
        self.unfit = OutOfResources, CompileTimeAssertionFailure, PTXASError
        self.name: str = tuner.base_fn.__name__
        self.configs: Sequence[Any] = self._copy.prune_configs(kwargs)
        types = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
        self.key: object = (tuner, *(named.get(name) for name in tuner.keys), *types)
        self.sizes: object = self.key, sizes_of(list(named.values()))

    def benchmark(self, config: Any) -> None:
        # Not through `_bench`, which would swallow the error of an unfit configuration.
        tuner, settings = self._tuner, config.all_kwargs()
        named, error = self._named | settings, None
        if config.pre_hook:
            config.pre_hook(named)
        tuner.pre_hook(named)
        try:
            tuner.fn.run(*self._args, **self._kwargs, **settings)
        except Exception as raised:
            error = raised
            raise
        finally:
            tuner.post_hook(named, exception=error)

    def launch(self, config: Any, *, is_tuned_now: bool) -> Any:
        if is_tuned_now:
            self._tuner.pre_hook(self._named | config.all_kwargs(), reset_only=True)
        # Launchers read this, and a GPU's next launch sets it anew.
        self._copy.configs, self._tuner.best_config = [config], config
        return self._run(self._copy, *self._args, **self._kwargs)


def emulated_run(run: Callable[..., Any]) -> Callable[..., Any]:
    """What stands in for `Autotuner.run`."""

    def stand_in(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(tuner.configs) == 1:
            return run(tuner, *args, **kwargs)
        return run_tuned(_Autotuner(run, tuner, args, kwargs))

    return stand_in
