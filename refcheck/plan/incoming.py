"""The values that flow into a backward pass, chosen so that its faults show."""

import sys
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from refcheck.arrays.reading import TORCH
from refcheck.arrays.view import View
from refcheck.dtypes import DType, name_of
from refcheck.precision import BFLOAT16
from refcheck.tracing import arrays


def _normal(like: arrays.Array, seed: int) -> Callable[[tuple[int, ...]], arrays.Array]:
    """Draws beside an array, in its type."""
    if not arrays.is_tensor(like):
        rng = np.random.default_rng(seed)
        return lambda shape: (
            rng.standard_normal(shape)
            * (np.exp(2j * np.pi * rng.random(shape)) if arrays.is_complex(like) else 1)
        )
    torch = sys.modules["torch"]
    generator = torch.Generator(like.device).manual_seed(seed)
    return partial(torch.randn, generator=generator, dtype=like.dtype, device=like.device)


def incoming_values(result: arrays.Array, seed: int) -> arrays.Array:
    """Noise; and in each row a random offset, and a random multiple of that row of the result.

    The backward pass of a norm or a softmax subtracts just those two parts. Of noise alone they are
    1/sqrt(n), which a 16-bit bound hides. Sums down the rows still cancel, so a lost row shows.
    """
    result = arrays.finite_or_zero(arrays.wide(result))
    draw, shape = _normal(result, seed), tuple(result.shape)
    noise = draw(shape)
    if arrays.size(result) == 1:
        # Well away from 0 and 1, which hide a backward pass that ignores it.
        return noise * 0 - 1.375 - seed % 8 / 16
    if arrays.is_complex(result) or not shape[-1] or len(shape) < 2:
        return noise
    sizes = (result * result).mean(-1)[..., None] ** 0.5
    unit = arrays.finite_or_zero(result / sizes).clip(-3, 3)
    rows = (*shape[:-1], 1)
    return (noise + (draw(rows) + draw(rows) * unit) / 2) / 1.25


def rounded_to(values: arrays.Array, *types: DType) -> View:
    """A dense array of the values, rounded to each type in turn."""
    if not arrays.is_tensor(values):
        return View.of(reduce(np.ndarray.astype, types, np.array(values, order="C")))
    cast = reduce(arrays.cast, map(name_of, types), values)
    return TORCH.view(cast.contiguous(), "an incoming gradient")


def stepped(array: arrays.Array, gradient: arrays.Array) -> arrays.Array:
    """A step up the gradient, long enough to change a 16-bit value."""
    length = 2 * BFLOAT16.roundoff * (float(abs(arrays.finite_or_zero(array)).max()) or 1.0)
    signs = 1 - 2 * arrays.cast(gradient.real < 0, arrays.type_name(array))
    return array + length * signs


@np.errstate(all="ignore")
def along(incoming: arrays.Array, before: arrays.Array, after: arrays.Array) -> arrays.Array:
    """With the signs of a result's change. Where that is small, as in saturation, with zeros."""
    change = arrays.finite_or_zero(after - before)
    is_against = (incoming.conj() * change).real < 0
    signed = arrays.namespace(incoming).where(is_against, -incoming, incoming)
    return signed * (abs(change) >= arrays.typical_size(change))
