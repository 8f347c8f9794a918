"""Call the user's reference, with its arguments in their own libraries."""

import contextlib
import re
import sys
import traceback
from typing import Any

import numpy as np

from refcheck.arrays.jax_arrays import in_64_bits
from refcheck.arrays.reading import NUMPY
from refcheck.arrays.torch_tensors import lacked_gradients
from refcheck.arrays.trees import Path, map_leaves
from refcheck.dtypes import is_inexact, widened
from refcheck.errors import UsageError
from refcheck.plan.arguments import Argument, Arguments, Slot, unshared


class ReferenceCaller:
    def __init__(self, reference: Any, arguments: Arguments, widen: bool, as_numpy: bool) -> None:
        self._reference, self._arguments = reference, arguments
        self._widen, self._as_numpy = widen, as_numpy
        self._inputs = tuple(filter(arguments.is_given, arguments.inputs))
        # Tensors come detached, unless the reference turns out to use autograd.
        self._with_gradients = False

    def arguments(self, widen: bool) -> tuple[Any, ...]:
        """Fresh, private copies, as NumPy arrays or tensors."""

        def convert(path: Path, leaf: Any) -> Any:
            if isinstance(leaf, np.generic) and widen and is_inexact(leaf.dtype):
                return leaf.astype(widened(leaf.dtype))
            if not isinstance(leaf, Slot):
                return unshared(leaf)
            array = self._arguments.arrays[leaf.number]
            if not array.has_values:
                return None
            return (NUMPY if self._as_numpy else array.library).for_reference(array.view, widen)

        return map_leaves(convert, self._inputs)

    def _array_at(self, path: Path) -> Argument | None:
        leaf: Any = self._inputs
        for key in path:
            leaf = leaf[key]
        return self._arguments.arrays[leaf.number] if isinstance(leaf, Slot) else None

    def _handed_over(self, path: Path, leaf: Any) -> Any:
        array = self._array_at(path)
        if array is None or not array.has_values or self._as_numpy:
            return leaf
        if self._with_gradients and array.requires_grad:
            return leaf.detach().requires_grad_()
        return array.library.hand_over(leaf, array.view.device)

    def _call(self, given: tuple[Any, ...]) -> Any:
        with in_64_bits() if self._widen else contextlib.nullcontext():
            return self._reference(*map_leaves(self._handed_over, tuple(given)))

    def __call__(self, given: tuple[Any, ...]) -> Any:
        had_jax = "jax" in sys.modules
        try:
            result = self._call(given)
        except Exception as error:
            if self._with_gradients or not lacked_gradients(str(error)):
                raise UsageError(self._describe(error)) from error
            self._with_gradients = True
            return self(given)
        if self._widen and not had_jax and "jax" in sys.modules:
            # The reference imported JAX itself, so it has just run in 32 bits.
            return self(self.arguments(True))
        return result

    def _describe(self, error: Exception) -> str:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
        where = f" at {frames[0].filename}:{frames[0].lineno}" if frames else ""
        text = f"the reference raised {type(error).__name__}{where}: {error}"
        if isinstance(error, TypeError) and "argument" in str(error):
            count = len(self._inputs)
            return f"{text} (it gets {count}: the inputs without out and scratch, and no kwargs)"
        if self._widen and re.search("double|float64", str(error), re.IGNORECASE):
            return f"{text} (its floating inputs are widened to 64 bits; widen=False keeps them)"
        return text
