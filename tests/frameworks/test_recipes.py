"""The `py` blocks of the docs, which need another framework, run as written."""

import re
import runpy

import pytest

from tests.project.test_docs import EXAMPLE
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


@pytest.mark.parametrize(("page", "library"), [("triton.md", "triton"), ("gradients.md", "torch")])
def test_a_pages_example_prints_what_it_says(page, library, tmp_path, capsys):
    pytest.importorskip("torch")
    pytest.importorskip(library)
    text = (ROOT / "docs" / page).read_text().replace("```py\n", "```python\n")
    ((source, claimed),) = EXAMPLE.findall(text)
    (tmp_path / "example.py").write_text(source)
    runpy.run_path(str(tmp_path / "example.py"))
    assert capsys.readouterr().out == claimed
