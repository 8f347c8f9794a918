"""Call the user's reference, with its arguments in their own libraries."""

import contextlib
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from refcheck.arrays import torch_modules
from refcheck.arrays.libraries import in_64_bits, lacked_gradients
from refcheck.arrays.reading import JAX, NUMPY, Path, leaves, map_leaves
from refcheck.dtypes import is_inexact, widened
from refcheck.errors import UsageError
from refcheck.plan.arguments import Argument, Arguments, Slot, unshared
from refcheck.strategies.pair import Tracer


def _in_jax(path: Path, leaf: Any) -> Any:
    return JAX.hand_over(leaf, None) if isinstance(leaf, np.ndarray) else leaf


class ReferenceCaller:
    """`around` makes what is called of the reference, or of each fresh copy of a module."""

    def __init__(
        self,
        reference: Any,
        arguments: Arguments,
        as_numpy: bool,
        around: Callable[[Any], Any] | None = None,
    ) -> None:
        self._arguments, self._as_numpy, self._around = arguments, as_numpy, around
        self._module = torch_modules.ModuleReference.of(reference)
        self._reference = reference
        self.weights = self._module.weights if self._module else []
        self._inputs = tuple(filter(arguments.is_given, arguments.inputs))
        # Tensors come detached, unless the reference turns out to use autograd.
        self._with_gradients = False
        # Whether it turned out to hold tensors of its own that are narrower than its arguments.
        self._promotes = False
        # Whether it turned out to be written in JAX, whatever its inputs are.
        self._is_jax = False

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
        if self._with_gradients and array.requires_grad and array.role == "in":
            return leaf.detach().requires_grad_()
        return array.library.hand_over(leaf, array.view.device)

    def _call(self, given: tuple[Any, ...], tracer: Tracer | None, widen: bool) -> Any:
        reference = self._module.copy(widen) if self._module else self._reference
        reference = self._around(reference) if self._around else reference
        with contextlib.ExitStack() as stack:
            if widen:
                stack.enter_context(in_64_bits())
            if widen and self._promotes:
                stack.enter_context(torch_modules.promoting())
            handed = map_leaves(self._handed_over, tuple(given))
            if tracer is None:
                result = reference(*handed)
                self._is_jax = any(map(JAX.owns, leaves(result).values()))
                return result
            return tracer(reference, map_leaves(_in_jax, handed) if self._is_jax else handed)

    def __call__(self, given: tuple[Any, ...], tracer: Tracer | None, widen: bool) -> Any:
        had_jax = "jax" in sys.modules
        try:
            result = self._call(given, tracer, widen)
        except Exception as error:
            if tracer and (isinstance(error, MemoryError) or "out of memory" in str(error).lower()):
                # That says nothing of the reference, so no other bound may take this one's place.
                raise MemoryError(
                    "a rerun of the reference with rounding noise ran out of memory; use smaller "
                    "inputs, or a fixed strategy"
                ) from error
            if not self._with_gradients and lacked_gradients(str(error)):
                self._with_gradients = True
            elif widen and not (self._promotes or tracer) and torch_modules.mixed_types(error):
                self._promotes = True
            else:
                raise UsageError(self._describe(error, widen)) from error
            return self(self.arguments(widen), tracer, widen)
        if widen and not had_jax and "jax" in sys.modules:
            # The reference imported JAX itself, so it has just run in 32 bits.
            return self(self.arguments(True), tracer, widen)
        return result

    def _describe(self, error: Exception, widen: bool) -> str:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
        where = f" at {frames[0].filename}:{frames[0].lineno}" if frames else ""
        text = f"the reference raised {type(error).__name__}{where}: {error}"
        if isinstance(error, TypeError) and "argument" in str(error):
            count = len(self._inputs)
            return f"{text} (it gets {count}: the inputs without out and scratch, and no kwargs)"
        if widen and re.search("double|float64", str(error), re.IGNORECASE):
            return f"{text} (its floating inputs are widened to 64 bits; widen=False keeps them)"
        return text
