"""`refcheck compare`."""

import json
from pathlib import Path

import numpy as np
import pytest

from refcheck.cli import main
from tests.support import normal

ARRAY = 100 * normal(2, 3)


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("ref.npy", ARRAY)

    def compare(arguments, status):
        assert main(["compare", *arguments.split()]) == status
        printed = capsys.readouterr()
        if status == 2:
            assert (printed.out, printed.err.count("\n")) == ("", 1)
        return " ".join((printed.out + printed.err).split())

    return compare


def test_verdicts_and_tolerances(compare):
    np.save("out.npy", ARRAY * np.float32(1.001))
    assert compare("out.npy ref.npy", 1).startswith("FAILED")
    assert compare("out.npy ref.npy --rtol 2e-3", 0).startswith("PASSED")
    compare("out.npy ref.npy --atol 1", 0)
    compare("out.npy ref.npy --atol 1e-3", 1)
    assert "compared with itself" in compare("ref.npy ref.npy", 0)


def test_nan_fails_unless_allowed(compare):
    Path("a.txt").write_text("1.5 nan")
    Path("b.txt").write_text("1.5 -nan(ind)")
    compare("a.txt b.txt", 1)
    compare("a.txt b.txt --equal-nan", 0)


def test_raw_takes_after_its_partner(compare):
    ARRAY.tofile("out.bin")
    np.save("foreign.npy", ARRAY.astype(">f4"))
    assert "out.bin is read as float32, like ref.npy" in compare("out.bin ref.npy", 0)
    compare("ref.npy out.bin", 0)
    compare("out.bin foreign.npy", 0)
    assert "such as --dtype float32" in compare("out.bin out.bin", 2)
    compare("out.bin out.bin --dtype f32 --shape 3x2", 0)


def test_dtype_is_for_the_file_without_one(compare):
    ARRAY.astype("float16").tofile("out.bin")
    assert "holds 12 bytes, but ref.npy is float32 of shape 2x3, which needs 24" in compare(
        "out.bin ref.npy", 2
    )
    compare("out.bin ref.npy --dtype float16", 0)
    compare("out.bin ref.npy --dtype float16 --atol 0", 1)


def test_dtype_leaves_stored_values_alone(compare):
    np.save("out.npy", ARRAY.astype("bfloat16").astype("float32"))
    compare("out.npy ref.npy", 1)
    compare("out.npy ref.npy --dtype bfloat16", 0)
    assert "--dtype bfloat16 would change [0, 0]" in compare("ref.npy out.npy --dtype bfloat16", 2)


def test_shapes(compare):
    np.save("turned.npy", ARRAY.reshape(3, 2))
    np.savetxt("turned.txt", ARRAY.reshape(3, 2))
    np.savetxt("column.txt", ARRAY.ravel())
    np.save("deep.npy", ARRAY.reshape(3, 1, 2))
    compare("turned.npy ref.npy", 1)
    compare("turned.txt ref.npy", 1)
    compare("turned.txt ref.npy --shape 2x3", 0)
    compare("turned.txt deep.npy", 0)
    compare("column.txt ref.npy", 0)
    compare("turned.txt column.txt", 0)
    assert "holds 6 values, but --shape 2x4 needs 8" in compare("column.txt ref.npy --shape 2x4", 2)


@pytest.mark.parametrize("form", ["%g", "%f", "%e", "%.9g", "%.18e"])
def test_text_gets_room_for_its_digits(compare, form):
    values = normal(1000) * np.logspace(-8, 8, 1000, dtype="float32")
    np.save("ref.npy", values)
    np.savetxt("out.txt", values, form)
    np.savetxt("wrong.txt", values * 1.00002, form)
    compare("out.txt ref.npy", 0)
    compare("ref.npy out.txt", 0)
    compare("wrong.txt ref.npy", 1)


def test_short_numbers_earn_advice_and_no_pass(compare):
    np.savetxt("out.txt", ARRAY, "%.2f")
    np.savetxt("wrong.txt", ARRAY + 1, "%.2f")
    advice = compare("out.txt ref.npy", 1).partition("as %.9g does, or give ")[2]
    compare("out.txt ref.npy " + " ".join(advice.split()[:4]), 0)
    assert "last digit" not in compare("wrong.txt ref.npy", 1)


def test_text_takes_its_partners_kind_of_number(compare):
    np.save("floats.npy", np.array([1, 2], "float32"))
    np.save("large.npy", np.array([2**53 + 1, 2]))
    Path("whole.txt").write_text("1 2")
    Path("large.txt").write_text("9007199254740993.0 2e0")
    Path("near.txt").write_text("9007199254740992 2")
    compare("whole.txt floats.npy", 0)
    compare("large.txt large.npy", 0)
    compare("near.txt large.npy", 1)
    compare("near.txt large.txt", 1)


def test_the_report_tells_what_was_left_out(compare):
    np.savetxt("out.csv", np.c_[0:2, ARRAY], "%.9g", ",", header="index,x,y,z", comments="")
    assert "give --shape 2x3 to leave out the index column" in compare("out.csv ref.npy", 2)
    printed = compare("out.csv ref.npy --shape 2x3", 0)
    assert "has a heading on line 1" in printed
    assert "is read without its index column" in printed


def test_columns_in_another_order(compare):
    Path("a.csv").write_text("x,y\n1.5,2.5\n")
    Path("b.csv").write_text("y,x\n1.5,2.5\n")
    assert "columns 'x, y', but b.csv has 'y, x'" in compare("a.csv b.csv", 2)


def test_an_empty_file_never_passes(compare):
    Path("out.bin").touch()
    assert "is empty" in compare("out.bin out.bin --dtype float32", 2)
    assert "holds 0 bytes, but ref.npy" in compare("out.bin ref.npy", 2)


def test_named_arrays_are_matched_by_name(compare):
    np.savez("a.npz", x=ARRAY, y=-ARRAY)
    np.savez("b.npz", y=-ARRAY, x=ARRAY)
    np.savez("swapped.npz", y=ARRAY, x=-ARRAY)
    np.savez("one.npz", x=ARRAY)
    np.savez("labelled.npz", z=ARRAY, title="run 3")
    compare("a.npz b.npz", 0)
    compare("a.npz swapped.npz", 1)
    assert "a.npz has 1 array that one.npz lacks: 'y'" in compare("one.npz a.npz", 1)
    compare("a.npz one.npz", 1)
    compare("one.npz labelled.npz", 1)
    compare("ref.npy one.npz", 0)
    compare("labelled.npz:z a.npz:x", 0)
    assert "pick one, as in a.npz:x" in compare("ref.npy a.npz", 2)
    assert "no array named 'z', only 'x', 'y'" in compare("ref.npy a.npz:z", 2)


def test_mapped_and_unaligned_arrays(compare):
    large = normal(300_000)
    np.savez("a.npz", x=large)
    large[-1] += 1
    large.tofile("out.bin")
    assert "299999" in compare("out.bin a.npz", 1).replace(",", "")


def test_json_and_html(compare):
    np.save("out.npy", -ARRAY)
    compare("out.npy ref.npy --json r.json --html r.html", 1)
    assert json.loads(Path("r.json").read_text())["passed"] is False
    assert "FAILED" in Path("r.html").read_text(encoding="utf-8").upper()


@pytest.mark.parametrize(
    "options",
    [
        *("--dtype nonsense", "--dtype float", "--shape 2x", "--shape 2x-3", "--rtol -1"),
        *("--atol nan", "--rtol much", "--json ref.npy", "--html missing/r.html", "third"),
    ],
)
def test_bad_usage(compare, options):
    assert options.split()[0] in compare(f"ref.npy ref.npy {options}", 2)


def test_the_deepest_nesting(compare):
    for depth, status in ((64, 1), (100_000, 2)):
        for value in "12":
            Path(f"{value}.json").write_text("[" * depth + value + "]" * depth)
        printed = compare("1.json 2.json", status)
    assert "nested more than 64 deep" in printed and len(printed) < 200
