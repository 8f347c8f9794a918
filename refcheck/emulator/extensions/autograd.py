"""Carries gradients through the graph that an extension's C++ records on its CUDA tensors.

PyTorch's engine cannot run that graph with no GPU. So it is cut off from the caller's, where one
node stands for it and calls its nodes in turn.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

# A node, and which of its incoming gradients.
_Edge = tuple[Any, int]


class _Entry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Any:
        return tensor.detach()


class _Extension(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Callable[..., Any], results: Any, *inputs: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call_backward = backward
        return tuple(result.detach() for result in results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Any) -> Any:
        return None, None, *ctx.call_backward(*incoming)


def _fitted(gradient: Any, edge: _Edge) -> Any:
    """As the engine does between two nodes."""
    wanted = edge[0]._input_metadata[edge[1]]
    return gradient.sum_to_size(wanted.shape).to(wanted.dtype)


class Graph:
    """Of one call."""

    def __init__(self) -> None:
        self._inputs: list[Any] = []
        self._entries: list[Any] = []
        self._roots: list[_Edge] = []

    def alias_of(self, tensor: Any) -> Any:
        """It is no leaf, so the C++ may write to it."""
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor.detach()
        self._inputs.append(tensor)
        self._entries.append((alias := _Entry.apply(tensor)).grad_fn)
        return alias

    def has_recorded(self, result: Any) -> bool:
        return bool(self._inputs) and result.grad_fn not in (None, *self._entries)

    def attached(
        self, results: Sequence[Any], on_cpu: Sequence[Any], call: Callable[..., Any]
    ) -> Sequence[Any]:
        """`on_cpu`, with the gradients of `results`. `call` runs a function as the C++ is run."""
        self._roots = [(result.grad_fn, result.output_nr) for result in results]
        inputs, self._inputs = self._inputs, []
        return _Extension.apply(lambda *g: call(self._backward, g, {}), on_cpu, *inputs)

    def _backward(self, *incoming: Any) -> list[Any]:
        waiting: dict[Any, dict[int, Any]] = {}

        def send(edges: Sequence[_Edge], gradients: Sequence[Any]) -> None:
            for (node, number), gradient in zip(edges, gradients, strict=True):
                # A leaf here is a tensor of the extension's own.
                if node is None or gradient is None or hasattr(node, "variable"):
                    continue
                sums = waiting.setdefault(node, {})
                # The caller's engine fits what leaves, and says if it cannot.
                if number in sums or node not in self._entries:
                    gradient = _fitted(gradient, (node, number))
                if number in sums:
                    gradient = gradient + _fitted(sums[number], (node, number))
                sums[number] = gradient

        send(self._roots, incoming)
        while inner := [node for node in waiting if node not in self._entries]:
            sums = waiting.pop(node := max(inner, key=lambda node: node._sequence_nr()))
            gradients = node(*map(sums.get, range(len(node._input_metadata))))
            send(node.next_functions, gradients if isinstance(gradients, tuple) else [gradients])
        return [waiting.get(entry, {}).get(0) for entry in self._entries]
