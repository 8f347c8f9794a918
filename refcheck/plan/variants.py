"""The other backward passes that training asks for: other layouts, fewer outputs, fewer inputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from refcheck.arrays.reading import TORCH, label
from refcheck.arrays.transfer import allocate, copy, empty, zeros_like
from refcheck.arrays.view import View, dense_strides
from refcheck.plan.arguments import Arguments
from refcheck.plan.expectation import ExpectedOutput

# Elements between the rows of a sliced gradient. The rows keep their alignment.
_GAP = 16
# Beyond this many, outputs and gradients are tried in groups.
_MOST_ALONE = 4


class Variant(NamedTuple):
    """Another backward pass that training may ask for."""

    # Completes "with ...".
    words: str
    arguments: Arguments
    # The same values as plain, dense gradients; None if they are those of the first pass.
    plain: Arguments | None = None


def _restrided(view: View, strides: tuple[int, ...]) -> View:
    layout = replace(view, address=0, strides=strides)
    moved = layout.moved(allocate(layout.bounds[1], view.device), 0)
    copy(moved, view)
    return moved


def _transposed(view: View) -> View:
    axes = [axis for axis, extent in enumerate(view.shape) if extent > 1]
    if len(axes) < 2:
        return view
    strides = list(view.strides)
    strides[axes[-2]], strides[axes[-1]] = (
        view.dtype.itemsize,
        view.dtype.itemsize * view.shape[axes[-2]],
    )
    return _restrided(view, tuple(strides))


def _sliced(view: View) -> View:
    if view.size < 2:
        return view
    size = view.dtype.itemsize
    if view.size == view.shape[-1]:
        return _restrided(view, dense_strides(view.shape, 2 * size))
    return _restrided(view, dense_strides((*view.shape[:-1], view.shape[-1] + _GAP), size))


def _one_value(view: View) -> View:
    return view.repeated(view.shape) if view.size > 1 else view


def _one_row(view: View) -> View:
    if not view.shape or not 1 < view.shape[-1] < view.size:
        return view
    return replace(view, strides=(*[0] * (len(view.shape) - 1), view.strides[-1]))


def _dense(view: View) -> View:
    dense = empty(view.shape, view.dtype, view.device)
    copy(dense, view)
    return dense


def _zeros(view: View) -> View:
    return _dense(zeros_like(view))


_LAYOUTS = {
    "a transposed incoming gradient, as from .mT": _transposed,
    "an incoming gradient that has gaps, as from torch.cat": _sliced,
}
_BROADCASTS = {
    "a broadcast incoming gradient, as from .sum()": _one_value,
    "an incoming gradient that repeats one row, as from .sum(0)": _one_row,
}


def _changed(
    arguments: Arguments, numbers: list[int], change: Callable[[View], View], **fields: Any
) -> Arguments | None:
    """None if the change leaves those arrays as they are."""
    assert arguments.backward is not None
    changed = list(arguments.arrays)
    for number in numbers:
        changed[number] = replace(changed[number], view=change(changed[number].view))
    if all(changed[number].view is arguments.arrays[number].view for number in numbers):
        return None
    return replace(arguments, arrays=changed, backward=replace(arguments.backward, **fields))


def _groups(items: list[Any]) -> list[list[Any]]:
    count = min(len(items), _MOST_ALONE)
    return [items[start::count] for start in range(count)] if count > 1 else []


def aligned_variants(doubtful: list[ExpectedOutput]) -> Iterator[Variant]:
    """For gradients that passed only since their terms cancel, which leaves a wide bound."""
    for gradient in doubtful[:_MOST_ALONE]:
        if gradient.aligned and (arguments := gradient.aligned()):
            words = f"an incoming gradient under which the terms of {gradient.name} do not cancel"
            yield Variant(words, arguments)


def variants_of(arguments: Arguments, names: list[str], *, in_layouts: bool) -> Iterator[Variant]:
    assert arguments.backward is not None
    backward = replace(arguments.backward, repeats_forward=True)
    again, sent = replace(arguments, backward=backward), list(backward.incoming.values())
    if in_layouts and arguments.arrays[sent[0]].library is TORCH:
        for words, change in _LAYOUTS.items():
            if strided := _changed(again, sent, change, is_strided=True):
                yield Variant(words, strided)
        for words, change in _BROADCASTS.items():
            if strided := _changed(again, sent, change, is_strided=True, other_values=words):
                yield Variant(words, strided, _changed(strided, sent, _dense, is_strided=False))
    for group in _groups(list(backward.incoming)):
        incoming = {path: n for path, n in backward.incoming.items() if path not in group}
        unused = ", ".join(label("result", path) for path in group)
        zeros = _changed(again, [backward.incoming[path] for path in group], _zeros)
        fewer = replace(again, backward=replace(backward, incoming=incoming))
        yield Variant(f"{unused} unused", fewer, zeros)
    for group in _groups(list(backward.wanted)):
        only = ", ".join(names[number] for number in group)
        fewer = replace(arguments, backward=replace(arguments.backward, wanted=tuple(group)))
        yield Variant(f"only {only} requiring a gradient", fewer)
