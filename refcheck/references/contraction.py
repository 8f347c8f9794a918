"""`D = alpha * sum(A * B) + beta * C`, over the indices of an einsum string or an identifier."""

import math
import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from refcheck.dtypes import is_inexact
from refcheck.errors import UsageError
from refcheck.references.operands import numbers, wide

_IDENTIFIER = re.compile(
    r"Contraction_(?P<summed>[a-z]*)" + "".join(f"_{name}([a-z]*)(C?)" for name in "ABCD")
)
_TERM = r"([A-Za-z]*(?:\.\.\.)?[A-Za-z]*)"
_EINSUM = re.compile(f"{_TERM},{_TERM}(?:->{_TERM})?")


@dataclass(frozen=True)
class ContractionSpec:
    """Each tensor's indices, a letter for each axis. Those that D lacks are summed."""

    a: str
    b: str
    c: str
    d: str
    # The names, of "abcd", of the tensors that are conjugated. For D, that is the result.
    conjugated: str = ""

    @classmethod
    def parse(cls, spec: str, ranks: tuple[int, int] | None = None) -> "ContractionSpec":
        """`ranks` are the numbers of axes of A and B, which only a `...` needs."""
        text = "".join(spec.split()) if isinstance(spec, str) else ""
        if match := _IDENTIFIER.fullmatch(text):
            a, b, c, d = match.groups()[1::2]
            marks = zip("abcd", match.groups()[2::2], strict=True)
            parsed = cls(a, b, c, d, "".join(name for name, mark in marks if mark))
        elif match := _EINSUM.fullmatch(text):
            a, b, d = _spelt_out(text, match[1], match[2], match[3], ranks)
            parsed = cls(a, b, d, d)
        else:
            raise UsageError(
                f"{spec!r} is neither an identifier such as Contraction_l_Ailk_Bljk_Cijk_Dijk "
                "nor an einsum string of two operands such as 'ik,kj->ij'"
            )
        if fault := parsed._fault(match.groupdict().get("summed")):
            raise UsageError(f"in {text}, {fault}")
        return parsed

    @property
    def summed(self) -> str:
        return "".join(index for index in dict.fromkeys(self.a + self.b) if index not in self.d)

    def sizes(self, **shapes: Sequence[int]) -> dict[str, int]:
        """The extent of each index, from the shapes of tensors: `sizes(a=..., b=...)`."""
        found: dict[str, tuple[int, str]] = {}
        for name, shape in shapes.items():
            indices = getattr(self, name)
            if len(shape) != len(indices):
                raise UsageError(
                    f"{name} has shape {tuple(shape)}, but needs an axis for each of {indices!r}"
                )
            for index, extent in zip(indices, shape, strict=True):
                known, owner = found.setdefault(index, (extent, name))
                if known != extent:
                    raise UsageError(f"index {index} is {known} in {owner}, but {extent} in {name}")
        return {index: extent for index, (extent, _) in found.items()}

    def shape(self, name: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[index] for index in getattr(self, name))

    def _fault(self, declared_sum: str | None) -> str | None:
        for index in self.d:
            if self.d.count(index) > 1:
                return f"the result has the index {index} twice"
            if index not in self.a + self.b:
                return f"the result has the index {index}, which neither A nor B has"
        if sorted(self.c) != sorted(self.d):
            return f"C has the indices {self.c!r} and D {self.d!r}, but they must have the same"
        if declared_sum is not None and sorted(declared_sum) != sorted(self.summed):
            return (
                f"the summed indices are given as {declared_sum!r}, "
                f"but those of A and B that D lacks are {self.summed!r}"
            )
        return None


def _spelt_out(
    text: str, a: str, b: str, d: str | None, ranks: tuple[int, int] | None
) -> tuple[str, str, str]:
    """The terms of an einsum string with letters for `...`, and with the result that it implies."""
    if d is None:
        once = sorted(index for index in a + b if index != "." and (a + b).count(index) == 1)
        d = "..." * ("..." in text) + "".join(once)
    if "..." not in text:
        return a, b, d
    if ranks is None:
        raise UsageError(f"in {text}, '...' stands for no known axes; give a letter for each")
    hidden = [
        max(rank - len(term) + 3, 0) if "..." in term else 0
        for term, rank in zip((a, b), ranks, strict=True)
    ]
    spare = "".join(letter for letter in string.ascii_letters if letter not in text)[: max(hidden)]
    if spare and "..." not in d:
        raise UsageError(f"in {text}, the result needs a '...' too")
    for_a, for_b = (spare[len(spare) - count :] for count in hidden)
    return a.replace("...", for_a), b.replace("...", for_b), d.replace("...", spare)


Array = NDArray[Any]

# Four int8 that follow each other along the sum, as in CUDA's char4.
INT8X4 = np.dtype([(lane, np.int8) for lane in "xyzw"])
_EXACT_BITS = 53
_TERMS_AT_ONCE = 2**20


def contraction(
    spec: str,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    alpha: Any = 1,
    beta: Any = 0,
    *,
    sample_at: Sequence[ArrayLike] | None = None,
) -> Array:
    """D in 64 bits. `spec` is an einsum string, or such as `Contraction_l_Ailk_Bljk_Cijk_Dijk`.

    If all the operands are integers, so is D, and it is exact modulo 2**64. With `alpha` 0 the
    values of A and B are not read, and with `beta` 0 those of C are not.

    `sample_at` has an array of indices for each axis of D. Only `D[sample_at]` is then computed.
    """
    indices, a, b = _unpacked(spec, a, b)
    tensors = {"a": a, "b": b} | ({} if c is None else {"c": numbers(c, "c")})
    sizes = indices.sizes(**{name: tensor.shape for name, tensor in tensors.items()})
    scalars = numbers(alpha, "alpha", 0), numbers(beta, "beta", 0)
    if c is None and scalars[1] != 0:
        raise UsageError(f"beta={beta!r} needs a c")
    dtype = np.result_type(*map(_wide_type, (*tensors.values(), *scalars)))
    alpha, beta = (scalar.astype(_wide_type(scalar)) for scalar in scalars)

    shape = indices.shape("d", sizes)
    places = None if sample_at is None else _places(sample_at, indices.d, shape)
    d = np.zeros(shape if places is None else len(places[indices.d[0]]), dtype)
    with np.errstate(all="ignore"):
        if alpha != 0 and places is None:
            d += alpha * _all_sums(indices, sizes, a, b)
        elif alpha != 0 and places is not None:
            d += alpha * _sums_at(indices, sizes, a, b, places)
        if beta != 0:
            c = _arranged(tensors["c"], indices.c, indices.d)
            c = c if places is None else c[tuple(places.values())]
            d += beta * _widened(c, "c" in indices.conjugated)
    return np.conjugate(d, out=d) if "d" in indices.conjugated else d


def _unpacked(spec: str, a: ArrayLike, b: ArrayLike) -> tuple[ContractionSpec, Array, Array]:
    """The lanes of packed operands become one more summed index."""
    indices = ContractionSpec.parse(spec, (np.ndim(a), np.ndim(b)))
    packed = [getattr(operand, "dtype", None) == INT8X4 for operand in (a, b)]
    if not any(packed):
        return indices, numbers(a, "a"), numbers(b, "b")
    if not all(packed):
        raise UsageError("only one of a and b is INT8X4; pack both, or neither")
    indices.sizes(a=np.shape(a), b=np.shape(b))
    lane = next(letter for letter in "ZYXWVUTSRQPONM" if letter not in indices.a + indices.b)
    a, b = (np.asarray(operand)[..., None].view(np.int8) for operand in (a, b))
    return replace(indices, a=indices.a + lane, b=indices.b + lane), a, b


def _places(
    sample_at: Sequence[ArrayLike], result: str, shape: tuple[int, ...]
) -> dict[str, Array]:
    places = [np.asarray(place) for place in sample_at]
    fit = len(places) == len(shape) > 0 and all(
        place.shape == (places[0].size,)
        and place.dtype.kind in "iu"
        and ((place >= 0) & (place < extent)).all()
        for place, extent in zip(places, shape, strict=True)
    )
    if not fit:
        raise UsageError(f"sample_at must be equally long arrays of indices into the shape {shape}")
    return dict(zip(result, places, strict=True))


def _wide_type(array: Array) -> np.dtype[Any]:
    return wide(np.empty(0, array.dtype)).dtype if is_inexact(array.dtype) else np.dtype(np.int64)


def _widened(array: Array, conjugate: bool) -> Array:
    array = array.astype(_wide_type(array), copy=False)
    return np.conjugate(array) if conjugate else array


def _arranged(array: Array, has: str, wanted: str) -> Array:
    """Axes in the order `wanted`. A repeated index takes a diagonal; one left out is summed."""
    for index in set(has):
        while has.count(index) > 1:
            array = array.diagonal(0, has.index(index), has.rindex(index))
            before, _, rest = has.partition(index)
            has = before + "".join(rest.rsplit(index, 1)) + index
    if dropped := tuple(axis for axis, index in enumerate(has) if index not in wanted):
        array = np.asarray(_widened(array, False).sum(dropped))
        has = "".join(index for index in has if index in wanted)
    return array.transpose([has.index(index) for index in wanted])


def _among(indices: str, inside: str, outside: str = "") -> str:
    return "".join(index for index in indices if index in inside and index not in outside)


def _all_sums(spec: ContractionSpec, sizes: dict[str, int], a: Array, b: Array) -> Array:
    """As one stack of matrix products, which NumPy hands to BLAS."""
    batch = _among(_among(spec.d, spec.a), spec.b)
    rows, columns = _among(spec.d, spec.a, spec.b), _among(spec.d, spec.b, spec.a)
    depth = _among(_among(spec.summed, spec.a), spec.b)

    def matrices(name: str, array: Array, *groups: str) -> Array:
        array = _arranged(array, getattr(spec, name), "".join(groups))
        shape = [math.prod(sizes[index] for index in group) for group in groups]
        stack = _widened(array, name in spec.conjugated).reshape(shape)
        # BLAS takes a matrix only if one of its axes is dense.
        dense = stack[:1].flags.c_contiguous or stack[:1].flags.f_contiguous
        return stack if dense else np.ascontiguousarray(stack)

    left, right = matrices("a", a, batch, rows, depth), matrices("b", b, batch, depth, columns)
    multiply: Callable[[Array, Array], Array] = np.matmul
    if left.dtype == right.dtype == np.int64:
        multiply = _integer_product
    order = batch + rows + columns
    sums = multiply(left, right).reshape([sizes[index] for index in order])
    return _arranged(sums, order, spec.d)


def _integer_product(left: Array, right: Array) -> Array:
    """BLAS has no integers, so they go through it in digits so short that float64 is exact."""
    width = (_EXACT_BITS - left.shape[-1].bit_length()) // 2

    def digits(array: Array) -> list[Array]:
        found = []
        while array.size and max(-int(array.min()), int(array.max())) >> width:
            found.append((array & (2**width - 1)).astype(np.float64))
            array = array >> width
        return [*found, array.astype(np.float64)]

    total = np.zeros((*left.shape[:-1], right.shape[-1]), np.int64)
    right_digits = digits(right)
    for left_place, left_digit in enumerate(digits(left)):
        for right_place, right_digit in enumerate(right_digits):
            if (shift := width * (left_place + right_place)) < 64:
                total += (left_digit @ right_digit).astype(np.int64) << shift
    return total


def _sums_at(
    spec: ContractionSpec, sizes: dict[str, int], a: Array, b: Array, places: dict[str, Array]
) -> Array:
    """A dot product for each sample, of just the terms that meet in it."""
    depth = _among(_among(spec.summed, spec.a), spec.b)
    length, count = math.prod(sizes[index] for index in depth), len(places[spec.d[0]])
    free = {name: _among(spec.d, getattr(spec, name)) for name in "ab"}
    a, b = _arranged(a, spec.a, free["a"] + depth), _arranged(b, spec.b, free["b"] + depth)

    def terms(name: str, array: Array, part: slice) -> Array:
        picked = np.asarray(array[tuple(places[index][part] for index in free[name])])
        rows = picked.reshape(len(picked) if free[name] else 1, length)
        return _widened(rows, name in spec.conjugated)

    sums = np.empty(count, np.result_type(_wide_type(a), _wide_type(b)))
    step = max(_TERMS_AT_ONCE // max(length, 1), 1)
    for start in range(0, count, step):
        part = slice(start, start + step)
        sums[part] = np.multiply(terms("a", a, part), terms("b", b, part), order="C").sum(1)
    return sums
