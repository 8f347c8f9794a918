"""Text as programs print it and spreadsheets save it."""

import time
import timeit

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refcheck import UsageError
from refcheck.arrays.files import load

TABLE = [[1.5, -2.0, 3.25], [4.0, 5.5, 6000.0]]
PLAIN = "1.5 -2 3.25\n4 5.5 6e3\n"
CSV = "1.5,-2,3.25\n4,5.5,6e3\n"
INF, NAN = float("inf"), float("nan")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "out.txt"

    def read(text, *options, **named):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(path, *options, **named)

    return read


@pytest.mark.parametrize(
    "text",
    [
        *(
            PLAIN.replace(" ", gap)
            for gap in (" ", "   ", "\t", "\t\t", ",", ", ", ";", "|", ",\t")
        ),
        *(PLAIN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", " \n\n", ";\n", "\t\n")),
        PLAIN.rstrip(),
        PLAIN + "\x1a",
        PLAIN.replace("-", "\u2212"),
        CSV.replace("\n", ",\n"),
        CSV.replace("\n", ",", 1).replace(",4", ",\n4"),
        "1.5,-2,3.25\n,,\n4,5.5,6e3\n,,\n",
        ",1.5,-2,3.25\n,4,5.5,6e3\n",
        '"1.5","-2","3.25"\n"4","5.5","6e3"\n',
        "x,y,z\n" + CSV,
        "x,y,z\nm,-,s\n" + CSV,
        f"```csv\n{CSV}```\n",
        PLAIN.replace("1.5", "\uff11\uff0e\uff15"),
        "col 1,col 2,col 3\n" + CSV,
        '"time, s",y1,y2\n' + CSV,
        "sep=;\n" + CSV.replace(",", ";"),
        "Results of run 3,,\n2026-01-02 10:30\n\nx,y,z\n" + CSV,
        "Matrix C (2 x 3):\n" + PLAIN,
        "2x3 result\n=====\n" + PLAIN + "-----\n",
        "| x | y | z |\n|---|---|---|\n| 1.5 | -2 | 3.25 |\n| 4 | 5.5 | 6e3 |\n",
        "# 9 9 9\n% 9\n1.5 -2 3.25 # 9\n! 9\n/* 9\n9 */4 5.5 6e3 // 9\n",
        "\x1b[32m1.5\x1b[0m -2 3.25\n4 5.5 6e3\n",
        "[[1.5, -2, 3.25], [4, 5.5, 6e3]]",
        "[1.5, -2, 3.25]\n[4, 5.5, 6e3]\n",
        "(1.5, -2, 3.25)\n(4, 5.5, 6e3)\n",
        "[[ 1.5 -2.\n 3.25]\n [ 4. 5.5\n 6000. ]]\n",
        "C = [1.5 -2 3.25; 4 5.5 6e3];\n",
        "[1.5 -2 3.25\n 4 5.5 6e3]\n",
        "float c[2][3] = {\n {1.5f, -2.f, 3.25f},\n {4.0f, 5.5f, 6e3f},\n};\n",
        "tensor([[1.5, -2, 3.25],\n [4, 5.5, 6e3]], device='cuda:0',\n dtype=torch.float16)\n",
        *(PLAIN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")),
        ("\ufeff" + PLAIN).encode("utf-16-be"),
        ("Dur\u00e9e\n" + PLAIN).encode("cp1252"),
        ("\u7d50\u679c\u3001\n" + PLAIN).encode("cp932"),
        "# from out/*\nResults of out/*.bin\n" + PLAIN,
    ],
    ids=repr,
)
def test_one_table_in_many_forms(read, text):
    assert read(text).tolist() == TABLE


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("150 +150. 1.5e2 1.5E+002 .15e3 1.5D+02 1.5d2 1.5Q2 0.15+003 0x1.2cp+7 150.f 150L", 150),
        ("0.1-100", 1e-101),
        ("inf INF +Infinity 1.#INF 1.#INF00 1.#INF00e+000 1.#J \u221e", INF),
        ("-inf -Infinity -1.#INF00", -INF),
        ("nan -nan NaN NaNQ nan(0x7ff) -nan(ind) nan(snan) -1.#IND00 1.#QNAN0 1.#SNAN", NAN),
        ("#NUM! #DIV/0! #N/A #VALUE!", NAN),
    ],
)
def test_spellings(read, words, value):
    for word in words.split():
        for text in (f"{word}\n0.5\n", f"{word} 0.5", f"{word},0.5", f"[{word}, 0.5]"):
            np.testing.assert_array_equal(read(text), [value, 0.5], err_msg=text)


@pytest.mark.parametrize(
    ("text", "dtype", "values", "found"),
    [
        (f"{2**53 + 1} {-(2**63)}", None, [2**53 + 1, -(2**63)], "int64"),
        (f"{2**64 - 1} 0", None, [2**64 - 1, 0], "uint64"),
        ("9.007199254740993e15 2.0", "int64", [2**53 + 1, 2], "int64"),
        (f"{2**53 + 1} 0.5", "float64", [2**53, 0.5], "float64"),
        ("0xff 007", "uint8", [255, 7], "uint8"),
        ("true False 1", "bool", [True, False, True], "bool"),
        ("1.01 3", "bfloat16", [1.0078125, 3], "bfloat16"),
        ("2*0.5, 1.5", None, [0.5, 0.5, 1.5], "float64"),
        ("(1,-2) ( 3.5 , 4D0 )", "complex64", [1 - 2j, 3.5 + 4j], "complex64"),
        (" (1e+0-2e-1j)  (3+4j)", None, [1 - 0.2j, 3 + 4j], "complex128"),
        ("1,2\n3,4\n", None, [[1, 2], [3, 4]], "int64"),
        ("0 1 2\n3 4 5\n", None, [[0, 1, 2], [3, 4, 5]], "int64"),
    ],
)
def test_types(read, text, dtype, values, found):
    array = read(text, dtype)
    assert (array.tolist(), array.dtype.name) == (values, found)


def test_a_title_and_an_empty_row_over_one_column(read):
    assert read('Results\n""\ny\n1.5\n2.5\n').tolist() == [1.5, 2.5]


def test_negative_zero_keeps_its_sign(read):
    assert np.signbit(read("-0 1")).tolist() == [True, False]


@pytest.mark.parametrize("shape", [(100,), (1, 3), (3, 1), (2, 3, 4), (2, 1, 2, 50)])
@pytest.mark.parametrize("printed", [str, repr, lambda array: str(array.tolist())])
def test_brackets_give_the_shape(read, shape, printed):
    array = (np.arange(np.prod(shape), dtype="float32") / 4).reshape(shape)
    loaded = read(printed(array))
    assert (loaded.shape, loaded.tolist()) == (shape, array.tolist())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("x,y\n# none\n", "holds no numbers"),
        ("1 2\n3 oops\n", "line 2: 'oops' is not a number"),
        ("1 oops\n3 4\n", "line 1: 'oops' is not a number"),
        ("oops 2.5\n3 4\n", "line 1: 'oops' is not a number"),
        ("1.5 oops\n3 4 5\n", "line 1: 'oops' is not a number"),
        ("1.2.3\n4\n", "line 1: '1.2.3' is not a number"),
        ("N/A\n4\n", "line 1: 'N/A' is not a number"),
        ("result: 1 2\n3 4\n", "line 1: 'result:' is not a number"),
        ("1 2\nDone\n", "line 2: 'Done' is not a number"),
        ("x,note\n1,ok\n2,ok\n", "line 2: 'ok' is not a number; remove a column of text"),
        ("1 2\n5% 3\n", "line 2: '5%' is not a number"),
        ("1 2\n3 4\n5\n6 7\n", "line 3: '5' has 1 value, but line 1 has 2"),
        ("2 3\n1 2 3\n4 5 6\n", "line 1: '2 3' has 2 values, .* start the line with #"),
        ("1,2,3\n4,,6\n", "line 2: column 2 is empty"),
        ("1\t\t3\n4\t5\t\n", "line 1: column 2 is empty"),
        ("x,y,z\n1,2,\n4,5,\n", "line 2: the column 'z' is empty"),
        ('1\n""\n2\n', "line 2: column 1 is empty"),
        ('x\n""\n2\n', "line 2: column 1 is empty"),
        ("[|]", "holds no numbers"),
        ("[[null, 2]]", "line 1: 'null' is not a number; write nan"),
        ("1\n(2.5)\n", "line 2: .* write the minus first"),
        ("1,2,3\n4,5,\n", "line 2: column 3 is empty"),
        ("1,5;2,5\n", "line 1: the comma in '1,5' could be a decimal comma"),
        ("1,5 2,5\n", "line 1: the comma in '1,5' could be a decimal comma"),
        ('"1,5","2,5"\n', "line 1: the comma in '1,5' could be a decimal comma"),
        ("1,5\n2,05\n", "line 2: '2,05' may have a decimal comma.*shape=\\(2, 2\\)"),
        ("x\n1,5\n2,5\n", "line 2: '1,5' may have a decimal comma"),
        ("1,234.5\n2,345.5\n", "line 1: '1,234.5' may have .* thousands separator"),
        ("1'234.5\n", "line 1: .* thousands separator"),
        ("1 234.5;2\n", "line 1: '1 234.5' seems to have a thousands separator"),
        ("1\u00a0234.5\n", "line 1: .* thousands separator"),
        ("1_000\n", "line 1: '1_000' seems to have a thousands separator"),
        ("0,1\n.5,.5\n.5,.5\n", r"line 1: '0,1' may be a header.*\(2, 2\).*\(3, 2\)"),
        ("2 2\n.5 .5\n.5 .5\n", "line 1: '2 2' may be a header"),
        ("0 .5\n1 .5\n2 .5\n", r"line 1: the first column counts 0, 1, 2.*shape=\(3,\)"),
        (",a\n0,7\n1,8\n", "line 2: the first column counts 0, 1"),
        (",0,1\n0,7,8\n1,9,9\n", "line 1: ',0,1' seems to be a header over an index column"),
        ("(1,2) (3,4)\n", "line 1: '\\(1,2\\)' could be a complex number or a row"),
        ("[1 2 ... 9]", "line 1: '...' stands for values left out"),
        ("[[1 2]\n ...\n [3 4]]", "line 2: '...' stands for values left out"),
        ("[[1, 2],\n [3, 4", "line 2: '\\[' is never closed"),
        ("[[1, 2],\n [3]]", "line 2: '3' has 1 value"),
        ("[[[1], [2]],\n [[3]]]", "line 2: this bracket holds 1"),
        ("[1, 2] 3", "line 1: '3' is outside the brackets"),
        ("1 2\n3 *****\n", "line 2: .* too wide for its Fortran format"),
        ("1 2\n1.50-2.50\n", "line 2: '1.50-2.50' seems to be numbers run together"),
        ("1\n-1.#J\n", "line 2: '-1.#J' could be -inf or NaN"),
        (f"0.5\n{2**53 + 1}\n", f"line 2: '{2**53 + 1}' and the other values fit no one type"),
        ("1\n1e999\n", "line 2: '1e999' is too large"),
        ("1\n2\0\0", "line 2: the byte 0x00 is not text"),
        (PLAIN.encode("utf-16-le"), "line 1: the byte 0x00 is not text; save the file as UTF-8"),
        ("1 2\n/* 3 4\n5 6\n", r"line 2: '/\*' is never closed"),
        ("[" * 65 + "1" + "]" * 65, "line 1: brackets are nested more than 64 deep"),
    ],
)
def test_what_is_garbled_or_ambiguous_is_named(read, text, message):
    with pytest.raises(UsageError, match=f"out.txt,? {message}"):
        read(text)


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        *(("1.5", "int32"), ("nan", "int32"), ("256", "uint8"), ("-1", "uint64"), ("2", "bool")),
        *(("1e999999999", "int64"), ("8", "int4"), ("70000", "float16"), ("1+2j", "float32")),
        *(("500", "float8_e4m3fn"), ("9", "float4_e2m1fn"), ("0x3f800000", "float32")),
    ],
)
def test_a_value_must_fit_the_type(read, text, dtype):
    with pytest.raises(UsageError, match="line 2: '"):
        read(f"1\n{text}\n", dtype)


@pytest.mark.parametrize(
    ("text", "shape", "values"),
    [
        ("0 .5\n1 .25\n2 .5\n", 3, [0.5, 0.25, 0.5]),
        ("0 .5\n1 .25\n2 .5\n", (3, 2), [[0, 0.5], [1, 0.25], [2, 0.5]]),
        ("0,1\n.5,.25\n", 2, [0.5, 0.25]),
        (",0,1\n0,7,8\n1,9,6\n", (2, 2), [[7, 8], [9, 6]]),
        ("100,200\n300,400\n", (2, 2), [[100, 200], [300, 400]]),
        ("1 2 3 4\n5 6\n", (2, 3), [[1, 2, 3], [4, 5, 6]]),
        ("1 2\n3\n4 5\n6\n", (2, 3), [[1, 2, 3], [4, 5, 6]]),
    ],
)
def test_a_shape_settles_doubt(read, text, shape, values):
    assert read(text, shape=shape).tolist() == values


def test_a_shape_does_not_excuse_ragged_rows(read):
    with pytest.raises(UsageError, match="line 2"):
        read("1 2\n3 4 5 6\n", shape=(2, 3))


@settings(max_examples=60)
@given(st.lists(st.floats(), min_size=1, max_size=8), st.sampled_from(["{!r}", "{:.17E}"]))
def test_every_float_survives(read, values, form):
    np.testing.assert_array_equal(read(" ".join(map(form.format, values))), values)


PIECES = [
    *"0123.,;|\t -+e[]{}()\"'#*=jx\n\n",
    "nan",
    "0x",
    "tensor(",
    "\u00a0",
    "\x0c",
    "/*",
    "1 2",
]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=14), st.sampled_from([None, "int8", "c8"]))
def test_any_text_is_read_or_refused(read, pieces, dtype):
    try:
        assert read("".join(pieces), dtype).size
    except UsageError as error:
        assert "out.txt" in str(error)


@pytest.mark.parametrize(
    "piece",
    [
        *("/* ", "/*/", "[", "[1]", "(", "(1,", "nan(", " ", "\t", "\n", "1", "1.", "1,", ",000"),
        *("1e", "1+", "1.5-", "a", "a=", "\nx=1", "],a=1", '"', "-", "=", "% ", "#", "\x1b[1"),
    ],
    ids=repr,
)
def test_time_is_linear_and_messages_are_short(read, piece):
    def attempt(text):
        try:
            read(text)
        except UsageError as error:
            assert len(str(error)) < 500

    def seconds(text):
        # timeit holds off the collector, whose pauses grow with what other tests left.
        return timeit.timeit(lambda: attempt(text), timer=time.process_time, number=1)

    for form in ("{}\n1 2", "1,2\n{}x 3", "tensor([1]{}", "[{}]"):
        short, long = (form.format(piece * count) for count in (1_500, 30_000))
        # Linear work takes 20 times as long, and quadratic work 400 times.
        assert any(seconds(long) < 80 * seconds(short) + 0.2 for _ in range(3)), long[:20]
