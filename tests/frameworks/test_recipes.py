"""The recipes in docs/validating.md run as written. They are `py` blocks, since most need a GPU."""

import re
import runpy

import pytest

from tests.support import ROOT

RECIPES = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/validating.md").read_text(), re.M | re.S)


@pytest.mark.parametrize(
    ("number", "library"),
    [
        pytest.param(0, "torch", marks=pytest.mark.gpu),
        pytest.param(1, "triton", marks=pytest.mark.gpu),
        pytest.param(2, "cupy", marks=pytest.mark.gpu),
        (3, "jax"),
    ],
)
def test_recipe(number, library, tmp_path):
    pytest.importorskip(library)
    assert len(RECIPES) == 4
    assert f"import {library}" in RECIPES[number]
    (tmp_path / "recipe.py").write_text(RECIPES[number])
    runpy.run_path(str(tmp_path / "recipe.py"))
