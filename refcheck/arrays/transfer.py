"""Allocate views, and move elements between them on the host or a GPU."""

import math
import struct

import numpy as np

from refcheck.arrays.view import Array, LoopAxis, View, axis_table, dense_strides, joint_axes
from refcheck.dtypes import DType, native
from refcheck.gpu import driver
from refcheck.gpu.programs import GpuProgram, loaded
from refcheck.gpu.recycling import RecycledMemory

# What `cudaMalloc` promises.
ALIGNMENT = 256
COPY = GpuProgram("refcheck.arrays.addressing", "copy_kernel")
_COPY_THREADS = 256
_TABLE_BYTES = 4096
_SAMPLE_BYTES = 2**18


def allocate(size: int, device: int | None) -> View:
    """`size` aligned bytes with nothing in particular in them."""
    if device is None:
        owner = np.empty(size + ALIGNMENT, np.uint8)
        address = owner.ctypes.data + -owner.ctypes.data % ALIGNMENT
        return View(address, (size,), (1,), owner.dtype, None, owner)
    memory = RecycledMemory(device, size)
    return View(memory.address, (size,), (1,), np.dtype(np.uint8), device, memory)


def empty(shape: tuple[int, ...], dtype: DType, device: int | None) -> View:
    memory = allocate(math.prod(shape) * dtype.itemsize, device)
    strides = dense_strides(shape, dtype.itemsize)
    return View(memory.address, shape, strides, dtype, device, memory.owner)


def copy_span(target: View, source: View) -> None:
    """Copy all the bytes of `source`, with any gaps, to a view of the same layout."""
    to, at = target.span(), source.span()
    device = source.device if target.device is None else target.device
    if device is None:
        np.copyto(to.numpy(), at.numpy())
    else:
        driver.copy_bytes(device, to.address, at.address, at.size)


def clone(view: View, device: int | None) -> View:
    """A private copy with the same strides and alignment."""
    low, high = view.bounds
    skew = low % ALIGNMENT
    copied = view.moved(allocate(skew + high - low, device), skew + view.address - low)
    copy_span(copied, view)
    return copied


def on_device(view: View, device: int | None) -> View:
    """`view` itself if it is there already. A GPU gets its elements in native byte order."""
    if view.device == device:
        return view
    if view.device is None and (view.has_gaps or not view.dtype.isnative):
        view = View.of(view.numpy().astype(native(view.dtype)))
    return clone(view, device)


def to_numpy(view: View) -> Array:
    return on_device(view, None).numpy()


def constant(item: Array, shape: tuple[int, ...], device: int | None) -> View:
    """One element that stands at every index."""
    return on_device(View.of(item), device).repeated(shape)


def zeros_like(view: View) -> View:
    return constant(np.zeros((), view.dtype), view.shape, view.device)


def upload_table(numbers: list[int], context: driver.PrimaryContext) -> int:
    """The device address of a few integers. They last while the caller holds the context."""
    table = struct.pack(f"{len(numbers)}q", *numbers)
    room, memory = context.resources.get("table", (0, None))
    if room < len(table):
        room = len(table) + _TABLE_BYTES
        memory = driver.DeviceMemory(context.ordinal, room)
        context.resources["table"] = room, memory
    # The arrays that it describes may still be in the making, on any stream.
    driver.wait()
    driver.checked(driver.api().cuMemcpyHtoD(memory.address, table, len(table)))
    return int(memory.address)


def _copy_on_gpu(
    target: View, source: View, axes: list[LoopAxis], word: int, device: int, offsets: int = 0
) -> None:
    count = math.prod(axis.extent for axis in axes)
    with driver.context(device) as context:
        blocks = min(-(-count // _COPY_THREADS), 8 * context.multiprocessors)
        table = upload_table(axis_table(axes), context)
        arguments = (target.address, source.address, count, table, len(axes), word, offsets)
        loaded(COPY, context).launch(blocks, _COPY_THREADS, arguments)
        driver.wait()


def copy(target: View, source: View) -> None:
    """Copy the elements, bit for bit, and leave the gaps between them alone."""
    if not target.size:
        return
    if target.strides == source.strides and not target.has_gaps:
        copy_span(target, source)
        return
    source = on_device(source, target.device)
    word = min(target.word_size, source.word_size)
    to, at = target.as_words(word), source.as_words(word)
    if target.device is None:
        np.copyto(to.numpy(), at.numpy())
    else:
        _copy_on_gpu(to, at, joint_axes(to.shape, (to.strides, at.strides)), word, target.device)


def _offsets(source: View, flat: Array) -> Array:
    if source.strides == dense_strides(source.shape, source.dtype.itemsize):
        return flat.astype(np.int64, copy=False) * source.dtype.itemsize
    return np.asarray(np.dot(source.strides, np.unravel_index(flat, source.shape)), np.int64)


def _gather_on_gpu(target: View, source: View, offsets: View, device: int) -> None:
    itemsize, word = source.dtype.itemsize, min(target.word_size, source.word_size)
    axes = [LoopAxis(itemsize // word, (word, word)), LoopAxis(target.size, (itemsize, 0))]
    _copy_on_gpu(target, source, axes, word, device, offsets.address)


def gather(source: View, flat: Array) -> View:
    """The elements at flat indices in C order, on the same device."""
    if source.device is None:
        whole, shape = source.numpy(), source.shape
        is_dense = source.strides == dense_strides(shape, source.dtype.itemsize)
        return View.of(whole.ravel()[flat] if is_dense else whole[np.unravel_index(flat, shape)])
    target = empty(flat.shape, source.dtype, source.device)
    if target.size:
        offsets = on_device(View.of(_offsets(source, flat)), source.device)
        _gather_on_gpu(target, source, offsets, source.device)
    return target


def fetch(source: View, flat: Array) -> Array:
    """The same, on the host. A sample takes one launch, which works on pinned memory."""
    size = flat.size * source.dtype.itemsize
    if source.device is None or not 0 < max(size, 8 * flat.size) <= _SAMPLE_BYTES:
        return to_numpy(gather(source, flat))
    with driver.context(source.device) as context:
        if fetch not in context.resources:
            context.resources[fetch] = driver.pinned_bytes(2 * _SAMPLE_BYTES)
        pinned = context.resources[fetch]
        offsets = np.frombuffer(pinned, np.int64, flat.size, _SAMPLE_BYTES)
        values = np.frombuffer(pinned, np.uint8, size).view(source.dtype)
        offsets[:] = _offsets(source, flat)
        _gather_on_gpu(View.of(values), source, View.of(offsets), source.device)
        return values.copy()
