"""A kernel's forward and backward pass on one set of buffers, and what its backward returned."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from refcheck.arrays import torch_modules
from refcheck.arrays.autodiff import TAPES, Misfit
from refcheck.arrays.reading import TORCH, Path, label, leaves, map_leaves, values_of
from refcheck.arrays.transfer import zeros_like
from refcheck.arrays.view import View
from refcheck.backends.bitwise import identical
from refcheck.dtypes import as_dtype, name_of
from refcheck.emulator.memory import bytes_at
from refcheck.findings import Finding, Phase
from refcheck.kernels.base import Inputs, Kernel, Keywords
from refcheck.plan.arguments import Arguments
from refcheck.plan.expectation import private_copy
from refcheck.plan.gradients import gradient_name
from refcheck.precision import format_of

if TYPE_CHECKING:
    from refcheck.emulator.engine.diagnostics import Diagnostic
    from refcheck.emulator.ptx.execution import PtxLaunch

Launch = Callable[[Inputs, Keywords], Any]


def in_pass(phase: Phase, findings: Iterable[Finding]) -> list[Finding]:
    def told(finding: Finding) -> str:
        # The emulator's messages are sentences.
        return re.sub(r"^[A-Z](?=[a-z]* [^.]+\.)", lambda first: first[0].lower(), finding.message)

    return [replace(f, message=f"in the {phase} pass, {told(f)}", phase=phase) for f in findings]


def dye(name: str, launch: "PtxLaunch", diagnostics: "list[Diagnostic]") -> None:
    """If a launch on the emulator raced on the array of this name, fill that with NaN."""
    if any(isinstance(f, Finding) and (f.kind, f.argument) == ("race", name) for f in diagnostics):
        for array in (array for _, own, array in launch.pointers if own == name):
            array[...] = np.frombuffer(b"\xff" * array.itemsize, array.dtype)[0]
        # A launch of host code's has each pointer as one row, to the end of its memory.
        for row in (row for row in launch.arrays if row.name == name and not launch.pointers):
            bytes_at(row.address, math.prod(row.shape) * row.itemsize)[:] = 0xFF


def refuses_graphs(error: BaseException) -> bool:
    """Whether PyTorch refused a tensor for requiring a gradient, as `numpy()` and `out=` do."""
    return bool(re.search("(that|arguments) requires? grad", str(error)))


def _declines_strides(error: Exception) -> bool:
    """Whether the kernel's author checks for this layout. A `view` that fails is no such check."""
    says_so = re.search("contiguous|stride", str(error), re.IGNORECASE)
    return isinstance(error, AssertionError) or bool(says_so and "view size" not in str(error))


class Passes:
    """`array(number)` is an argument in its buffer, as the kernel gets it; `views` are those."""

    def __init__(
        self,
        kernel: Kernel,
        arguments: Arguments,
        names: list[str],
        array: Callable[[int], Any],
        views: Mapping[int, View],
    ) -> None:
        assert arguments.backward is not None
        self._kernel, self._arguments, self._names = kernel, arguments, names
        self._plan = arguments.backward
        self._views, self.repeats_forward = views, self._plan.repeats_forward
        wanted, by_name = self._plan.wanted, self._plan.parameters
        # The job's module is a private copy.
        own = {
            by_name[k]: v
            for k, v in torch_modules.parameters_of(kernel.given).items()
            if k in by_name
        }
        for number, parameter in own.items():
            parameter.data, parameter.grad = array(number), None
            parameter.requires_grad_(number in wanted)
        inputs = [number for number in wanted if number not in by_name.values()]
        self._numbers = [*inputs, *(number for number in wanted if number in own)]
        self._incoming = {path: array(number) for path, number in self._plan.incoming.items()}
        self._tape = TAPES[arguments.arrays[wanted[0]].library](
            [arguments.arrays[number].path for number in inputs],
            [own[number] for number in wanted if number in own],
            [each.path for each in arguments.arrays if each.role == "inout"],
        )
        self._gradients: list[Any] | None = None
        # Why the backward pass did not take its incoming gradient, if it did not.
        self.refusal: str | None = None

    @property
    def graphed(self) -> tuple[Path, ...]:
        return tuple(path for path in self._incoming if path in self._tape.graphed)

    @property
    def is_built_in(self) -> bool:
        return self._tape.is_built_in()

    @property
    def _is_autocast(self) -> bool:
        return any(s.governs == "autocast" for s in self._kernel.switches(self._arguments))

    @property
    def can_go_back(self) -> bool:
        """A result of another shape is a finding already."""
        outputs = self._tape.graphed
        return bool(outputs) and all(
            y.shape == self._incoming[at].shape for at, y in outputs.items()
        )

    def forward(self, launch: Launch, inputs: Inputs, kwargs: Keywords) -> Any:
        """What the kernel returns, unless its outputs are marked."""
        results = []

        def outputs_of(tracked: Inputs) -> dict[Path, Any]:
            results.append(launch(tracked, kwargs))
            returned = leaves(results[0])
            if not self._plan.marked:
                return returned
            handed: dict[Path, Any] = {}
            map_leaves(handed.__setitem__, tracked)
            map_leaves(handed.__setitem__, kwargs)
            marked = {
                at: handed[self._arguments.arrays[n].path] for at, n in self._plan.marked.items()
            }
            # A function that writes in place may put its graph on a view that it returns.
            views = {(y.data_ptr(), y.shape): y for y in returned.values() if TORCH.owns(y)}
            return {
                at: views.get((y.data_ptr(), y.shape), y) if TORCH.owns(y) else y
                for at, y in marked.items()
            }

        outputs = self._tape.forward(outputs_of, inputs, self._incoming)
        # JAX's outputs were tracers while the kernel ran.
        return None if self._plan.marked else map_leaves(outputs.get, results[0])

    def backward(self) -> list[Any] | None:
        try:
            with self._tape.watching():
                self._gradients = self._tape.backward(self._incoming)
        except Exception as error:
            if not (self._plan.is_strided and _declines_strides(error)):
                raise
            self.refusal = f"{type(error).__name__}: {error}".removesuffix(": ").split("\n")[0]
        return self._gradients

    def _name(self, at: int) -> str:
        return gradient_name(self._names[self._numbers[at]])

    def returned(self) -> dict[str, Any]:
        """The gradients by name, as the kernel gave them."""
        return {self._name(at): gradient for at, gradient in enumerate(self._gradients or ())}

    def overwritten(self, copies: Mapping[Any, View]) -> list[str]:
        """A warning for each result that no longer is as it was after the forward pass."""
        return [
            f"the backward pass writes over {label('result', path)}, which is wrong if anything "
            "reads that later"
            for path, y in self._tape.graphed.items()
            if TORCH.owns(y) and path in copies and not identical(copies[path], values_of(y, ""))
        ]

    def gradients(self) -> tuple[dict[str, View], list[str]]:
        """Copies by name, and the names of those that are missing, for which there are zeros."""
        views, missing = {}, []
        misshapen = {at for misfit in self._tape.wrong_shapes for at in misfit.reached}
        for at, gradient in enumerate(self._gradients or ()):
            name, like = self._name(at), self._arguments.arrays[self._numbers[at]].view
            if at in misshapen:
                continue
            if gradient is None:
                missing.append(name)
                views[name] = zeros_like(like)
            else:
                dense = gradient.to_dense() if TORCH.owns(gradient) else gradient
                views[name] = private_copy(values_of(dense, name))
        return views, missing

    def _account(self, misfit: Misfit, got: object, wanted: object) -> tuple[str, str]:
        names = list(map(self._name, misfit.reached)) or ["a gradient"]
        said = f"the backward pass returned {got} on the way to {' and '.join(names[:3])}"
        if len(names) == 1:
            said = f"the backward pass returned {got} for {names[0]}"
        return f"{said}, where {wanted} was expected", names[0]

    def misfits(self) -> tuple[list[Finding], list[str]]:
        """Findings and warnings. Autograd converts a wrong type, but cannot restore lost digits."""
        findings, warnings = [], []
        for misfit in self._tape.wrong_shapes:
            account = self._account(misfit, f"shape {misfit.got}", misfit.wanted)
            findings.append(Finding("shape", *account, phase="backward"))
        for misfit in self._tape.wrong_types:
            types = as_dtype(misfit.got), as_dtype(misfit.wanted)
            message, name = self._account(misfit, *map(name_of, types))
            got, wanted = map(format_of, types)
            loses = got and wanted and (got.bits <= wanted.bits or got.largest < wanted.largest)
            if not (got and wanted) or (loses and not self._is_autocast):
                findings.append(Finding("dtype", message, name, phase="backward"))
            elif not self._is_autocast:
                warnings.append(f"{message}; it is converted, at the cost of a copy")
        return findings, warnings

    def _reuse(self, number: int) -> str | None:
        """A warning, if the kernel took this array's memory for something that it hands back."""
        name, array = self._names[number], self._arguments.arrays[number]
        if number in self._plan.incoming.values():
            return (
                f"the backward pass writes over its incoming gradient {name}, which is wrong "
                "if anything else reads that, as a residual connection does"
            )
        if array.is_weight or number not in self._views:
            return None
        address = self._views[number].address
        if address in self._tape.returned_addresses:
            role = "its own gradient"
        elif any(TORCH.owns(y) and y.data_ptr() == address for y in self._tape.graphed.values()):
            role = "a result"
        else:
            return None
        return (
            f"the input {name} is written over and returned as {role}, which is wrong if "
            "anything reads it later; mark it with inout() if that is meant"
        )

    def excused(self, findings: list[Finding]) -> tuple[list[Finding], dict[str, str]]:
        """Fused layers save memory by writing what they return over an activation.

        Gives the other findings, and a warning for each such array.
        """
        changed = {f.argument for f in findings if f.kind == "input-modified"}
        warnings = {name: self._reuse(n) for n, name in enumerate(self._names) if name in changed}
        reused = {name: warning for name, warning in warnings.items() if warning}
        others = [f for f in findings if f.kind != "input-modified" or f.argument not in reused]
        return others, reused
