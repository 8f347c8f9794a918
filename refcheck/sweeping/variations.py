"""Give a case's arrays other layouts and other values, in their own library and on their device."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from refcheck import fills
from refcheck.arrays.reading import JAX, NUMPY, Path, library_of, map_leaves
from refcheck.arrays.transfer import allocate, copy, to_numpy
from refcheck.arrays.view import Array, View, dense_strides
from refcheck.dtypes import float_info, is_inexact, widened
from refcheck.errors import UsageError
from refcheck.plan.arguments import place_of
from refcheck.plan.marks import Mark

AS_BUILT = "as built"
LAYOUTS = {
    "transposed": "the order of each array's axes in memory is reversed",
    "padded": "each array has a gap after each row",
    "strided": "each array has a gap after each element",
    "offset": "each array starts one element past an aligned address",
    "mixed": "the arrays are transposed, as built, padded and offset, in turn",
}
VALUES = {
    "large": "each floating input is scaled up, to 2**32 or the fourth root of its type's range",
    "tiny": "each floating input is scaled down, to the cube root of its type's least normal value",
    "ties": "each floating input keeps only three of its values, and its zeros",
}
# The other fills are not finite, or overflow in most right kernels, and so must be named.
_USUAL_FILLS = ("Zero", "One", "NegOne", "Random", "Identity")
_MIXED = ("transposed", AS_BUILT, "padded", "offset")
_WIDEST_PEAK = 2.0**32


def _names(option: str, given: object, usual: list[str], others: list[str]) -> list[str]:
    if given is None or isinstance(given, bool):
        return [AS_BUILT, *usual] if given else [AS_BUILT]
    known = {name.lower(): name for name in (AS_BUILT, *usual, *others)}
    names = [given] if isinstance(given, str) else given
    if not (isinstance(names, list | tuple) and names) or not all(
        isinstance(name, str) and name.lower() in known for name in names
    ):
        listed = ", ".join(map(repr, known.values()))
        raise UsageError(f"{option}={given!r} must be True, or a list of some of {listed}")
    return list(dict.fromkeys(known[name.lower()] for name in names))


def layout_names(given: object) -> list[str]:
    return _names("layouts", given, list(LAYOUTS), [])


def value_names(given: object) -> list[str]:
    return _names("values", given, [*VALUES, *_USUAL_FILLS], list(fills.BY_NAME))


def _laid_out(view: View, layout: str, number: int) -> View:
    """A layout whose address counts from an aligned one."""
    layout = _MIXED[number % len(_MIXED)] if layout == "mixed" else layout
    size, axes = view.dtype.itemsize, range(len(view.shape))
    if layout in (AS_BUILT, "offset"):
        address = size if layout == "offset" else view.address % 16
        return replace(view, address=address, owner=None)
    slowest_first = sorted(axes, key=lambda axis: -abs(view.strides[axis]))
    if layout == "transposed":
        slowest_first.reverse()
    extents = [view.shape[axis] for axis in slowest_first]
    if layout == "padded" and extents:
        # Each array has its own gap, so that a kernel cannot use one's strides for another.
        extents[-1] += 3 + 2 * number
    steps = dense_strides(extents, size * (2 if layout == "strided" else 1))
    strides = tuple(steps[slowest_first.index(axis)] for axis in axes)
    return replace(view, address=0, strides=strides, owner=None)


def _other_values(built: Array, name: str, seed: int) -> Array:
    if name not in VALUES:
        return fills.named(name)(built.shape, built.dtype, seed)
    # Zeros and masks of -inf stay, and no new sign appears: so most inputs stay in their domain.
    wide = built.astype(widened(built.dtype))
    is_finite = np.isfinite(wide) & (wide != 0)
    finite = wide[is_finite]
    if not finite.size:
        return built
    if name == "ties":
        rng = np.random.default_rng(seed)
        wide[is_finite] = rng.choice(rng.choice(finite, 3), finite.size)
        return wide.astype(built.dtype)
    info = float_info(built.dtype)
    peak = float(info.smallest_normal) ** (1 / 3)
    if name == "large":
        peak = min(float(info.max) ** 0.25, _WIDEST_PEAK)
    exponent = round(math.log2(peak) - math.log2(abs(finite).max()))
    exponent = min(max(exponent, 0), 1000) if name == "large" else max(min(exponent, 0), -1000)
    wide[is_finite] = finite * 2.0**exponent
    return wide.astype(built.dtype)


def _array_like(array: Any, layout: View, content: View) -> Any:
    library: Any = library_of(array)
    low, high = layout.bounds
    before = -(min(low, 0) // 16) * 16
    memory = allocate(before + high, layout.device)
    view = layout.moved(memory, before + layout.address)
    copy(view, content)
    if library is NUMPY:
        # On a GPU, a NumPy array's alignment is that within the allocation that it is a view of.
        owner: Any = memory.owner
        offset = view.address - owner.ctypes.data
        return np.ndarray(view.shape, view.dtype, owner, offset, view.strides)
    made = library.wrap(view, memory)
    return made.requires_grad_() if getattr(array, "requires_grad", False) else made


def _identity(view: View) -> tuple[Any, ...]:
    return view.device, view.address, view.shape, view.strides, view.dtype


def _overlap(first: View, second: View) -> bool:
    (low, high), (other_low, other_high) = first.bounds, second.bounds
    return first.device == second.device and low < other_high and other_low < high


class Variation:
    """Varies the arguments of one case. `notes` says what had to stay as built."""

    def __init__(self, layout: str, values: str, seed: int) -> None:
        self._layout, self._values, self._seed = layout, values, seed
        self.notes: list[str] = []
        self._views: dict[Path, View] = {}
        self._made: dict[tuple[Any, ...], Any] = {}
        self._count = 0

    def apply(self, inputs: Any, kwargs: Any) -> tuple[Any, Any]:
        def each(function: Callable[[Path, Any], Any]) -> tuple[Any, Any]:
            return map_leaves(function, inputs), map_leaves(function, kwargs)

        each(self._note_view)
        varied = each(self._vary)
        if not self._count:
            self.notes.append("nothing was varied, since the inputs hold no array")
        return varied

    def _note_view(self, path: Path, leaf: Any) -> None:
        array = leaf.array if isinstance(leaf, Mark) else leaf
        if library := library_of(array):
            self._views[path] = library.view(array, place_of(path))

    def _vary(self, path: Path, leaf: Any) -> Any:
        if isinstance(leaf, Mark) and leaf.layout is not None:
            self._count += 1
            # A workspace has whatever layout the kernel gives it.
            if leaf.role == "scratch":
                return leaf
            return replace(leaf, layout=_laid_out(leaf.layout, self._layout, self._count - 1))
        if path not in self._views:
            return leaf
        self._count += 1
        array = leaf.array if isinstance(leaf, Mark) else leaf
        # The same array, given twice, is still one array.
        key = (type(array), *_identity(self._views[path]))
        if key not in self._made:
            self._made[key] = self._varied_array(path, array)
        return replace(leaf, array=self._made[key]) if isinstance(leaf, Mark) else self._made[key]

    def _obstacle(self, view: View) -> str | None:
        for path, other in self._views.items():
            is_same = _identity(other) == _identity(view) and type(other.owner) is type(view.owner)
            if not is_same and _overlap(view, other):
                return f"it shares memory with {place_of(path)}"
        if view.size * view.dtype.itemsize > view.bounds[1] - view.bounds[0]:
            return "its elements share memory"
        return None if view.dtype.isnative else "it is not in this machine's byte order"

    def _varied_array(self, path: Path, array: Any) -> Any:
        view, name, layout = self._views[path], place_of(path), self._layout
        if not view.size:
            return array
        if obstacle := self._obstacle(view):
            self.notes.append(f"{name} was left as built, since {obstacle}")
            return array
        if library_of(array) is JAX and layout != AS_BUILT:
            self.notes.append(f"{name} kept its layout, since a JAX array has no other")
            layout = AS_BUILT
        content = view
        if self._values != AS_BUILT:
            content = self._content(name, view)
        if content is view and layout == AS_BUILT:
            return array
        return _array_like(array, _laid_out(view, layout, self._count - 1), content)

    def _content(self, name: str, view: View) -> View:
        reason = "it is not floating, and may hold indices"
        if is_inexact(view.dtype):
            try:
                seed = self._seed + self._count
                return View.of(np.asarray(_other_values(to_numpy(view), self._values, seed)))
            except UsageError as error:
                reason = str(error)
        self.notes.append(f"{name} kept its values, since {reason}")
        return view
