"""The emulator gives an H100's bits. `record.py` makes the recording."""

import contextlib
import re
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import refcheck
from refcheck.emulator.ptx.instructions.form import MEANINGS
from tests.instructions import record
from tests.instructions.forms import FAMILIES
from tests.instructions.harness import KINDS, OPERANDS, batches, results_of
from tests.instructions.products import PRODUCTS

recorded, recorded_products = cache(record.load), cache(record.load_products)
TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
# The relative and the absolute error that the manual allows in float32, and that rounding adds.
ERRORS = {"div": (3, 0), "rcp": (2, 0), "sqrt": (2, 0), "rsqrt": (2, 0), "ex2": (3, 0)}
ERRORS |= {"lg2": (3, 2**-22), "tanh": (2**12, 0), "sin": (1, 2**-20.5), "cos": (1, 2**-20.5)}


def values(bits, kind):
    dtype = np.dtype(TYPES[kind.removesuffix("x2")])
    parts = bits.view(dtype).reshape(len(bits), -1)[:, : 1 + kind.endswith("x2")]
    with np.errstate(invalid="ignore"):
        return parts.astype("f8").ravel(), ml_dtypes.finfo(dtype)


def assert_within_the_manuals_error(form, actual, expected):
    name = form.split()[0]
    opcode, kind = name.split(".")[0], name.split(".")[-1]
    (actual, info), (expected, _) = values(actual, kind), values(expected, kind)
    units, absolute = ERRORS[opcode] if info.bits > 16 else (2, 0)
    relative = 2**-19 if name.endswith("ftz.f64") else units * float(info.eps)
    if opcode in ("sin", "cos"):
        # The manual promises nothing for large angles.
        angles = np.abs(values(OPERANDS[KINDS.index(kind), 0], kind)[0])
        actual, expected = (each[~(angles > 2 * np.pi)] for each in (actual, expected))
    absolute += units * float(info.smallest_subnormal)
    np.testing.assert_allclose(actual, expected, relative, absolute, err_msg=form)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_form_gives_what_the_gpu_gave(family, device):
    forms = [form for form in FAMILIES[family] if form in recorded()]
    if device == "cuda":
        # The assemblers of CUDA 12.8 and 13.0 merge the wrong half of this result.
        forms = [form for form in forms if not re.match(r"vsub\.\S+ d32\.h1", form)]
    assert len(forms) >= 50
    for batch in batches(forms):
        with refcheck.simulate() if device == "cpu" else contextlib.nullcontext():
            results = results_of(batch)
        for form, whole in zip(batch, results, strict=True):
            (kept, checksum), (expected, expected_checksum) = (
                record.summary(form, whole),
                recorded()[form],
            )
            if record.is_approximate(form):
                assert_within_the_manuals_error(form, kept[0], expected[0])
            else:
                np.testing.assert_array_equal(kept, expected, form)
                assert checksum == expected_checksum, form


@pytest.mark.parametrize("name", PRODUCTS)
def test_every_product_gives_what_the_gpu_gave(name, device):
    pytest.importorskip("cuda.bindings.nvrtc")
    with refcheck.simulate() if device == "cpu" else contextlib.nullcontext():
        result = PRODUCTS[name]()
    assert record.product_summary(result) == recorded_products()[name]


def test_every_arithmetic_instruction_is_recorded():
    words = {word for form in recorded() for word in re.findall(r"\w+", form)}
    assert {opcode for opcode, _ in MEANINGS} <= words
    assert set(recorded()) <= {form for forms in FAMILIES.values() for form in forms}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_no_form_that_the_assembler_takes_is_left_out(family):
    pytest.importorskip("cuda.bindings.nvjitlink")
    assert set(record.accepted(FAMILIES[family])) <= set(recorded())
