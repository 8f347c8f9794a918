"""Run the reference, or read a stored result, and line its values up with the outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from refcheck.arrays.reading import TORCH, Path, is_plain, label, leaves, values_of
from refcheck.arrays.transfer import clone, to_numpy
from refcheck.arrays.view import View
from refcheck.cuda_target import is_unconfigured, launch_of
from refcheck.dtypes import native
from refcheck.errors import UsageError
from refcheck.plan.arguments import Arguments
from refcheck.plan.reference import ReferenceCaller
from refcheck.strategies.pair import Source, Tracer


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


def expect(reference: Any, arguments: Arguments, *, widen: bool, as_numpy: bool) -> Expectation:
    if is_unconfigured(reference) or launch_of(reference):
        raise UsageError("reference is a CUDA kernel; the order is kernel, reference, inputs")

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

    caller = ReferenceCaller(reference, arguments, as_numpy)

    def evaluate(
        given: tuple[Any, ...], tracer: Tracer | None, widen: bool
    ) -> tuple[dict[Path, View], list[Any]]:
        result = caller(given, tracer, widen)
        found = _by_output(result, arguments, "the reference returned")
        views = read(found, "the reference's result")
        views = {at: private_copy(view) for at, view in views.items()}
        return views, [_as_array(found[at], view) for at, view in views.items()]

    values, results = evaluate(caller.arguments(widen), None, widen)
    given = [array.view for array in arguments.arrays if array.has_values] + caller.weights
    source = Source(caller.arguments, lambda *call: evaluate(*call)[1], results, widen, given)
    return Expectation(values, source)
