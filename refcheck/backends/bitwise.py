"""Compare arrays bit for bit, where they live."""

import numpy as np

from refcheck.arrays.spans import Span, are_intact
from refcheck.arrays.transfer import on_device
from refcheck.arrays.view import Array, View
from refcheck.strategies.kernels import scan
from refcheck.strategies.kernels.operands import Operands, Rule

_EQUAL = Rule(0.0, 0.0, 0.0)
_HOST_CHUNK = 2**18


def _words(left: View, right: View) -> tuple[View, View]:
    word = min(left.word_size, right.word_size)
    return left.as_words(word), right.as_words(word)


def unequal_words(left: View, right: View) -> tuple[int, int]:
    """How many words differ, and of how many. A word is an element or an equal part of one."""
    left, right = _words(left, right)
    if left.device is not None:
        return scan(Operands(left, right), _EQUAL).mismatches, left.size
    flags = ["external_loop", "buffered", "zerosize_ok"]
    arrays = [left.numpy(), on_device(right, None).numpy()]
    chunks = np.nditer(arrays, flags, buffersize=_HOST_CHUNK)  # type: ignore[arg-type]
    return sum(int(np.count_nonzero(a != b)) for a, b in chunks), left.size


def identical(left: View, right: View) -> bool:
    if left.shape != right.shape or left.dtype != right.dtype:
        return False
    is_on_one_gpu = left.device is not None and left.device == right.device
    if is_on_one_gpu and left.strides == right.strides and not left.has_gaps:
        return are_intact([Span(left.span(), right.span())])
    return not unequal_words(left, right)[0]


def equal_mask(left: View, right: View) -> Array:
    """True for each element whose bits are the same. Both arrays come to the host for this."""
    words = _words(on_device(left, None), on_device(right, None))
    return np.asarray((words[0].numpy() == words[1].numpy()).all(-1))
