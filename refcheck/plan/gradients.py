"""Which gradients a check covers, and what the reference says that they are."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from refcheck.arrays import torch_modules
from refcheck.arrays.autodiff import TAPES
from refcheck.arrays.reading import JAX, TORCH, Path, label, leaves, map_leaves
from refcheck.arrays.transfer import clone
from refcheck.arrays.view import View
from refcheck.dtypes import DType, is_inexact
from refcheck.errors import UsageError
from refcheck.plan.arguments import Argument, Arguments, Backward, Slot
from refcheck.plan.expectation import Expectation, ExpectedOutput, evaluated, strategy_for_each
from refcheck.plan.incoming import along, incoming_values, rounded_to, stepped
from refcheck.precision import BFLOAT16, FLOAT32, format_of, narrowest
from refcheck.strategies.pair import Run, Source
from refcheck.tracing import arrays, turn

_SEED = 3


class _NoGraph(Exception):
    pass


def gradient_name(name: str) -> str:
    return f"{name}.grad"


def _with_arrays(arguments: Arguments, more: list[Argument]) -> tuple[Arguments, list[int]]:
    """And the numbers that they get. They are in no slot of the inputs."""
    numbers = [len(arguments.arrays) + at for at in range(len(more))]
    groups = [*arguments.groups, *([number] for number in numbers)]
    return replace(arguments, arrays=[*arguments.arrays, *more], groups=groups), numbers


def _read_only(name: str, view: View, library: Any) -> Argument:
    return Argument((name,), "in", view, library, None, compared=False, as_bits=False)


def _trained(function: Any) -> dict[str, tuple[int, ...]]:
    """The shapes of its trainable parameters."""
    parameters = torch_modules.parameters_of(function)
    return {name: tuple(each.shape) for name, each in parameters.items() if each.requires_grad}


@dataclass(eq=False)
class _BothPasses:
    """Gives a reference's gradients. `graphed` and `others` get those of the tape."""

    tape_type: Any
    places: list[Path]
    names: list[str]
    paths: list[Path]
    graphed: set[Path]
    others: set[tuple[int, ...]]
    # The tracer would take this for a part of the reference, and copy all that it names.
    _is_rebound = True

    def __call__(self, reference: Any, *given: Any) -> tuple[Any, ...]:
        places, names, paths = self.places, self.names, self.paths
        *inputs, incoming = given
        parameters = torch_modules.parameters_of(reference)
        for name, parameter in parameters.items():
            parameter.requires_grad_(name in names)
        tape = self.tape_type(places, [parameters[name] for name in names], in_place=places)
        results = tape.forward(lambda tracked: leaves(reference(*tracked)), tuple(inputs), paths)
        if not tape.graphed:
            raise _NoGraph
        self.graphed.update(tape.graphed)
        self.others.update(tape.others)
        turn(list(results.values()))
        gradients = tape.backward(dict(zip(paths, incoming, strict=True)))
        by_path: dict[Path, Any] = {}
        map_leaves(by_path.__setitem__, tuple(inputs))
        tensors = [*(by_path[at] for at in places), *(parameters[name] for name in names)]
        # An embedding's gradient may be sparse.
        return tuple(
            tensor.new_zeros(tensor.shape) if g is None else g.to_dense() if TORCH.owns(g) else g
            for g, tensor in zip(gradients, tensors, strict=True)
        )


class Gradients:
    """The backward half of a problem. `choice` is the option `gradients`.

    `arguments` are the problem's, with the incoming gradients if there is a backward pass to check.
    """

    def __init__(
        self,
        reference: Any,
        arguments: Arguments,
        forward: Expectation,
        choice: bool | None,
        *,
        widen: bool,
        as_numpy: bool,
    ) -> None:
        self.arguments, self._is_required, self._widen = arguments, bool(choice), widen
        self._is_default = choice is None
        self._expectations: dict[tuple[Any, ...], Expectation] = {}
        self._not_checked: list[str] = []
        self._graphed: set[Path] = set()
        self._others: set[tuple[int, ...]] = set()
        self._is_function = isinstance(reference, FunctionType)
        self._inputs = [] if choice is False else self._chosen_inputs()
        self._parameters = _trained(reference) if choice else {}
        if not (choice or self._inputs):
            return
        try:
            self._pose(reference, forward, as_numpy)
        except UsageError as error:
            has_no_graph = isinstance(error.__cause__, _NoGraph)
            cause = "the reference's result has no graph" if has_no_graph else error
            if choice:
                raise UsageError(f"gradients=True, but {cause}") from error.__cause__
            self.arguments = replace(arguments, backward=None)
            self._not_checked.append(f"gradients, since {cause}")

    def _chosen_inputs(self) -> list[int]:
        if self.arguments.backward:
            return list(self.arguments.backward.wanted)
        chosen = []
        for number, array in enumerate(self.arguments.arrays):
            is_floating = array.has_values and is_inexact(array.view.dtype) and not array.as_bits
            if not (is_floating and (array.requires_grad or self._is_required)):
                continue
            if isinstance(array.path[0], str):
                lack = f"the gradient of {array.path[0]}, since the reference gets no kwargs"
                self._not_checked.append(lack)
            elif array.library in TAPES:
                chosen.append(number)
        return chosen

    def _pose(self, reference: Any, forward: Expectation, as_numpy: bool) -> None:
        arguments = self.arguments
        libraries = {arguments.arrays[number].library for number in self._inputs}
        libraries |= {TORCH} if self._parameters else set()
        if len(libraries) != 1:
            raise UsageError("there must be floating inputs, all PyTorch tensors or all JAX arrays")
        (self._library,) = libraries
        if forward.source is None:
            raise UsageError("the reference is a stored result, which has none")
        if as_numpy:
            raise UsageError("to_numpy gives the reference arrays that have none")
        torch: Any = sys.modules.get("torch")
        is_off = self._library is TORCH and not torch.is_grad_enabled()
        if is_off and (self._is_default or torch.is_inference_mode_enabled()):
            raise UsageError("PyTorch's grad mode is off")
        self._forward = forward
        # The user may go on to train a module.
        module = torch_modules.ModuleReference.of(reference)
        self._reference = module.copy(False) if module else reference
        backward = arguments.backward or self._with_incoming(forward)
        expectation = self._evaluated(self.arguments, backward)
        incoming = {path: n for path, n in backward.incoming.items() if path in self._graphed}
        self.arguments = replace(self.arguments, backward=replace(backward, incoming=incoming))
        self._expectations["", *incoming] = expectation

    def _with_incoming(self, forward: Expectation) -> Backward:
        assert forward.source is not None
        given = [self.arguments.arrays[number].view for number in self._inputs]
        given += forward.source.given[sum(a.has_values for a in self.arguments.arrays) :]
        incoming = {}
        results = zip(forward.values.items(), forward.source.results, strict=True)
        for seed, ((path, view), result) in enumerate(results, _SEED):
            if is_inexact(view.dtype):
                incoming[path] = self._incoming(path, result, view, given, seed)
        if not incoming:
            raise UsageError("the reference returns nothing floating")
        self.arguments, numbers = _with_arrays(self.arguments, list(incoming.values()))
        by_path = dict(zip(incoming, numbers, strict=True))
        return Backward(tuple(self._inputs), by_path, self._is_required)

    def _incoming(
        self, path: Path, result: arrays.Array, expected: View, given: list[View], seed: int
    ) -> Argument:
        """Its values fit any type that the kernel's result may have, and its type is a guess."""
        is_complex = arrays.is_complex(result)
        fitting = [
            view
            for view in (*given, expected)
            if is_inexact(view.dtype) and (view.dtype.kind == "c") == is_complex
            if view.dtype.itemsize > 1
        ]
        types: list[DType] = [view.dtype for view in fitting] or [np.dtype("float32")]
        least = min(types, key=lambda dtype: narrowest(format_of(dtype)).bits)
        likely = next((v.dtype for v in fitting[:-1] if v.shape == expected.shape), least)
        with np.errstate(all="ignore"):
            values = incoming_values(result, seed)
        made = rounded_to(values, least, likely)
        device = given[0].device if self._library is JAX else made.device
        return _read_only(gradient_name(label("result", path)), clone(made, device), self._library)

    def _evaluated(self, arguments: Arguments, backward: Backward) -> Expectation:
        inputs = tuple(filter(arguments.is_given, arguments.inputs))
        slots: dict[Any, Path] = {}
        map_leaves(lambda path, leaf: isinstance(leaf, Slot) and slots.update({leaf: path}), inputs)
        places = [slots[Slot(number)] for number in self._inputs]
        plan = TAPES[self._library], places, list(self._parameters), list(backward.incoming)
        both_passes = _BothPasses(*plan, self._graphed, self._others)

        def around(reference: Any) -> Any:
            step = partial(both_passes, reference)
            # The tracer takes the package that this names for the user's own.
            vars(step)["__module__"] = getattr(reference, "__module__", "")
            return step

        count = len(self.arguments.arrays)
        unmarked = replace(
            arguments,
            inputs=(*inputs, tuple(map(Slot, backward.incoming.values()))),
            arrays=[replace(array, compared=False) for array in arguments.arrays[:count]],
        )
        found = evaluated(self._reference, unmarked, widen=self._widen, around=around)
        assert found.source is not None
        source = replace(found.source, differentiated=places, forward=self._forward.source)
        return replace(found, source=source)

    def _aligned(self, arguments: Arguments, gradients: Source, at: int) -> Arguments | None:
        """With incoming gradients that follow the results' change under a step in one input.

        The terms of gradient `at` then add up, so that rounding cannot hide an error of scale.
        """
        forward, backward = self._forward.source, arguments.backward
        assert forward is not None and backward is not None
        if all(arguments.arrays[number].view.size < 2 for number in backward.incoming.values()):
            return None
        place = [*gradients.differentiated, *self._parameters][at]

        def step(path: Path | str, array: Any) -> Any:
            return stepped(array, gradients.results[at]) if path == place else array

        def with_weights(reference: Any, given: tuple[Any, ...]) -> Any:
            for name, weight in torch_modules.parameters_of(reference).items():
                weight.data = step(name, weight.data)
            return reference(*given)

        try:
            given = map_leaves(step, forward.arguments(self._widen))
            moved = forward.call(given, with_weights, self._widen)
        except UsageError:
            # The step has left the reference's domain.
            return None
        changed = list(arguments.arrays)
        for path, before, after in zip(self._forward.values, forward.results, moved, strict=True):
            if path in backward.incoming and before.shape == after.shape:
                view = changed[number := backward.incoming[path]].view
                values = along(self._library.for_reference(view, True), before, after)
                made = clone(rounded_to(values, view.dtype), view.device)
                changed[number] = replace(changed[number], view=made)
        backward = replace(backward, other_values=f"aligned with {at}", repeats_forward=True)
        return replace(arguments, arrays=changed, backward=backward)

    def not_checked(self, kernel: object) -> list[str]:
        """What a check of this kernel leaves out, whatever its result."""
        lacks = list(self._not_checked)
        held = torch_modules.with_held_module(kernel)
        if self._is_default and _trained(held):
            lacks.append("gradients of the module's parameters, which gradients=True checks")
        elif self._is_default and type(kernel).__name__ == "custom_vjp":
            lacks.append("the backward rule, which gradients=True checks")
        elif self._is_required and (mismatch := self._mismatch(held)):
            lacks.append(f"gradients of parameters, since {mismatch}")
        elif self._others:
            shapes = ", ".join(map(str, sorted(self._others)))
            lacks.append(
                f"gradients of tensors of shape {shapes} that the reference gets from elsewhere; "
                "make them inputs"
            )
        return lacks

    def arguments_for(self, kernel: object, marked: Mapping[Path, int]) -> Arguments:
        """With a module's parameters, as further inputs."""
        if (backward := self.arguments.backward) is None:
            return self.arguments
        parameters = torch_modules.parameters_of(kernel)
        trained = _trained(kernel) if self._is_required else {}
        if self._is_required and (mismatch := self._mismatch(kernel)):
            # A function may name weights that it does not train.
            if not (self._is_function and isinstance(kernel, FunctionType) and self._inputs):
                raise UsageError(mismatch)
            trained = {}
        views = {name: TORCH.view(each, name) for name, each in parameters.items()}
        more = [
            replace(_read_only(name, clone(view, view.device), TORCH), is_weight=True)
            for name, view in views.items()
        ]
        arguments, numbers = _with_arrays(self.arguments, more)
        by_name = dict(zip(parameters, numbers, strict=True))
        wanted = (*backward.wanted, *(by_name[name] for name in trained))
        backward = replace(backward, wanted=wanted, parameters=by_name, marked=dict(marked))
        return replace(arguments, backward=backward)

    def _mismatch(self, kernel: object) -> str:
        """Why its trainable parameters are not the reference's, if they are not."""
        trained = _trained(kernel)
        if sorted(trained) != sorted(self._parameters):
            own, others = (", ".join(names) or "none" for names in (trained, self._parameters))
            return (
                f"gradients=True matches trainable parameters by name, but the kernel has {own} "
                f"and the reference has {others}; give two modules with the same names, or two "
                "functions that take the weights as inputs"
            )
        for name, shape in trained.items():
            if shape != self._parameters[name]:
                return (
                    f"the kernel's {name} has shape {shape}, but the reference's has "
                    f"{self._parameters[name]}"
                )
        return ""

    def expected(
        self, arguments: Arguments, names: list[str], strategies: Any
    ) -> list[ExpectedOutput]:
        """For `arguments_for` a kernel, or a variant of those."""
        backward = arguments.backward
        if backward is None or not backward.incoming:
            return []
        key = backward.other_values, *backward.incoming
        if key not in self._expectations:
            holder = arguments if backward.other_values else self.arguments
            self._expectations[key] = self._evaluated(holder, backward)
        expectation = self._expectations[key]
        assert expectation.source is not None
        is_matched = backward.parameters.keys() >= set(self._parameters)
        order = [*self._inputs, *(backward.parameters[n] for n in self._parameters if is_matched)]
        views = [arguments.arrays[number].view for number in order]
        # The forward pass saves its intermediates in the narrowest type of the problem.
        sent = [arguments.arrays[number].view for number in backward.incoming.values()]
        formats = [narrowest(format_of(view.dtype)) for view in (*views, *sent)]
        saved = narrowest(FLOAT32, *(each for each in formats if each.bits >= BFLOAT16.bits))
        run = Run(tuple(view.dtype for view in views), saved=None if saved == FLOAT32 else saved)
        keys = [gradient_name(names[number]) for number in order]
        chosen = strategy_for_each(strategies, keys)
        return [
            ExpectedOutput(
                key=keys[at],
                name=keys[at],
                expected=expectation.values[at,],
                where=None,
                strategy=chosen[at],
                source=expectation.source,
                position=at,
                is_marked=True,
                is_poisoned=False,
                run=run,
                aligned=partial(self._aligned, arguments, expectation.source, at),
            )
            for at in (order.index(number) for number in backward.wanted)
        ]


def split_strategies(given: Any, outputs: int) -> tuple[Any, Any]:
    """Those for the forward pass's outputs, and those for the gradients."""
    if isinstance(given, Mapping) and not hasattr(given, "judge"):
        named = {key: each for key, each in given.items() if str(key).endswith(".grad")}
        return {key: each for key, each in given.items() if key not in named}, named
    if isinstance(given, tuple | list) and not hasattr(given, "judge"):
        return given[:outputs], given[outputs:] or None
    return given, given
