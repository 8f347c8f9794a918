"""`for i in unrolled(8):` is Numba's missing `#pragma unroll`.

A local array lives in registers only if every loop that indexes it is unrolled. A hint on a loop
over `range` would not do: the optimiser cannot count the steps of Numba's code for that. In a
large nest, index local arrays and not tuples, whose lookups take it past the optimiser's limit.
A loop whose last statement calls a device function with a loop of its own may lose the hint.
"""

from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic, lower_builtin, models, register_model


class Counter(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("unrolled", types.int64)


@register_model(Counter)
class _CounterModel(models.StructModel):
    def __init__(self, manager: Any, counter: Counter) -> None:
        fields = [("upcoming", types.EphemeralPointer(types.int64)), ("count", types.int64)]
        super().__init__(manager, counter, fields)


@intrinsic
def unrolled(typing: Any, count: Any) -> Any:
    """As `range(count)`, for a constant count."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = context.make_helper(builder, signature.return_type)
        counter.upcoming = cgutils.alloca_once_value(builder, cgutils.intp_t(0))
        counter.count = arguments[0]
        return counter._getvalue()

    return Counter()(types.int64), emit


def _hint_on_branches_back(builder: Any) -> None:
    """The builder is at a loop's head, and the branches that return there are still to come."""
    module, head, branch = builder.module, builder.block, builder.branch
    full = module.add_metadata(["llvm.loop.unroll.full"])
    # A loop's metadata must be a node of its own that refers to itself.
    hint = ir.MDValue(module, [full], name=str(len(module.metadata)))
    hint.operands = (hint, full)

    def hinting(target: Any) -> Any:
        instruction = branch(target)
        if target is head:
            instruction.set_metadata("llvm.loop", hint)
        return instruction

    builder.branch = hinting


@lower_builtin("iternext", Counter)
def _step(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    counter = context.make_helper(builder, signature.args[0], arguments[0])
    step = context.make_helper(builder, signature.return_type)
    step.first = index = builder.load(counter.upcoming)
    step.second = builder.icmp_signed("<", index, counter.count)
    builder.store(builder.add(index, index.type(1), flags=["nsw"]), counter.upcoming)
    _hint_on_branches_back(builder)
    return step._getvalue()
