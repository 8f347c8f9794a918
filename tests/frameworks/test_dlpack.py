"""Arrays of any library, through both forms of DLPack."""

from types import SimpleNamespace

import numpy as np
import pytest

from refcheck import Exact, UsageError, compare
from refcheck.arrays import dlpack
from tests.support import OnlyDLPack, normal

versioned = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy 2.0 has no versioned DLPack"
)


@versioned
def test_a_read_only_array_is_read_in_place():
    x = np.broadcast_to(normal(8)[::-2], (3, 4))
    assert dlpack.view_of_dlpack(OnlyDLPack(x), "x").address == x.ctypes.data
    assert compare(OnlyDLPack(x), x.copy(), Exact())
    assert not compare(OnlyDLPack(x), -x, Exact())


def test_a_producer_that_knows_no_version():
    x = normal(3, 4).T
    assert compare(SimpleNamespace(__dlpack__=lambda stream=None: x.__dlpack__()), x, Exact())


def test_a_producer_that_returns_no_capsule():
    with pytest.raises(UsageError, match="returned no unused DLPack capsule"):
        compare(SimpleNamespace(__dlpack__=lambda **_: None), [1.0])


def relabelled(array, major=1, flags=0, **fields):
    """What a producer of other versions or types would export."""
    capsule = array.__dlpack__(max_version=(1, 0))
    address = dlpack._pointer_of(capsule, b"dltensor_versioned")
    managed = dlpack._VersionedTensor.from_address(address)
    managed.major, managed.flags = major, flags
    for name, value in fields.items():
        setattr(managed.tensor, name, value)
    return SimpleNamespace(__dlpack__=lambda **_: capsule)


@versioned
def test_float4_is_read_in_pairs_or_padded():
    codes = np.array([1, 7], np.uint8)
    assert compare(relabelled(codes, code=17, bits=4, lanes=2), [0.5, 0, 6, 0], Exact())
    assert compare(relabelled(codes, flags=4, code=17, bits=4), [0.5, 6], Exact())


@versioned
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"major": 2}, "speaks DLPack 2"),
        ({"code": 17, "bits": 4}, "packed or unknown type"),
        ({"code": 99}, "packed or unknown type"),
        ({"device_type": 4}, "neither the CPU nor a CUDA device"),
    ],
)
def test_what_cannot_be_read_is_named(fields, message):
    with pytest.raises(UsageError, match=message):
        compare(relabelled(np.ones(2, np.uint8), **fields), [1, 1])
