"""What a thread needs to find its place."""

from numba import cuda, int64, uint32

WARP = 32
ALL_LANES = 0xFFFFFFFF


@cuda.jit(device=True, forceinline=True)
def divide(number: int, by: int) -> tuple[int, int]:
    """As `divmod`, in 32 bits, where it needs no subroutine."""
    quotient = int64(uint32(number) // uint32(by))
    return quotient, number - quotient * by
