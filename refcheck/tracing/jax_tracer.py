"""See each operation of a JAX reference, by interpreting its jaxpr on host arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from refcheck.tracing import arrays
from refcheck.tracing.operations import (
    KINDS,
    MOST_SMALL_OPERATIONS,
    STEPS,
    History,
    Kind,
    Observer,
    Operand,
    Operation,
    Provenance,
)

_CALLS = {
    "jit",
    "pjit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "checkpoint",
    "remat2",
}
_ELEMENTWISE = (Kind.ADD, Kind.MULTIPLY, Kind.DIVIDE, Kind.MOVE, *STEPS)


def run(observer: Observer, reference: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    leaves, structure = jax.tree.flatten(arguments)
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]

    def of_arrays(*values: Any) -> Any:
        changed = dict(enumerate(leaves)) | dict(zip(places, values, strict=True))
        return reference(*jax.tree.unflatten(structure, changed.values()))

    given = [leaves[at] for at in places]
    program, shapes = jax.make_jaxpr(of_arrays, return_shape=True)(*given)
    results = _evaluate(observer, program, [Operand(_on_host(x), History()) for x in given])
    observer.returned = [history for _, history in results]
    return jax.tree.unflatten(jax.tree.structure(shapes), [np.asarray(y) for y, _ in results])


def _on_host(value: Any) -> Any:
    is_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
    return value if is_key else np.asarray(value)


def _evaluate(observer: Observer, program: Any, inputs: Sequence[Operand]) -> list[Operand]:
    jaxpr = getattr(program, "jaxpr", program)
    constants = [Operand(_on_host(value), History()) for value in getattr(program, "consts", ())]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(variable: Any) -> Operand:
        if isinstance(variable, Literal):
            return Operand(
                np.asarray(variable.val, variable.aval.dtype), History(0, Provenance.INDICES)
            )
        return known[variable]

    for equation in jaxpr.eqns:
        results = _step(observer, equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _scan(observer: Observer, params: dict[str, Any], inputs: list[Operand]) -> list[Operand]:
    start, count = params["num_consts"], params["num_carry"]
    rows: list[list[Operand]] = []
    carry, order = inputs[start : start + count], -1 if params["reverse"] else 1
    if params["length"] * len(params["jaxpr"].eqns) > MOST_SMALL_OPERATIONS:
        raise RuntimeError("it loops over too many small arrays")
    for index in range(params["length"])[::order]:
        sliced = [Operand(np.asarray(x[index]), history) for x, history in inputs[start + count :]]
        results = _evaluate(observer, params["jaxpr"], [*inputs[:start], *carry, *sliced])
        carry, rows = results[:count], [*rows, results[count:]]
    columns = zip(*rows[::order], strict=True)
    return [*carry, *(Operand(np.stack([y for y, _ in c]), c[-1].history) for c in columns)]


def _step(observer: Observer, equation: Any, inputs: list[Operand]) -> list[Operand]:
    primitive, params = equation.primitive, equation.params
    name = primitive.name
    if name in _CALLS:
        return _evaluate(observer, params.get("jaxpr") or params["call_jaxpr"], inputs)
    if name == "scan":
        return _scan(observer, params, inputs)
    if name == "cond":
        return _evaluate(observer, params["branches"][int(inputs[0].value)], inputs[1:])
    # The elementwise max and min share their names with NumPy's reductions.
    kind = Kind.MOVE if name in ("max", "min", "sort") else KINDS.get(name, Kind.OPAQUE)
    takes_integers = kind in (Kind.RANKING, Kind.CONTRACTION, Kind.CAST)
    places = [at for at, x in enumerate(inputs) if takes_integers or arrays.is_floating(x.value)]
    operands = [inputs[at] for at in places]
    for number, at in enumerate(places):
        if kind in _ELEMENTWISE and isinstance(equation.invars[at], Literal):
            operands[number] = Operand(float(inputs[at].value.real), History())

    def with_operands(*values: Any) -> Any:
        changed = [operand.value for operand in inputs]
        for at, value in zip(places, values, strict=True):
            changed[at] = np.asarray(value, changed[at].dtype)
        return jax.tree.map(_on_host, primitive.bind(*changed, **params))

    op = Operation(kind if operands else Kind.MOVE, with_operands, operands)
    if kind is Kind.RANKING:
        op.axis = params.get("axes", [params.get("axis", -1)])[0]
    result = arrays.each(np.asarray, observer.apply(op))
    return [Operand(y, op.history) for y in (result if primitive.multiple_results else [result])]
