"""Run the reference, or read a stored result, and line its values up with the outputs."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from refcheck.arrays.reading import TORCH, Path, is_plain, label, leaves, values_of
from refcheck.arrays.transfer import clone, constant, to_numpy
from refcheck.arrays.view import Array, View
from refcheck.dtypes import is_inexact, native
from refcheck.errors import UsageError
from refcheck.gpu.numba_target import finish_loading, is_unconfigured, launch_of
from refcheck.plan.arguments import Arguments
from refcheck.plan.reference import ReferenceCaller
from refcheck.strategies.pair import Pair, Run, Source, Strategy, Tracer, require_strategy
from refcheck.strategies.rules import SampledSource, Strided
from refcheck.tolerance.auto import Auto


@dataclass(frozen=True, eq=False)
class Expectation:
    # By their place in the reference's result, in the order of the outputs.
    values: dict[Path, View]
    source: Source | None


def private_copy(view: View) -> View:
    """Its maker may reuse the memory."""
    if view.device is None and (view.has_gaps or not view.dtype.isnative):
        return View.of(view.numpy().astype(native(view.dtype)))
    return clone(view, view.device)


def _by_output(result: Any, arguments: Arguments, origin: str) -> dict[Path, Any]:
    wanted = len(arguments.outputs)
    if wanted == 1 and isinstance(result, tuple) and len(result) != 1 and is_plain(result):
        result = list(result)
    elif wanted > 1 and isinstance(result, list):
        result = tuple(result)
    found = leaves(result)
    if not wanted and not found:
        raise UsageError(f"{origin} nothing; it must give what the kernel returns")
    if wanted and len(found) != wanted:
        raise UsageError(
            f"{origin} {len(found)} value{'s' * (len(found) != 1)}, but inputs mark {wanted} "
            f"as out or inout; it must give one for each, in their order"
        )
    return found


def _as_array(leaf: Any, view: View) -> Any:
    # Packed float4 was unpacked, to a type that PyTorch lacks.
    is_tensor = TORCH.owns(leaf) and view.dtype.name != "float4_e2m1fn"
    return TORCH.wrap(view) if is_tensor else to_numpy(view)


def evaluated(
    reference: Any,
    arguments: Arguments,
    *,
    widen: bool,
    as_numpy: bool = False,
    around: Callable[[Any], Any] | None = None,
) -> Expectation:
    if is_unconfigured(reference) or launch_of(reference):
        raise UsageError("reference is a CUDA kernel; the order is kernel, reference, inputs")
    # It may launch kernels of its own.
    finish_loading()

    def read(found: Mapping[Path, Any], name: str) -> dict[Path, View]:
        views = {at: values_of(leaf, label(name, at), expected=True) for at, leaf in found.items()}
        # A kernel cannot return a number, so `out(1, ...)` stands for one.
        for (at, view), number in zip(list(views.items()), arguments.outputs, strict=False):
            if not view.shape and arguments.arrays[number].view.shape == (1,):
                views[at] = view.repeated((1,))
        return views

    if not callable(reference):
        stored = read(_by_output(reference, arguments, "reference holds"), "reference")
        return Expectation({at: private_copy(view) for at, view in stored.items()}, None)

    caller = ReferenceCaller(reference, arguments, as_numpy, around)

    def evaluate(
        given: tuple[Any, ...], tracer: Tracer | None, widen: bool
    ) -> tuple[dict[Path, View], list[Any]]:
        result = caller(given, tracer, widen)
        found = _by_output(result, arguments, "the reference returned")
        views = read(found, "the reference's result")
        # A noisy run's results are not kept.
        views = {at: view if tracer else private_copy(view) for at, view in views.items()}
        return views, [_as_array(found[at], view) for at, view in views.items()]

    values, results = evaluate(caller.arguments(widen), None, widen)
    given = [array.view for array in arguments.arrays if array.has_values] + caller.weights
    source = Source(caller.arguments, lambda *call: evaluate(*call)[1], results, widen, given)
    return Expectation(values, source)


KEYWORD = "sample_at"


def _takes_samples(reference: Any) -> bool:
    try:
        return KEYWORD in inspect.signature(reference, follow_wrapped=False).parameters
    except (TypeError, ValueError):
        return False


def _wanted(reference: Any, arguments: Arguments, strategy: Any) -> Array | None:
    """The samples' flat indices; None if the whole result is needed."""
    if isinstance(strategy, Mapping | tuple | list) and len(strategy) == 1:
        (strategy,) = strategy.values() if isinstance(strategy, Mapping) else strategy
    # Only a marked output has a layout to sample before any kernel has run.
    if isinstance(strategy, Strided) and len(arguments.outputs) == 1 and _takes_samples(reference):
        output = arguments.arrays[arguments.outputs[0]].view
        return strategy.indices_in(output) if output.shape else None
    return None


def _scattered(samples: View, flat: Array, shape: tuple[int, ...]) -> View:
    """The samples in their places, with NaN, or an integer 0, for what was not computed."""
    blank = np.array(np.nan if is_inexact(samples.dtype) else 0).astype(samples.dtype)
    if not flat.size:
        return constant(blank, shape, None)
    whole = np.full(shape, blank)
    whole.reshape(-1)[flat] = to_numpy(samples)
    return View.of(whole)


def expect(
    strategy: Any, reference: Any, arguments: Arguments, *, widen: bool, as_numpy: bool
) -> Expectation:
    """The expected results, but no more of them than `strategy` will look at."""
    flat = _wanted(reference, arguments, strategy)
    if flat is None:
        return evaluated(reference, arguments, widen=widen, as_numpy=as_numpy)
    shape = arguments.arrays[arguments.outputs[0]].view.shape

    def at_samples(*given: Any) -> Any:
        return reference(*given, **{KEYWORD: np.unravel_index(flat, shape)})

    sampled = evaluated(at_samples, arguments, widen=widen, as_numpy=as_numpy)
    ((path, samples),) = sampled.values.items()
    if samples.shape != flat.shape:
        raise UsageError(
            f"the reference returned shape {samples.shape} for {flat.size} samples; "
            f"given {KEYWORD}, it must return just result[{KEYWORD}]"
        )

    source = SampledSource(**vars(sampled.source))
    return replace(sampled, values={path: _scattered(samples, flat, shape)}, source=source)


Strategies: TypeAlias = Strategy | Sequence[Strategy | None] | Mapping[Any, Strategy | None] | None


def require_strategies(given: Any) -> None:
    if isinstance(given, Mapping | tuple | list) and not hasattr(given, "judge"):
        for key, strategy in given.items() if isinstance(given, Mapping) else enumerate(given):
            if strategy is not None:
                require_strategy(strategy, f"strategy[{key!r}]")
    elif given is not None:
        require_strategy(given, "strategy")


def strategy_for_each(given: Any, keys: Sequence[Hashable]) -> list[Strategy | None]:
    """None stands for the default. A dict names outputs by their key or their parameter."""
    if given is None or hasattr(given, "judge"):
        return [given] * len(keys)
    if isinstance(given, Mapping):
        if unknown := [key for key in given if key not in keys]:
            raise UsageError(f"strategy names {unknown[0]!r}, but the outputs are {list(keys)}")
        return [given.get(key) for key in keys]
    if len(given) != len(keys):
        raise UsageError(
            f"strategy has {len(given)} entries for {len(keys)} outputs; give one, or one for each"
        )
    return list(given)


# A marked output's argument number, a returned one's place in the result, or a gradient's name.
OutputKey: TypeAlias = int | Path | str


@dataclass(frozen=True, eq=False)
class ExpectedOutput:
    """What one output should be."""

    # Its key in `Outcome.outputs`.
    key: OutputKey
    name: str
    expected: View
    where: View | None
    strategy: Strategy | None
    source: Source | None
    position: int
    # Whether the user declared its type.
    is_marked: bool
    is_poisoned: bool
    # What an `inout` holds before the kernel runs.
    before: View | None = None
    run: Run = field(default_factory=Run)
    # Of a gradient: makes the arguments of a backward pass in which its terms do not cancel.
    aligned: Callable[[], Arguments | None] | None = None

    @property
    def is_gradient(self) -> bool:
        return isinstance(self.key, str)

    def under(self, run: Run) -> "ExpectedOutput":
        """For the kernel that had this run. A gradient's type is always its input's."""
        if self.is_gradient:
            run = replace(self.run, switches=run.switches)
        return replace(self, run=run)

    def pair(self, actual: View) -> Pair:
        return Pair(
            actual, self.expected, self.where, self.source, self.position, self.run, self.before
        )

    def strategy_for(self, actual: View) -> Strategy:
        return Auto() if self.strategy is None else self.strategy


def expected_outputs(
    expectation: Expectation, arguments: Arguments, strategies: Strategies, names: list[str]
) -> list[ExpectedOutput]:
    """One for each output of a kernel that calls its arrays by these names."""
    paths, marked = list(expectation.values), arguments.outputs
    keys: list[Any] = [path[-1] if path else None for path in paths]
    if marked:
        marked_names = [names[number] for number in marked]
        # A dict whose keys are the parameters' names needs no order.
        if set(keys) == set(marked_names):
            paths = [paths[keys.index(name)] for name in marked_names]
        keys = marked_names
    outputs = []
    for i, strategy in enumerate(strategy_for_each(strategies, keys)):
        array = arguments.arrays[marked[i]] if marked else None
        output = ExpectedOutput(
            key=marked[i] if marked else paths[i],
            name=keys[i] if marked else label("result", paths[i]),
            expected=expectation.values[paths[i]],
            where=array.where if array else None,
            strategy=strategy,
            source=expectation.source,
            position=list(expectation.values).index(paths[i]),
            is_marked=bool(marked),
            is_poisoned=array is not None and array.role == "out",
            before=array.view if array and array.role == "inout" else None,
        )
        outputs.append(output)
    return outputs
