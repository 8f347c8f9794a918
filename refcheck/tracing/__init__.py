"""Run a reference, and hand each of its operations to an observer, which may change the result."""

import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from refcheck.tracing import arrays
from refcheck.tracing.numpy_tracer import NumPyTracer, traced_name
from refcheck.tracing.operations import Observer
from refcheck.tracing.rebinding import Rebinder


def trace(
    observer: Observer, reference: Callable[..., Any], given: tuple[Any, ...], seen: Sequence[Any]
) -> Any:
    """`seen` are its arguments and earlier results, which tell what library it is written in."""
    if any(type(value).__module__.startswith("jax") for value in seen):
        from refcheck.tracing.jax_tracer import run
    elif any(map(arrays.is_tensor, seen)):
        from refcheck.tracing.torch_tracer import run
    else:
        rebind = Rebinder(reference, lambda value, it: traced_name(observer.named(value), it))
        with closing(rebind):
            return NumPyTracer(observer).run(rebind(reference), given)
    with closing(Rebinder(reference, lambda value, _: observer.named(value))) as rebind:
        return run(observer, rebind(reference), given)


def turn(results: Sequence[Any]) -> None:
    """Say that these end a forward pass, and that its backward pass begins."""
    if all(map(arrays.is_tensor, results)):
        from refcheck.tracing import torch_tracer

        torch_tracer.turn(results)


def sharing_ties(reference: Callable[..., Any], given: tuple[Any, ...]) -> Any:
    """Run it with each selected value's gradient shared among ties. JAX does that unasked."""
    if "torch" not in sys.modules:
        return reference(*given)
    from refcheck.tracing.torch_ties import SharedTies

    with SharedTies():
        return reference(*given)
