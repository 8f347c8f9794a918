"""What Numba's built-in CUDA target lacks beside numba-cuda, so that both run the same kernels.

These additions go into the emulator's own contexts only.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.datamodel import models, register_default
from numba.core.imputils import Registry
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AbstractTemplate, signature

from refcheck.emulator.numba.compiler.markers import DECODE_BFLOAT, ENCODE_BFLOAT

implementations = Registry()


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _function(name: str, typer: Callable[..., Any], lower: Callable[..., Any]) -> Any:
    def key() -> None:
        """Only its identity matters."""

    key.__name__ = name
    implementations.lower(key, types.VarArg(types.Any))(lower)
    return types.Function(type(name, (AbstractTemplate,), {"key": key, "generic": typer}))


def _extreme(name: str, beats: Callable[..., Any]) -> Any:
    """The built-in target cannot compile Numba's own `min` and `max`."""

    def typer(self: Any, arguments: Any, keywords: Any) -> Any:
        is_tuple = len(arguments) == 1 and isinstance(arguments[0], types.BaseTuple)
        kinds = list(arguments[0] if is_tuple else arguments)
        numbers = all(isinstance(kind, types.Number | types.Boolean) for kind in kinds)
        if keywords or not numbers or len(kinds) < (1 if is_tuple else 2):
            return None
        result = self.context.unify_types(*map(types.unliteral, kinds))
        return result and signature(result, *arguments)

    def lower(context: Any, builder: Any, called: Any, values: Any) -> Any:
        kinds, result = called.args, called.return_type
        is_pair = len(kinds) == 2 and all(kind in types.real_domain for kind in kinds)
        if len(kinds) == 1:
            kinds, values = kinds[0], cgutils.unpack_tuple(builder, values[0])
        values = [context.cast(builder, *pair, result) for pair in zip(values, kinds, strict=True)]
        if is_pair:  # As in numba-cuda, only this form skips NaN.
            suffix = "f" if result == types.float32 else ""
            return _call(builder, f"__nv_f{name}{suffix}", values[0].type, *values)
        compare = context.get_function(beats, signature(types.boolean, result, result))
        return functools.reduce(
            lambda best, value: builder.select(compare(builder, (value, best)), value, best), values
        )

    return _function(name, typer, lower)


_SUBSTITUTES = {id(min): _extreme("min", operator.lt), id(max): _extreme("max", operator.gt)}


class BFloat16(types.Number):
    bitwidth = 16

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.unsafe if isinstance(other, types.Float | types.Integer) else None

    def can_convert_to(self, context: Any, other: Any) -> Any:
        if other in types.real_domain:
            return Conversion.safe
        return Conversion.unsafe if isinstance(other, types.Float | types.Integer) else None


bfloat16 = BFloat16("bfloat16")
register_default(BFloat16)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, ir.IntType(16))
)


def type_of(value: Any, numbas_type_of: Callable[[Any], Any]) -> Any:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.name != "bfloat16":
        return numbas_type_of(value)
    if isinstance(value, np.ndarray):
        return numbas_type_of(value.view(np.uint16)).copy(dtype=bfloat16)
    return bfloat16


@implementations.lower_cast(BFloat16, types.Float)
@implementations.lower_cast(BFloat16, types.Integer)
def _widen(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    wide = _call(builder, DECODE_BFLOAT, ir.DoubleType(), value)
    return context.cast(builder, wide, types.float64, target)


@implementations.lower_cast(types.Float, BFloat16)
@implementations.lower_cast(types.Integer, BFloat16)
def _narrow(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    wide = context.cast(builder, value, source, types.float64)
    return _call(builder, ENCODE_BFLOAT, ir.IntType(16), wide)


def _lower_through_float64(function: Callable[..., Any], arity: int, result: Any) -> None:
    @implementations.lower(function, *[bfloat16] * arity)
    def lower(context: Any, builder: Any, called: Any, values: Any) -> Any:
        wide = [_widen(context, builder, bfloat16, types.float64, value) for value in values]
        wide_result = types.float64 if result == bfloat16 else result
        compute = context.get_function(function, wide_result(*[types.float64] * arity))
        return context.cast(builder, compute(builder, wide), wide_result, result)

    _ON_BFLOAT16[id(function)] = result(*[bfloat16] * arity)


# Every other operation, and every mixed one, widens bfloat16 by conversion.
_ON_BFLOAT16: dict[int, Any] = {}
for _name in ("add", "sub", "mul", "truediv", "iadd", "isub", "imul", "itruediv"):
    _lower_through_float64(getattr(operator, _name), 2, bfloat16)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _lower_through_float64(getattr(operator, _name), 2, types.boolean)
for _name in ("ceil", "cos", "exp", "floor", "log", "log10", "sin", "sqrt", "tanh", "trunc"):
    _lower_through_float64(getattr(math, _name), 1, bfloat16)
_lower_through_float64(operator.neg, 1, bfloat16)


@functools.cache
def _with_bfloat16(function: Any, narrow: Any) -> Any:
    """The function's type, with its bfloat16 form first, so that no conversion is preferred."""

    class Template(AbstractTemplate):
        key = staticmethod(function.typing_key)

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return narrow if tuple(arguments) == narrow.args else None

    return types.Function((Template, *function.templates))


class Typing:
    """Goes before the target's typing context among the bases of the emulator's."""

    def resolve_value_type(self, value: Any) -> Any:
        if id(value) in _SUBSTITUTES:
            return _SUBSTITUTES[id(value)]
        kind = super().resolve_value_type(value)  # type: ignore[misc]
        return _with_bfloat16(kind, _ON_BFLOAT16[id(value)]) if id(value) in _ON_BFLOAT16 else kind

    def unify_pairs(self, first: Any, second: Any) -> Any:
        if first != second:
            first, second = (types.float32 if t == bfloat16 else t for t in (first, second))
        return super().unify_pairs(first, second)  # type: ignore[misc]
