"""Fill or compare many runs of bytes in one step, since each step on a GPU costs a wait."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refcheck.arrays.transfer import on_device, to_numpy
from refcheck.arrays.view import Array, View
from refcheck.gpu import driver
from refcheck.gpu.programs import GpuProgram, loaded

SPANS = GpuProgram("refcheck.arrays.addressing", "spans_kernel")
_THREADS, _WORD, _COLUMNS = 256, 8, 5


class Span(NamedTuple):
    """Bytes, and what belongs there: as many others on the same device, or a pattern to repeat."""

    memory: View
    content: View | bytes

    def expected(self) -> Array:
        if isinstance(self.content, View):
            return to_numpy(self.content)
        size = self.memory.size
        return np.tile(np.frombuffer(self.content, np.uint8), size // len(self.content) + 1)[:size]


def table_of(spans: Sequence[Span]) -> Array:
    """What the kernel reads: a word for its answer, a row for each span, and then the patterns."""
    rows, patterns, start = [0], b"", _WORD * (1 + _COLUMNS * len(spans))
    for memory, content in spans:
        if isinstance(content, View):
            source, period = content.address, 0
        else:
            source, period = start + len(patterns), _WORD * len(content)
            patterns += content * _WORD
        word = _WORD if math.gcd(memory.address, memory.size, source) % _WORD == 0 else 1
        rows += [memory.address, memory.size, source, period, word]
    return np.concatenate([np.array(rows, np.int64), np.frombuffer(patterns, np.int64)])


def _on_gpu(spans: Sequence[Span], device: int, *, writes: bool) -> View:
    with driver.context(device) as context:
        table = on_device(View.of(table_of(spans)), device)
        words = max(span.memory.size for span in spans) // _WORD
        blocks = min(words // _THREADS + 1, 8 * context.multiprocessors)
        loaded(SPANS, context).launch(blocks, _THREADS, (table.address, len(spans), writes))
        driver.wait()
    return table


def _by_device(spans: Sequence[Span]) -> dict[int | None, list[Span]]:
    groups: dict[int | None, list[Span]] = {}
    for span in spans:
        if span.memory.size:
            groups.setdefault(span.memory.device, []).append(span)
    return groups


def write_spans(spans: Sequence[Span]) -> None:
    for device, group in _by_device(spans).items():
        if device is not None:
            _on_gpu(group, device, writes=True)
        for span in group if device is None else ():
            span.memory.numpy()[:] = span.expected()


def are_intact(spans: Sequence[Span]) -> bool:
    """Whether all hold what belongs there."""
    return not any(
        any((span.memory.numpy() != span.expected()).any() for span in group)
        if device is None
        else to_numpy(_on_gpu(group, device, writes=False))[0]
        for device, group in _by_device(spans).items()
    )
