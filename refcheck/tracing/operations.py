"""A traced operation, and its class by the names that NumPy, CuPy, PyTorch and JAX give it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple, Protocol

from refcheck.precision import FLOAT64
from refcheck.tracing.arrays import SAMPLE, Array


class Kind(Enum):
    MOVE = auto()  # rounds nothing: copies, views, selections
    EXTREME = auto()  # a maximum or minimum along an axis
    CAST = auto()
    STEP = auto()  # rounds nothing, but jumps: comparisons, floor
    SIGN = auto()  # a step with a third value, at the very edge
    RANKING = auto()  # gives indices, among which there may be ties
    POOLING = auto()  # likewise, within windows
    ADD = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    MODULO = auto()
    EXPONENTIAL = auto()
    FUNCTION = auto()  # any other elementwise one, with a small relative error
    ANCHORED = auto()  # one whose usual algorithms have an absolute error, as __sinf has
    CANCELLING = auto()  # one that is there to avoid such an error, as expm1 is
    RAMP = auto()  # start + i * step
    SUM = auto()  # along axes, running or scattered
    MEAN = auto()
    PRODUCT = auto()  # of many factors
    MATMUL = auto()
    CONVOLUTION = auto()
    CONTRACTION = auto()  # any other sum of products
    RESAMPLING = auto()  # an interpolation that has no decomposition
    OPAQUE = auto()


# Past this many, the reference is a loop that tracing would slow by orders of magnitude.
MOST_SMALL_OPERATIONS = 10_000
STEPS = frozenset({Kind.STEP, Kind.SIGN})
PRODUCTS = frozenset({Kind.MATMUL, Kind.CONVOLUTION, Kind.CONTRACTION})
SUMS = PRODUCTS | {Kind.SUM, Kind.MEAN}

_NAMES = {
    Kind.MOVE: """
        abs absolute alias append array as_strided asanyarray asarray ascontiguousarray
        atleast_1d atleast_2d block broadcast_in_dim broadcast_to cat clamp clamp_max clamp_min clip
        clone column_stack complex concatenate conj conj_physical conjugate constant_pad_nd copy
        copysign copyto delete detach diag diagonal dynamic_slice dynamic_update_slice embedding
        empty empty_like empty_permuted empty_strided expand expand_dims eye fabs fill fill_diagonal
        flatten flip fmax fmin full full_like gather getitem hstack imag index index_copy
        index_fill index_put index_select item lift_fresh masked_fill masked_scatter masked_select
        maximum meshgrid minimum moveaxis nan_to_num neg negative new_empty new_empty_strided
        new_full new_ones new_zeros nextafter ones ones_like permute positive put put_along_axis
        ravel real relu repeat reshape resize rev roll scalar_tensor scatter select select_backward
        select_n select_scatter set setitem slice slice_backward slice_scatter sliding_window_view
        split squeeze stack stop_gradient swapaxes take take_along_axis threshold_backward tile
        transpose tril triu unsafe_view view vstack where zero zeros zeros_like
        local_scalar_dense
    """,
    Kind.EXTREME: "amax amin max min maximum.reduce minimum.reduce reduce_max reduce_min",
    Kind.CAST: "astype convert_element_type to_copy",
    Kind.STEP: """
        around bucketize ceil eq equal fix floor ge greater greater_equal gt heaviside le less
        less_equal lt ne not_equal rint round searchsorted trunc
    """,
    Kind.SIGN: "sign",
    Kind.POOLING: """
        adaptive_max_pool2d adaptive_max_pool3d max_pool2d_with_indices max_pool3d_with_indices
    """,
    Kind.RANKING: """
        argmax argmin argpartition argsort kthvalue max.dim median.dim min.dim nanargmax nanargmin
        nanmedian.dim sort top_k topk
    """,
    Kind.ADD: "add add_any rsub sub subtract",
    Kind.MULTIPLY: "kron mul multiply multiply.outer outer square",
    Kind.DIVIDE: "div divide true_divide",
    Kind.MODULO: "divmod floor_divide fmod mod rem remainder",
    Kind.EXPONENTIAL: "exp exp2",
    Kind.FUNCTION: """
        acos acosh asin atan atan2 cosh erfc hypot integer_pow lgamma pow reciprocal rsqrt sqrt tan
    """,
    Kind.ANCHORED: """
        arcsinh arctanh asinh atanh cos erf expit log log10 log2 logaddexp logistic ndtr sigmoid sin
        sinh tanh
    """,
    Kind.CANCELLING: "expm1 log1p",
    Kind.RAMP: "arange linspace",
    Kind.SUM: """
        add.accumulate add.at add.reduce add.reduceat bincount cumsum cumulative_sum
        embedding_dense_backward index_add index_put.accumulate max_pool2d_with_indices_backward
        nancumsum nansum reduce_sum reduce_window_sum scatter-add scatter_add scatter_reduce.sum sum
        trace
    """,
    Kind.MEAN: "mean nanmean",
    Kind.PRODUCT: "cumprod multiply.accumulate multiply.reduce nanprod prod reduce_prod",
    Kind.MATMUL: "bmm dot inner matmul mm mv vdot",
    Kind.CONVOLUTION: "conv_general_dilated convolution convolution_backward convolve correlate",
    Kind.CONTRACTION: "addbmm dot_general einsum matvec tensordot vecdot vecmat",
    Kind.RESAMPLING: """
        grid_sampler_3d grid_sampler_3d_backward upsample_bicubic2d_aa upsample_bilinear2d_aa
        upsample_bicubic2d_aa_backward upsample_bilinear2d_aa_backward
    """,
}
KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


class Provenance(IntEnum):
    """What a value was computed from. A kernel narrows it only once it meets narrow data."""

    INDICES = 0  # and constants
    WIDE_DATA = 1
    NARROW_DATA = 2


class Shift(NamedTuple):
    """The error of a maximum that was just taken from an array of this shape, as in a softmax."""

    shape: tuple[int, ...]
    error: Array


@dataclass(eq=False)
class History:
    """What is known of how an array was computed. Its views share it."""

    # Operations that rounded, since the inputs or the last sum.
    depth: int = 0
    origin: Provenance = Provenance.WIDE_DATA
    # The significant bits that its values are known to fit in.
    bits: int = FLOAT64.bits
    is_extreme: bool = False
    is_product: bool = False
    # An error that the next sum need not share with other uses: a number, or one for each element.
    inherited: Array | None = None
    shift: Shift | None = None
    # The constant by which it was just multiplied.
    factor: float = 1.0

    def join(self, other: "History", size: int) -> None:
        """So many of the array's elements have one of these histories, and the rest the other."""
        self.is_product = are_blocks_of_a_product([self, other], size)
        self.bits = max(self.bits, other.bits)
        self.depth, self.origin = max(self.depth, other.depth), max(self.origin, other.origin)


def are_blocks_of_a_product(blocks: Sequence[History], smallest: int) -> bool:
    """They may stand beside values that were never rounded. A few elements are no block."""
    return smallest >= SAMPLE and {block.is_product for block in blocks if block.depth} == {True}


class Operand(NamedTuple):
    value: Array  # or a Python number
    history: History

    @property
    def inherited(self) -> Array | None:
        """A view of another shape no longer lines up with the errors of its elements."""
        error = self.history.inherited
        return (
            error if getattr(error, "shape", ()) in ((), getattr(self.value, "shape", ())) else None
        )


@dataclass(eq=False)
class Operation:
    kind: Kind
    # Takes values in place of the operands, and changes none of them.
    function: Callable[..., Any]
    operands: Sequence[Operand]
    # PyTorch's name for it, if it is PyTorch's.
    name: str = ""
    # Of a ranking.
    axis: int | None = None
    is_stable: bool = False
    # The result's.
    history: History = field(default_factory=History)

    @property
    def given(self) -> list[Any]:
        return [operand.value for operand in self.operands]


class Observer(Protocol):
    # Set if data leave the array library, so that some operations are not seen.
    escaped: bool
    # Set at the end: the history of each of the reference's results.
    returned: list[History]

    def apply(self, op: Operation) -> Any:
        """The operation's result. This fills in `op.history`."""

    def history_of(self, given: Array) -> History:
        """That of one of the reference's arguments."""

    def turn(self, results: list[Operand]) -> None:
        """The forward pass has given these, and a backward pass follows."""

    def named(self, value: Any) -> Any:
        """What stands for a value that the reference's code names."""
