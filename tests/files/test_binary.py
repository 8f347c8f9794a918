""".npy, .npz, .safetensors and raw files."""

import contextlib
import io
import json
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from refcheck import UsageError
from refcheck.arrays.files import load
from tests.support import run_script

ARRAY = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same(loaded, array):
    assert (loaded.dtype, loaded.shape) == (array.dtype, array.shape)
    assert loaded.tobytes() == array.tobytes()
    assert not loaded.flags.writeable


def npy_header(shape):
    file = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()


def write_safetensors(header, data):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    Path("a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    return "a.safetensors"


def entry(dtype, shape, *span):
    return {"dtype": dtype, "shape": shape, "data_offsets": span}


@pytest.mark.parametrize(
    "array",
    [
        *(ARRAY.astype(name) for name in ("?", "i1", ">u8", "f2", ">f4", ">c16")),
        *(ARRAY.astype(name) for name in ("bfloat16", "float8_e5m2")),
        *(np.asfortranarray(ARRAY), np.array(2.5), np.zeros((0, 3))),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_what_numpy_saves(array):
    np.save("a.npy", array)
    np.savez("a.npz", x=array)
    np.savez_compressed("b.npz", x=array)
    for loaded in (load("a.npy"), load("a.npz")["x"], load(Path("b.npz"))["x"]):
        assert_same(loaded, array)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_is_known_by_its_start(version):
    with open("a.bin", "wb") as file:
        np.lib.format.write_array(file, ARRAY, version)
    assert_same(load("a.bin"), ARRAY)


def test_bfloat16_in_foreign_byte_order():
    bits = ARRAY.astype("bfloat16").view("u2").astype(">u2")
    Path("a.npy").write_bytes(npy_header((2, 3)).replace(b"<f4", b">V2") + bits.tobytes())
    assert_same(load("a.npy"), ARRAY.astype("bfloat16"))


def test_void_bytes_need_their_type():
    narrow = ARRAY.astype("float8_e4m3fn")
    np.save("a.npy", narrow)
    np.savez("a.npz", narrow=narrow, wide=ARRAY + 0.1)
    assert_same(load("a.npy", "float8_e4m3fn"), narrow)
    assert [a.dtype for a in load("a.npz", narrow.dtype).values()] == [narrow.dtype, ARRAY.dtype]
    with pytest.raises(UsageError, match="1-byte values of no stated type"):
        load("a.npy")
    with pytest.raises(UsageError, match="1-byte values, but float16 has 2 bytes"):
        load("a.npy", "float16")


@pytest.mark.parametrize(
    ("value", "stored", "asked"),
    [
        *((0.1, "f4", "f2"), (0.5, "f4", "i4"), (np.nan, "f4", "i4"), (1e9, "f4", "f2")),
        *((2**53 + 1, "i8", "f8"), (-1, "i4", "u4"), (2**63, "u8", "i8"), (2, "i4", "?")),
        *((1j, "c8", "f4"), (0x3F80, "u2", "bfloat16"), (1e9, "bfloat16", "f2")),
    ],
)
def test_dtype_never_changes_a_stored_value(value, stored, asked):
    np.save("a.npy", np.array([value], stored))
    with pytest.raises(UsageError, match="leave that out"):
        load("a.npy", asked)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "complex64"])
def test_dtype_converts_what_it_holds_exactly(dtype):
    np.save("a.npy", np.array([1.5, np.nan, -np.inf], "float32"))
    loaded = load("a.npy", dtype)
    assert loaded.dtype == dtype
    np.testing.assert_array_equal(loaded.astype(complex), [1.5, np.nan, -np.inf])


@pytest.mark.parametrize("name", ["a.bin", "a.raw", "a.dat", "a"])
@pytest.mark.parametrize("dtype", ["float32", ">i2", "bfloat16", "float16", "uint8"])
def test_raw(name, dtype):
    ARRAY.astype(dtype).tofile(name)
    assert_same(load(name, dtype, (2, 3)), ARRAY.astype(dtype))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "raw binary, which states no type"),
        (("float32", (2, 4)), r"holds 24 bytes \(6 float32\), but shape=\(2, 4\) needs 32 \(8"),
        (("float32", (10**20,)), "holds 24 bytes"),
        (("complex128",), "24 bytes, which is no multiple of the 16"),
        (("bool",), "which is no bool"),
        (("int4",), "if its values are packed"),
        (("float",), "two meanings"),
        (("object",), "not a type of number"),
        (("float32", (-2, -3)), "is no shape"),
        (("float32", (2.0, 3)), "is no shape"),
    ],
)
def test_raw_refusals(options, message):
    ARRAY.tofile("a.bin")
    with pytest.raises(UsageError, match=message):
        load("a.bin", *options)


def test_text_or_binary():
    for name in ("a.out", "a.bin", "a.raw"):
        Path(name).write_bytes(b"1 2\n")
    Path("b.dat").write_bytes(b"1234")
    assert load("a.out", "uint8").tolist() == [1, 2]
    assert load("a.raw", "uint8").tobytes() == b"1 2\n"
    for name in ("a.bin", "b.dat"):
        with pytest.raises(UsageError, match="could be text or raw binary"):
            load(name, "uint8")


@pytest.mark.parametrize("path", ["missing.npy", ".", None, "a\0"])
def test_what_is_no_file(path):
    with pytest.raises(UsageError, match=r"cannot be read|names no file"):
        load(path)


class Planted:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_nothing_is_unpickled():
    objects = np.array([Planted()])
    np.save("a.npy", objects)
    np.savez("a.npz", x=objects)
    Path("a.pkl").write_bytes(pickle.dumps(Planted()))
    with zipfile.ZipFile("model", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(Planted()))
    for name in ("a.npy", "a.npz", "a.pkl", "model"):
        with pytest.raises(UsageError, match=r"pickle.* never loaded"):
            load(name)
    assert not Path("unpickled").exists()


@contextlib.contextmanager
def allocating_little():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_large_files_are_mapped():
    array = np.arange(1 << 20, dtype="float32")
    np.save("a.npy", array)
    array.tofile("a.bin")
    save_file({"x": array}, "a.safetensors")
    with allocating_little():
        loaded = [load("a.npy"), load("a.bin", "float32"), load("a.safetensors")["x"]]
    for mapped in loaded:
        assert isinstance(mapped, np.memmap)
        assert_same(mapped, array)


@pytest.mark.parametrize("count", [5, 7, 10**9, 10**30])
def test_a_header_must_agree_with_the_size(count):
    Path("a.npy").write_bytes(npy_header((count,)) + ARRAY.tobytes())
    with zipfile.ZipFile("a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("a.npy")
    write_safetensors({"x": entry("F32", [count], 0, 4 * count)}, ARRAY.tobytes())
    for name in ("a.npy", "a.npz"):
        with allocating_little(), pytest.raises(UsageError, match=f"24 bytes.*{4 * count:,};"):
            load(name)
    with allocating_little(), pytest.raises(UsageError, match="is cut short, damaged"):
        load("a.safetensors")


def test_the_checksum_of_a_large_member_is_checked():
    np.savez("a.npz", x=np.zeros(1 << 20, "float32"))
    content = bytearray(Path("a.npz").read_bytes())
    content[1 << 21] = 1
    Path("a.npz").write_bytes(content)
    with pytest.raises(UsageError, match=r"a.npz\['x'\] .*CRC"):
        load("a.npz")


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", ">f4"])
def test_large_files_keep_their_type_and_order(dtype):
    array = np.tile(ARRAY, (600, 300)).astype(dtype).T
    np.save("a.npy", array)
    np.savez("a.npz", x=array)
    assert_same(load("a.npy"), array)
    assert_same(load("a.npz")["x"], array)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "b.npz", "a.safetensors"])
def test_damage_is_a_usage_error(name):
    np.save("a.npy", ARRAY)
    np.savez("a.npz", x=ARRAY)
    np.savez_compressed("b.npz", x=ARRAY)
    write_safetensors({"x": entry("F32", [2, 3], 0, 24)}, ARRAY.tobytes())
    path = Path(name)
    whole = path.read_bytes()
    for at in range(0, len(whole), 3):
        path.write_bytes(whole[:at])
        with pytest.raises(UsageError):
            load(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x5D]) + whole[at + 1 :])
        with contextlib.suppress(UsageError):
            load(path)


@pytest.mark.parametrize("padding", [0, 1 << 20], ids=["in memory", "mapped"])
def test_what_safetensors_saves(padding):
    names = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]
    names += ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
    arrays = {name: ARRAY.astype(name) for name in names}
    arrays |= {
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 2)),
        "padding": np.ones(padding, "u1"),
    }
    save_file(arrays, "model", metadata={"format": "np"})
    loaded = load("model")
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        assert_same(loaded[name], array)


@pytest.mark.parametrize(
    ("code", "data", "values"),
    [
        ("F4", b"\x21\xf7", [0.5, 1, 6, -6]),
        ("F6_E2M3", (8 | 16 << 6 | 31 << 12 | 63 << 18).to_bytes(3, "little"), [1, 2, 7.5, -7.5]),
        ("F6_E3M2", (12 | 16 << 6 | 31 << 12 | 63 << 18).to_bytes(3, "little"), [1, 2, 28, -28]),
        ("F8_E8M0", b"\x7f\x80", [1, 2]),
        ("F8_E4M3FNUZ", b"\x40\x7f", [1, 240]),
        ("F8_E5M2FNUZ", b"\x40\x7f", [1, 57344]),
    ],
)
@pytest.mark.parametrize("copies", [1, 1 << 19], ids=["in memory", "mapped"])
def test_the_narrowest_safetensors_types(code, data, values, copies):
    data, values = data * copies, values * copies
    loaded = load(write_safetensors({"x": entry(code, [len(values)], 0, len(data))}, data))["x"]
    assert loaded.dtype.type.__module__ == ml_dtypes.__name__
    assert loaded.astype(float).tolist() == values


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (
            {"x": entry("U8", [3], 0, 3), "y": entry("U8", [2], 2, 4)},
            "invalid offset for tensor `y`",
        ),
        ({"x": entry("U8", [3], 1, 4)}, "invalid offset for tensor `x`"),
        ({"x": entry("F32", [2], 0, 4)}, "invalid shape"),
        ({"x": entry("F4", [7], 0, 4)}, "byte boundary"),
        ({"x": entry("Q4", [8], 0, 4)}, "unknown variant `Q4`"),
        ({"x": entry("U8", [-2, -2], 0, 4)}, "invalid JSON in header"),
        ({"x": 3}, "invalid JSON in header"),
        ("[]", "invalid JSON in header"),
    ],
)
def test_safetensors_refusals(header, message):
    with pytest.raises(UsageError, match=message):
        load(write_safetensors(header, bytes(4)))


def test_loading_imports_no_heavy_library():
    np.save("a.npy", ARRAY)
    script = """
        import sys
        from refcheck.arrays.files import load
        load("a.npy")
        heavy = {"numba", "ml_dtypes", "torch", "safetensors", "charset_normalizer"}
        print(sorted(heavy & set(sys.modules)))
    """
    assert run_script(script) == "[]\n"
