"""PyTorch's callables that hide their parameters: `Function.apply`, modules and operators."""

import inspect
import sys
from keyword import iskeyword
from typing import Any

from refcheck.errors import UsageError
from refcheck.kernels.base import signature_of
from refcheck.kernels.callable import CallableKernel, function_of


def _is_a(value: object, module: str, *names: str) -> bool:
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def _is_function(value: object) -> bool:
    return _is_a(value, "torch.autograd.function", "FunctionMeta")


def _schema_of(given: Any) -> Any:
    if _is_a(given, "torch._library.custom_ops", "CustomOpDef"):
        given = given._opoverload
    if _is_a(given, "torch._ops", "OpOverloadPacket") and "default" in given.overloads():
        given = given.default
    return given._schema if _is_a(given, "torch._ops", "OpOverload") else None


class TorchKernel(CallableKernel):
    """Only its names differ from a plain callable's, so that a gradient is `x.grad`."""

    def __init__(self, given: Any) -> None:
        if _is_function(given):
            raise UsageError(f"the kernel is an autograd.Function; give {given.__name__}.apply")
        super().__init__(given)
        self._parameters: list[inspect.Parameter] = []
        if schema := _schema_of(given):
            self.name, self.function = schema.name, getattr(given, "_init_fn", self.function)
            positional = inspect.Parameter.POSITIONAL_ONLY
            names = [argument.name for argument in schema.arguments if not argument.kwarg_only]
            self._parameters = [
                inspect.Parameter(name + "_" * iskeyword(name), positional) for name in names
            ]
            return
        owner, has_context = given, False
        if not _is_a(given, "torch.nn", "Module"):
            owner = given.__self__
            self.name, self.function = owner.__name__, function_of(owner.forward)
            has_context = not sys.modules["torch.autograd.function"]._is_setup_context_defined(
                owner.setup_context
            )
        if signature := signature_of(
            inspect.unwrap(owner.forward) if owner is not given else owner.forward
        ):
            self._parameters = list(signature.parameters.values())[has_context:]

    @classmethod
    def accepts(cls, given: object) -> bool:
        is_apply = getattr(given, "__name__", "") == "apply" and _is_function(
            getattr(given, "__self__", None)
        )
        return (
            is_apply
            or _is_function(given)
            or _is_a(given, "torch.nn", "Module")
            or bool(_schema_of(given))
        )

    def signature(self) -> inspect.Signature | None:
        return inspect.Signature(self._parameters)
