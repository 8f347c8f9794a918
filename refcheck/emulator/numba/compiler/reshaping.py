"""Device code for `array.reshape`, which Numba leaves to a helper of its own."""

from refcheck.emulator.native.dialect import Array


def strides_for(
    rank: int,
    shape: Array[int],
    strides: Array[int],
    new_rank: int,
    new_shape: Array[int],
    new_strides: Array[int],
    itemsize: int,
) -> bool:
    """Fills in `new_strides`, if the elements in C order can take the new shape where they lie."""
    axis, step, left = rank - 1, itemsize, 1
    for taken in range(new_rank):
        length = new_shape[new_rank - 1 - taken]
        # `left` elements lie `step` apart. Further axes join them until this one fits.
        while length and left % length:
            if axis < 0 or (left > 1 and shape[axis] > 1 and strides[axis] != step * left):
                return False
            step = strides[axis] if left == 1 else step
            left, axis = left * shape[axis], axis - 1
        new_strides[new_rank - 1 - taken] = step
        step, left = step * length, left // max(length, 1)
    return True
