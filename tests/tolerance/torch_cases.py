"""PyTorch's own kernels. Each is its own reference, in float64 on the same device."""

import warnings
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import refcheck
from refcheck import Auto

TYPES = ("float32", "float16", "bfloat16")
NARROW = TYPES[1:]


@dataclass(frozen=True)
class Operation:
    name: str
    function: Callable
    # A shape stands for normal values; a callable makes a tensor from a generator.
    inputs: tuple
    types: tuple[str, ...] = TYPES
    # "accumulate" or "both" if it works in the storage type; "tf32" to turn on that switch.
    declares: str = ""
    cuda_only: bool = False


def uniform(*shape, low=0.0, high=1.0):
    return lambda generator: torch.rand(shape, generator=generator) * (high - low) + low


def labels(count, classes):
    return lambda generator: torch.randint(classes, (count,), generator=generator)


def gradient(function, of=0):
    """The backward pass of `function`; the last argument is the gradient of its result."""

    def backward(*arguments):
        *inputs, upstream = (tensor.detach() for tensor in arguments)
        inputs[of].requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(function(*inputs), inputs[of], upstream)[0]

    return backward


def windowed_attention(q, k, v):
    age = torch.arange(q.shape[2], device=q.device)
    age = age[:, None] - age
    return F.scaled_dot_product_attention(q, k, v, attn_mask=(age >= 0) & (age <= 64))


def index_add(values, index):
    return values.new_zeros(32, values.shape[1]).index_add_(0, index, values)


def layer_norm(x, gain, bias):
    return F.layer_norm(x, gain.shape, gain, bias)


def batch_norm(x, gain, bias):
    return F.batch_norm(x, None, None, gain, bias, training=True)


attention = F.scaled_dot_product_attention
conv3x3 = partial(F.conv2d, padding=1)
MATRICES, HEADS = ((128, 1024), (1024, 96)), ((1, 4, 256, 64),) * 3
IMAGE, FILTERS, CHANNELS = (2, 32, 24, 24), (32, 32, 3, 3), ((32,), (32,))
ROWS, VECTOR = (64, 2048), (65536,)

OPERATIONS = [
    Operation("matmul", torch.matmul, MATRICES),
    Operation("matmul-positive", torch.matmul, (uniform(64, 4096), uniform(4096, 64))),
    Operation("matmul-odd", torch.matmul, ((67, 1001), (1001, 45))),
    Operation("matmul-deep", torch.matmul, ((16, 16384), (16384, 16))),
    Operation("bmm", torch.bmm, ((8, 48, 256), (8, 256, 48))),
    Operation("addmm", partial(torch.addmm, alpha=0.5, beta=2), ((128, 96), *MATRICES)),
    Operation("linear", F.linear, ((4, 32, 512), (128, 512), (128,))),
    Operation("linear-relu", lambda *x: F.linear(*x).relu(), ((128, 512), (128, 512), (128,))),
    Operation("mv", torch.mv, ((512, 1024), (1024,))),
    Operation("dot", torch.dot, ((8192,), (8192,))),
    Operation("einsum", partial(torch.einsum, "aik,bkj->abij"), ((3, 32, 128), (4, 128, 32))),
    Operation("conv1d", F.conv1d, ((4, 32, 256), (32, 32, 5), (32,))),
    Operation("conv2d", conv3x3, (IMAGE, FILTERS, (32,))),
    Operation("conv2d-5x5", F.conv2d, ((4, 32, 28, 28), (32, 32, 5, 5))),
    Operation("conv2d-1x1", F.conv2d, (IMAGE, (64, 32, 1, 1))),
    Operation("conv2d-strided", partial(F.conv2d, stride=2), ((2, 3, 48, 48), (16, 3, 7, 7))),
    Operation("conv2d-depthwise", partial(conv3x3, groups=32), (IMAGE, (32, 1, 3, 3))),
    Operation("conv2d-transposed", partial(F.conv_transpose2d, stride=2), ((2, 32, 8, 8), FILTERS)),
    Operation("conv3d", F.conv3d, ((1, 8, 10, 10, 10), (16, 8, 3, 3, 3))),
    Operation("attention", attention, HEADS),
    Operation("attention-causal", partial(attention, is_causal=True), HEADS),
    Operation("attention-window", windowed_attention, HEADS),
    Operation("attention-backward", gradient(attention), (*HEADS, HEADS[0])),
    Operation("softmax", partial(F.softmax, dim=-1), (ROWS,)),
    Operation("softmax-columns", partial(F.softmax, dim=0), ((1024, 64),)),
    Operation("softmax-backward", gradient(partial(F.softmax, dim=-1)), (ROWS, ROWS)),
    Operation("log-softmax", partial(F.log_softmax, dim=-1), (ROWS,)),
    Operation("logsumexp", partial(torch.logsumexp, dim=-1), (ROWS,)),
    Operation("layer-norm", layer_norm, (ROWS, (2048,), (2048,))),
    Operation("layer-norm-backward", gradient(layer_norm), (ROWS, (2048,), (2048,), ROWS)),
    Operation("rms-norm", lambda x, gain: F.rms_norm(x, (2048,), gain, 1e-6), (ROWS, (2048,))),
    Operation("group-norm", lambda x, *affine: F.group_norm(x, 8, *affine), (IMAGE, *CHANNELS)),
    Operation("group-norm-plain", lambda x: F.group_norm(x, 8), (IMAGE,)),
    Operation("batch-norm", batch_norm, (IMAGE, *CHANNELS)),
    Operation("instance-norm", F.instance_norm, (IMAGE,)),
    Operation("normalize", F.normalize, (ROWS,)),
    Operation("cosine-similarity", F.cosine_similarity, (ROWS, ROWS)),
    Operation("cross-entropy", F.cross_entropy, ((128, 1000), labels(128, 1000))),
    Operation(
        "cross-entropy-rows",
        partial(F.cross_entropy, reduction="none"),
        ((128, 1000), labels(128, 1000)),
    ),
    Operation("mse-loss", F.mse_loss, (VECTOR, VECTOR)),
    Operation("l1-loss", F.l1_loss, (VECTOR, VECTOR)),
    Operation("huber-loss", F.huber_loss, ((4096,), (4096,))),
    Operation("bce-with-logits", F.binary_cross_entropy_with_logits, (VECTOR, uniform(65536))),
    Operation("cumsum", partial(torch.cumsum, dim=-1), (ROWS,), TYPES[:1]),
    Operation("cumsum-columns", partial(torch.cumsum, dim=0), (uniform(1024, 64),), TYPES[:1]),
    Operation(
        "cumprod", partial(torch.cumprod, dim=-1), (uniform(64, 256, low=0.8, high=1.2),), TYPES[:1]
    ),
    Operation("logcumsumexp", partial(torch.logcumsumexp, dim=-1), ((64, 256),), TYPES[:1]),
    Operation("cummax", lambda x: torch.cummax(x, -1).values, ((64, 256),)),
    Operation("sum", torch.sum, (VECTOR,)),
    Operation("sum-rows", partial(torch.sum, dim=1), (uniform(*ROWS),)),
    Operation("sum-columns", partial(torch.sum, dim=0), ((2048, 64),)),
    Operation("mean", partial(torch.mean, dim=(0, 2, 3)), (IMAGE,)),
    Operation("var-mean", partial(torch.var_mean, dim=1), (ROWS,)),
    Operation("std", partial(torch.std, dim=1), (uniform(*ROWS, low=10, high=11),)),
    Operation("vector-norm", partial(torch.linalg.vector_norm, dim=1), (ROWS,)),
    Operation("max-and-index", lambda x: tuple(torch.max(x, 1)), (ROWS,)),
    Operation("sort", lambda x: torch.sort(x).values, ((64, 256),)),
    Operation("index-add", index_add, ((2048, 32), labels(2048, 32)), TYPES[:1]),
    Operation("avg-pool", partial(F.avg_pool2d, kernel_size=3), (IMAGE,)),
    Operation("max-pool", partial(F.max_pool2d, kernel_size=3), (IMAGE,)),
    Operation(
        "bilinear", partial(F.interpolate, scale_factor=2, mode="bilinear"), ((2, 8, 24, 24),)
    ),
    Operation("fft", torch.fft.fft, ((32, 1024),), TYPES[:1]),
    Operation("rfft-odd", torch.fft.rfft, ((32, 1009),), TYPES[:1]),
    Operation("fft2", torch.fft.fft2, ((4, 64, 64),), TYPES[:1]),
    Operation("gelu", F.gelu, (uniform(65536, low=-8, high=8),)),
    Operation("gelu-tanh", partial(F.gelu, approximate="tanh"), (uniform(65536, low=-8, high=8),)),
    Operation("silu", F.silu, (VECTOR,)),
    Operation("mish", F.mish, (VECTOR,)),
    Operation("softplus", F.softplus, (uniform(65536, low=-30, high=30),)),
    Operation("glu", F.glu, (ROWS,)),
    Operation("pow", torch.pow, (uniform(65536, low=0.1, high=4), VECTOR)),
    Operation("addcmul", torch.addcmul, (VECTOR,) * 3),
    Operation("matmul-tf32", torch.matmul, MATRICES, TYPES[:1], "tf32"),
    Operation("matmul-split", torch.matmul, ((16, 4096), (4096, 16)), NARROW),
    # These really work in less precision, and say so.
    Operation("cumsum-narrow", partial(torch.cumsum, dim=-1), ((64, 256),), NARROW, "accumulate"),
    Operation("index-add-narrow", index_add, ((2048, 32), labels(2048, 32)), NARROW, "accumulate"),
    Operation(
        "prod", partial(torch.prod, dim=1), (uniform(256, 32, low=0.5, high=1.5),), cuda_only=True
    ),
    Operation(
        "fft-narrow",
        lambda x: torch.view_as_real(torch.fft.rfft(x)),
        ((32, 256),),
        ("float16",),
        "both",
        cuda_only=True,
    ),
]


def runs(device):
    """Each operation in each of its types that `device` has."""
    usable = [op for op in OPERATIONS if device == "cuda" or not op.cuda_only]
    return [(operation, type_name) for operation in usable for type_name in operation.types]


@contextmanager
def _tf32(is_on):
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, is_on
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def _strategy(declares, type_name):
    is_narrow = declares in ("accumulate", "both")
    return Auto(type_name if declares == "both" else None, type_name if is_narrow else None)


def check(operation, type_name, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = []
    for spec in operation.inputs:
        tensor = spec(generator) if callable(spec) else torch.randn(spec, generator=generator)
        dtype = getattr(torch, type_name) if tensor.is_floating_point() else tensor.dtype
        inputs.append(tensor.to(device, dtype))
    strategy = _strategy(operation.declares, type_name)
    with _tf32(operation.declares == "tf32"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ComplexHalf")
        return refcheck.check(operation.function, operation.function, inputs, strategy=strategy)
