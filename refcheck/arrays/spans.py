"""Fill or compare many runs of bytes in one step, since each step on a GPU costs a wait."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refcheck.arrays.transfer import upload_table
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
        """Of a pattern: its bytes, on the host."""
        assert isinstance(self.content, bytes)
        size = self.memory.size
        return np.tile(np.frombuffer(self.content, np.uint8), size // len(self.content) + 1)[:size]


def _table(spans: Sequence[Span]) -> list[int]:
    """What the kernel reads: a row for each span, and then the patterns."""
    rows, patterns, start = [], b"", _WORD * _COLUMNS * len(spans)
    for memory, content in spans:
        if isinstance(content, View):
            source, period = content.address, 0
        else:
            source, period = start + len(patterns), _WORD * len(content)
            patterns += content * _WORD
        word = 1 if (memory.address | memory.size | source) % _WORD else _WORD
        rows += [memory.address, memory.size, source, period, word]
    return [*rows, *memoryview(patterns).cast("q")]


def _on_gpu(spans: Sequence[Span], device: int, *, writes: bool) -> bool:
    """Whether a comparison found a difference."""
    with driver.context(device) as context:
        if Span not in context.resources:
            context.resources[Span] = driver.pinned_bytes(_WORD)
        answer = ctypes.c_int64.from_buffer(context.resources[Span])
        answer.value, words = 0, max(span.memory.size for span in spans) // _WORD
        blocks = min(words // _THREADS + 1, 8 * context.multiprocessors)
        table = upload_table(_table(spans), context)
        arguments = table, len(spans), 0 if writes else ctypes.addressof(answer)
        loaded(SPANS, context).launch(blocks, _THREADS, arguments)
        driver.wait()
        return bool(answer.value)


def _by_device(spans: Sequence[Span]) -> dict[int | None, list[Span]]:
    groups: dict[int | None, list[Span]] = {}
    for span in spans:
        if span.memory.size:
            groups.setdefault(span.memory.device, []).append(span)
    return groups


def write_spans(spans: Sequence[Span]) -> None:
    """On the host, of patterns alone."""
    for device, group in _by_device(spans).items():
        if device is None:
            for span in group:
                span.memory.numpy()[:] = span.expected()
        else:
            _on_gpu(group, device, writes=True)


def are_intact(spans: Sequence[Span]) -> bool:
    """Whether all hold what belongs there. They are on GPUs."""
    for device, group in _by_device(spans).items():
        assert device is not None
        if _on_gpu(group, device, writes=False):
            return False
    return True
