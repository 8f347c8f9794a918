"""A function's forward pass and then its backward pass, under PyTorch's autograd or JAX's vjp."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from refcheck.arrays.libraries import Library
from refcheck.arrays.reading import JAX, TORCH, Path, map_leaves
from refcheck.dtypes import is_inexact

# Takes the inputs, and gives the outputs by their place in the result.
Forward = Callable[[tuple[Any, ...]], dict[Path, Any]]


class Misfit(NamedTuple):
    """A backward function returned `got` for a tensor whose shape or type is `wanted`."""

    # Which of the tape's gradients it flows to.
    reached: list[int]
    got: Any
    wanted: Any


class Tape:
    """Serves one call. Its gradients are those of the inputs at `places`, then of `parameters`.

    The function may write to the inputs at `in_place`.
    """

    def __init__(
        self, places: Sequence[Path], parameters: Sequence[Any], in_place: Collection[Path]
    ) -> None:
        self._places, self._parameters, self._in_place = places, parameters, in_place
        # The outputs, of those that are used, through which a gradient can flow.
        self.graphed: dict[Path, Any] = {}
        # The shapes of other tensors that they flow to, as weights in a closure are.
        self.others: list[tuple[int, ...]] = []
        # What `watching` saw.
        self.wrong_shapes: list[Misfit] = []
        self.wrong_types: list[Misfit] = []
        self.returned_addresses: set[int] = set()

    def forward(
        self, function: Forward, inputs: tuple[Any, ...], used: Collection[Path]
    ) -> dict[Path, Any]:
        """The outputs. Only those that are `used` will get an incoming gradient."""
        raise NotImplementedError

    def backward(self, incoming: Mapping[Path, Any]) -> list[Any]:
        """None for a gradient that nothing flowed to."""
        raise NotImplementedError

    def is_built_in(self) -> bool:
        """Whether every step of the backward pass is known to be the library's own."""
        return False

    def watching(self) -> contextlib.AbstractContextManager[object]:
        """Around `backward`: see gradients as they are returned, before the library mends them."""
        return contextlib.nullcontext()


def _nodes_from(starts: Iterable[Any]) -> set[Any]:
    """All of an autograd graph that these nodes lead to."""
    found, waiting = set(), list(starts)
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [following for following, _ in node.next_functions]
    return found


def _sums_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Autograd sums a gradient over the axes along which its tensor was broadcast."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) >= len(target) and all(wanted in (1, got) for got, wanted in pairs)


def _in_type(tensor: Any, dtype: Any) -> Any:
    """With its strides and the memory around it, which `to` alone would not keep."""
    if tensor.dtype == dtype:
        return tensor
    memory = tensor.new_empty(0).set_(tensor.untyped_storage())
    return memory.to(dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class TorchTape(Tape):
    def forward(
        self, function: Forward, inputs: tuple[Any, ...], used: Collection[Path]
    ) -> dict[Path, Any]:
        import torch

        leaves, untouched = {}, []

        def tracked(path: Path, tensor: Any) -> Any:
            if path not in self._places:
                return tensor
            leaves[path] = tensor.detach().requires_grad_()
            if path not in self._in_place:
                return leaves[path]
            # Autograd forbids writing to a leaf.
            leaves[path] = tensor.clone().requires_grad_()
            writable = tensor.detach().copy_(leaves[path])
            untouched.append(writable.grad_fn)
            return writable

        with torch.enable_grad():
            outputs = function(map_leaves(tracked, inputs))
        self._leaves = [*(leaves[path] for path in self._places), *self._parameters]
        self.graphed = {
            path: output
            for path, output in outputs.items()
            if path in used and TORCH.owns(output) and output.requires_grad
            if output.grad_fn not in untouched
        }
        self._nodes = _nodes_from(output.grad_fn for output in self.graphed.values())
        ends = {
            id(node.variable): node.variable for node in self._nodes if hasattr(node, "variable")
        }
        self.others = [tuple(ends[at].shape) for at in ends.keys() - map(id, self._leaves)]
        return outputs

    def is_built_in(self) -> bool:
        import torch

        # Nodes of other names, such as CopySlices, may wrap a user's function.
        return all(
            type(node) is getattr(torch._C._functions, name := type(node).__name__, None)
            and ("Backward" in name or name == "AccumulateGrad")
            for node in self._nodes
        )

    def backward(self, incoming: Mapping[Path, Any]) -> list[Any]:
        import torch

        outputs = list(self.graphed.values())
        sent = [_in_type(incoming[path], output.dtype) for path, output in self.graphed.items()]
        # A weight in a closure must not collect a gradient, but reentrant checkpoints refuse this.
        # As in training, autocast covers the forward pass alone. The emulator hosts this thread.
        with (
            torch.autocast("cuda" if outputs[0].is_cuda else "cpu", enabled=False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            torch.autograd.backward(outputs, sent, inputs=self._leaves if self.others else None)
        return [leaf.grad for leaf in self._leaves]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # Hooks run after the engine has converted types, and raised for shapes.
        written_in_python = [node for node in self._nodes if hasattr(node, "needs_input_grad")]
        for node in written_in_python:
            node.apply = self._watched(node, node.apply)
        try:
            yield
        finally:
            for node in written_in_python:
                del node.apply

    def _watched(self, node: Any, apply: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*incoming: Any) -> tuple[Any, ...]:
            returned = apply(*incoming)
            gradients = list(returned) if isinstance(returned, tuple) else [returned]
            self.returned_addresses.update(
                g.data_ptr() for g in gradients if TORCH.owns(g) and not g.is_sparse
            )
            needed = [at for at, need in enumerate(node.needs_input_grad[: len(gradients)]) if need]
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            for at, (target, number) in zip(needed, edges, strict=False):
                if TORCH.owns(gradients[at]) and not self._fits(gradients[at], target, number):
                    gradients[at] = None
            return tuple(gradients)

        return watched

    def _fits(self, gradient: Any, target: Any, number: int) -> bool:
        """Whether the engine can go on with it."""

        def reached() -> list[int]:
            ends = {id(getattr(node, "variable", None)) for node in _nodes_from([target])}
            return [at for at, leaf in enumerate(self._leaves) if id(leaf) in ends]

        wanted = target._input_metadata[number]
        if not _sums_to(gradient.shape, wanted.shape):
            self.wrong_shapes.append(Misfit(reached(), tuple(gradient.shape), tuple(wanted.shape)))
            return False
        if gradient.dtype != wanted.dtype:
            self.wrong_types.append(Misfit(reached(), gradient.dtype, wanted.dtype))
        return True


_JAX_SHAPE_ERROR = re.compile(
    r"at output\[(\d+)\] the bwd rule produced an output of .*?\[([\d,]*)\].*?\[([\d,]*)\]"
)


class JaxTape(Tape):
    def forward(
        self, function: Forward, inputs: tuple[Any, ...], used: Collection[Path]
    ) -> dict[Path, Any]:
        import jax

        given: dict[Path, Any] = {}
        map_leaves(given.__setitem__, inputs)
        paths: list[Path] = []
        flowing: list[Path] = []

        def of_arrays(*arrays: Any) -> tuple[list[Any], list[Any]]:
            traced = dict(zip(self._places, arrays, strict=True))
            outputs = function(map_leaves(traced.get, inputs))
            paths.extend(outputs)
            flowing.extend(
                path
                for path, output in outputs.items()
                if path in used and JAX.owns(output) and is_inexact(output.dtype)
            )
            return [outputs[path] for path in flowing], list(outputs.values())

        self._arrays = [given[path] for path in self._places]
        _, self._pull_back, values = jax.vjp(of_arrays, *self._arrays, has_aux=True)
        outputs = dict(zip(paths, values, strict=True))
        self.graphed = {path: outputs[path] for path in flowing}
        return outputs

    def backward(self, incoming: Mapping[Path, Any]) -> list[Any]:
        sent = [incoming[path].astype(output.dtype) for path, output in self.graphed.items()]
        gradients = list(self._pull_back(sent))
        for at, (gradient, array) in enumerate(zip(gradients, self._arrays, strict=True)):
            if gradient.dtype != array.dtype:
                self.wrong_types.append(Misfit([at], gradient.dtype, array.dtype))
                gradients[at] = gradient.astype(array.dtype)
        return gradients

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if not (found := _JAX_SHAPE_ERROR.search(str(error))):
                raise
            got, wanted = (tuple(map(int, re.findall(r"\d+", found[n]))) for n in (2, 3))
            # The rule's own arguments are in the function's order, unless that has more steps.
            alike = [at for at, array in enumerate(self._arrays) if array.shape == wanted]
            reached = [int(found[1])] if int(found[1]) in alike else alike
            self.wrong_shapes.append(Misfit(reached or [0], got, wanted))


TAPES: dict[Library, type[Tape]] = {TORCH: TorchTape, JAX: JaxTape}
